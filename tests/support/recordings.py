"""One recording in each container and encoding, through the libraries' own writers.

A recording is a list of messages. Each is its stamp in milliseconds, its topic, its kind and its fields.
"""

import base64
import json
import sqlite3
from contextlib import closing
from fractions import Fraction
from functools import cache, partial

import av
import numpy as np
import pytest

from support.containers import MILLISECOND, START

ROS_TYPES = {
    "picture": "sensor_msgs/msg/CompressedImage",
    "joints": "sensor_msgs/msg/JointState",
    "video": "foxglove_msgs/msg/CompressedVideo",
    "packet": "ffmpeg_image_transport_msgs/msg/FFMPEGPacket",
}
_DEFINITIONS = {
    "video": "builtin_interfaces/Time timestamp\nuint8[] data\nstring format",
    "packet": "std_msgs/Header header\nstring encoding\nuint8[] data",
}
FOXGLOVE_TYPES = {"picture": "foxglove.CompressedImage", "video": "foxglove.CompressedVideo", "joints": "lab.Joints"}
_OPTIONS = {
    "libx264": {"x264-params": "keyint=4:scenecut=0:bframes=0"},
    "libx265": {"x265-params": "keyint=4:scenecut=0:bframes=0:repeat-headers=1:log-level=none:pools=none"},
    "libvpx-vp9": {"g": "4", "lag-in-frames": "0"},
    "libsvtav1": {"g": "4", "preset": "12", "svtav1-params": "pred-struct=1:lp=1"},
}


def packets_of(frames, encoder="libx264", options=None, **tags):
    """Each packet's frame number and data, in the order of decoding. Every fourth frame is a key frame."""
    codec = av.CodecContext.create(encoder, "w")
    codec.height, codec.width, codec.pix_fmt, codec.time_base = *frames.shape[1:3], "yuv420p", Fraction(1, 10)
    codec.options, codec.thread_count = options or _OPTIONS[encoder], 1
    for name, value in tags.items():
        setattr(codec, name, value)
    packets = []
    for number, pixels in enumerate(frames):
        frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
        frame.pts = number
        packets += codec.encode(frame)
    return [(packet.pts, bytes(packet)) for packet in packets + codec.encode(None)]


def _logged(messages):
    """Each message with its time of logging and its stamp. Cameras arrive late, so only stamps give the right rows."""
    for time, topic, kind, fields in messages:
        stamp = START + time * MILLISECOND
        yield stamp + (0 if kind == "joints" else 150 * MILLISECOND), divmod(stamp, 10**9), topic, kind, fields


@cache
def _typestore(version):
    types = pytest.importorskip("rosbags.typesys")
    store = types.get_typestore(types.Stores.ROS1_NOETIC if version == 1 else types.Stores.ROS2_HUMBLE)
    for kind, text in _DEFINITIONS.items():
        store.register(types.get_types_from_msg(text, ROS_TYPES[kind]))
    return store


def _ros_message(version, stamp, kind, fields):
    types = (store := _typestore(version)).types
    time = types["builtin_interfaces/msg/Time"](*stamp)
    header = types["std_msgs/msg/Header"](*[0][: version == 1], time, "")
    own = {"timestamp": time} if kind == "video" else {"header": header}
    if kind == "joints":
        own |= fields | {"position": np.array(fields["position"]), "velocity": np.zeros(0), "effort": np.zeros(0)}
    else:
        own["data"] = np.frombuffer(fields["data"], np.uint8)
        own["encoding" if kind == "packet" else "format"] = fields["format"]
    serialize = store.serialize_ros1 if version == 1 else store.serialize_cdr
    return bytes(serialize(types[ROS_TYPES[kind]](**own), ROS_TYPES[kind]))


def _write_ros(writer, version, messages):
    connections = {}
    with writer:
        for logged, stamp, topic, kind, fields in _logged(messages):
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, ROS_TYPES[kind], typestore=_typestore(version))
            writer.write(connections[topic], logged, _ros_message(version, stamp, kind, fields))


