import re

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from support.calls import NUMBERS, publish
from support.containers import array_message, bag_messages, image_message, stamped, write_bag
from support.data import flip_bit
from support.formats import counting, numbered, picture

pytest.importorskip("mcap_ros2")

FRAMES = numbered(range(40), (8, 96))


def camera(times, topic="/cam/compressed", delays=None):
    delays = delays or [5] * len(times)
    return [image_message(topic, time, FRAMES[n], delays[n], "PNG") for n, time in enumerate(times)]


def commands(times):
    return [array_message("/command", time, [time]) for time in times]


def joints(time, names, position):
    return time, "/joints", "sensor_msgs/msg/JointState", stamped(time, name=names, position=position, velocity=[5.0])


@given(
    frames=st.lists(st.integers(1, 300), min_size=1, max_size=12, unique=True).map(sorted),
    actions=st.lists(st.integers(1, 300), max_size=12, unique=True).map(sorted),
    delays=st.lists(st.integers(0, 200), min_size=12, max_size=12),
    fps=st.sampled_from([None, 20, 125]),
)
def test_each_row_takes_the_latest_message_as_pandas_does(tmp_path, read, frames, actions, delays, fps):
    write_bag(tmp_path / "a.mcap", camera(frames, delays=delays) + commands([0, *actions]), chunk_size=500)
    found = read(tmp_path, actions="command", fps=fps)
    rows = pd.DataFrame({"time": range(frames[0], frames[-1] + 1, 1000 // fps) if fps else frames})
    rows = pd.merge_asof(rows, pd.DataFrame({"time": frames, "frame": range(len(frames))}), on="time")
    rows = pd.merge_asof(rows, pd.DataFrame({"time": [0, *actions], "action": [0, *actions]}), on="time")
    assert found.numbers == {"a": rows["frame"].tolist()}
    assert found.episodes["a"]["actions"][:, 0].tolist() == rows["action"].tolist()


def test_fps_sets_the_rows_of_the_published_dataset(tmp_path, out):
    bag = write_bag(tmp_path / "a.mcap", camera(range(0, 500, 100)) + commands(range(0, 500, 10)))
    stored = publish(bag, out, NUMBERS, actions="/command", fps=15, columns="/command.data")[0]
    assert stored["latents"][:, 0].tolist() == [0, 0, 1, 2, 2, 3, 4]
    assert stored["actions"][:, 0].tolist() == [0, 60, 130, 200, 260, 330, 400]
    assert stored["steps"].tolist() == list(range(7))
    np.testing.assert_array_equal(stored["/command.data"], stored["actions"])


def test_the_first_camera_of_the_job_sets_the_rows(tmp_path, out):
    bag = write_bag(tmp_path / "a.mcap", camera([0, 100], "/a/compressed") + camera([0, 50, 100], "/b/compressed"))
    stored = publish(bag, out, NUMBERS, cameras=["b", "/a/compressed"])[0]
    assert stored["latents.b"][:, 0].tolist() == [0, 1, 2]
    assert stored["latents./a/compressed"][:, 0].tolist() == [0, 0, 1]


STEADY = range(0, 2000, 100)


@pytest.mark.parametrize("fps", [None, 1])
@pytest.mark.parametrize(
    ("frames", "actions", "said"),
    [
        ([0, 100, 900, 1000], STEADY, "`/cam/compressed` has a gap of 0.800 s, from 0.100 s"),
        (STEADY, [0, 200, 850, *STEADY[9:]], "`/command` has a gap of 0.650 s, from 0.200 s"),
        (STEADY[:11], [0, 300], "`/command` has a gap of 0.700 s"),
    ],
)
def test_a_gap_fails_the_episode_by_name(tmp_path, read, frames, actions, said, fps):
    write_bag(tmp_path / "a.mcap", camera(frames) + commands(actions))
    assert f"a.mcap: {said}" in read(tmp_path, actions="/command", fps=fps).failed["a"]
    assert list(read(tmp_path, actions="/command", fps=fps, max_gap="0.8s").episodes) == ["a"]


def test_frames_before_the_first_action_are_left_out_and_reported(tmp_path, read):
    write_bag(tmp_path / "a.mcap", camera([0, 100, 200, 300]) + commands([150, 250]))
    write_bag(tmp_path / "b.mcap", camera([0, 100]) + commands([150]))
    found = read(tmp_path, actions="/command")
    assert found.numbers == {"a": [2, 3]}
    assert list(found.unread) == ["first frames of /cam/compressed"]
    assert "`/command` begins after `/cam/compressed` has ended" in found.failed["b"]


def test_stamps_on_another_clock_are_refused(tmp_path, read):
    write_bag(tmp_path / "a.mcap", camera(STEADY, delays=[3000] * 20) + commands(range(0, 5000, 100)))
    assert "different clocks" in read(tmp_path, actions="/command").failed["a"]


def test_a_stamp_of_zero_is_no_time(tmp_path, read):
    unset = [(time, topic, kind, fields | {"header": {}}) for time, topic, kind, fields in camera([0, 100])]
    write_bag(tmp_path / "a.mcap", unset + commands([0, 103]))
    assert read(tmp_path, actions="/command").episodes["a"]["actions"].tolist() == [[0], [103]]


def test_topics_and_fields_join_into_actions(tmp_path, read):
    twist = 0, "/twist", "geometry_msgs/msg/Twist", {"linear": {"x": 1.0, "z": 3.0}, "angular": {"y": 8.0}}
    task = 0, "/lab/instruction", "std_msgs/msg/String", {"data": "wipe the table"}
    write_bag(tmp_path / "a.mcap", [*camera([0]), twist, task, joints(0, ["a", "b"], [0.5, 0.25])])
    episode = read(tmp_path, actions=["/twist", "/joints.position", "/twist.angular.y"], columns="joints").episodes["a"]
    assert episode["actions"].tolist() == [[1, 0, 3, 0, 8, 0, 0.5, 0.25, 8]]
    assert episode["joints"].tolist() == [[0.5, 0.25, 5]]
    assert episode["task text"] == "wipe the table"
    assert read(tmp_path).unread.keys() == {"actions", "/twist", "/joints"}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"actions": "/comand"}, "has no topic `/comand`. Choose from: /cam/compressed, /command, /joints"),
        ({"actions": "/joints.angle"}, "no field `angle`. Choose from: header, name, position"),
        ({"actions": "/joints.position"}, "a message with the joints b, c, and others have a, b"),
        ({"actions": "/command.layout.data_offset.x"}, "no field `x`"),
        ({"cameras": "/command"}, r"the camera `/command` \(std_msgs/msg/Float64MultiArray\) is not supported"),
    ],
)
def test_a_wrong_key_says_what_there_is(tmp_path, read, keys, said):
    swapped = [joints(0, ["a", "b"], [1.0, 2.0]), joints(100, ["b", "c"], [2.0, 1.0])]
    write_bag(tmp_path / "a.mcap", camera([0, 100]) + commands([0, 100]) + swapped)
    assert re.search(said, read(tmp_path, **keys).failed["a"])


