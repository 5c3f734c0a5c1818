"""Gathering frames into the batches that a model takes."""

import math
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from latentmill.transforms.framing import Framing

MOST_BATCH_BYTES = 128 * 2**20  # on the host
_MOST_CPU_OUTPUT_BYTES = 8 * 2**20
_FIRST_BATCH_FRAMES = 8  # until the size of the outputs is known
_MOST_FILLING = 8  # batches, each for one size and framing
# A batch that the model finishes in less time costs as much to hand over as to compute.
_QUICK_SECONDS, _MOST_QUICK_BYTES, _ENOUGH_QUICK_BYTES = 0.002, 16 * 2**20, 2**20


@dataclass(eq=False, kw_only=True)
class CameraStream:
    """One camera of one episode or clip, on its way through the model."""

    frames: int
    framing: Framing = field(default_factory=Framing)
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)  # those that the encoder reads, a row a frame
    state: dict[Any, Any] = field(default_factory=dict)  # what a video model keeps between chunks
    waiting: list[np.ndarray] = field(default_factory=list)  # frames that do not make a chunk yet
    received: int = 0
    sent: int = 0


S = TypeVar("S", bound=CameraStream)


@dataclass
class Batch(Generic[S]):
    """Frames of one size, and either of one framing or of equally long clips."""

    parts: dict[S, list[np.ndarray]] = field(default_factory=dict)  # consecutive frames of each stream
    start: int = 0  # for a video or context model: the number of each stream's first frame
    history: int = 0  # how many of its first frames were sent before, and only give context
    _taken_sizes: list[int] | None = field(default=None, init=False)

    @property
    def chunks(self) -> list[np.ndarray]:
        return [chunk for chunks in self.parts.values() for chunk in chunks]

    @property
    def sizes(self) -> list[int]:
        return self._taken_sizes or [sum(map(len, chunks)) for chunks in self.parts.values()]

    def take_chunks(self) -> list[np.ndarray]:
        """Leaves the streams and the sizes. A chunk's memory can be used again once nothing refers to it."""
        chunks, self._taken_sizes = self.chunks, self.sizes
        self.parts = {stream: [] for stream in self.parts}
        return chunks


class Batcher(Protocol):
    def add(self, stream: S, frames: np.ndarray) -> Iterator[Batch[S]]:
        """Take a stream's next frames, and yield the batches that they complete."""

    def holds(self, stream: CameraStream) -> bool:
        """Whether frames of this stream wait for those of other streams."""

    def flush(self) -> Iterator[Batch[Any]]:
        """Yield the batches that are not full."""


