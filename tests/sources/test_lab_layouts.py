"""The layouts of simulators and robot labs, on generated episodes whose frames show their own row number."""

import json
import os
import re

import h5py
import numpy as np
import pytest

import latentmill
from support import labs
from support.calls import IDENTITY, LENIENT, NUMBERS, command, counts, job, publish, run
from support.formats import counting, write_video

LENGTHS = (10, 13, 7)


def write(name, root, episodes):
    for library in re.findall("lance|minari", name):
        pytest.importorskip(library)
    return labs.WRITERS[name](root, episodes)


def actions_of(stored):
    return next(stored[key] for key in ("actions", "actions.joint_position", "actions.joints") if key in stored)


def assert_true(cache, episodes, name):
    is_arriving = name == "robotwin"
    for stored, episode in zip(cache, episodes, strict=True):
        rows = episode["actions"][:, 0]
        shown = sorted(stored[f"latents.{camera}"][:, 0].tolist() for camera in cache.cameras)
        assert shown == [rows.tolist(), (rows + 1000).tolist()]
        taken = actions_of(stored)[is_arriving:]
        has_last = name.startswith(("lerobot", "droid", "xpolicylab"))
        np.testing.assert_array_equal(taken, episode["actions"][: None if has_last else -1])
        if name.startswith(("swm", "flat", "maniskill", "minari")):
            np.testing.assert_array_equal(stored["rewards"], labs.rewards_of(episode))


def assert_published_whole(source, out, episodes, name):
    report = run(job(source, out, NUMBERS))
    assert_true(cache := latentmill.open(report.uri), episodes, name)
    assert [text for text in report.warnings if "read" in text] == []
    shown = json.loads(command("show", cache.uri, "--json").stdout)
    assert shown["source_format"] == name.split()[0]
    assert shown["alignment"]["direction"] == ("arriving" if name == "robotwin" else "leaving")
    if not name.startswith(("flat", "maniskill")):
        assert list(cache.episodes["task"]) == ["task 0", "task 1", "task 2"]
    if name.startswith(("swm_lance", "maniskill", "droid", "minari")):
        assert list(cache.episodes["seed" if "minari" in name else "success"]) == [0, 1, 0]


@pytest.mark.parametrize("name", labs.WRITERS)
def test_every_latent_lies_beside_its_action(tmp_path, out, name):
    source = write(name, tmp_path / "source", episodes := counting(*LENGTHS))
    assert_published_whole(source, out, episodes, name)
    found = json.loads(command("inspect", source, "--json").stdout)
    assert (found["format"], found["lengths"]) == (name.split()[0], {"min": 7, "median": 10, "max": 13})
    assert (sorted(found["cameras"].values()), found["unreadable"], found["unread"]) == ([[64, 96], [72, 120]], {}, {})


@pytest.mark.parametrize("name", [name for name in labs.WRITERS if not re.search("raw|flat|xpolicylab", name)])
def test_it_is_read_from_s3(tmp_path, out, seaweedfs, monkeypatch, name):
    source = write(name, tmp_path / "source", episodes := counting(*LENGTHS))
    assert_published_whole(seaweedfs.upload(source, seaweedfs.new_prefix(monkeypatch)), out, episodes, name)


