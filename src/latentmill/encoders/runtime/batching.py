"""Gathering frames into the batches that a model takes."""

import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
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
    """Frames of one size and framing."""

    parts: dict[S, list[np.ndarray]] = field(default_factory=dict)  # consecutive frames of each stream
    start: int = 0  # for a batch of one stream: the number of its first frame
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
        pixels = math.prod(self._resized) if self._resized else frame.size * (2 if framing.yuv else 1) // 3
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


class _OneStreamBatcher:
    def holds(self, stream: CameraStream) -> bool:
        return False

    def flush(self) -> Iterator[Batch[Any]]:
        return iter(())


@dataclass(frozen=True)
class VideoBatcher(_OneStreamBatcher):
    """For a video model. Sends f + ks frames first and multiples of s after. The last frame fills the last step."""

    stride: int
    chunk_frames: int | None  # None for a model that needs the whole video at once
    first_step_frames: int = 1  # f

    def add(self, stream: S, frames: np.ndarray) -> Iterator[Batch[S]]:
        stream.waiting.append(frames)
        stream.received += len(frames)
        if is_complete := stream.received == stream.frames:
            stream.waiting += [frames[-1:]] * ((self.first_step_frames - stream.frames) % self.stride)
        most = min(self.chunk_frames, MOST_BATCH_BYTES // frames[0].nbytes) if self.chunk_frames else 2 * stream.frames
        while stream.waiting:
            size = max(1, most // self.stride) * self.stride + (0 if stream.sent else self.first_step_frames)
            if not is_complete and stream.received - stream.sent < size:
                return
            chunks, stream.waiting = _split(stream.waiting, size)
            yield Batch({stream: chunks}, stream.sent)
            stream.sent += sum(map(len, chunks))


@dataclass(frozen=True)
class ContextBatcher(_OneStreamBatcher):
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