def ros1_bag(path, messages):
    writer = pytest.importorskip("rosbags.rosbag1").Writer(path := path.with_suffix(".bag"))
    writer.set_compression(writer.CompressionFormat.LZ4)
    _write_ros(writer, 1, messages)
    return path


def sqlite_bag(path, messages, has_definitions=True):
    _write_ros(pytest.importorskip("rosbags.rosbag2").Writer(path, version=8), 2, messages)
    path = path / f"{path.name}.db3"
    if not has_definitions:  # as ROS 2 wrote them up to Humble
        with closing(sqlite3.connect(path)) as database:
            database.executescript("DROP TABLE message_definitions; UPDATE schema SET schema_version = 3")
    return path


def _write_mcap(path, messages, encoding, schema_of, encode):
    channels = {}
    with (path := path.with_suffix(".mcap")).open("wb") as file:
        (writer := pytest.importorskip("mcap.writer").Writer(file)).start()
        for logged, stamp, topic, kind, fields in _logged(messages):
            if topic not in channels:
                channels[topic] = writer.register_channel(topic, encoding, writer.register_schema(*schema_of(kind)))
            writer.add_message(channels[topic], logged, encode(stamp, kind, fields), logged)
        writer.finish()
    return path


def ros_mcap(path, messages, version=2):
    def schema_of(kind):
        text, _ = _typestore(version).generate_msgdef(name := ROS_TYPES[kind], ros_version=version)
        return name.replace("/msg", "") if version == 1 else name, f"ros{version}msg", text.encode()

    return _write_mcap(path, messages, "ros1" if version == 1 else "cdr", schema_of, partial(_ros_message, version))


def json_mcap(path, messages):
    def encode(stamp, kind, fields):
        fields = fields | {"timestamp": {"sec": stamp[0], "nsec": stamp[1]}}
        return json.dumps(fields, default=lambda data: base64.b64encode(data).decode()).encode()

    return _write_mcap(path, messages, "json", lambda kind: (FOXGLOVE_TYPES[kind], "jsonschema", b"{}"), encode)


@cache
def protobuf_class(name, *fields):
    """A message with a timestamp. Each further field is a name and a type, such as `repeated double` or `.lab.Own`."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2

    package, _, own = name.partition(".")
    file = descriptor_pb2.FileDescriptorProto(name=f"{own}.proto", package=package, syntax="proto3")
    file.dependency.append(timestamp_pb2.DESCRIPTOR.name)
    message = file.message_type.add(name=own)
    for number, (field, kind) in enumerate([("timestamp", ".google.protobuf.Timestamp"), *fields], 1):
        *repeated, kind = kind.split()
        type = {"type_name": kind} if kind.startswith(".") else {"type": f"TYPE_{kind.upper()}"}
        message.field.add(name=field, number=number, label="LABEL_REPEATED" if repeated else "LABEL_OPTIONAL", **type)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def protobuf_mcap(path, messages, joints=(("name", "repeated string"), ("position", "repeated double"))):
    with pytest.importorskip("mcap_protobuf.writer").Writer(str(path := path.with_suffix(".mcap"))) as writer:
        for logged, (seconds, nanos), topic, kind, fields in _logged(messages):
            own = joints if kind == "joints" else (("data", "bytes"), ("format", "string"))
            stamp = {"seconds": seconds, "nanos": nanos}
            message = protobuf_class(FOXGLOVE_TYPES[kind], *own)(timestamp=stamp, **fields)
            writer.write_message(topic, message, logged, logged)
    return path


WRITERS = {
    "ROS 1 bag": ros1_bag,
    "SQLite": sqlite_bag,
    "SQLite of Humble": partial(sqlite_bag, has_definitions=False),
    "MCAP of ROS 1": partial(ros_mcap, version=1),
    "MCAP of ROS 2": ros_mcap,
    "MCAP of Protobuf": protobuf_mcap,
    "MCAP of JSON": json_mcap,
}