@pytest.mark.parametrize("harm", ["cut", "foreign"])
@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("swm_folder JPEG", "cam1/ep_1_step_4.jpeg"),
        ("swm_folder videos", "cam1/ep_1.mp4"),
        ("droid", "LAB/1/trajectory.h5"),
        ("droid", "LAB/1/metadata*"),
        ("droid", "LAB/1/recordings/MP4/911.mp4"),
        ("robotwin", "data/episode1.hdf5"),
        ("robotwin", "instructions/episode1.json"),
        ("minari Arrow", "data/1/part-0.arrow"),
        ("minari Arrow", "data/1/metadata.json"),
        ("minari Parquet", "data/1/part-0.parquet"),
    ],
)
def test_a_bad_file_fails_only_its_episode(tmp_path, read, name, pattern, harm):
    source = write(name, tmp_path / "source", counting(3, 6, 2))
    data = (file := next(source.glob(pattern))).read_bytes()
    file.write_bytes(data[: len(data) // 2] if harm == "cut" else b"[1, 2]")
    found = read(source)
    assert list(found.numbers.values()) == [[0, 1, 2], [9, 10]]
    assert [str(file) in reason for reason in found.failed.values()] == [True]


@pytest.mark.parametrize("harm", ["cut", "foreign"])
@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("maniskill", "trajectory.h5"),
        ("maniskill", "trajectory.json"),
        ("minari HDF5", "data/main_data.hdf5"),
        ("minari Arrow", "data/metadata.json"),
        ("swm_folder videos", "ep_len.npz"),
        ("swm_folder videos", "action.npz"),
    ],
)
def test_a_bad_shared_file_fails_only_its_dataset(tmp_path, out, name, path, harm):
    episodes = counting(3, 2)
    (source := tmp_path / "source").mkdir()
    for folder in "ab":
        write(name, source / folder, episodes)
    os.truncate(file := source / "a" / path, file.stat().st_size // 2)
    if harm == "foreign" and file.suffix in (".h5", ".hdf5"):
        with h5py.File(file, "w") as other:
            other["weights"] = [1]
    elif harm == "foreign":
        file.write_text("{}")
    cache = publish(source, out, NUMBERS, LENIENT)
    assert_true(cache, episodes, name)
    assert {str(file) in failure["reason"] for failure in cache.failures} == {True}


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("swm_folder JPEG", "cam0/ep_1_step_5.jpeg"),
        ("swm_folder videos", "cam0/ep_1.mp4"),
        ("droid", "LAB/1/trajectory.h5"),
        ("droid", "LAB/1/recordings/MP4/911.mp4"),
        ("minari Arrow", "data/1/part-0.arrow"),
    ],
)
def test_a_missing_file_is_named(tmp_path, read, name, path):
    source = write(name, tmp_path / "source", counting(3, 6, 2))
    (source / path).unlink()
    found = read(source)
    assert (len(found.episodes), len(found.failed)) == (2, 1)
    assert re.search(r"[^/]+(?=\.)", path)[0] in found.said


@pytest.mark.parametrize(
    ("name", "path", "frames", "rows"),
    [("swm_folder videos", "cam0/ep_0.mp4", 7, 6), ("droid", "LAB/0/recordings/MP4/901.mp4", 5, 7)],
)
def test_a_video_of_another_length_fails(tmp_path, read, name, path, frames, rows):
    source = write(name, tmp_path / "source", counting(6))
    write_video(source / path, counting(frames)[0]["cameras"]["cam0"])
    assert f"{path} has {frames} frames for {rows} rows" in read(source).said


@pytest.mark.parametrize("name", ["robotwin", "xpolicylab"])
def test_robotwin_colours_are_swapped_back(tmp_path, read, name):
    (episode,) = counting(2)
    episode["cameras"]["cam0"][:] = (200, 100, 20)
    (found,) = read(write(name, tmp_path / "source", [episode])).episodes.values()
    np.testing.assert_allclose(found["frames"], episode["cameras"]["cam0"], atol=3)


def test_droid_has_roles_and_the_true_clock(tmp_path, out):
    source = labs.droid(tmp_path / "source", counting(*LENGTHS))
    cache = publish(source, out, NUMBERS, fps=10, cameras="ext1", actions="action/joint_position")
    for stored, rows in zip(cache, (range(0, 10, 2), range(10, 23, 2), range(23, 30, 2)), strict=True):
        np.testing.assert_array_equal(stored["latents"][:, 0], np.add(rows, 1000))  # rows come at 20 Hz
        np.testing.assert_array_equal(
            stored["action/robot_state/joint_positions"], stored["actions"] + (stored["actions"][:, :1] >= 0)
        )
        assert stored["observation/camera_type/wrist"].sum() == 0


def test_a_playback_rate_is_no_clock(tmp_path, out):
    source = labs.swm_folder(tmp_path / "source", counting(7), filmed=True)
    with pytest.raises(latentmill.Error, match="recorded_fps"):
        run(job(source, out, NUMBERS, fps=10))
    assert publish(source, out, NUMBERS, fps=10, recorded_fps=30, cameras="cam0")[0]["latents"][:, 0].tolist() == [
        0,
        3,
        6,
    ]


def test_swm_names_what_it_does_not_read(tmp_path, read):
    source = labs.swm_folder(tmp_path / "source", counting(3, 2))
    (source / "cam0/ep_2_step_0.jpeg").write_bytes(b"left by a crash")
    np.savez(source / "short.npz", np.zeros(4))
    (source / "cut.npz").write_bytes(b"PK")
    found = read(source)
    assert (len(found.episodes), sorted(found.unread)) == (2, ["cut", "short"])
    assert "ep_2_step_0.jpeg" in found.warnings[0]


def test_flat_hdf5_keeps_a_first_reward_that_is_a_number(tmp_path, read):
    with h5py.File(labs.swm_hdf5(tmp_path, counting(3, 2)) / "all.h5", "a") as file:
        file["reward"][0] = 9
    assert [episode["rewards"].tolist() for episode in read(tmp_path).episodes.values()] == [[9, 0.5, 1.5], [3.5]]


