"""Turn the messages that an episode's rows take from a ROS 2 topic into frames or a column."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentmill.core.episode import Allocate, FrameChunk
from latentmill.core.errors import EpisodeError
from latentmill.core.hashing import hash_bytes
from latentmill.core.text import some
from latentmill.sources.damage import explained, unsupported
from latentmill.sources.limits import check_frame_shape
from latentmill.sources.readers.images import Pictures
from latentmill.sources.readers.mcap_topics import Topic
from latentmill.sources.readers.selection import in_chunks

_COMPRESSED, _RAW = "sensor_msgs/msg/CompressedImage", "sensor_msgs/msg/Image"
# The bytes of one pixel, and those among them that are red, green and blue.
_RAW_ENCODINGS = {
    "rgb8": (3, slice(3)),
    "rgba8": (4, slice(3)),
    "bgr8": (3, slice(2, None, -1)),
    "bgra8": (4, slice(2, None, -1)),
    "mono8": (1, slice(1)),
}
_NOT_VALUES = ("header", "layout")


def is_camera(topic: Topic) -> bool:
    """Whether a topic holds colour or grey pictures, and not depth or video."""
    if not (topic.is_ros2 and topic.type in (_COMPRESSED, _RAW)):
        return False
    if topic.type == _RAW:
        return topic.first.encoding in _RAW_ENCODINGS
    is_depth = any(word in topic.first.format for word in ("compressedDepth", "16UC1", "32FC1"))
    return not is_depth and topic.first.data.startswith((b"\xff\xd8", b"\x89PNG"))


@dataclass(frozen=True)
class TopicCamera:
    topic: Topic
    messages: np.ndarray  # the number of each row's message

    def __post_init__(self) -> None:
        if not is_camera(self.topic):
            raise unsupported(
                f"{self.topic.file.uri}: the camera `{self.topic.name}` ({self.topic.type})",
                f"only a CompressedImage of JPEG or PNG and an Image of {', '.join(_RAW_ENCODINGS)} are read",
            )

    @property
    def count(self) -> int:
        return len(self.messages)

    @property
    def digest(self) -> str:
        return hash_bytes(np.asarray(self.topic.hashes)[self.messages])

    def select(
        self, wanted: Sequence[int], *, allow_yuv: bool = False, into: Allocate | None = None
    ) -> Iterator[FrameChunk]:
        messages = (self.topic.message(self.messages[row]) for row in wanted)
        if self.topic.type == _RAW:
            return map(FrameChunk, in_chunks(map(self._pixels, messages)))
        pictures = Pictures(len(wanted), lambda: ((self.topic.file, message.data) for message in messages))
        return pictures.select(range(len(wanted)))

    def _pixels(self, image: Any) -> np.ndarray:
        where, first = f"{self.topic.file.uri}: `{self.topic.name}`", self.topic.first
        if (image.height, image.width, image.encoding) != (first.height, first.width, first.encoding):
            raise EpisodeError(f"{where} changes its size or its encoding. List the episode under `source.exclude`.")
        check_frame_shape((image.height, image.width), where)
        size, colours = _RAW_ENCODINGS[image.encoding]
        with explained(self.topic.file):
            lines = np.frombuffer(image.data, np.uint8).reshape(image.height, image.step)
            return lines[:, : image.width * size].reshape(image.height, image.width, size)[..., colours]


def column_of(topic: Topic, field: str, messages: np.ndarray) -> np.ndarray:
    """The numbers of each message, or of its dotted `field`, in the order of its definition: [rows, numbers]."""
    where = f"{topic.file.uri}: `{topic.name}{'.' if field else ''}{field}`"
    rows, joints = [], set()
    for number in messages:
        message = topic.message(number)
        rows.append(list(_numbers(message, field.split(".") if field else [], where)))
        joints.add(str(getattr(message, "name", None) or getattr(message, "joint_names", None)))
    if len(joints) > 1 or len(set(map(len, rows))) > 1:
        raise EpisodeError(
            f"{where} changes its length, or the order of its joints, from message to message. "
            "Name a topic or a field that does not."
        )
    if not rows[0]:
        raise EpisodeError(f"{where} holds no numbers. Name another topic or field.")
    return np.array(rows)


def _numbers(value: Any, path: list[str], where: str) -> Iterator[Any]:
    fields = getattr(value, "__slots__", [])
    if isinstance(value, list | bytes):
        yield from (number for item in value for number in _numbers(item, path, where))
    elif path:
        if path[0] not in fields:
            raise EpisodeError(f"{where}: there is no field `{path[0]}`. Choose from: {some(fields, 20)}.")
        yield from _numbers(getattr(value, path[0]), path[1:], where)
    elif isinstance(value, int | float):
        yield value
    else:
        yield from (n for name in fields if name not in _NOT_VALUES for n in _numbers(getattr(value, name), [], where))
