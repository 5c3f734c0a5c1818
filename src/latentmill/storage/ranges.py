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
from latentmill.storage.blocks import block_cache

RANGE_BYTES = 8 * 2**20


def open_ranged(storage: Storage, info: FileInfo) -> BinaryIO:
    return io.BufferedReader(_RangeReader(storage, info))


class _RangeReader(io.RawIOBase):
    def __init__(self, storage: Storage, info: FileInfo) -> None:
        self._storage, self._info = storage, info
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._info.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(self._info.size), b""))

    def _next(self, size: int) -> bytes | memoryview:
        if (size := min(size, self._info.size - self._position)) <= 0:
            return b""
        data = block_cache().read(self._storage, self._info, self._position, size)
        self._position += len(data)
        return data


@dataclass
class _Range:
    data: bytes | None = None
    fetching: threading.Lock = field(default_factory=threading.Lock)


class SharedReader:
    """Lets threads that read nearby bytes share one request, and prefetches the next range while they work."""

    def __init__(self, storage: Storage, info: FileInfo) -> None:
        self._fetch = functools.partial(storage.read, info.uri, stamp=info.stamp)
        self._size = info.size
        self._cached = functools.partial(block_cache().peek, info)
        self._ranges: dict[int, _Range] = {}  # the most recently used comes last
        self._lock = threading.Lock()

    def read(self, start: int, size: int) -> bytes:
        if (prefetched := self._cached(start, size)) is not None:
            return prefetched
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
