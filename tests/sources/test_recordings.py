"""ROS bags, Protobuf, JSON and video topics. test_mcap.py has the rules for rows, which all of them share."""

import io
import shutil
import sqlite3
import tempfile
from contextlib import closing
from struct import pack
from types import SimpleNamespace

import av
import numpy as np
import pytest

import latentmill
from support.calls import NUMBERS, counts, job, publish, run
from support.containers import START
from support.formats import numbered, picture
from support.recordings import (
    FOXGLOVE_TYPES,
    WRITERS,
    json_mcap,
    packets_of,
    protobuf_mcap,
    ros1_bag,
    ros_mcap,
    sqlite_bag,
)

FRAMES, ROWS = numbered(range(12), (64, 96)), list(range(12))
ACTIONS = {"actions": "/joints.position"}
B_FRAMES = {"x264-params": "keyint=6:scenecut=0:bframes=2:b-adapt=0:open-gop=1"}


def pictures(rows=ROWS, topic="/wrist/image_raw/compressed"):
    return [(100 * n, topic, "picture", {"format": "png", "data": picture(FRAMES[n], "PNG")}) for n in rows]


def video(packets, format="h264", kind="video", topic="/wrist/image_raw/ffmpeg"):
    return [(100 * n, topic, kind, {"format": format, "data": data}) for n, data in packets]


def joints():
    """Row n has the positions n and -n. The joints swap places from one message to the next."""
    states = ({"name": ["pan", "lift"][:: (-1) ** n], "position": [n / 1, -n / 1][:: (-1) ** n]} for n in ROWS)
    return [(100 * n, "/joints", "joints", state) for n, state in enumerate(states)]


def assert_rows(found, rows):
    assert found.numbers == {"run": rows}, found.said
    assert found.episodes["run"]["actions"].tolist() == [[n, -n] for n in rows]


def decoded_by_pyav(packets, format="h264"):
    with av.open(io.BytesIO(b"".join(data for _, data in packets)), format=format) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode()])


@pytest.mark.parametrize("name", WRITERS)
def test_every_container_and_encoding_follows_the_same_rules(tmp_path, read, name):
    WRITERS[name](tmp_path / "run", pictures() + joints())
    assert_rows(found := read(tmp_path, **ACTIONS), ROWS)
    np.testing.assert_array_equal(found.episodes["run"]["frames"], FRAMES)
    assert_rows(read(tmp_path, actions="/joints", fps=5), ROWS[::2])  # the stamp is not among the values
    assert read(tmp_path).unread.keys() == {"actions", "/joints"}
    assert "has a gap of 0.100 s" in read(tmp_path, max_gap=0.05).failed["run"]


@pytest.mark.parametrize("name", [name for name in WRITERS if "Humble" not in name])
def test_a_video_topic_equals_pyavs_decoding(tmp_path, read, name):
    WRITERS[name](tmp_path / "run", video(packets := packets_of(FRAMES)) + joints())
    assert_rows(found := read(tmp_path, cameras="wrist", **ACTIONS), ROWS)
    np.testing.assert_array_equal(found.episodes["run"]["frames"], decoded_by_pyav(packets))
    assert not found.unread


@pytest.mark.parametrize(
    ("encoder", "format", "kind"),
    [
        ("libx264", "h264;yuv420p;bgr8;rgb8", "packet"),
        ("libx264", "h264", "picture"),
        ("libx265", "hevc_nvenc", "packet"),
        ("libvpx-vp9", "vp9", "video"),
        ("libsvtav1", "av1", "video"),
    ],
)
def test_a_recording_that_starts_between_key_frames_loses_only_those_packets(tmp_path, read, encoder, format, kind):
    packets = packets_of(FRAMES, encoder)
    for start, rows in ((0, ROWS), (1, ROWS[4:]), (4, ROWS[4:])):
        ros_mcap(tmp_path / "run", video(packets[start:], format, kind) + joints())
        assert_rows(found := read(tmp_path, **ACTIONS), rows)
        assert list(found.unread) == ["first packets of /wrist/image_raw/ffmpeg"] * (start == 1)
    ros_mcap(tmp_path / "run", video(packets[1:4], format, kind))
    assert "has no key frame that decodes" in read(tmp_path).failed["run"]


@pytest.mark.parametrize(("encoder", "format"), [("libx264", "h264"), ("libx265", "h265")])
def test_settings_in_messages_of_their_own_are_no_frames(tmp_path, read, encoder, format):
    packets = []
    for n, data in packets_of(FRAMES, encoder):
        last_unit = data.rindex(b"\0\0\1")
        packets += [(n, data[:last_unit]), (n, data[last_unit:])] if n % 4 == 0 else [(n, data)]
    ros_mcap(tmp_path / "run", video(packets, format) + joints())
    assert_rows(read(tmp_path, **ACTIONS), ROWS)
    ros_mcap(tmp_path / "run", video(packets[:1] + packets[3:], format) + joints())
    assert_rows(read(tmp_path, **ACTIONS), ROWS[4:])


