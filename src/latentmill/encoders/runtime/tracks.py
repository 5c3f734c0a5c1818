"""One camera of one episode, on its way through the model."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from latentmill.core.errors import EpisodeError
from latentmill.encoders.runtime.device import Arrays


class Track(Protocol):
    def feed(self, frames: np.ndarray) -> None:
        """Take the next frames, RGB uint8 [n, H, W, 3]."""

    def is_done(self) -> bool: ...

    def result(self) -> Arrays:
        """The outputs, [T_lat, ...] in the stored dtype. The runner must have launched all of the frames."""


@dataclass
class Batch:
    """Frames of one size, from any number of episodes."""

    capacity: int
    parts: list[np.ndarray] = field(default_factory=list)
    size: int = 0
    outputs: Future[Arrays] | None = None


class FrameTrack:
    """Its frames share batches with those of other episodes."""

    def __init__(self, pack: Callable[[np.ndarray], tuple[Batch, slice]]) -> None:
        self._pack = pack
        self._places: list[tuple[Batch, slice]] = []

    def feed(self, frames: np.ndarray) -> None:
        while len(frames):
            batch, rows = self._pack(frames)
            self._places.append((batch, rows))
            frames = frames[rows.stop - rows.start :]

    def is_done(self) -> bool:
        return all(batch.outputs and batch.outputs.done() for batch, _ in reversed(self._places))

    def result(self) -> Arrays:
        parts = [(batch.outputs.result(), rows) for batch, rows in self._places if batch.outputs]
        return {name: np.concatenate([outputs[name][rows] for outputs, rows in parts]) for name in parts[0][0]}


@dataclass
class ContextTrack:
    """A frame track whose latents, beside the columns, then pass through a model that looks back some steps."""

    frames: FrameTrack
    columns: Mapping[str, np.ndarray]  # a row for each frame
    widths: Mapping[str, int]
    steps: int
    batch_rows: int
    submit: Callable[[np.ndarray, int], Future[Arrays]]

    def feed(self, frames: np.ndarray) -> None:
        self.frames.feed(frames)

    def is_done(self) -> bool:
        return self.frames.is_done()

    def result(self) -> Arrays:
        latents = self.frames.result()["latents"]
        rows = np.concatenate([latents, *(self._column(name, len(latents)) for name in self.widths)], 1, dtype="f4")
        parts = []
        for start in range(0, len(rows), self.batch_rows):
            history = min(start, self.steps - 1)
            parts.append(self.submit(rows[start - history : start + self.batch_rows], history))
        return {"latents": np.concatenate([part.result()["latents"] for part in parts])}

    def _column(self, name: str, frames: int) -> np.ndarray:
        values, width = self.columns.get(name), self.widths[name]
        if values is None or values.ndim != 2 or len(values) != frames or values.shape[1] < width:
            raise EpisodeError(
                f"The encoder needs `{name}`, with {width} or more values for each frame. "
                "Check `source.actions` and `source.columns`.",
                "encode",
            )
        return values[:, :width]


class VideoTrack:
    """Sends 1 + ks frames first and multiples of s after, and repeats the last frame to fill the last step."""

    def __init__(self, submit: Callable[[np.ndarray], Future[Arrays]], frames: int, stride: int, chunk: int | None):
        self._submit = submit
        self._to_come = frames
        self._padding = -(frames - 1) % stride
        self._chunk = max(stride, (chunk or frames + stride) // stride * stride)
        self._waiting: list[np.ndarray] = []
        self._outputs: list[Future[Arrays]] = []

    def feed(self, frames: np.ndarray) -> None:
        self._to_come -= len(frames)
        self._waiting.append(frames)
        if not self._to_come:
            self._waiting.append(frames[-1:].repeat(self._padding, axis=0))
        elif sum(map(len, self._waiting)) <= self._chunk:
            return
        rest = np.concatenate(self._waiting)
        while len(rest) >= (size := self._chunk + (not self._outputs)) or (len(rest) and not self._to_come):
            self._outputs.append(self._submit(rest[:size]))
            rest = rest[size:]
        self._waiting = [rest] if len(rest) else []
        if not self._to_come:
            del self._submit  # and with it the model's state, once the last chunk is through

    def is_done(self) -> bool:
        return self._outputs[-1].done()

    def result(self) -> Arrays:
        parts = [future.result() for future in self._outputs]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
