"""Turn the messages that an episode's rows take from a ROS 2 topic into frames or a column."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from latentmill.core.episode import Allocate, FrameChunk
from latentmill.core.errors import EpisodeError
from latentmill.core.hashing import hash_bytes
from latentmill.core.messages import some
from latentmill.sources.damage import explained, unsupported
from latentmill.sources.filetypes import images
from latentmill.sources.filetypes.frame_chunks import in_chunks
from latentmill.sources.filetypes.mcap_topics import Topic
from latentmill.sources.filetypes.tables import reordering
from latentmill.sources.limits import check_frame_shape

_COMPRESSED, _RAW = "sensor_msgs/msg/CompressedImage", "sensor_msgs/msg/Image"
# The bytes of one pixel, and those among them that are red, green and blue.
_RAW_ENCODINGS = {
    "rgb8": (3, slice(3)),
    "rgba8": (4, slice(3)),
    "bgr8": (3, slice(2, None, -1)),
    "bgra8": (4, slice(2, None, -1)),
    "mono8": (1, slice(1)),
}
_BAYER = "bayer_(rggb|bggr|gbrg|grbg)"
_NOT_VALUES = ("header", "layout")


def is_camera(topic: Topic) -> bool:
    """Whether a topic holds colour or grey pictures, and not depth or video."""
    if not (topic.is_ros2 and topic.type in (_COMPRESSED, _RAW)):
        return False
    if topic.type == _RAW:
        return topic.first.encoding in _RAW_ENCODINGS or is_raw_bayer(topic)
    is_depth = any(word in topic.first.format for word in ("compressedDepth", "16UC1", "32FC1"))
    return not is_depth and topic.first.data.startswith((b"\xff\xd8", b"\x89PNG"))


def is_raw_bayer(topic: Topic) -> bool:
    return topic.type == _RAW and bool(re.fullmatch(f"{_BAYER}8", topic.first.encoding))


@dataclass(frozen=True)
class TopicCamera:
    topic: Topic
    messages: np.ndarray  # the number of each row's message
    white: int | None = None  # of 16-bit pictures

    def __post_init__(self) -> None:
        if not is_camera(self.topic):
            raise unsupported(
                f"{self.topic.file.uri}: the camera `{self.topic.name}` ({self.topic.type})",
                f"only a CompressedImage of JPEG or PNG and an Image of {', '.join(_RAW_ENCODINGS)} or 8-bit Bayer "
                "are read",
            )

    @property
    def count(self) -> int:
        return len(self.messages)

    @property
    def digest(self) -> str:
        digest = hash_bytes(np.asarray(self.topic.hashes)[self.messages])
        return f"{digest} {self._mosaic}" if self._mosaic else digest

    def select(
        self, wanted: Sequence[int], *, allow_yuv: bool = False, into: Allocate | None = None
    ) -> Iterator[FrameChunk]:
        def messages() -> Iterator[Any]:
            return (self.topic.message(self.messages[row]) for row in wanted)

        if self.topic.type == _RAW:
            chunks: Iterator[FrameChunk] = map(FrameChunk, in_chunks(map(self._pixels, messages())))
        else:
            pictures = images.EncodedPictures(
                len(wanted), lambda: ((self.topic.file, message.data) for message in messages()), white=self.white
            )
            chunks = pictures.select(range(len(wanted)))
        return map(self._in_colour, chunks) if self._mosaic else chunks

    @property
    def is_deep_grey(self) -> bool:
        return self.topic.type == _COMPRESSED and images.is_deep_grey(self.topic.first.data) and not self._mosaic

    @cached_property
    def _mosaic(self) -> str | None:
        """The Bayer pattern, in FFmpeg's name. A compressed picture that has colour was converted by its publisher."""
        first = self.topic.first
        if not (match := re.match(_BAYER, first.encoding if self.topic.type == _RAW else first.format)):
            return None
        if self.topic.type == _COMPRESSED:
            with explained(self.topic.file):
                if images.opened(first.data).mode.startswith("RGB"):
                    return None
        return f"{match[0]}8"

    def _in_colour(self, mosaics: FrameChunk) -> FrameChunk:
        import av

        _, height, width, _ = mosaics.frames.shape
        # FFmpeg needs whole cells of 2 x 2. Reflecting keeps the pattern.
        even = np.pad(mosaics.frames[..., 0], [(0, 0), (0, height % 2), (0, width % 2)], "reflect")
        frames = (av.VideoFrame.from_ndarray(mosaic, format=str(self._mosaic)) for mosaic in even)
        return FrameChunk(np.stack([frame.to_ndarray(format="rgb24")[:height, :width] for frame in frames]))

    def _pixels(self, image: Any) -> np.ndarray:
        where, first = f"{self.topic.file.uri}: `{self.topic.name}`", self.topic.first
        if (image.height, image.width, image.encoding) != (first.height, first.width, first.encoding):
            raise EpisodeError(f"{where} changes its size or its encoding. List the episode under `source.exclude`.")
        check_frame_shape((image.height, image.width), where)
        size, colours = _RAW_ENCODINGS["mono8" if self._mosaic else image.encoding]
        with explained(self.topic.file):
            lines = np.frombuffer(image.data, np.uint8).reshape(image.height, image.step)
            return lines[:, : image.width * size].reshape(image.height, image.width, size)[..., colours]