def test_b_frames_belong_to_the_stamps_of_their_own_messages(tmp_path, read):
    packets = packets_of(FRAMES, options=B_FRAMES)
    order = [n for n, _ in packets]
    assert order.index(6) < order.index(5)
    ros_mcap(tmp_path / "run", video(packets) + joints())
    assert_rows(read(tmp_path, **ACTIONS), ROWS)
    ros_mcap(tmp_path / "run", video(packets[1:]) + joints())
    assert_rows(read(tmp_path, **ACTIONS), ROWS[6:])
    ros_mcap(tmp_path / "run", video(enumerate(data for _, data in packets)))
    assert "in another order than that of their stamps" in read(tmp_path).failed["run"]


@pytest.mark.parametrize(("encoder", "format"), [("libx264", "h264"), ("libx265", "h265")])
@pytest.mark.parametrize("harm", ["cut", "lost"])
def test_a_cut_or_lost_packet_fails_its_episode(tmp_path, read, encoder, format, harm):
    packets = packets_of(np.random.default_rng(0).integers(0, 255, FRAMES.shape, np.uint8), encoder)
    packets[5:6] = [(5, packets[5][1][:8])] if harm == "cut" else []
    ros_mcap(tmp_path / "run", video(packets, format))
    assert "does not decode" in read(tmp_path).failed["run"]


@pytest.mark.parametrize(
    "settings", ["bframes=0:cabac=0:8x8dct=0", "bframes=3:b-adapt=0", "bframes=0:slices=3", "intra-refresh=1:keyint=8"]
)
def test_a_long_h264_stream_is_whole_until_it_loses_a_reference_frame(tmp_path, read, settings):
    packets = packets_of(numbered(range(40), (64, 96)), options={"x264-params": f"scenecut=0:{settings}"})
    ros_mcap(tmp_path / "run", video(packets))
    assert read(tmp_path).numbers == {"run": list(range(40))}
    ros_mcap(tmp_path / "run", video(packets[:17] + packets[18:]))
    assert "message 17 does not decode" in read(tmp_path).failed["run"]


def test_colours_follow_the_tags_of_the_stream(tmp_path, read):
    frames, seen = np.full((2, 64, 96, 3), (200, 60, 30), np.uint8), set()
    for tags in ({}, {"colorspace": 1}, {"colorspace": 1, "color_range": 2}):
        protobuf_mcap(tmp_path / "run", video(packets := packets_of(frames, **tags)))
        np.testing.assert_array_equal(got := read(tmp_path).episodes["run"]["frames"], decoded_by_pyav(packets))
        seen.add(got.tobytes())
    assert len(seen) == 3


def test_a_published_video_topic_has_its_frames_beside_their_actions(tmp_path, out):
    bag = ros1_bag(tmp_path / "run", video(packets_of(FRAMES)[1:]) + joints())
    stored = publish(bag, out, NUMBERS, fps=20, **ACTIONS)[0]
    assert stored["latents"][:, 0].tolist() == stored["actions"][:, 0].tolist() == sorted(ROWS[4:] * 2)[:-1]


def test_a_video_beside_pictures_is_named_and_read_only_if_the_job_asks(tmp_path, out, read):
    (source := tmp_path / "bags").mkdir()
    messages = pictures(ROWS[::2]) + video(packets_of(FRAMES)) + joints()
    ros_mcap(source / "run", messages)
    assert_rows(found := read(source, **ACTIONS), ROWS[::2])
    assert "Name it in `source.cameras`" in found.unread["/wrist/image_raw/ffmpeg"]
    assert_rows(read(source, cameras="wrist", **ACTIONS), ROWS[::2])
    assert_rows(read(source, cameras="/wrist/image_raw/ffmpeg", **ACTIONS), ROWS)


def test_only_a_changed_video_is_encoded_again(tmp_path, out):
    (source := tmp_path / "bags").mkdir()
    for name, frames in (("a", FRAMES), ("b", FRAMES[::-1])):
        ros_mcap(source / name, video(packets_of(frames)))
    run(spec := job(source, out, NUMBERS, actions="none"))
    ros_mcap(source / "a", video(packets_of(FRAMES)) + joints())
    ros_mcap(source / "b", video(packets_of(np.roll(FRAMES, 1, 0))))
    assert counts(report := run(spec)) == (1, 1, 0, 0)
    assert latentmill.open(report.uri)[1]["latents"][:, 0].tolist() == [11, *ROWS[:-1]]


