"""Shared memory through which one decode process hands its frames to the model's process."""

import math
import mmap
import os
import weakref
from multiprocessing import Pipe
from typing import NamedTuple, cast

import numpy as np

SLOTS, SLOT_BYTES = 4, 16 * 2**20
MOST_LENT = SLOTS - 1  # the last keeps the decoder going, however long the model holds on to frames


class Filled(NamedTuple):
    """What travels in place of the frames."""

    slot: int
    shape: tuple[int, ...]
    dtype: str


class Ring:
    """Make it before the fork. The memory is anonymous, so it needs no room in /dev/shm and ends with the processes."""

    def __init__(self) -> None:
        self._map = mmap.mmap(-1, SLOTS * SLOT_BYTES)
        self._freed, self._freeing = Pipe(duplex=False)  # a byte for each slot that comes back
        self._free = list(range(SLOTS))
        self._filling: int | None = None
        self._lent: set[int] = set()

    @property
    def memory(self) -> np.ndarray:
        return np.frombuffer(self._map, np.uint8)

    def allocate(self, shape: tuple[int, ...], dtype: str = "u1") -> np.ndarray:
        """In the decoder: room for frames of this shape. It waits for a slot, and gives the same one until `put`."""
        if not (frames := SLOT_BYTES // (math.prod(shape) * np.dtype(dtype).itemsize)):
            return np.empty((1, *shape), dtype)
        if self._filling is None:
            if not self._free or self._freed.poll():
                self._free += os.read(self._freed.fileno(), SLOTS)
            self._filling = self._free.pop()  # the newest is the likeliest to be in the processor's cache
        return self._view(Filled(self._filling, (frames, *shape), dtype))

    def put(self, frames: np.ndarray) -> Filled | np.ndarray:
        """In the decoder: what to send for the first frames of `allocate`. One that fits no slot is sent itself."""
        if frames.nbytes > SLOT_BYTES:
            return frames
        slot, self._filling = cast(int, self._filling), None
        return Filled(slot, frames.shape, frames.dtype.str)

    def take(self, sent: Filled | np.ndarray) -> np.ndarray:
        """In the model's process: the frames. Their slot is free again once the last view of them is gone."""
        if not isinstance(sent, Filled):
            return sent
        frames = self._view(sent)
        self._lent.add(sent.slot)
        weakref.finalize(frames, self._give_back, sent.slot, os.getpid())
        return frames if len(self._lent) <= MOST_LENT else frames.copy()

    def _give_back(self, slot: int, borrower: int) -> None:
        if os.getpid() == borrower:  # a later fork has copies of the views
            self._lent.remove(slot)
            os.write(self._freeing.fileno(), bytes([slot]))

    def _view(self, filled: Filled) -> np.ndarray:
        return np.ndarray(filled.shape, filled.dtype, self._map, filled.slot * SLOT_BYTES)
