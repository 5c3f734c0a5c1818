"""DINO-WM, VPT, zipped Zarr, WebDataset and MCAP, from detection to a published dataset."""

import json
import sys
import zipfile
from functools import partial

import numpy as np
import pytest

import latentmill
from support import containers
from support.calls import IDENTITY, LENIENT, NUMBERS, assert_close, command, counts, job, publish, run
from support.data import flip_bit
from support.formats import counting

UMI, MCAP, TRUST = {"actions": "robot0_eef_pos"}, {"actions": "/command"}, {"trust_pickle": True}
# Each layout's writer, its job keys, and its number of cameras.
LAYOUTS = {
    "dino_wm Push-T": (containers.dino_wm, TRUST, 1),
    "dino_wm maze": (partial(containers.dino_wm, kind="maze"), {}, 1),
    "dino_wm wall": (partial(containers.dino_wm, kind="wall"), {}, 1),
    "dino_wm rope": (partial(containers.dino_wm, kind="rope"), {}, 1),
    "vpt": (containers.vpt, {}, 1),
    "zarr_zip": (containers.umi, UMI, 2),
    "zarr_zip deflated": (partial(containers.umi, codec="Jpeg2k", compression=zipfile.ZIP_DEFLATED), UMI, 2),
    "webdataset": (containers.webdataset, {}, 2),
    "mcap": (containers.mcap, MCAP, 2),
}
ON_S3 = ("dino_wm Push-T", "dino_wm maze", "vpt", "zarr_zip", "webdataset", "mcap")


def actions_of(stored):
    return stored["actions.camera" if "actions.camera" in stored else "actions"]


def assert_aligned(cache, episodes):
    for stored, episode in zip(cache, episodes, strict=True):
        for index, camera in enumerate(cache.cameras):
            np.testing.assert_array_equal(stored[f"latents.{camera}"][:, 0], episode["actions"][:, 0] + 1000 * index)
        np.testing.assert_array_equal(actions_of(stored), episode["actions"])


@pytest.mark.parametrize(
    ("name", "place"),
    [(name, "disk") for name in LAYOUTS] + [pytest.param(name, "s3", marks=pytest.mark.slow) for name in ON_S3],
)
def test_every_latent_lies_beside_its_action(tmp_path, out, request, monkeypatch, name, place):
    write, keys, cameras = LAYOUTS[name]
    episodes = counting(*((5, 5, 5) if name.endswith(("wall", "rope")) else (6, 9, 1)))
    source = write(tmp_path / "source", episodes)
    if place == "s3":
        source = (server := request.getfixturevalue("moto")).upload(source, server.new_prefix(monkeypatch))
    cache = publish(source, out, NUMBERS, **keys)
    assert_aligned(cache, episodes)
    assert len(cache.cameras) == cameras
    if name in ("webdataset", "mcap"):
        assert cache.episodes["task"].tolist() == ["task 0", "task 1", "task 2"]
    settings = [word for key, value in keys.items() for word in ("--set", f"source.{key}={value}")]
    found = json.loads(command("inspect", source, "--json", *settings).stdout)
    assert (found["format"], found["episodes"], found["alignment"]) == (name.split()[0], 3, "leaving")
    assert (len(found["cameras"]), found["unreadable"]) == (cameras, {})
    assert not [doubt for doubt in found["doubts"] if "Not read" in doubt]


@pytest.mark.parametrize(
    ("name", "keys", "blues"),
    [
        ("dino_wm_pusht", TRUST, [20]),
        ("vpt", {}, [20]),
        ("umi", UMI, [20]),
        ("webdataset", {}, [20]),
        ("mcap", {"actions": "/action"}, [20, 120]),
    ],
)
def test_the_samples_have_their_true_frames_and_actions(real, out, name, keys, blues):
    cache = publish(real / name, out, IDENTITY, **keys)
    for e, (stored, length) in enumerate(zip(cache, (8, 6, 9), strict=True)):
        for camera, blue in zip(cache.cameras, blues, strict=True):
            colours = np.array([[20 + 10 * e, 20 + 10 * t, blue] for t in range(length)])
            assert np.abs(stored[f"latents.{camera}"].reshape(length, -1, 3) - colours[:, None]).max() <= 3
        expected = np.array([[e + 1, t + 0.5] for t in range(length)])
        assert_close(actions_of(stored)[:, :2].astype(float), expected, rtol=1e-6)
        if name == "vpt":
            assert stored["actions.forward"].tolist() == [t % 2 for t in range(length)]
    if name == "webdataset":
        assert cache.episodes["task"].tolist() == ["push the block", "open the drawer", "close the drawer"]
    if name == "dino_wm_pusht":
        assert cache.episodes["split"].tolist() == ["train", "train", "val"]