@pytest.mark.parametrize(
    ("encoding", "order"), [("rgb8", [0, 1, 2]), ("bgr8", [2, 1, 0]), ("bgra8", [2, 1, 0, 0]), ("mono8", [1])]
)
def test_raw_images_are_rgb_and_depth_is_no_camera(tmp_path, read, encoding, order):
    def raw(topic, encoding, pixels):
        lines = np.pad(pixels.reshape(6, -1), [(0, 0), (0, 2)])
        fields = stamped(0, height=6, width=5, encoding=encoding, step=lines.shape[1], data=lines.tobytes())
        return 0, topic, "sensor_msgs/msg/Image", fields

    rgb = np.random.default_rng(0).integers(0, 255, (6, 5, 3), np.uint8)
    write_bag(tmp_path / "a.mcap", [raw("/cam", encoding, rgb[..., order]), raw("/a_depth", "16UC1", rgb[..., :2])])
    found = read(tmp_path)
    np.testing.assert_array_equal(found.episodes["a"]["frames"], [rgb[..., [1] * 3] if encoding == "mono8" else rgb])
    assert "/a_depth" in found.unread


@given(st.lists(st.permutations("abc"), min_size=3, max_size=3))
def test_joints_get_the_order_of_most_bags(tmp_path, read, orders):
    def bag(name, *orders):
        states = [joints(100 * n, list(own), [float("abc".index(j)) for j in own]) for n, own in enumerate(orders)]
        write_bag(tmp_path / f"{name}.mcap", camera([0, 100]) + states)

    bag("0", *orders[:2])
    bag("1", "cab", orders[2])
    bag("2", "cab", "cab")
    for keys, row in (("/joints", [2, 0, 1, 5]), (["/joints.position.b", "/joints.position.a"], [1, 0])):
        assert [own["actions"].tolist() for own in read(tmp_path, actions=keys).episodes.values()] == [[row, row]] * 3


def test_a_trajectory_keeps_its_points_in_order_and_the_metadata_names_the_joints(tmp_path, out):
    for name, step in (("a", 1), ("b", -1)):
        fields = {
            "joint_names": ["pan", "lift"][::step],
            "points": [{"positions": [n, -n][::step]} for n in (1.0, 2.0)],
        }
        write_bag(tmp_path / f"bags/{name}.mcap", [*camera([0]), (0, "/arm", "lab/msg/JointTrajectory", fields)])
    cache = publish(tmp_path / "bags", out, NUMBERS, actions="/arm")
    assert [episode["actions"].tolist() for episode in cache] == [[[1, -1, 2, -2]]] * 2
    assert list(map(list, cache.episodes["/arm.joints"])) == [["pan", "lift"]] * 2


