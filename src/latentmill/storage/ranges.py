"""A remote object, read in few and large requests: as a seekable file, or by many threads at once."""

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
MOST_BLOCKS_AT_ONCE = 16
KEPT_BLOCKS = 48
STRETCH_BYTES = 8 * 2**20


def open_ranged(storage: Storage, info: FileInfo) -> BinaryIO:
    return io.BufferedReader(_RangeReader(storage, info))


class _RangeReader(io.RawIOBase):
    """Small reads share cached blocks. Requests grow while the file is read in order, and a large read is one."""

    def __init__(self, storage: Storage, info: FileInfo) -> None:
        self._fetch = functools.partial(storage.read, info.uri)
        self._size = info.size
        self._position = 0
        self._blocks: dict[int, bytes] = {}  # the last used comes last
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
            count = min(2 * len(self._last_request), MOST_BLOCKS_AT_ONCE) if index == self._last_request.stop else 0
            self._last_request = wanted = range(index, index + max(count, 1))
            data = self._fetch(index * BLOCK_BYTES, len(wanted) * BLOCK_BYTES)
            self._blocks |= {index + n: data[n * BLOCK_BYTES : (n + 1) * BLOCK_BYTES] for n in range(len(wanted))}
        self._blocks[index] = self._blocks.pop(index)
        for oldest in list(self._blocks)[:-KEPT_BLOCKS]:
            del self._blocks[oldest]
        return self._blocks[index]


@dataclass
class _Stretch:
    data: bytes | None = None
    fetching: threading.Lock = field(default_factory=threading.Lock)


class SharedReader:
    """Threads that read near one another share each request, and the next is on its way while they work."""

    def __init__(self, storage: Storage, info: FileInfo) -> None:
        self._fetch = functools.partial(storage.read, info.uri)
        self._size = info.size
        self._stretches: dict[int, _Stretch] = {}  # the last used comes last
        self._lock = threading.Lock()

    def read(self, start: int, size: int) -> bytes:
        if size >= STRETCH_BYTES // 2:
            return self._fetch(start, size)
        indices = range(start // STRETCH_BYTES, -(-min(start + size, self._size) // STRETCH_BYTES))
        ahead = indices.stop
        if ahead - 2 in self._stretches and ahead not in self._stretches and ahead * STRETCH_BYTES < self._size:
            threading.Thread(target=self._fetch_ahead, args=(ahead,), name="latentmill-fetcher", daemon=True).start()
        firsts = {index: start - index * STRETCH_BYTES for index in indices}
        return b"".join(self._stretch(index)[max(first, 0) : first + size] for index, first in firsts.items())

    def _fetch_ahead(self, index: int) -> None:
        with suppress(Exception):  # whoever needs these bytes asks again
            self._stretch(index)

    def _stretch(self, index: int) -> bytes:
        with self._lock:
            stretch = self._stretches[index] = self._stretches.pop(index, _Stretch())
            if len(self._stretches) > 2 * spare_threads() + 2:
                del self._stretches[next(iter(self._stretches))]
        with stretch.fetching:
            if stretch.data is None:
                stretch.data = self._fetch(index * STRETCH_BYTES, STRETCH_BYTES)
            return stretch.data
