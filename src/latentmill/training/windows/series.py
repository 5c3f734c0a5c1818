"""Read one field of many episodes from memory-mapped shard files, a batch of windows at a time."""

import math
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentmill.core.hashing import hash_bytes
from latentmill.store.records import Field
from latentmill.training.windows.shard_maps import ShardMaps

CHUNK_BYTES = 16 * 2**20  # about how much `all_rows` yields at a time
LARGE_RUN_BYTES = 64 * 2**10  # such a run of rows is converted straight from the file into the batch
_SLICE_COST_BYTES = 1024  # copying so many bytes takes as long as cutting one more slice out of a file
_SPARE_BUFFERS = 2


@dataclass
class Series:
    """Where one field's rows are stored. Each array has one value per episode.

    No array holds Python objects: updating their reference counts would make each forked worker copy the pages.
    """

    field: Field
    maps: ShardMaps
    file: np.ndarray  # a position in `ShardMaps.files`, or -1 if the episode lacks the field
    offset: np.ndarray  # of the episode's slice, in bytes
    size: np.ndarray
    checksum: np.ndarray
    first_row: np.ndarray  # the episode's row that is stored first
    orders: list[tuple[np.ndarray, np.ndarray]]  # how to sort the channels of some episodes, and a mask of those

    def __post_init__(self) -> None:
        self.row_bytes = math.prod(self.field.shape) * np.dtype(self.field.dtype).itemsize
        self.dtype = _batch_dtype(self.field)
        # In shared memory, so that one worker verifies an episode's checksum for all of them.
        self._is_verified = self.maps.framework.shared_zeros(len(self.file), "bool")
        self._buffers = BufferPool()

    def gather(self, episodes: np.ndarray, rows: np.ndarray, run: int = 1) -> np.ndarray:
        """Copy `run` consecutive rows from each of `rows` [B, n] into a new array [B * n * run, *field.shape]."""
        values = self._gather(episodes, rows, run)
        for order, has_order in self.orders:
            own = has_order[episodes].repeat(len(values) // len(episodes))
            values[own] = values[own][..., order]
        return values

    def _gather(self, episodes: np.ndarray, rows: np.ndarray, run: int) -> np.ndarray:
        files, numbers = self._verified_files(episodes), self.file[episodes]
        origins = self.offset[episodes] - self.first_row[episodes] * self.row_bytes
        if (count := rows.shape[1]) > 1 and run == 1:
            lowest = rows.min(1)
            spans = rows.max(1) + 1 - lowest
            if spans.sum() * self.row_bytes <= rows.size * _SLICE_COST_BYTES:  # copy the rows in between too
                starts = origins + lowest * self.row_bytes
                covered = self._rows(bytearray().join(_slices(files, numbers, starts, starts + spans * self.row_bytes)))
                return self._converted(covered.take((rows + (spans.cumsum() - spans - lowest)[:, None]).ravel(), 0))
        starts = (origins[:, None] + rows * self.row_bytes).ravel()
        slices = _slices(files, numbers.repeat(count), starts, starts + run * self.row_bytes)
        if run * self.row_bytes < LARGE_RUN_BYTES:
            return self._converted(self._rows(bytearray().join(slices)))
        values = self._buffers.empty((len(slices), run, *self.field.shape), self.dtype)
        for target, data in zip(values, slices, strict=True):
            self.maps.framework.copy(target, self._rows(data))
        return values.reshape(-1, *self.field.shape)

    def all_rows(self, episodes: np.ndarray, firsts: np.ndarray, stops: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the stored rows `firsts` to `stops` of these episodes, which may repeat, in chunks, file by file."""
        runs = np.stack([episodes, firsts * self.row_bytes, stops * self.row_bytes], 1)
        for order, has_order in self.orders:
            yield from (rows[..., order] for rows in self._stored_rows(runs[has_order[runs[:, 0]]]))
            runs = runs[~has_order[runs[:, 0]]]
        yield from self._stored_rows(runs)

    def _stored_rows(self, runs: np.ndarray) -> Iterator[np.ndarray]:
        """`runs` [n, 3] has an episode, and the first byte and the end of a part of its slice."""
        if not len(runs):
            return
        runs = runs[np.argsort(self.file[runs[:, 0]], kind="stable")]
        chunk_bytes = max(1, CHUNK_BYTES // self.row_bytes) * self.row_bytes
        chunk = bytearray()
        for group in np.split(runs, np.flatnonzero(np.diff(self.file[runs[:, 0]])) + 1):
            [file] = self._verified_files(group[:, 0]).values()
            for data in (self._slice(file, episode)[first:stop] for episode, first, stop in group.tolist()):
                for start in range(0, len(data), chunk_bytes):
                    if len(chunk) >= chunk_bytes:
                        yield self._rows(chunk)
                        chunk = bytearray()
                    chunk += data[start : start + chunk_bytes]
        yield self._rows(chunk)

    def _rows(self, data: bytearray | memoryview) -> np.ndarray:
        return np.frombuffer(data, self.field.dtype).reshape(-1, *self.field.shape)

    def _converted(self, values: np.ndarray) -> np.ndarray:
        if values.dtype == self.dtype:
            return values
        self.maps.framework.copy(converted := np.empty(values.shape, self.dtype), values)
        return converted

    def _verified_files(self, episodes: np.ndarray) -> dict[int, memoryview]:
        """Map the files of these episodes, and verify the checksum of each episode that is read for the first time."""
        maps = self.maps
        files, is_verified = maps.get(set(self.file[episodes].tolist())), self._is_verified.numpy()
        for number in files if maps.limit else ():
            if maps.is_new_copy(number, id(self)):  # the copy that was verified may have been evicted since
                is_verified[self.file == number] = False
        for episode in set(episodes[~is_verified[episodes]].tolist()):
            number = int(self.file[episode])
            if not self._matches_checksum(files[number], episode):
                files[number] = maps.refetch(number)
                if not self._matches_checksum(files[number], episode):
                    folder, _, _, path = maps.files[number]
                    raise folder.damage(path, f"does not match its checksum at byte {self.offset[episode]}")
            is_verified[episode] = True
        return files

    def _matches_checksum(self, file: memoryview, episode: int) -> bool:
        return hash_bytes(np.frombuffer(self._slice(file, episode), np.uint8)).encode() == self.checksum[episode]

    def _slice(self, file: memoryview, episode: int) -> memoryview:
        return file[self.offset[episode] : self.offset[episode] + self.size[episode]]


def _slices(
    files: dict[int, memoryview], numbers: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> list[memoryview]:
    places = zip(numbers.tolist(), starts.tolist(), stops.tolist(), strict=True)
    return [files[number][start:stop] for number, start, stop in places]


def _batch_dtype(field: Field) -> np.dtype:
    """Latents become float32 and tokens int64. Columns keep their dtype, unless torch cannot compute with it."""
    stored = np.dtype(field.dtype)
    if field.camera:
        return np.dtype(np.float32 if stored.kind == "f" else np.int64)
    return np.dtype(np.int64) if stored.kind == "u" and stored.itemsize > 1 else stored


class BufferPool:
    """Reusable buffers. Allocating the pages of a large batch takes longer than filling them."""

    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=_SPARE_BUFFERS)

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
