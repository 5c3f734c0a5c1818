"""A camera whose messages each hold a picture."""

import base64
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentmill.core.episode import Allocate, FrameChunk
from latentmill.core.errors import EpisodeError
from latentmill.core.hashing import hash_bytes
from latentmill.sources.damage import explained, unsupported
from latentmill.sources.filetypes import images
from latentmill.sources.filetypes.frame_chunks import in_chunks
from latentmill.sources.formats.recordings.message_decoders import Fields
from latentmill.sources.formats.recordings.topics import ENCODED_PICTURES, RAW_PICTURES, Topic
from latentmill.sources.limits import check_frame_shape

# The bytes of one pixel, and those among them that are red, green and blue.
_RAW_ENCODINGS = {
    "rgb8": (3, slice(3)),
    "rgba8": (4, slice(3)),
    "bgr8": (3, slice(2, None, -1)),
    "bgra8": (4, slice(2, None, -1)),
    "mono8": (1, slice(1)),
}
_BAYER = "bayer_(rggb|bggr|gbrg|grbg)"


def has_pictures(topic: Topic) -> bool:
    """Whether a topic holds colour or grey pictures, and not depth or video."""
    if topic.kind not in (*RAW_PICTURES, *ENCODED_PICTURES) or not topic.is_readable:
        return False
    if topic.kind in RAW_PICTURES:
        has_fields = {"height", "width", "encoding", "step", "data"} <= topic.first.keys()
        return has_fields and (format_of(topic) in _RAW_ENCODINGS or is_raw_bayer(topic))
    is_depth = any(word in format_of(topic) for word in ("compressedDepth", "16UC1", "32FC1"))
    return not is_depth and data_of(topic.first).startswith((b"\xff\xd8", b"\x89PNG"))


def is_raw_bayer(topic: Topic) -> bool:
    return topic.kind in RAW_PICTURES and bool(re.fullmatch(f"{_BAYER}8", format_of(topic)))


def format_of(topic: Topic) -> str:
    return str(topic.first.get("format", topic.first.get("encoding", "")))


def data_of(message: Fields) -> bytes:
    """The bytes of a picture or a video packet. JSON holds them in Base64."""
    data = message.get("data")
    return base64.b64decode(data) if isinstance(data, str) else data if isinstance(data, bytes) else b""


@dataclass(frozen=True)
class PictureCamera:
    topic: Topic
    messages: np.ndarray  # the number of each row's message
    white: int | None = None  # of 16-bit pictures

    def __post_init__(self) -> None:
        if not has_pictures(self.topic):
            raise unsupported(
                f"{self.topic.file.uri}: the camera `{self.topic.name}` ({self.topic.schema.name})",
                f"only pictures in JPEG or PNG, raw ones of {', '.join(_RAW_ENCODINGS)} or 8-bit Bayer, and video in "
                "H.264, H.265, AV1 or VP9 are read",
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
        def messages() -> Iterator[Fields]:
            return (self.topic.message(self.messages[row]) for row in wanted)

        if self.topic.kind in RAW_PICTURES:
            chunks: Iterator[FrameChunk] = map(FrameChunk, in_chunks(map(self._pixels, messages())))
        else:
            pictures = images.EncodedPictures(
                len(wanted), lambda: ((self.topic.file, data_of(message)) for message in messages()), white=self.white
            )
            chunks = pictures.select(range(len(wanted)))
        return map(self._in_colour, chunks) if self._mosaic else chunks

    @property
    def is_deep_grey(self) -> bool:
        is_encoded = self.topic.kind in ENCODED_PICTURES
        return is_encoded and images.is_deep_grey(data_of(self.topic.first)) and not self._mosaic

    @cached_property
    def _mosaic(self) -> str | None:
        """The Bayer pattern, in FFmpeg's name. A compressed picture that has colour was converted by its publisher."""
        if not (match := re.match(_BAYER, format_of(self.topic))):
            return None
        if self.topic.kind in ENCODED_PICTURES:
            with explained(self.topic.file):
                if images.opened(data_of(self.topic.first)).mode.startswith("RGB"):
                    return None
        return f"{match[0]}8"

    def _in_colour(self, mosaics: FrameChunk) -> FrameChunk:
        import av

        _, height, width, _ = mosaics.frames.shape
        # FFmpeg needs whole cells of 2 x 2. Reflecting keeps the pattern.
        even = np.pad(mosaics.frames[..., 0], [(0, 0), (0, height % 2), (0, width % 2)], "reflect")
        frames = (av.VideoFrame.from_ndarray(mosaic, format=str(self._mosaic)) for mosaic in even)
        return FrameChunk(np.stack([frame.to_ndarray(format="rgb24")[:height, :width] for frame in frames]))

    def _pixels(self, image: Fields) -> np.ndarray:
        where, height, width = self.topic.where, int(image["height"]), int(image["width"])
        if any(image[name] != self.topic.first[name] for name in ("height", "width", "encoding")):
            raise EpisodeError(f"{where} changes its size or its encoding. List the episode under `source.exclude`.")
        check_frame_shape((height, width), where)
        size, colours = _RAW_ENCODINGS["mono8" if self._mosaic else image["encoding"]]
        with explained(self.topic.file):
            lines = np.frombuffer(data_of(image), np.uint8).reshape(height, int(image["step"]))
            return lines[:, : width * size].reshape(height, width, size)[..., colours]
