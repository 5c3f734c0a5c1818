"""Choose among frames that come one at a time, and stack them into chunks."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from latentmill.core.episode import check_frame_count
from latentmill.sources.limits import CHUNK_BYTES

T = TypeVar("T")


def only_wanted(items: Iterable[T], wanted: Sequence[int], count: int, where: str) -> Iterator[tuple[int, T]]:
    """The wanted items, with their numbers. There must be `count` items in all."""
    index = -1
    for index, item in enumerate(items):
        for _ in range(bisect_left(wanted, index), bisect_right(wanted, index)):
            yield index, item
    check_frame_count(index + 1, count, where)


def new_chunk(shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> np.ndarray:
    """Allocate an array for a few frames of this shape."""
    return np.empty((max(1, CHUNK_BYTES // (math.prod(shape) * np.dtype(dtype).itemsize)), *shape), dtype)


def in_chunks(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Frames of one shape, stacked a few at a time."""
    chunk, filled = np.empty(0), 0
    for frame in frames:
        if not filled:
            chunk = new_chunk(frame.shape, frame.dtype)
        chunk[filled] = frame
        if not (filled := (filled + 1) % len(chunk)):
            yield chunk
    if filled:
        yield chunk[:filled]
