"""Decode a video in order, and convert only the wanted frames."""

import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

import numpy as np

from latentmill.core.episode import Allocate, FrameChunk, Yuv
from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.sources.cameras import rgb_of_deep
from latentmill.sources.damage import damaged
from latentmill.sources.filetypes.frame_chunks import new_chunk, only_wanted
from latentmill.sources.filetypes.video_file import VideoFile, explaining_ffmpeg

# FFmpeg's numbers for the colour matrices. It treats an untagged video as BT.601.
_MATRICES = {1: "bt709", 2: "bt601", 5: "bt601", 6: "bt601"}
_FULL_RANGE = 2


class Mirror(NamedTuple):
    """A display matrix that is no rotation: a transposition or none, and then a step of 1 or -1 along each axis."""

    transposes: bool
    down: int
    across: int

    @classmethod
    def of(cls, frame: Any) -> "Mirror | None":
        with suppress(KeyError, ValueError):  # it has no matrix, or side data that PyAV does not know
            a, b, _, c, d = struct.unpack_from("5i", bytes(frame.side_data["DISPLAYMATRIX"]))
            if a * d < b * c:
                down, across = (b, c) if (transposes := abs(b) > abs(a)) else (d, a)
                return cls(transposes, 1 if down > 0 else -1, 1 if across > 0 else -1)
        return None

    def shown(self, rgb: np.ndarray) -> np.ndarray:
        return (rgb.swapaxes(0, 1) if self.transposes else rgb)[:: self.down, :: self.across]


@dataclass(frozen=True)
class Excerpt:
    """The part of a file that holds one episode."""

    seek_to: float  # seconds
    packets: range  # counted from there, starting at a key frame


@dataclass(frozen=True)
class VideoFrames:
    """A camera whose frames are a video: the `excerpt`, or else all frames after the first `skipped`."""

    file: FileInfo
    count: int
    digest: str
    skipped: int = 0
    excerpt: Excerpt | None = None
    times: np.ndarray | None = field(default=None, compare=False)  # of each frame, in seconds
    # Each frame's timestamp, if that identifies it. An excerpt always has them.
    ticks: np.ndarray | None = field(default=None, compare=False)
    # The file, if it is open and has kept the packets. Only the first `select` can use it.
    demuxed: list[VideoFile] = field(default_factory=list, compare=False)
    stream: int = 0  # among the file's video streams
    further_streams: range = range(0)  # only the first stream lists the others
    mirror: Mirror | None = None
    is_deep_grey: bool = False
    white: int | None = None  # of deep grey

    def select(
        self, wanted: Sequence[int], *, allow_yuv: bool = False, into: Allocate | None = None
    ) -> Iterator[FrameChunk]:
        with explaining_ffmpeg(self.file):
            frames = self._of_one_size(self._decode(wanted))
            for yuv, alike in groupby(frames, _yuv_of if allow_yuv and not self.mirror else lambda _: None):
                yield from _in_chunks(alike, yuv, into or new_chunk, self._rgb_converter())

    def _rgb_converter(self) -> Callable[[Any], np.ndarray]:
        """A function from a decoded frame to RGB uint8 [H, W, 3], as a player shows it."""
        from av.video.reformatter import VideoReformatter

        reformat = partial(VideoReformatter().reformat, format="rgb24", threads=1)
        white, mirror = self.is_deep_grey and self.white, self.mirror

        def convert(frame: Any) -> np.ndarray:
            # The converter applies the matrix and range that the frame is tagged with.
            rgb = rgb_of_deep(frame, white) if white else reformat(frame).to_ndarray()
            if mirror:
                return mirror.shown(rgb)
            return np.rot90(rgb, round(frame.rotation / 90)) if frame.rotation else rgb

        return convert

    def _decode(self, wanted: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """Each wanted frame, with its number."""
        video, packets = self._packets()
        if self.ticks is None or not len(wanted) or (self.excerpt is None and len(wanted) >= self.count):
            frames = islice(video.decode(packets, None), self.skipped, None)
            yield from only_wanted(map(self._checked, frames), wanted, self.count, self.file.uri)
            return
        left = deque((number, int(self.ticks[number])) for number in wanted)
        needed = {tick for _, tick in left}
        for frame in map(self._checked, video.decode(packets, lambda packet: packet.pts not in needed)):
            while frame.pts == left[0][1]:
                yield left.popleft()[0], frame
                if not left:
                    return
        raise damaged(self.file, f"frame {left[0][0]} does not decode")

    def _packets(self) -> tuple[VideoFile, Iterator[Any]]:
        video = self.demuxed.pop() if self.demuxed else VideoFile(self.file, self.stream)
        if self.excerpt is None:
            return video, video.packets() if video.kept is None else iter(video.kept)
        if video.kept is None:
            video.seek(self.excerpt.seek_to)
        return video, islice(video.kept or video.packets(), self.excerpt.packets.start, self.excerpt.packets.stop)

    def _checked(self, frame: Any) -> Any:
        if frame.is_corrupt:
            raise damaged(self.file, f"the frame at {frame.time or 0:.2f} s does not decode")
        return frame

    def _of_one_size(self, frames: Iterator[tuple[int, Any]]) -> Iterator[Any]:
        size = None
        for index, frame in frames:
            if (size := size or (frame.height, frame.width)) != (frame.height, frame.width):
                raise EpisodeError(
                    f"{self.file.uri} changes its size at frame {index}. Encode the video again at one size."
                )
            yield frame


def _in_chunks(
    frames: Iterator[Any], yuv: Yuv | None, allocate: Allocate, to_rgb: Callable[[Any], np.ndarray]
) -> Iterator[FrameChunk]:
    """Copy each frame once: from the decoder's planes, or from the converter's RGB."""
    pictures: Iterator[Any] = frames if yuv else map(to_rgb, frames)
    for first in pictures:
        chunk, filled = allocate((first.height * 3 // 2, first.width) if yuv else first.shape), 0
        for target, picture in zip(chunk, chain([first], pictures), strict=False):
            (_copy_planes if yuv else np.copyto)(target, picture)
            filled += 1
        yield FrameChunk(chunk[:filled], yuv)


def _copy_planes(target: np.ndarray, frame: Any) -> None:
    rest = target.reshape(-1)
    for plane in frame.planes:
        height, width = plane.height, plane.width
        rows = np.ndarray((height, width), np.uint8, plane, strides=(plane.line_size, 1))  # a row may be padded
        rest[: height * width].reshape(height, width)[:] = rows
        rest = rest[height * width :]


def _yuv_of(frame: Any) -> Yuv | None:
    """None for a frame that `transforms.yuv` cannot convert, and that FFmpeg therefore converts on the host."""
    matrix: Any = _MATRICES.get(int(frame.colorspace))
    is_plain = frame.format.name in ("yuv420p", "yuvj420p") and not (frame.height % 2 or frame.width % 2)
    if not (matrix and is_plain) or frame.rotation:
        return None
    return Yuv(matrix, frame.format.name == "yuvj420p" or int(frame.color_range) == _FULL_RANGE)