def test_maniskill_reads_the_replay_and_names_the_original(tmp_path, read):
    episodes = counting(3, 2)
    labs.maniskill(tmp_path, [episode | {"cameras": {}} for episode in episodes])
    assert re.search(r"trajectory\.h5 has no frames.*replay_trajectory", read(tmp_path).said)
    labs.maniskill(tmp_path, episodes, "trajectory.rgb")
    found = read(tmp_path, cameras="cam1")
    assert found.numbers == {"trajectory.rgb/traj_0": [1000, 1001, 1002], "trajectory.rgb/traj_1": [1003, 1004]}
    assert re.fullmatch(r"Not read: trajectory\.h5\. .*", found.said.strip())


def test_one_maniskill_file_follows_the_metadata_beside_it(tmp_path, out):
    spec = job(
        labs.maniskill(tmp_path / "source", counting(3, 2)) / "trajectory.h5", out, NUMBERS, where={"success": True}
    )
    assert latentmill.open(run(spec).uri).episode_ids == ["traj_1"]
    (described := tmp_path / "source/trajectory.json").write_text(described.read_text().replace("false", "true"))
    assert counts(report := run(spec))[0] == 1
    assert latentmill.open(report.uri).episode_ids == ["traj_0", "traj_1"]


@pytest.mark.parametrize("name", ["minari HDF5", "minari Arrow", "minari Parquet"])
def test_minari_equals_its_own_reader_and_grows(tmp_path, out, read, name):
    episodes = counting(70, 4, 3)
    run(spec := job(source := write(name, tmp_path / "source", episodes[:2]), out, NUMBERS))
    assert run(job(write(name, source, episodes[2:]), out, NUMBERS)).encoded == 1
    assert run(spec).encoded == 0
    storage = pytest.importorskip("minari.dataset.minari_storage").MinariStorage.read(source / "data")
    for found, own in zip(read(source).episodes.values(), storage.get_episodes(range(3)), strict=True):
        np.testing.assert_array_equal(found["frames"], own["observations"]["cam0"])
        np.testing.assert_array_equal(found["observations/pair/0"], own["observations"]["pair"][0], strict=True)
        for key in ("actions", "rewards", "terminations"):
            np.testing.assert_array_equal(found[key], own[key], strict=True)


TASKS = ["push the block", "open the drawer", "close the drawer"]
SAMPLES = {  # the blue of each camera, and whether the sample has text
    "swm_lance": ({"pixels": 20}, True),
    "swm_lance_video": ({"pixels": 20}, False),
    "swm_folder": ({"pixels": 20}, False),
    "swm_video": ({"pixels": 20}, False),
    "swm_hdf5": ({"pixels": 20}, False),
    "lerobot_lance": ({"observation.images.top": 20}, True),
    "lerobot_lance_video": ({"observation.images.top": 20}, True),
    "maniskill": ({"base_camera": 20}, False),
    "droid_raw": ({"wrist": 20, "ext1": 120, "ext2": 220}, True),
    "minari_hdf5": ({"frames": 20}, False),
    "minari_arrow": ({"image": 20}, False),
    "robotwin": ({"head_camera": 20, "left_camera": 120}, True),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_publishes_its_true_frames_and_actions(real, out, name):
    """Frame t of episode e is the colour (20 + 10e, 20 + 10t, blue), and the action leaving it is (e + 1, t + 0.5)."""
    if "lance" in name:
        pytest.importorskip("lance")
    cache, (blues, has_text) = publish(real / name, out, IDENTITY), SAMPLES[name]
    assert sorted(cache.cameras) == sorted(blues)
    for e, (stored, length) in enumerate(zip(cache, (8, 6) if name == "droid_raw" else (8, 6, 9), strict=True)):
        for camera, blue in blues.items():
            frames = stored[f"latents.{camera}" if len(blues) > 1 else "latents"]
            colours = [[20 + 10 * e, 20 + 10 * t, blue] for t in range(length)]
            np.testing.assert_allclose(frames.mean((1, 2)), colours, atol=3)
        actions = stored["actions.cartesian_velocity" if name == "droid_raw" else "actions"][name == "robotwin" :]
        np.testing.assert_array_equal(actions[: length - 1, :2], [[e + 1, t + 0.5] for t in range(length - 1)])
        assert not has_text or cache.episodes["task"][e] == TASKS[e]
        if name.startswith("swm"):
            np.testing.assert_array_equal(stored["rewards"], np.arange(1, length))
