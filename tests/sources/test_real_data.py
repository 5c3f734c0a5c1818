"""Datasets that other people published, flaws included, against what pyarrow, json and zarr read."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr

import latentmill
from support.calls import LENIENT, SUMS, assert_statistics, command, job, joined, publish, run
from support.data import sums_of

pytestmark = pytest.mark.supervised


def test_a_partial_lerobot_set_publishes_what_is_there(real, out):
    source = real / "lerobot_v21_g1_partial"
    with pytest.raises(latentmill.Error, match=r"98 of 100 episodes failed.*episode_000000\.parquet"):
        run(job(source, out))
    cache = publish(source, out, checks={"max_failed": 98})
    assert [failure["episode"] for failure in cache.failures] == [str(n) for n in range(100) if n not in (29, 30)]
    for number, length in ((29, 221), (30, 277)):
        table, stored = pq.read_table(source / f"data/chunk-000/episode_{number:06d}.parquet"), cache[str(number)]
        assert len(stored["latents"]) == len(table) == length
        np.testing.assert_array_equal(stored["actions"], np.array(table["action"].to_pylist(), "f4"), strict=True)
        np.testing.assert_array_equal(stored["index"], table["index"])
    assert set(cache.episodes["task"]) == {"Pick up the yellow bottle on the table."}


def test_a_lerobot_set_with_no_video_says_so(real, out):
    with pytest.raises(
        latentmill.Error, match=r"no episodes.*299 frames.*missing.*observation.image/chunk-000/file-000.mp4"
    ):
        run(job(real / "lerobot_v30_no_video", out, checks=LENIENT))


def test_three_cameras_need_their_rows_per_frame(real, out):
    source = real / "droid_mp4_3cam"
    with pytest.raises(latentmill.Error, match=r"97 rows for 33 frames.*set `source.rows_per_frame: 3`"):
        run(job(source, out))
    keys = ["action.cartesian_position", "action.gripper_position"]
    named = {"side_file": "../../annotation/val/{id}.json", "actions": keys}
    found, told = publish(source, out, rows_per_frame=3), publish(source / "videos/val", out, rows_per_frame=3, **named)
    assert (told.episode_ids, told.cameras) == (["199", "1799"], ["0", "1", "2"])
    for index, (name, frames) in enumerate((("199", 33), ("1799", 41))):
        notes, stored = json.loads((source / f"annotation/val/{name}.json").read_text()), told[name]
        assert [len(stored[f"latents.{camera}"]) for camera in "012"] == [frames] * 3
        np.testing.assert_array_equal(stored["actions"], np.column_stack([notes[key] for key in keys]))
        np.testing.assert_array_equal(found[index]["actions.joint_velocity"], notes["action.joint_velocity"])
        poses = stored["observation.state.cartesian_position"][stored["steps"]]
        np.testing.assert_array_equal(poses, stored["states"][:, :6])
    assert told.episodes["task"][0] == "Move the green towel to the right of the lid"


def test_rlds_without_tensorflow(real, out):
    report = run(job(real / "rlds_bridge_debug", out))
    cache = latentmill.open(report.uri)
    assert any("the split `val`, which has no shard here" in warning for warning in report.warnings)
    assert (cache.episodes["length"].tolist(), len(cache.cameras)) == ([10] * 25, 4)
    assert not joined(cache, "latents.image_3").any()
    assert joined(cache, "is_first").tolist() == ([True] + [False] * 9) * 25
    # Protobuf stores floats as they are, so each episode's actions can be found in the file with no parser.
    data = next((real / "rlds_bridge_debug").rglob("*.tfrecord*")).read_bytes()
    places = [data.index(episode["actions"].tobytes()) for episode in cache]
    assert places == sorted(set(places))
    assert all(b"steps/action" in data[place - 32 : place] for place in places)
    assert cache[0]["actions"].shape == (10, 7)


def test_a_zarr_buffer_of_floats_with_rows_past_its_shape(real, out):
    cache, group = publish(real / "zarr_pusht_3ep", out), zarr.open_group(real / "zarr_pusht_3ep/pusht.zarr", mode="r")
    assert (cache.episode_ids, cache.episodes["length"].tolist()) == (
        ["pusht/0", "pusht/1", "pusht/2"],
        [161, 118, 141],
    )
    np.testing.assert_array_equal(joined(cache, "latents"), sums_of(group["data/img"][:].astype(np.uint8)))
    np.testing.assert_array_equal(joined(cache, "actions"), group["data/action"][:], strict=True)
    assert_statistics(cache.stats["keypoint"], group["data/keypoint"][:])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lerobot_v21_g1_partial", ["lerobot", "98 episodes would fail", "cam_high  480 x 640", "221 to 277"]),
        ("lerobot_v30_no_video", ["3 episodes would fail", "file-000.mp4"]),
        ("droid_mp4_3cam", ["camera_folders", "33 to 41", "  rows_per_frame: 3"]),
        ("rlds_bridge_debug", ["rlds", "image_3: blank in every sampled frame", "actions  float32 (7,)"]),
        ("zarr_pusht_3ep", ["zarr", "assumed leaving", "img  96 x 96"]),
    ],
)
def test_inspect_tells_what_would_be_read(real, name, expected):
    result = command("inspect", real / name)
    assert result.exit_code == 0
    assert [text for text in expected if text not in result.stdout] == []


def test_the_job_file_that_inspect_offers_runs(real, tmp_path):
    (tmp_path / "job.yaml").write_text(json.loads(command("inspect", real / "droid_mp4_3cam", "--json").stdout)["job"])
    assert run(tmp_path / "job.yaml", overrides={"datasets.droid_mp4_3cam": SUMS}).encoded == 2


def test_inspect_says_what_it_found_and_looked_for(tmp_path):
    (tmp_path / "episode.xyz").write_text("unknown")
    result = command("inspect", tmp_path)
    assert result.exit_code == 1
    assert all(text in result.stderr for text in ("Found: episode.xyz", "LeRobot", "Zarr", "RLDS", "ALOHA"))


@pytest.mark.parametrize(
    "name", ["lerobot_v21_g1_partial", "lerobot_v30_no_video", "droid_mp4_3cam", "rlds_bridge_debug", "zarr_pusht_3ep"]
)
def test_nothing_is_wrongly_called_unread(real, name):
    found = json.loads(command("inspect", real / name, "--json").stdout)
    assert (found["unread"], [text for text in found["doubts"] if "Not read" in text]) == ({}, [])


@pytest.mark.parametrize(
    ("name", "file"), [("droid_raw", "trajectory.h5"), ("swm_video", "action.npz"), ("dino_wm_pusht", "actions.pth")]
)
def test_videos_whose_actions_cannot_be_matched_are_refused(real, read, name, file):
    assert f"{file} seems to hold actions" in read(real / name, format="videos").refusal