def test_a_bag_of_another_robot_fails(tmp_path, read):
    for name, names in (("a", ["pan", "lift"]), ("b", ["left", "right"])):
        write_bag(tmp_path / f"{name}.mcap", [*camera([0]), joints(0, names, [1.0, 2.0])])
    assert "the joints left, right, and others have pan, lift" in read(tmp_path, actions="/joints").failed["b"]
    assert list(read(tmp_path, actions="/joints", exclude="a").episodes) == ["b"]


@pytest.mark.parametrize("fps", [None, 10])
def test_frames_with_one_stamp_keep_their_rows_and_actions(tmp_path, read, fps):
    stuck = camera([0, 100, 100, 100, 400, 400], delays=[5, 5, 105, 205, 5, 105])
    write_bag(tmp_path / "a.mcap", stuck + commands(range(0, 600, 50)))
    found = read(tmp_path, actions="/command", fps=fps)
    assert found.numbers == {"a": list(range(6))}
    assert found.episodes["a"]["actions"][:, 0].tolist() == list(range(0, 600, 100))


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
@pytest.mark.parametrize("kind", ["raw", "mosaic", "converted"])
def test_bayer_cameras_get_their_colours(tmp_path, read, pattern, kind):
    colour = {"r": 200, "g": 90, "b": 20}
    mosaic = np.tile(np.array([colour[letter] for letter in pattern], np.uint8).reshape(2, 2), (4, 5))[:7, :9]
    rgb = np.full((7, 9, 3), list(colour.values()), np.uint8)
    if kind == "raw":
        fields = stamped(0, height=7, width=9, encoding=f"bayer_{pattern}8", step=9, data=mosaic.tobytes())
    else:
        data = picture(mosaic if kind == "mosaic" else rgb, "PNG")
        fields = stamped(0, format=f"bayer_{pattern}8; png compressed ", data=data)
    message = 0, "/raw", "sensor_msgs/msg/" + ("Image" if kind == "raw" else "CompressedImage"), fields
    write_bag(tmp_path / "a.mcap", [message])
    np.testing.assert_array_equal(read(tmp_path).episodes["a"]["frames"], [rgb])
    write_bag(tmp_path / "a.mcap", [message, *camera([0])])
    assert ("/raw" in read(tmp_path).unread) == (kind == "raw")


def test_a_rosbag2_folder_is_one_episode(tmp_path, read):
    messages = sorted(bag_messages(counting(11)[0]), key=lambda message: message[0])
    names = [f"run_{part}.mcap" for part in range(11)]
    for part, name in enumerate(names):
        write_bag(tmp_path / "run" / name, messages[7 * part : 7 * part + 7])
    info = {"relative_file_paths": names, "custom_data": {"task": "stack"}}
    (tmp_path / "run/metadata.yaml").write_text(yaml.safe_dump({"rosbag2_bagfile_information": info}))
    write_bag(tmp_path / "other/a.mcap", camera([0]))
    (tmp_path / "other/metadata.yaml").write_text("lab: ours")
    found = read(tmp_path)
    assert found.numbers == {"other/a": [0], "run": list(range(11))}
    assert found.episodes["run"]["task text"] == "stack"
    (tmp_path / "run/run_10.mcap").unlink()
    assert "lacks run_10.mcap" in read(tmp_path).failed["run"]


@pytest.mark.parametrize("compression", ["NONE", "LZ4", "ZSTD"])
def test_a_damaged_chunk_fails_its_checksum(tmp_path, read, compression):
    from mcap.writer import CompressionType

    bag = write_bag(tmp_path / "a.mcap", camera(STEADY), compression=CompressionType[compression])
    assert read(tmp_path).numbers == {"a": list(range(20))}
    flip_bit(bag, 700)
    assert "a.mcap is truncated or damaged" in read(tmp_path).failed["a"]


def test_a_topic_in_another_encoding_is_named(tmp_path, read):
    from mcap.writer import IndexType, Writer

    with (tmp_path / "a.mcap").open("wb") as file:
        writer = Writer(file, use_chunking=False, index_types=IndexType.NONE)
        writer.start()
        writer.add_message(writer.register_channel("/cam", "cbor", 0), 1, b"{}", 1)
        writer.finish()
    assert "/cam (no schema in cbor)" in read(tmp_path).failed["a"]
    assert "`/cam` is not supported: it is cbor" in read(tmp_path, cameras="/cam").failed["a"]


def test_an_action_topic_in_another_encoding_fails_its_episode(tmp_path, read):
    with (tmp_path / "run.mcap").open("wb") as file:
        (writer := pytest.importorskip("mcap.writer").Writer(file)).start()
        channel = writer.register_channel("/command", "cbor", writer.register_schema("Command", "cddl", b"{}"))
        writer.add_message(channel, log_time=1, publish_time=1, data=b"[1, 2]")
        writer.finish()
    assert list(read(tmp_path, actions=["/command"]).failed) == ["run"]
