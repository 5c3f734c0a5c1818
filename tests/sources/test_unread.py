"""Nothing is invented for data that was never written, and whatever is not read is named."""

import json
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from PIL import ExifTags, Image

import latentmill
from support import formats, labs
from support.calls import IDENTITY, LENIENT, NUMBERS, command, counts, job, publish, run
from support.data import draw, write_folder, write_folders
from support.formats import WRITERS, counting

# For each HDF5 format: the file, the group and the rows of episode 1, and the names of its actions and camera.
HDF5 = {
    "robomimic": ("demos.hdf5", "data/demo_1/", slice(4, 8), "actions", "obs/cam0"),
    "aloha pixels": ("episode_1.hdf5", "", slice(4, 8), "action", "observations/images/cam0"),
    "flat_hdf5": ("all.h5", "", slice(12, 16), "action", "pixels_cam0"),
}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "source"


@pytest.mark.parametrize("name", HDF5)
@pytest.mark.parametrize("array", ["actions", "camera", "column"])
@pytest.mark.parametrize("half", [False, True])
def test_unwritten_hdf5_chunks(root, read, name, array, half):
    """With `half`, each row lies in two chunks and only the second one is unwritten."""
    WRITERS[name](root, counting(8, 8, 8))
    file_name, group, rows, actions, camera = HDF5[name]
    key = {"actions": actions, "camera": camera, "column": "force"}[array]
    with h5py.File(root / file_name, "a") as file:
        values = file[group + (camera if array == "camera" else actions)][:]
        file.pop(group + key, None)
        width = values.shape[1] // 2 if half else values.shape[1]
        chunks = (4, width, *values.shape[2:])
        dataset = file.create_dataset(group + key, values.shape, values.dtype, chunks=chunks, fillvalue=7)
        dataset[: rows.start], dataset[rows.stop :] = values[: rows.start], values[rows.stop :]
        if half:
            dataset[rows, :width] = values[rows, :width]
    found = read(root)
    if array == "column":
        assert "force" not in list(found.episodes.values())[1]
        assert "never written" in found.unread["force"]
        found = read(root, columns=["force"])
    assert f"{key}` was never written from row {rows.start}" in found.said
    assert list(range(8, 16)) not in found.numbers.values()
    assert array == "column" or list(found.numbers.values()) == [list(range(8)), list(range(16, 24))]


@pytest.mark.parametrize("version", [2, 3])
def test_absent_zarr_chunks(root, read, version):
    """In version 3 the chunks are absent from shards that exist, which no listing shows."""
    source = formats.replay_buffer(root, counting(8, 8, 8), version)
    group, layout = zarr.open_group(source), {"chunks": (8,), "shards": (24,) if version == 3 else None}
    group.create_array("data/force", data=np.repeat([1.0, 0, 1], 8), **layout)
    group.create_array("data/hit", data=np.repeat([1, 0, 1], 8), **layout)
    group.create_array("data/still", data=np.zeros(24), config={"write_empty_chunks": True}, **layout)
    found = read(source)
    assert ["force" in episode for episode in found.episodes.values()] == [True, False, True]
    assert list(found.unread) == ["force"]
    assert (found.episodes["1"]["hit"].tolist(), found.episodes["1"]["still"].tolist()) == ([0] * 8, [0] * 8)
    assert "`reward` has absent chunks in 3 episodes, which are read as its fill value" in found.said
    group["data/action"][8:16] = 0
    found = read(source)
    assert (list(found.episodes), list(found.failed)) == (["0", "2"], ["1"])
    assert "data/action" in found.failed["1"]


def test_an_unknown_zarr_codec_is_not_called_damage(root, read):
    source = formats.replay_buffer(root, counting(3))
    for camera in ("cam1", "cam0"):
        described = json.loads((path := source / f"data/{camera}/.zarray").read_text())
        formats.write_json(path, described | {"compressor": {"id": "imagecodecs_unheard_of"}})
        found = read(source)
        assert len(found.episodes) == (camera == "cam1")
        assert all(text in found.said for text in ("not supported", "imagecodecs_unheard_of"))
        assert "damaged" not in found.said


def test_a_picture_in_another_format_is_not_called_damage(root, read):
    formats.episode_pictures(root, counting(3))
    Image.open(root / "ep_0/1.png").save(root / "ep_0/1.png", "BMP")
    assert "1.png is not supported: it holds a BMP picture" in read(root).failed["ep_0"]