class FrameBatcher:
    """For a model that encodes each frame alone. A batch takes frames from any number of episodes."""

    def __init__(self, size: int | None, pixels: int, resized: tuple[int, int] | None) -> None:
        """A batch has `size` frames, or else as many as make so many `pixels` once they are `resized`."""
        self._size, self._pixels, self._resized = size, pixels, resized
        self._filling: dict[object, tuple[Batch[Any], int]] = {}  # each with the room that it has left
        self._quick_frames = 0
        self._most_frames = _FIRST_BATCH_FRAMES
        self._fitting_frames = sys.maxsize

    def capacity(self, frame: np.ndarray, framing: Framing) -> int:
        pixels = _pixels(frame, framing, self._resized)
        frames = max(self._pixels // pixels, min(self._quick_frames, _MOST_QUICK_BYTES // frame.nbytes))
        return self._size or max(
            1, min(frames, MOST_BATCH_BYTES // frame.nbytes, self._most_frames, self._fitting_frames)
        )

    def shrink(self, frames: int) -> None:
        """The model has failed on more frames than these."""
        self._size = self._size and min(self._size, frames)
        self._fitting_frames = frames

    def learn(self, frames: int, output_bytes: int, cpu_seconds: float | None) -> None:
        """From a batch that has run. Large outputs keep batches small, and a very quick model makes them grow."""
        most_bytes = MOST_BATCH_BYTES if cpu_seconds is None else _MOST_CPU_OUTPUT_BYTES
        self._most_frames = most_bytes * frames // output_bytes
        if cpu_seconds is not None and cpu_seconds < _QUICK_SECONDS and not self._size:
            self._quick_frames = max(self._quick_frames, 2 * frames)

    def add(self, stream: S, frames: np.ndarray) -> Iterator[Batch[S]]:
        kind = (frames.shape[1:], stream.framing)
        if kind not in self._filling and len(self._filling) == _MOST_FILLING:
            yield self._filling.pop(next(iter(self._filling)))[0]
        while len(frames):
            batch, room = self._filling.pop(kind, (Batch(), self.capacity(frames[0], stream.framing)))
            part, frames = frames[:room], frames[room:]
            batch.parts.setdefault(stream, []).append(part)
            # For a quick model, joining this part to another would take longer than running it alone.
            if len(part) == room or (room <= self._quick_frames and part.nbytes >= _ENOUGH_QUICK_BYTES):
                yield batch
            else:
                self._filling[kind] = batch, room - len(part)

    def holds(self, stream: CameraStream) -> bool:
        return any(stream in batch.parts for batch, _ in self._filling.values())

    def flush(self) -> Iterator[Batch[Any]]:
        while self._filling:
            yield self._filling.popitem()[1][0]


@dataclass
class VideoBatcher:
    """For a video model. Sends f + ks frames first and multiples of s after. The last frame fills the last step.

    Chunks that follow each other share a batch if they have one shape and start at the same frame of their streams.
    Only one batch fills at a time, so an episode's clips keep their order.
    """

    stride: int
    chunk_frames: int | None  # at most. None for a model that needs the whole video at once
    first_step_frames: int = 1  # f
    most_clips: int = 1
    # Whether the device has room for so many clips, frames of each, and pixels of each frame once it is `resized`.
    fits: Callable[[int, int, int], bool] = field(default=lambda clips, frames, pixels: True)
    resized: tuple[int, int] | None = None
    _fitting_frames: int = field(default=sys.maxsize, init=False)
    _filling: Batch[Any] | None = field(default=None, init=False)
    _kind: object = field(default=None, init=False)  # of the chunks in it
    _waited_bytes: int = field(default=0, init=False)  # of the frames that have come since it began

    def chunk_size(self, frame: np.ndarray, framing: Framing) -> int | None:
        """The frames in a chunk after the first. Halving keeps the number of shapes small."""
        if not (most := self.chunk_frames):
            return None
        while most > self.stride and not self.fits(1, most, _pixels(frame, framing, self.resized)):
            most //= 2
        return max(1, min(most, self._most_frames(frame)) // self.stride) * self.stride

    def capacity(self, frames: int, frame: np.ndarray, framing: Framing) -> int:
        """How many chunks of so many frames make a batch."""
        most, pixels = min(self.most_clips, self._most_frames(frame) // frames), _pixels(frame, framing, self.resized)
        return 1 + bisect_left(range(2, most + 1), True, key=lambda clips: not self.fits(clips, frames, pixels))

    def shrink(self, frames: int) -> None:
        """A batch is to have no more frames than these, if it can be divided."""
        self._fitting_frames = frames

    def add(self, stream: S, frames: np.ndarray) -> Iterator[Batch[S]]:
        self._waited_bytes += frames.nbytes
        stream.waiting.append(frames)
        stream.received += len(frames)
        if is_complete := stream.received == stream.frames:
            stream.waiting += [frames[-1:]] * ((self.first_step_frames - stream.frames) % self.stride)
        later = self.chunk_size(frames[0], stream.framing) or stream.frames + self.stride
        while stream.waiting:
            size = later + (0 if stream.sent else self.first_step_frames)
            if not is_complete and stream.received - stream.sent < size:
                break
            chunks, stream.waiting = _split(stream.waiting, size)
            yield from self._join(stream, chunks)
            stream.sent += sum(map(len, chunks))
        if self._waited_bytes > MOST_BATCH_BYTES:  # frames that wait keep the decoders' slots
            yield from self.flush()

    def holds(self, stream: CameraStream) -> bool:
        return self._filling is not None and stream in self._filling.parts

    def flush(self) -> Iterator[Batch[Any]]:
        batch, self._filling = self._filling, None
        if batch:
            yield batch

    def _join(self, stream: S, chunks: list[np.ndarray]) -> Iterator[Batch[S]]:
        frames, frame = sum(map(len, chunks)), chunks[0][0]
        # Each clip is preprocessed alone, so its views and its condition can join it.
        kind = (stream.sent, frames, frame.shape, frame.dtype, replace(stream.framing, augment=None, only_first=False))
        if kind != self._kind:
            yield from self.flush()
        if not self._filling:
            self._filling, self._kind, self._waited_bytes = Batch(start=stream.sent), kind, 0
        self._filling.parts[stream] = chunks
        if len(self._filling.parts) >= self.capacity(frames, frame, stream.framing):
            yield from self.flush()

    def _most_frames(self, frame: np.ndarray) -> int:
        return min(MOST_BATCH_BYTES // frame.nbytes, self._fitting_frames)


@dataclass(frozen=True)
class ContextBatcher:
    """For a model that looks back over some steps. Each batch repeats the frames that its first step looks back on."""

    history: int
    most_frames: int = 512

    def add(self, stream: S, frames: np.ndarray) -> Iterator[Batch[S]]:
        stream.waiting.append(frames)
        stream.received += len(frames)
        while new := min(self.most_frames, stream.frames - stream.sent):
            if stream.received - stream.sent < new:
                return
            history = min(stream.sent, self.history)
            yield Batch({stream: _split(stream.waiting, history + new)[0]}, stream.sent - history, history)
            stream.sent += new
            stream.waiting = _split(stream.waiting, history + new - min(stream.sent, self.history))[1]
        stream.waiting = []

    def holds(self, stream: CameraStream) -> bool:
        return False

    def flush(self) -> Iterator[Batch[Any]]:
        return iter(())


def _pixels(frame: np.ndarray, framing: Framing, resized: tuple[int, int] | None) -> int:
    return math.prod(resized) if resized else frame.size * (2 if framing.yuv else 1) // 3


def _split(chunks: list[np.ndarray], count: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The first `count` frames and the rest, without copying."""
    first, rest = [], []
    for chunk in chunks:
        if count > 0:
            first.append(chunk[:count])
        if count < len(chunk):
            rest.append(chunk[max(count, 0) :])
        count -= len(chunk)
    return first, rest
