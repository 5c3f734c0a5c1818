"""Read a remote object with few, large range requests: as a seekable file, or from many threads at once."""

import functools
import io
import os
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from latentmill.core.machine import spare_threads
from latentmill.core.uris import FileInfo
from latentmill.storage.base import Storage

BLOCK_BYTES = 2**20
MAX_BLOCKS_PER_REQUEST = 16
CACHED_BLOCKS = 48
RANGE_BYTES = 8 * 2**20


def open_ranged(storage: Storage, info: FileInfo) -> BinaryIO:
    return io.BufferedReader(_RangeReader(storage, info))


class _RangeReader(io.RawIOBase):
    """Serves small reads from cached blocks, and a large read with one request. Sequential reads prefetch more."""

    def __init__(self, storage: Storage, info: FileInfo) -> None:
        self._fetch = functools.partial(storage.read, info.uri)
        self._size = info.size
        self._position = 0
        self._blocks: dict[int, bytes] = {}  # the most recently used comes last
        self._last_request = range(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._size - self._position)
        if size <= 0:
            return 0
        index, start = divmod(self._position, BLOCK_BYTES)
        if size >= BLOCK_BYTES and index not in self._blocks:
            data = self._fetch(self._position, size)
        else:
            data = self._block(index)[start : start + size]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _block(self, index: int) -> bytes:
        if index not in self._blocks:
            count = min(2 * len(self._last_request), MAX_BLOCKS_PER_REQUEST) if index == self._last_request.stop else 0
            self._last_request = wanted = range(index, index + max(count, 1))
            data = self._fetch(index * BLOCK_BYTES, len(wanted) * BLOCK_BYTES)
            self._blocks |= {index + n: data[n * BLOCK_BYTES : (n + 1) * BLOCK_BYTES] for n in range(len(wanted))}
        self._blocks[index] = self._blocks.pop(index)
        for oldest in list(self._blocks)[:-CACHED_BLOCKS]:
            del self._blocks[oldest]
        return self._blocks[index]


@dataclass
class _Range:
    data: bytes | None = None
    fetching: threading.Lock = field(default_factory=threading.Lock)


class SharedReader:
    """Lets threads that read nearby bytes share one request, and prefetches the next range while they work."""

    def __init__(self, storage: Storage, info: FileInfo) -> None:
        self._fetch = functools.partial(storage.read, info.uri)
        self._size = info.size
        self._ranges: dict[int, _Range] = {}  # the most recently used comes last
        self._lock = threading.Lock()

    def read(self, start: int, size: int) -> bytes:
        if size >= RANGE_BYTES // 2:
            return self._fetch(start, size)
        indices = range(start // RANGE_BYTES, -(-min(start + size, self._size) // RANGE_BYTES))
        ahead = indices.stop
        if ahead - 2 in self._ranges and ahead not in self._ranges and ahead * RANGE_BYTES < self._size:
            threading.Thread(target=self._fetch_ahead, args=(ahead,), name="latentmill-fetcher", daemon=True).start()
        firsts = {index: start - index * RANGE_BYTES for index in indices}
        return b"".join(self._range(index)[max(first, 0) : first + size] for index, first in firsts.items())

    def _fetch_ahead(self, index: int) -> None:
        with suppress(Exception):  # the thread that needs these bytes will request them again, and see the error
            self._range(index)

    def _range(self, index: int) -> bytes:
        with self._lock:
            cached = self._ranges[index] = self._ranges.pop(index, _Range())
            if len(self._ranges) > 2 * spare_threads() + 2:
                del self._ranges[next(iter(self._ranges))]
        with cached.fetching:
            if cached.data is None:
                cached.data = self._fetch(index * RANGE_BYTES, RANGE_BYTES)
            return cached.data
