"""Packing the frames of many episodes into batches of a size that suits the device."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np

from latentmill.encoders.runtime.device import Arrays
from latentmill.encoders.runtime.tracks import Batch

MOST_BYTES = 128 * 2**20
MOST_SIZES = 8  # of frames, each with a batch that is filling
QUICK_SECONDS = 0.002  # a batch that takes less costs as much to hand over as to compute
MOST_QUICK_BYTES, ENOUGH_QUICK_BYTES = 16 * 2**20, 2**20


class Packer:
    def __init__(
        self,
        launch: Callable[[Sequence[np.ndarray]], Future[Arrays]],
        size: int | None,
        pixels: int,
        resized: tuple[int, int] | None,
    ) -> None:
        """A batch has `size` frames, or else as many as make so many `pixels` once they are `resized`."""
        self._launch, self._size, self._pixels, self._resized = launch, size, pixels, resized
        self._filling: dict[tuple[int, ...], Batch] = {}  # by the shape of their frames
        self._quick_frames = 0

    def capacity(self, frame: np.ndarray) -> int:
        height, width = self._resized or frame.shape[:2]
        frames = max(self._pixels // (height * width), min(self._quick_frames, MOST_QUICK_BYTES // frame.nbytes))
        return self._size or max(1, min(frames, MOST_BYTES // frame.nbytes))

    def took(self, frames: int, seconds: float) -> None:
        if seconds < QUICK_SECONDS and not self._size:
            self._quick_frames = max(self._quick_frames, 2 * frames)

    def pack(self, frames: np.ndarray) -> tuple[Batch, slice]:
        """Put as many of the frames as fit into the batch for their size, and return where they lie."""
        if (shape := frames.shape[1:]) not in self._filling:
            if len(self._filling) == MOST_SIZES:
                self._send(next(iter(self._filling)))
            self._filling[shape] = Batch(self.capacity(frames[0]))
        batch = self._filling[shape]
        batch.parts.append(part := frames[: batch.capacity - batch.size])
        rows = slice(batch.size, batch.size + len(part))
        batch.size = rows.stop
        # For a model that quick, joining parts would take longer than a batch that is not full.
        is_enough = batch.capacity <= self._quick_frames and part.nbytes >= ENOUGH_QUICK_BYTES
        if batch.size == batch.capacity or is_enough:
            self._send(shape)
        return batch, rows

    def flush(self) -> None:
        for shape in list(self._filling):
            self._send(shape)

    def _send(self, shape: tuple[int, ...]) -> None:
        batch = self._filling.pop(shape)
        batch.outputs, batch.parts = self._launch(batch.parts), []
