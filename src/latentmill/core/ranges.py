"""A remote object as a seekable file."""

import functools
import io
import os
from typing import Any, BinaryIO

from latentmill.core.storage import FileInfo, Storage

BLOCK_BYTES = 2**20
MOST_BLOCKS_AT_ONCE = 16
KEPT_BLOCKS = 48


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
