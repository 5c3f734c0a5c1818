"""Decoding a video in order. Only the wanted frames are converted."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from typing import Any

import numpy as np

from latentmill.core.episode import FrameChunk, Yuv
from latentmill.core.errors import EpisodeError, describe
from latentmill.core.uris import FileInfo
from latentmill.sources.damage import damaged, unsupported
from latentmill.sources.embedded import open_file
from latentmill.sources.readers.selection import in_chunks, only_wanted

_CONTAINERS = "mov,matroska,avi"  # a playlist with a video's suffix could make FFmpeg open other files, or URLs
# FFmpeg's numbers for the colour matrices. It treats an untagged video as BT.601.
_MATRICES = {1: "bt709", 2: "bt601", 5: "bt601", 6: "bt601"}
_FULL_RANGE = 2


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

    def select(self, wanted: Sequence[int], *, allow_yuv: bool = False, threads: int = 1) -> Iterator[FrameChunk]:
        from av.video.reformatter import VideoReformatter

        converter = VideoReformatter()
        with open_video(self.file, threads) as (container, stream):
            frames = self._of_one_size(self._decode(container, stream, wanted))
            for yuv, alike in groupby(frames, _yuv_of if allow_yuv else lambda _: None):
                arrays = (frame.to_ndarray() if yuv else _as_rgb(frame, converter) for frame in alike)
                yield from (FrameChunk(chunk, yuv) for chunk in in_chunks(arrays))

    def _decode(self, container: Any, stream: Any, wanted: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """Each wanted frame, with its number."""
        if self.ticks is None or not len(wanted) or (self.excerpt is None and len(wanted) >= self.count):
            frames = islice(container.decode(stream), self.skipped, None)
            return only_wanted(map(self._sound, frames), wanted, self.count, self.file.uri)
        packets: Iterator[Any] = (packet for packet in container.demux(stream) if packet.size)
        if self.excerpt:
            seek(container, stream, self.excerpt.seek_to)
            packets = islice(packets, self.excerpt.packets.start, self.excerpt.packets.stop)
        return self._decode_at(stream.codec_context, packets, deque((n, int(self.ticks[n])) for n in wanted))

    def _decode_at(self, codec: Any, packets: Iterator[Any], left: deque[tuple[int, int]]) -> Iterator[tuple[int, Any]]:
        """`left` has each wanted frame's number and timestamp. In H.264, frames that none depends on are skipped."""
        needed = {tick for _, tick in left}
        for packet in chain(packets, [None]):  # None flushes the decoder
            if packet is not None and codec.name == "h264":
                codec.skip_frame = "DEFAULT" if packet.pts in needed else "NONREF"
            for frame in map(self._sound, codec.decode(packet)):
                while frame.pts == left[0][1]:
                    yield left.popleft()[0], frame
                    if not left:
                        return
        raise damaged(self.file, f"frame {left[0][0]} does not decode")

    def _sound(self, frame: Any) -> Any:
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


@contextmanager
def open_video(info: FileInfo, threads: int = 1, **options: str) -> Iterator[tuple[Any, Any]]:
    """The container and its first video stream. `options` are for FFmpeg's demuxer."""
    import av

    try:
        with (
            open_file(info) as file,
            av.open(file, "r", options={"format_whitelist": _CONTAINERS, **options}) as container,
        ):
            if not container.streams.video or (stream := container.streams.video[0]).codec_context is None:
                if any(packet.size for packet in container.demux()):
                    raise unsupported(info.uri, "it holds no video in a codec that FFmpeg can decode")
                raise damaged(info, "it holds no frames")
            stream.thread_type, stream.thread_count = "AUTO", threads
            yield container, stream
    except av.FFmpegError as error:  # it carries system error numbers, but they are about the data
        raise damaged(info, error.strerror or describe(error)) from None


def seek(container: Any, stream: Any, seconds: float) -> None:
    container.seek(max(0, round(seconds / stream.time_base)), stream=stream, backward=True)


def _yuv_of(frame: Any) -> Yuv | None:
    """None for a frame that `transforms.yuv` cannot convert, and that FFmpeg therefore converts on the host."""
    matrix: Any = _MATRICES.get(int(frame.colorspace))
    is_plain = frame.format.name in ("yuv420p", "yuvj420p") and not (frame.height % 2 or frame.width % 2)
    if not (matrix and is_plain) or frame.rotation:
        return None
    return Yuv(matrix, frame.format.name == "yuvj420p" or int(frame.color_range) == _FULL_RANGE)


def _as_rgb(frame: Any, converter: Any) -> np.ndarray:
    """Upright RGB uint8 [H, W, 3], by the matrix and range that the frame is tagged with."""
    import av

    options = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else _options_before_pyav_17(frame)
    rgb = converter.reformat(frame, format="rgb24", **options).to_ndarray()
    return np.rot90(rgb, round(frame.rotation / 90)) if frame.rotation else rgb


def _options_before_pyav_17(frame: Any) -> dict[str, int]:
    """These releases ignore the frame's range, and apply its matrix only if the output is given a different one."""
    is_full = int(frame.color_range) == _FULL_RANGE or frame.format.name.startswith(("yuvj", "gray"))
    return {"src_color_range": _FULL_RANGE if is_full else 0, "dst_colorspace": -1}
