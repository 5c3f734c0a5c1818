"""Caches whose sources differ in their frame rate, or in the order of their channels."""

import json

import numpy as np
import pytest

import latentmill
from latentmill import Mixture, Windows
from support import formats
from support.calls import SUMS, publish
from support.containers import image_message, stamped, write_bag
from support.data import draw, write_folders

JOINTS = ["pan", "lift", "grip"]


def bag(folder, episode, order):
    messages = []
    for row, (frame, action) in enumerate(zip(episode["frames"], episode["state"], strict=True)):
        joints = stamped(100 * row, name=[JOINTS[n] for n in order], position=action[order].tolist())
        messages += [(100 * row, "/joints", "sensor_msgs/msg/JointState", joints)]
        messages += [image_message("/cam/compressed", 100 * row, frame)]
    return publish(write_bag(folder / "run.mcap", messages), folder / "out", actions="/joints.position")


def joined_columns(folder, episode, order):
    columns = {"frames": episode["frames"], **dict(zip(JOINTS, episode["state"].T, strict=True))}
    return publish(write_folders(folder / "in", [columns]), folder / "out", actions=[JOINTS[n] for n in order])


@pytest.mark.parametrize("make", [bag, joined_columns])
def test_channels_in_another_order_are_sorted_by_their_names(tmp_path, make):
    episodes = [draw(5, 0), draw(5, 1)]
    caches = [make(tmp_path / "a", episodes[0], [0, 1, 2]), make(tmp_path / "b", episodes[1], [2, 0, 1])]
    rows = np.stack([episode["state"] for episode in episodes])
    batch = next(Windows(caches, 4, fields="actions").batches(2, [1, 0]))
    np.testing.assert_array_equal(batch["actions"], rows[::-1, :4])
    for options in ({}, {"split": "train", "val_fraction": 0}):  # the published statistics, and measured ones
        stats = Windows(caches, 4, fields="actions", normalize="actions", **options).stats
        np.testing.assert_allclose(stats["actions"]["std"], rows.std((0, 1)))
    with pytest.raises(latentmill.Error, match="`actions` in another order"):
        Mixture([Windows(cache, 4, fields="actions") for cache in caches])
    assert len(Mixture([Windows(caches, 4, fields="actions", episodes=[n]) for n in range(2)])) == 2


def lerobot(folder, fps, names, **source):
    root = formats.lerobot_v2(folder / "in", formats.counting(7), codec=None)
    info = json.loads((root / "meta/info.json").read_text()) | {"fps": fps}
    info["features"]["action"] = {"dtype": "float32", "names": {"motors": names}}
    formats.write_json(root / "meta/info.json", info)
    return publish(root, folder / "out", **source)


def test_lerobot_s_rate_and_names_count(tmp_path):
    slow, fast = lerobot(tmp_path / "a", 10, ["x", "y"]), lerobot(tmp_path / "b", 30, ["y", "x"])
    with pytest.raises(latentmill.Error, match=r"a frame rate of 10, .* one of 30"):
        Windows([slow, fast], 1)
    assert Windows([slow, lerobot(tmp_path / "c", 10, ["y", "x"])], 1)[-1]["actions"].tolist() == [[-5, 5]]


def test_videos_combine_if_their_encoded_frames_are_equally_far_apart(tmp_path):
    def filmed(name, gap, **source):
        formats.write_video(
            tmp_path / name / "a.mp4", formats.numbered(range(6), (32, 48)), times=range(0, 6 * gap, gap)
        )
        return publish(tmp_path / name, tmp_path / f"{name}.out", SUMS, **source)

    slow = filmed("slow", 2)
    with pytest.raises(latentmill.Error, match="A step spans another time"):
        Windows([slow, filmed("fast", 1)], 1)
    assert len(Windows([slow, filmed("fast", 1, frame_stride=2)], 1)) == 5 + 2
