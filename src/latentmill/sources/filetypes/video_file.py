"""An open video file. The packets that are read to count and hash its frames are kept, and decoded later."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any

from latentmill.core.errors import describe
from latentmill.core.uris import FileInfo
from latentmill.sources.damage import damaged, unsupported
from latentmill.sources.embedded import open_file

# For the videos that are opened next. A decoder is most efficient on one thread, so it gets more only on idle cores.
DECODER_THREADS = ContextVar("decoder_threads", default=1)
MOST_KEPT_BYTES = 16 * 2**20  # of packets. A longer video is read again for decoding, so that memory stays flat

_CONTAINERS = "mov,matroska,avi"  # a playlist with a video's suffix could make FFmpeg open other files, or URLs


class VideoFile:
    """One video stream of a file. It closes when the last reference goes."""

    def __init__(self, info: FileInfo, stream: int = 0) -> None:
        """`stream` counts the video streams, without cover pictures."""
        import av

        self.kept: deque[Any] | None = None  # the packets of the last `demux` that are not decoded yet, if they fit
        self._decoded: list[Any] = []  # the frames that `first_frame` took out of them
        with explaining_ffmpeg(info), ExitStack() as stack:
            file = stack.enter_context(open_file(info))
            self.container: Any = stack.enter_context(av.open(file, "r", options={"format_whitelist": _CONTAINERS}))
            cover = av.stream.Disposition.attached_pic
            self.streams: list[Any] = [own for own in self.container.streams.video if not own.disposition & cover]
            if len(self.streams) <= stream or self.streams[stream].codec_context is None:
                if any(packet.size for packet in self.container.demux()):
                    raise unsupported(info.uri, "it holds no video in a codec that FFmpeg can decode")
                raise damaged(info, "it holds no frames")
            self.stream: Any = self.streams[stream]
            self.stream.thread_type, self.stream.thread_count = "AUTO", DECODER_THREADS.get()
            weakref.finalize(self, stack.pop_all().close)

    def seek(self, seconds: float) -> None:
        self.container.seek(max(0, round(seconds / self.stream.time_base)), stream=self.stream, backward=True)
        self.kept, self._decoded = None, []

    def packets(self) -> Iterator[Any]:
        """From the present position, in decoding order."""
        return (packet for packet in self.container.demux(self.stream) if packet.size)

    def demux(self, until: float) -> Iterator[Any]:
        """Yield and keep the packets up to the last that can be shown before the timestamp `until`."""
        self.kept, size = deque(), 0
        for packet in self.packets():
            if (packet.dts or 0) > until:
                return
            size += packet.size
            if packet.is_corrupt or size > MOST_KEPT_BYTES:
                self.kept = None
            if packet.is_corrupt:
                return
            if self.kept is not None:
                self.kept.append(packet)
            yield packet

    def first_frame(self) -> Any:
        """The file's first frame, or None. If packets are kept, they must start there."""
        while self.kept and not self._decoded:
            self._decoded += self.stream.codec_context.decode(self.kept.popleft())
        if self._decoded:
            return self._decoded[0]
        self.seek(0)
        return next(self.container.decode(self.stream), None)

    def decode(self, packets: Iterator[Any], may_skip: Callable[[Any], bool] | None) -> Iterator[Any]:
        """In H.264, the frame of a packet that `may_skip` is left out if no other depends on it."""
        codec = self.stream.codec_context
        may_skip = may_skip if codec.name == "h264" else None
        yield from self._decoded
        for packet in chain(packets, [None]):  # None flushes the decoder
            if may_skip and packet is not None:
                codec.skip_frame = "NONREF" if may_skip(packet) else "DEFAULT"
            yield from codec.decode(packet)


@contextmanager
def explaining_ffmpeg(info: FileInfo) -> Iterator[None]:
    import av

    try:
        yield
    except av.FFmpegError as error:  # it carries system error numbers, but they are about the data
        raise damaged(info, error.strerror or describe(error)) from None
