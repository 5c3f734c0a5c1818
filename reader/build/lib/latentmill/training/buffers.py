"""A pool of reusable buffers. Fresh pages for a large batch take longer to get than to fill."""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np

_MOST_SPARE = 2


class BufferPool:
    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=_MOST_SPARE)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Like `np.empty`. The memory is used again only when no array or tensor refers to it any more."""
        size = math.prod(shape) * dtype.itemsize
        try:
            buffer = self._spare.pop()
        except IndexError:
            buffer = None
        if buffer is None or len(buffer) < size:
            buffer = np.empty(size, np.uint8)
        # Through a memoryview, so that all views of `values` refer to `values`, and not to the buffer.
        values = np.frombuffer(buffer.data[:size], dtype)
        weakref.finalize(values, self._spare.append, buffer)
        return values.reshape(shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, ()
