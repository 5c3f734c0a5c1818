"""Read rows of a chunked array, and decompress a chunk that neighbouring episodes share only once."""

import math
from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from latentmill.core.episode import Frames
from latentmill.core.errors import EpisodeError
from latentmill.sources.damage import ColumnError
from latentmill.sources.limits import CHUNK_BYTES, check_frame_shape, check_size


def never_written(name: str, row: int) -> ColumnError:
    return ColumnError(
        f"{name} was never written from row {row}. Record the episode again, or list it under `source.exclude`.",
        "Some of its rows were never written, and would read as the fill value.",
    )


class ChunkedRows:
    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: np.dtype,
        chunk_rows: int,
        load: Callable[[int, int], np.ndarray],
        file_size: int | None = None,
    ) -> None:
        """`load(start, stop)` reads rows. It is only called with whole chunks."""
        self._file_size = file_size
        self.name, self.shape, self.chunk_rows, self._load = name, shape, chunk_rows, load
        self.row_bytes = max(1, math.prod(shape[1:]) * dtype.itemsize)
        check_size(chunk_rows * self.row_bytes, f"{name}: one chunk", file_size)
        self._block_rows = max(1, CHUNK_BYTES // (chunk_rows * self.row_bytes)) * chunk_rows
        self._last: tuple[int, np.ndarray] | None = None  # a block and its first row. The next episode may start in it

    def frames(self, rows: range) -> Frames:
        check_frame_shape(self.shape[1:], self.name)
        return Frames(
            len(rows),
            lambda: chain.from_iterable(map(self._pieces, self.read(rows))),
            last=lambda: self.array(rows[-1:]),
        )

    def array(self, rows: range) -> np.ndarray:
        check_size(len(rows) * self.row_bytes, self.name, self._file_size)
        return np.concatenate(list(self.read(rows)) or [self._load(0, 0)])

    def read(self, rows: range) -> Iterator[np.ndarray]:
        for first in range(rows.start - rows.start % self._block_rows, rows.stop, self._block_rows) if rows else ():
            start, stop = max(first, rows.start), min(first + self._block_rows, rows.stop)
            try:
                values = self._block(first)
            except EpisodeError:  # the bad chunk may belong to another episode, so load only our own
                first = start - start % self.chunk_rows
                values = self._load(first, min(stop + -stop % self.chunk_rows, self.shape[0]))
            yield values[start - first : stop - first]
            del values  # before the next block is loaded

    def _pieces(self, frames: np.ndarray) -> Iterator[np.ndarray]:
        rows = max(1, CHUNK_BYTES // self.row_bytes)
        return (frames[start : start + rows] for start in range(0, len(frames), rows))

    def _block(self, first: int) -> np.ndarray:
        if self._last is None or self._last[0] != first:
            self._last = None  # before the next block is loaded
            values = self._load(first, min(first + self._block_rows, self.shape[0]))
            values.flags.writeable = False  # so that a model which writes into its input gets a copy
            self._last = first, values
        return self._last[1]