def test_protobuf_fields_that_are_zero_keep_their_places(tmp_path, read):
    fields = ("x", "double"), ("closed", "bool"), ("next", ".lab.Joints"), ("y", "sint32")
    states = [(0, "/arm", "joints", {"y": -2}), (100, "/arm", "joints", {"x": 0.5, "closed": True})]
    protobuf_mcap(tmp_path / "run", pictures([0, 1]) + states, fields)
    assert read(tmp_path, actions="/arm").episodes["run"]["actions"].tolist() == [[0, 0, -2], [0.5, 1, 0]]


def test_json_keys_are_matched_by_name(tmp_path, read):
    def actions(*states):
        json_mcap(tmp_path / "run", pictures([0, 1]) + [(100 * n, "/arm", "joints", s) for n, s in enumerate(states)])
        return read(tmp_path, actions="/arm")

    assert actions({"x": 1, "y": 2}, {"y": 4, "x": 3}).episodes["run"]["actions"].tolist() == [[1, 2], [3, 4]]
    assert "changes its fields" in actions({"x": 1, "y": 2}, {"x": 3, "z": 4}).failed["run"]


def test_a_type_that_an_old_bag_does_not_define_is_named(tmp_path, read):
    sqlite_bag(tmp_path / "run", pictures() + video([(0, b"")], topic="/own"), has_definitions=False)
    assert "/own" in read(tmp_path).unread
    assert "which the bag does not define" in read(tmp_path, actions="/own").failed["run"]


@pytest.mark.parametrize(("write", "said"), [(ros1_bag, "`rosbag reindex`"), (sqlite_bag, "Copy it again")])
def test_a_truncated_bag_fails_with_the_fix(tmp_path, read, write, said):
    data = (path := write(tmp_path / "run", pictures() + joints())).read_bytes()
    for size in (len(data) // 2, len(data) - 10):
        path.write_bytes(data[:size])
        assert f"{path} is truncated" in (reason := read(tmp_path).failed["run"])
        assert said in reason


def test_a_bag_whose_recorder_was_killed_fails_with_the_fix(tmp_path, read):
    data = (path := ros1_bag(tmp_path / "one", pictures())).read_bytes()
    at = data.index(b"index_pos=") + 10
    path.write_bytes(data[:at] + bytes(8) + data[at + 8 :])
    sqlite_bag(tmp_path / "two", pictures()).with_suffix(".db3-wal").write_bytes(b"the last messages")
    failed = read(tmp_path).failed
    assert "`rosbag reindex`" in failed["one"]
    assert "was not closed" in failed["two"]


@pytest.mark.slow
def test_bags_in_a_bucket_are_read_and_leave_no_copy(tmp_path, read, moto, monkeypatch):
    (source := tmp_path / "bags").mkdir()
    ros1_bag(source / "one", pictures() + joints())
    sqlite_bag(source / "two", pictures() + joints())
    uri = moto.upload(source, moto.new_prefix(monkeypatch))
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert read(uri, **ACTIONS).numbers == {"one": ROWS, "two": ROWS}
    assert not list(scratch.iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    assert "Set TMPDIR to a larger disk" in read(uri, **ACTIONS).refusal


def test_a_definition_in_idl_is_read(tmp_path, read):
    text = "module lab { module msg { struct Grip { double width; sequence<int32> forces; }; }; };"
    path = sqlite_bag(tmp_path / "run", pictures([0]))
    with closing(sqlite3.connect(path)) as database, database:
        definition = f"{'=' * 80}\nIDL: lab/msg/Grip\n{text}\n"
        database.execute("INSERT INTO message_definitions VALUES (9, 'lab/msg/Grip', 'ros2idl', ?, '')", [definition])
        database.execute("INSERT INTO topics VALUES (9, '/grip', 'lab/msg/Grip', 'cdr', '', '')")
        database.execute("INSERT INTO messages VALUES (9, 9, ?, ?)", [START, b"\0\1\0\0" + pack("<dIi", 0.5, 1, -3)])
    assert read(tmp_path, actions="/grip").episodes["run"]["actions"].tolist() == [[0.5, -3]]


def test_foxgloves_joint_states_are_matched_by_name(tmp_path, read, monkeypatch):
    monkeypatch.setitem(FOXGLOVE_TYPES, "joints", "foxglove.JointStates")
    states = [
        (time, topic, kind, {"joints": [{"name": n, "position": p} for n, p in zip(*state.values(), strict=True)]})
        for time, topic, kind, state in joints()
    ]
    json_mcap(tmp_path / "run", pictures() + states)
    assert_rows(read(tmp_path, actions="/joints.joints.position"), ROWS)


def test_bags_beside_their_conversions_are_not_the_source(tmp_path, read):
    ros1_bag(tmp_path / "run", pictures([0]))
    ros_mcap(tmp_path / "run", pictures([1]))
    assert read(tmp_path).numbers == {"run": [1]}
    assert read(tmp_path, format="rosbag").numbers == {"run": [0]}
