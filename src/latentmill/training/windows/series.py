"""Read one field of many episodes from their shard files, a batch of windows at a time."""

import math
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentmill.cache.disk_cache import OpenCopy
from latentmill.core.hashing import Hasher
from latentmill.store.records import Field
from latentmill.training.windows.shard_maps import ShardMaps

CHUNK_BYTES = 16 * 2**20  # about how much `all_rows` yields at a time
LARGE_RUN_BYTES = 64 * 2**10  # such a run of rows is converted straight from the file into the batch
_SLICE_COST_BYTES = 1024  # copying so many bytes takes as long as cutting one more slice out of a file
_SPARE_BUFFERS = 2
_IN_PLACE = 1  # stands for the stamp of a file that is mapped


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
        # The stamp of the copy in which each episode matched its checksum. Shared, so one worker does it for all.
        self._verified_in = self.maps.framework.shared_zeros(len(self.file), "int64")
        self._buffers = BufferPool()

    def gather(self, episodes: np.ndarray, rows: np.ndarray, run: int = 1) -> np.ndarray:
        """Copy `run` consecutive rows from each of `rows` [B, n] into a new array [B * n * run, *field.shape]."""
        values = self._gather(episodes, rows, run)
        for order, has_order in self.orders:
            own = has_order[episodes].repeat(len(values) // len(episodes))
            values[own] = values[own][..., order]
        return values

    def _gather(self, episodes: np.ndarray, rows: np.ndarray, run: int) -> np.ndarray:
        origins = self.offset[episodes] - self.first_row[episodes] * self.row_bytes
        if (count := rows.shape[1]) > 1 and run == 1:
            lowest = rows.min(1)
            spans = rows.max(1) + 1 - lowest
            if spans.sum() * self.row_bytes <= rows.size * _SLICE_COST_BYTES:  # copy the rows in between too
                starts = origins + lowest * self.row_bytes
                covered = self._joined(episodes, starts, starts + spans * self.row_bytes)
                return self._converted(covered.take((rows + (spans.cumsum() - spans - lowest)[:, None]).ravel(), 0))
        starts = (origins[:, None] + rows * self.row_bytes).ravel()
        places = episodes.repeat(count), starts, starts + run * self.row_bytes
        if run * self.row_bytes < LARGE_RUN_BYTES:
            return self._converted(self._joined(*places))
        values = self._buffers.empty((len(starts), run, *self.field.shape), self.dtype)
        for position, data in self._file_by_file(*places):
            self.maps.framework.copy(values[position], self._rows(data))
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
            with self._verified(int(self.file[group[0, 0]]), group[:, 0].tolist()) as file:
                for first, stop in (group[:, 1:] + self.offset[group[:, :1]]).tolist():
                    for start in range(first, stop, chunk_bytes):
                        if len(chunk) >= chunk_bytes:
                            yield self._rows(chunk)
                            chunk = bytearray()
                        chunk += file[start : min(start + chunk_bytes, stop)]
        yield self._rows(chunk)

    def _rows(self, data: bytearray | memoryview) -> np.ndarray:
        return np.frombuffer(data, self.field.dtype).reshape(-1, *self.field.shape)

    def _converted(self, values: np.ndarray) -> np.ndarray:
        if values.dtype == self.dtype:
            return values
        self.maps.framework.copy(converted := np.empty(values.shape, self.dtype), values)
        return converted

    def _joined(self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The rows in these ranges of bytes, each in its episode's file."""
        numbers = self.file[episodes].tolist()
        if (files := self.maps.mapped(set(numbers))) and self._verified_in.numpy()[episodes].all():
            places = zip(numbers, starts.tolist(), stops.tolist(), strict=True)
            return self._rows(bytearray().join([files[number][start:stop] for number, start, stop in places]))
        found = dict(self._file_by_file(episodes, starts, stops))
        return self._rows(bytearray().join([found[position] for position in range(len(found))]))

    def _file_by_file(
        self, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> Iterator[tuple[int, memoryview]]:
        """Yield each range's position and its bytes."""
        by_file, owners, parts = defaultdict(list), episodes.tolist(), list(map(slice, starts.tolist(), stops.tolist()))
        for position, number in enumerate(self.file[episodes].tolist()):
            by_file[number].append(position)
        for number, positions in by_file.items():
            with self._verified(number, {owners[position] for position in positions}) as file:
                yield from ((position, file[parts[position]]) for position in positions)

    @contextmanager
    def _verified(self, number: int, episodes: Collection[int]) -> Iterator[memoryview | OpenCopy]:
        """Open a file, and verify the checksum of each episode that is read from this copy for the first time."""
        for _ in range(2):
            with self.maps.opened(number) as file:
                if (damaged := self._first_damaged(file, episodes)) is None:
                    yield file
                    return
            self.maps.discard(number)
        folder, _, _, path = self.maps.files[number]
        raise folder.damage(path, f"does not match its checksum at byte {damaged}")

    def _first_damaged(self, file: memoryview | OpenCopy, episodes: Collection[int]) -> int | None:
        """The offset of an episode that does not match its checksum."""
        stamp, verified_in = file.stamp if isinstance(file, OpenCopy) else _IN_PLACE, self._verified_in.numpy()
        for episode in episodes:
            if verified_in[episode] != stamp:
                stop = (first := int(self.offset[episode])) + int(self.size[episode])
                hasher = Hasher()
                for start in range(first, stop, CHUNK_BYTES):
                    hasher.update(file[start : min(start + CHUNK_BYTES, stop)])
                if hasher.hexdigest().encode() != self.checksum[episode]:
                    return first
                verified_in[episode] = stamp
        return None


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