@pytest.mark.parametrize("name", HDF5)
def test_hdf5_arrays_that_are_not_read_are_named(root, read, name):
    WRITERS[name](root, counting(8, 8, 8))
    file_name, group, _, actions, _ = HDF5[name]
    with h5py.File(root / file_name, "a") as file:
        rows = len(file[group + actions])
        file[group + "wrist"] = np.zeros((rows, 16, 16, 3), np.float32)
        file[group + "pose"] = np.zeros(rows, [("x", "f4"), ("y", "f4")])
        file[group + "gone"] = h5py.SoftLink("/nothing")
        file[group + "a/b/c/d"] = np.zeros(rows)
    found = read(root)
    assert not found.failed
    assert {key.split("/")[0] for key in found.unread} - {"next_obs"} == {"wrist", "pose", "gone", "a"}
    assert not read(root, cameras=HDF5[name][4], columns=[]).said.strip()


def test_arrays_and_files_that_are_not_read_are_named(root, read):
    episode = draw(4)
    write_folder(
        root / "a", episode | {"depth": np.zeros((4, 16, 16)), "phase": np.zeros(4, complex), "mu": np.ones(4)}
    )
    (root / "b").symlink_to("unmounted/b")
    for name in ("README.md", "LICENSE", "a/imu.bin"):
        (root / name).write_text("text")
    found = read(root)
    assert (list(found.episodes), sorted(found.unread)) == (["a"], ["depth", "phase"])
    assert [warning.split(". ")[0] for warning in found.warnings] == [
        "Not read: 1 broken link (b)",
        "Not read: 1 file (a/imu.bin)",
        "Not read: 1 file (a/mu.npy)",
    ]
    assert not read(root, cameras="frames", columns=["state"], exclude=["b", "*.bin"]).said.strip()
    shown = command("inspect", root).stdout
    assert all(text in shown for text in ("Not read:\n  depth: It holds pictures", "a/imu.bin"))


def test_a_broken_link_fails_its_episode_until_its_target_is_back(root, out, tmp_path):
    spec = job(formats.episode_files(root, counting(3, 3)), out, NUMBERS, LENIENT)
    moved = (root / "ep_1.npz").rename(tmp_path / "moved.npz")
    (root / "ep_1.npz").symlink_to(tmp_path / "target.npz")
    [failure] = run(spec).failed
    assert "ep_1.npz is a link to a file that does not exist" in failure["reason"]
    moved.rename(tmp_path / "target.npz")
    assert counts(run(spec)) == (1, 1, 0, 0)


def test_rlds_features_that_are_not_read_are_named(root, read):
    described = json.loads((formats.rlds(root, counting(3)) / "features.json").read_text())
    step = described["featuresDict"]["features"]["steps"]["sequence"]["feature"]["featuresDict"]["features"]
    step["count"] = {"sequence": {"feature": step["count"]}}
    step["observation"]["featuresDict"]["features"]["cam1"]["image"]["dtype"] = "uint16"
    formats.write_json(root / "features.json", described)
    assert sorted(read(root).unread) == ["count", "observation/cam1"]


def test_nested_parquet_columns_in_lerobot(root, read):
    path = formats.lerobot_v2(root, counting(3), codec=None) / "data/chunk-000/episode_000000.parquet"
    table = pq.read_table(path).drop_columns("action")
    extra = {
        "action": [{"arm": {"x": n}, "grip": [0.5]} for n in range(3)],
        "hits": [[], [1], [1, 2]],
        "raw": [b"1"] * 3,
    }
    pq.write_table(pa.table(table.to_pydict() | extra), path)
    found = read(root)
    assert (found.episodes["0"]["actions.arm.x"].tolist(), sorted(found.unread)) == ([0, 1, 2], ["hits", "raw"])
    pq.write_table(table.append_column("action", [extra["raw"]]), path)
    assert "`action` cannot be read. Its type, binary, is not supported" in read(root).failed["0"]


@pytest.mark.parametrize("write", [formats.flat_hdf5, labs.swm_folder])
def test_episodes_that_claim_the_same_rows_fail_until_one_is_left_out(root, read, write):
    write(root, counting(4, 4, 4, 4))
    offsets, prefix = np.array([0, 2, 12, 12]), "all/" * (write is formats.flat_hdf5)
    if prefix:
        with h5py.File(root / "all.h5", "a") as file:
            file["ep_offset"][:] = offsets
    else:
        np.savez(root / "ep_offset.npz", offsets)
    found = read(root)
    assert list(found.episodes) == [f"{prefix}2", f"{prefix}3"]
    assert f"episodes {prefix}0 and {prefix}1 overlap" in found.failed[f"{prefix}0"]
    assert not read(root, exclude=f"{prefix}1").failed