@pytest.mark.parametrize("name", ["webdataset", "mcap"])
def test_a_new_file_encodes_only_its_episodes(tmp_path, out, name):
    (write, keys, _), episodes = LAYOUTS[name], counting(4, 5, 3, 6)
    spec = job(write(tmp_path / "source", episodes[:2]), out, NUMBERS, **keys)
    run(spec)
    write(tmp_path / "source", episodes[2:], first=2)
    assert counts(report := run(spec)) == (2, 2, 0, 0)
    assert_aligned(latentmill.open(report.uri), episodes)


def test_a_longer_zip_encodes_only_its_new_episodes(tmp_path, out):
    episodes = counting(4, 5, 3)
    run(spec := job(containers.umi(tmp_path / "source", episodes[:2]), out, NUMBERS, **UMI))
    containers.umi(tmp_path / "source", episodes)
    assert counts(run(spec)) == (1, 2, 0, 0)


@pytest.mark.parametrize(("name", "key"), [("webdataset", "success"), ("mcap", "episode.success")])
def test_where_leaves_out_an_episode_that_did_not_succeed(tmp_path, out, name, key):
    (write, keys, _), episodes = LAYOUTS[name], counting(3, 4, 2)
    assert_aligned(
        publish(write(tmp_path / "source", episodes), out, NUMBERS, where={key: True}, **keys), episodes[::2]
    )


def cut(path):
    data = path.read_bytes().rstrip(b"\0")
    path.write_bytes(data[: len(data) * 3 // 4])


def replace_with_text(path):
    path.write_text("<html>Access denied</html>" * 50)


@pytest.mark.parametrize("harm", [cut, replace_with_text])
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("dino_wm Push-T", "obses/episode_002.mp4"),
        ("dino_wm maze", "obses/episode_002.pth"),
        ("vpt", "player-2.mp4"),
        ("vpt", "player-2.jsonl"),
        ("zarr_zip", "later.zarr.zip"),
        ("webdataset", "shard-1.tar"),
        ("mcap", "episode_2.mcap"),
    ],
)
def test_a_cut_or_foreign_file_fails_by_name_and_the_rest_is_published(tmp_path, out, name, file, harm):
    (write, keys, _), episodes, source = LAYOUTS[name], counting(3, 4, 5), tmp_path / "source"
    write(source, episodes[:2] if name == "zarr_zip" else episodes)
    if name == "zarr_zip":
        write(source, episodes[2:], file)
    harm(source / file)
    report = run(job(source, out, NUMBERS, LENIENT, **keys))
    (failure,) = report.failed
    assert f"{source / file} is truncated" in failure["reason"]
    assert_aligned(latentmill.open(report.uri), episodes[:2])


def test_a_damaged_chunk_in_a_zip_fails_only_its_episode(tmp_path, read):
    path = containers.umi(tmp_path, counting(3, 4, 2), "buffer.zip") / "buffer.zip"
    with zipfile.ZipFile(path) as archive:
        flip_bit(path, path.read_bytes().index(archive.read("data/cam0/4.0.0.0")) + 20)
    found = read(path)
    assert found.numbers == {"0": [0, 1, 2], "2": [7, 8]}
    assert "data/cam0/4.0.0.0" in found.failed["1"]


def test_a_zip_beside_its_unpacked_buffer_is_not_read(tmp_path, read):
    with zipfile.ZipFile(containers.umi(tmp_path, counting(2, 3)) / "dataset.zarr.zip") as archive:
        archive.extractall(tmp_path / "unpacked.zarr")
    assert read(tmp_path).numbers == {"unpacked/0": [0, 1], "unpacked/1": [2, 3, 4]}


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("zarr_zip", "imagecodecs", "imagecodecs"), ("mcap", "mcap_ros2", "mcap")]
)
def test_a_missing_library_asks_for_its_extra(tmp_path, out, monkeypatch, name, module, extra):
    source = LAYOUTS[name][0](tmp_path / "source", counting(2))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(latentmill.Error, match=rf"\[{extra}\]"):
        run(job(source, out))
