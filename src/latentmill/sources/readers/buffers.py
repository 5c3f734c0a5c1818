"""Memory for decompressed frames. Fresh pages cost more than Blosc takes to fill them, so buffers go round."""

import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from latentmill.core.machine import spare_threads


class Buffers:
    def __init__(self) -> None:
        self._free: deque[np.ndarray] = deque(maxlen=2 * spare_threads())

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Like `np.empty`. The memory comes back once the array and all views of it are gone."""
        size, memory = math.prod(shape) * dtype.itemsize, None
        with suppress(IndexError):
            memory = self._free.pop()
        if memory is None or len(memory) < size:
            memory = np.empty(size, np.uint8)
        # Through a memoryview, so that NumPy makes `owner`, and not `memory`, the base of every view.
        owner = np.frombuffer(memory[:size].data, dtype)
        weakref.finalize(owner, self._free.append, memory)
        return owner.reshape(shape)