@pytest.mark.parametrize("name", ["aloha pixels", "flat_hdf5", "zarr 2", "episodes in files", "stacked"])
@pytest.mark.parametrize("blank", ["frames", "actions", "both", "everything"])
def test_rows_of_zeros_at_the_end_are_cut_only_if_nothing_was_written_to_them(root, read, name, blank):
    episodes = counting(8, 8, 8)
    cameras, actions = list(episodes[1]["cameras"].values()), [episodes[1]["actions"]]
    for array in {"frames": cameras, "actions": actions}.get(blank, cameras + actions):
        array[0 if blank == "everything" else 5 :] = 0
    source = WRITERS[name](root, episodes)
    shutil.rmtree(source / "data/timestamp", ignore_errors=True)
    found = read(source)
    lengths = [(len(episode["frames"]), len(episode["actions"])) for episode in found.episodes.values()]
    assert lengths == [(8, 8), *{"both": [(5, 5)], "everything": []}.get(blank, [(8, 8)]), (8, 8)]
    assert ("only zeros" in "".join([*found.unread.values(), *found.failed.values()])) == (
        blank in ("both", "everything")
    )
    assert blank != "both" or list(found.numbers.values())[1] == list(range(8, 13))


@pytest.mark.parametrize(("rows", "rate", "kept"), [(7, 1, 4), (16, 2, 10), (14, 2, 8)])
def test_unwritten_rows_of_actions_at_other_lengths_and_rates(tmp_path, read, rows, rate, kept):
    frames, actions = counting(8)[0]["cameras"]["cam0"], np.arange(1.0, rows + 1)
    frames[5:], actions[kept:] = 0, np.nan
    np.savez(tmp_path / "a.npz", frames=frames, actions=actions)
    episode = read(tmp_path, rows_per_frame=rate).episodes["a"]
    assert (len(episode["frames"]), episode["actions"].tolist()) == (5, list(range(1, kept + 1)))


@pytest.mark.parametrize(("orientation", "store"), [(3, lambda a: a[::-1, ::-1]), (6, np.rot90), (2, np.fliplr)])
def test_pictures_are_turned_as_their_exif_says(root, read, orientation, store):
    (root / "a").mkdir(parents=True)
    frames, exif = draw(2, size=(16, 24))["frames"], Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for index, frame in enumerate(frames):
        Image.fromarray(store(frame)).save(root / f"a/{index}.png", exif=exif)
    np.testing.assert_array_equal(read(root).episodes["a"]["frames"], frames)


def test_files_with_drq_keys_but_no_filler_are_ordinary_episodes(root):
    formats.drq(root, counting(3, 3)[1:])
    assert json.loads(command("inspect", root, "--json").stdout)["alignment"] == "leaving"


def test_an_excluded_episode_does_not_decide_the_range(root, out):
    frames = draw(4)["frames"]
    write_folders(root, [{"frames": frames / 1.0}, {"frames": frames / 255}])
    np.testing.assert_array_equal(publish(root, out, IDENTITY, exclude=["ep_0"])[0]["latents"], frames)


def test_excluded_episodes_do_not_decide_the_cameras_or_side_files(root, read):
    formats.droid(root, counting(2, 2, 2))
    (root / "videos/val/2/cam1.mp4").unlink()
    (root / "annotation/val/2.json").unlink()
    assert read(root, exclude=["videos/val/[01]"]).numbers == {"videos/val/2": [4, 5]}


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("episodes in pictures", "ep_0/*.png"),
        ("numbered", "frames_0.npy"),
        ("camera_folders DROID", "videos/val/0/cam1.mp4"),
        ("zarr 2", "*/data/cam0/0.0.0.0"),
        ("rlds", "*00001-of-00002"),
    ],
)
def test_missing_keep_keeps_an_episode_that_lost_some_of_its_files(root, out, name, pattern):
    spec = job(WRITERS[name](root, counting(8, 8, 8)), out, NUMBERS, missing="keep")
    run(spec)
    for path in list(root.glob(pattern)):
        path.unlink()
    report = run(spec)
    assert (report.encoded, report.removed, report.failed) == (0, 0, [])
    assert [episode["actions"][0, 0] for episode in latentmill.open(report.uri)] == [0, 8, 16]


def test_a_lerobot_camera_with_no_videos_or_with_depth(root, read):
    info = json.loads((formats.lerobot_v2(root, counting(3), "h264") / "meta/info.json").read_text())
    shutil.rmtree(root / "videos/chunk-000/cam1")
    assert "declares the camera `cam1`, but none of its videos exists" in read(root).refusal
    assert "`source.cameras: [cam0]`" in read(root).refusal
    info["features"]["cam1"]["info"] = {"video.is_depth_map": True}
    formats.write_json(root / "meta/info.json", info)
    found = read(root)
    assert (found.numbers, list(found.unread)) == ({"0": [0, 1, 2]}, ["cam1"])
    assert not read(root, cameras="cam0").unread
