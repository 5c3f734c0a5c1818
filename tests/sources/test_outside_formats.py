"""Other projects' formats, on generated episodes whose frames show their own row number."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import latentmill
from latentmill.sources.filetypes.video_frames import VideoFrames
from support import formats
from support.calls import LENIENT, NUMBERS, command, counts, job, publish, run
from support.data import flip_bit
from support.formats import WRITERS, counting, write_json, write_video


def assert_aligned(cache, episodes):
    for stored, episode in zip(cache, episodes, strict=True):
        rows = episode["actions"][:, 0]
        for index, camera in enumerate(cache.cameras):
            np.testing.assert_array_equal(stored[f"latents.{camera}"][:, 0], rows + 1000 * index)
        actions = stored["actions.camera" if "actions.camera" in stored else "actions"]
        np.testing.assert_array_equal(actions, episode["actions"][: len(rows) - ("actions.camera" in stored)])


# One format for each way of reading a file.
ON_S3 = ("lerobot v3, open GOP", "lerobot v3, pictures", "robomimic", "camera_folders DROID", "zarr 3, sharded", "rlds")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in ON_S3)) for name in WRITERS])
def test_every_latent_lies_beside_its_action(tmp_path, out, request, monkeypatch, name):
    lengths = (7, 7, 7) if name == "stacked" else (10, 13, 7, 1 + ("MineRL" in name))
    source = WRITERS[name](tmp_path / "source", episodes := counting(*lengths))
    if name in ON_S3:
        out = (server := request.getfixturevalue("seaweedfs")).new_prefix(monkeypatch)
        source = server.upload(source, f"{out}/{source.name}")
    cache = publish(source, out, NUMBERS)
    assert_aligned(cache, episodes)
    assert len(cache.cameras) == (1 if re.match("videos|dr|episodes|stacked|n|.*MineRL", name) else 2)
    shown = json.loads(command("show", cache.uri, "--json").stdout)
    assert shown["source_format"] == name.split()[0]
    is_arriving = name in ("libero", "dreamer", "drq", "numbered", "navdreams")
    assert shown["alignment"]["direction"] == ("arriving" if is_arriving else "leaving")
    if re.match("lerobot|libero|rlds|.*DROID", name):
        assert cache.episodes["task"][2] == "task 2"
    if re.match("lerobot|robomimic|rlds", name):
        assert cache.episodes["split"][2] == {"l": "val", "ro": "valid", "rl": "train"}[re.match("l|r.", name)[0]]
    if name == "rlds":
        np.testing.assert_array_equal(cache[1]["count"], -np.arange(10, 23, dtype=np.int32), strict=True)


@pytest.mark.parametrize("name", ["lerobot v3, AV1", "lerobot v3, pictures", "robomimic", "zarr 2", "rlds"])
def test_a_change_in_a_packed_file_encodes_only_its_episode(tmp_path, out, name):
    episodes = counting(10, 12, 6, 4)
    spec = job(WRITERS[name](tmp_path / "source", episodes[:3]), out, NUMBERS)
    run(spec)
    episodes[2]["cameras"]["cam0"][3, :4] = 128
    episodes[0]["actions"][:, 1] += 1
    shutil.rmtree(tmp_path / "source")
    WRITERS[name](tmp_path / "source", episodes)
    assert counts(report := run(spec)) == (2, 2, 0, 0)
    assert_aligned(latentmill.open(report.uri), episodes)


def test_a_video_is_decoded_once_and_not_at_all_to_be_reused(tmp_path, out, monkeypatch):
    spec = job(
        formats.lerobot_v2(source := tmp_path / "source", counting(5, 6)), out, NUMBERS | {"precision": "float32"}
    )
    run(spec)
    decoded, decode = [], VideoFrames._decode
    monkeypatch.setattr(VideoFrames, "_decode", lambda self, *a: decoded.append(self.file.uri) or decode(self, *a))
    formats.lerobot_v2(source, counting(5, 6, 7))
    assert counts(run(spec)) == (1, 2, 0, 0)
    assert [uri[-10:] for uri in decoded] == ["000002.mp4"] * 2


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])


def to_pointer(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 1\n")


def noisy(length):
    return np.random.default_rng(0).integers(0, 255, (length, 64, 96, 3), np.uint8)


def refilmed(length, **options):
    return lambda path: write_video(path, noisy(length), **options)


def cut_after_its_index(path):
    cut(write_video(path, noisy(13), movflags="faststart"))


V2_VIDEO = "videos/chunk-000/cam0/episode_000001.mp4"
FAULTS = [
    ("lerobot v2.1, AV1", V2_VIDEO, Path.unlink, "listed with 13 frames, but 1 of its 3 files are missing"),
    ("lerobot v2.1, AV1", V2_VIDEO, to_pointer, "000001.mp4 is a Git LFS pointer"),
    ("lerobot v2.1, AV1", V2_VIDEO, cut, "000001.mp4 is truncated or damaged"),
    ("lerobot v2.1, AV1", V2_VIDEO, refilmed(12), "has 12 frames for 13 rows"),
    ("lerobot v2.1, AV1", V2_VIDEO, cut_after_its_index, r"has \d+ frames for 13"),
    (
        "lerobot v2.1, AV1",
        V2_VIDEO,
        refilmed(13, times=range(0, 26, 2)),
        "timestamps .* row 1, at 0.100 s, has no frame",
    ),
    ("lerobot v2.1, AV1", "data/chunk-000/episode_000001.parquet", to_pointer, "parquet is a Git LFS pointer"),
    ("lerobot v3, H.264", "videos/cam0/chunk-000/file-000.mp4", refilmed(28), "has 5 frames from 2.3.* for 7 rows"),
    ("videos mp4", "ep_1.mp4", cut_after_its_index, r"holds \d+ of its 13 frames"),
    ("videos mkv", "ep_1.mkv", lambda path: cut(write_video(path, noisy(13))), r"holds \d+ of its 13 frames"),
    ("videos mp4", "ep_1.mp4", refilmed(12), "has 13 rows for 12 frames"),
    ("videos mp4", "ep_1.mp4", lambda path: path.write_text("ffconcat version 1.0\nfile ep_0.mp4\n"), "damaged"),
    ("videos mp4", "ep_1.npy", Path.unlink, "ep_1.mp4 has no side file"),
    ("camera_folders DROID", "videos/val/1/cam1.mp4", Path.unlink, "has no video `cam1`"),
    ("camera_folders DROID", "videos/val/1/cam1.mp4", refilmed(9), "cam0 has 13, cam1 has 9"),
    ("camera_folders DROID", "annotation/val/1.json", cut, "1.json is truncated or damaged"),
    ("camera_folders MineRL", "run_1/recording.mp4", refilmed(12), "has 12 frames, and its rows need 13"),
    ("zarr 2", "replay_buffer.zarr/data/cam0/0.0.0.0", Path.unlink, "lacks 1 of .* black frames"),
    ("zarr 2", "replay_buffer.zarr/data/action/0.0", Path.unlink, "data/action/0.0"),
    ("zarr 2", "replay_buffer.zarr/data/cam0/0.0.0.0", to_pointer, "0.0.0.0 is a Git LFS pointer"),
    ("aloha JPEG", "episode_0.hdf5", to_pointer, "episode_0.hdf5 is a Git LFS pointer"),
    ("dreamer", "20240101T000001-abc1-13.npz", cut, "truncated or damaged"),
    ("rlds", "set-train.tfrecord-00000-of-00002", cut, "holds 1 whole records of 2"),
    ("rlds", "set-train.tfrecord-00000-of-00002", lambda path: flip_bit(path, 999), "does not match its checksum"),
    ("rlds", "set-train.tfrecord-00001-of-00002", Path.unlink, "00001-of-00002 is missing"),
    ("rlds", "set-train.tfrecord-00001-of-00002", to_pointer, "is a Git LFS pointer"),
]


@pytest.mark.parametrize(("name", "file", "spoil", "reason"), FAULTS)
def test_a_bad_file_fails_its_episode_alone(tmp_path, out, name, file, spoil, reason):
    source = WRITERS[name](tmp_path / "source", counting(10, 13, 7))
    spoil(tmp_path / "source" / file)
    report = run(job(source, out, NUMBERS, LENIENT))
    assert counts(report) == (2, 0, 0, 1)
    assert re.search(reason, report.failed[0]["reason"])


def test_the_job_says_where_a_side_file_keeps_its_actions(tmp_path, out):
    [episode] = counting(4)
    write_video(tmp_path / "my vidéos/day 1/a.mp4", episode["cameras"]["cam0"])
    (notes := tmp_path / "notes/a.csv").parent.mkdir()
    notes.write_text("\ufeffx;y;note\r\n" + "".join(f"{n};{n},5;é\r\n" for n in range(4)))
    spec = job(tmp_path / "my vidéos", out, NUMBERS, side_file="../notes/{name}.csv", actions=["y", "x"])
    stored = latentmill.open(run(spec).uri)["day 1/a"]
    assert (stored["actions"].tolist(), stored["note"][0]) == ([[n + 0.5, n] for n in range(4)], "é")
    notes.write_text("x,y\n1,2\n3,4\n5,6\n")
    assert counts(report := run(spec)) == (0, 1, 0, 0)
    assert latentmill.open(report.uri)[0]["actions"].tolist() == [[2, 1], [4, 3], [6, 5]]


@pytest.mark.parametrize(
    ("names", "ids"),
    [
        ("a b", "a b"),
        ("train/0 train/1 val/0 val/1", "train/0 train/1 val/0 val/1"),
        ("day1/ep_0 day1/ep_1 day2/ep_0", "day1/ep_0 day1/ep_1 day2/ep_0"),
        ("cats/a cats/b dogs/c", "cats/a cats/b dogs/c"),
        ("7/0 7/1", "7"),
        ("pick/front pick/wrist", "pick"),
        ("x/a x/b y/a y/b", "x y"),
    ],
)
def test_plain_videos_are_episodes_or_cameras_by_their_names(tmp_path, out, names, ids):
    for name in names.split():
        write_video(tmp_path / f"source/{name}.mp4", noisy(2))
    cache = publish(tmp_path / "source", out, NUMBERS)
    assert (cache.episode_ids, "actions" in cache.fields) == (ids.split(), False)


def test_a_camera_goes_by_the_end_of_its_key(tmp_path, out):
    source = formats.robomimic(tmp_path / "source", counting(*[2] * 11))
    cache = publish(source, out, NUMBERS, cameras={"wrist": "cam1"})
    assert (cache.episode_ids[-2:], list(cache.fields)) == (
        ["demo_9", "demo_10"],
        ["latents", "steps", "actions", "obs/eef"],
    )
    assert cache[0]["latents.wrist"].tolist() == [[1000], [1001]]


def test_a_zarr_copy_without_its_hidden_files_or_with_pickles_is_refused(tmp_path, out):
    source = formats.replay_buffer(tmp_path, counting(3))
    described = json.loads((source / "data/action/.zarray").read_text())
    write_json(source / "data/action/.zarray", described | {"dtype": "|O", "filters": [{"id": "pickle"}]})
    with pytest.raises(latentmill.Error, match="unpickling them can run any code"):
        run(job(source, out))
    (source / "meta/episode_ends/.zarray").unlink()
    with pytest.raises(latentmill.Error, match="with its hidden files"):
        run(job(source, out))