def joints_of(message: Any) -> list[str]:
    """The names of the joints, if the message has them."""
    names = getattr(message, "name", None) or getattr(message, "joint_names", None)
    return names if isinstance(names, list) else []


def column_of(topic: Topic, field: str, messages: np.ndarray, order: Sequence[str]) -> np.ndarray:
    """The numbers of each message, or of its dotted `field`, in the order of its definition: [rows, numbers].

    Joints are put into `order`, unless the field ends in the name of one.
    """
    where = f"{topic.file.uri}: `{topic.name}{'.' if field else ''}{field}`"
    rows = []
    for number in messages:
        joints = joints_of(message := topic.message(number))
        if joint := next((name for name in (*joints, *order) if field.endswith(f".{name}")), None):
            path, chosen = field.removesuffix(f".{joint}"), [joints.index(joint)] if joint in joints else None
        else:
            path, chosen = field, reordering(joints, order)
        if chosen is None:
            raise EpisodeError(
                f"{where} has a message with the joints {some(joints)}, and others have {some(order)}. Name each joint "
                f"that you need, as in `{topic.name}.position.{(order or joints)[0]}`, or list the episode under "
                "`source.exclude`."
            )
        rows.append(list(_numbers(message, path.split(".") if path else [], where, len(joints), chosen)))
    if len(set(map(len, rows))) > 1:
        raise EpisodeError(f"{where} changes its length from message to message. Name a topic or field that does not.")
    if not rows[0]:
        raise EpisodeError(f"{where} holds no numbers. Name another topic or field.")
    return np.array(rows)


def _numbers(value: Any, path: list[str], where: str, joints: int, chosen: list[int]) -> Iterator[Any]:
    """Of an outermost list with an item for each of the `joints`, only the `chosen` items are read, in that order."""
    fields = getattr(value, "__slots__", [])
    if isinstance(value, list | bytes):
        yield from (number for item in value for number in _numbers(item, path, where, joints, chosen))
    elif path and path[0] not in fields:
        raise EpisodeError(f"{where}: there is no field `{path[0]}`. Choose from: {some(fields, 20)}.")
    elif isinstance(value, int | float):
        yield value
    else:
        for name in path[:1] or [name for name in fields if name not in _NOT_VALUES]:
            part = getattr(value, name)
            # A trajectory's `points` are moments, however many there are.
            if joints and name != "points" and isinstance(part, list | bytes) and len(part) == joints:
                yield from _numbers([part[index] for index in chosen], path[1:], where, 0, [])
            else:
                yield from _numbers(part, path[1:], where, joints, chosen)
