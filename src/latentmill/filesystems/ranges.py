"""Read a remote object with few, large range requests, as a seekable file."""

import io
import os
from typing import Any, BinaryIO

from latentmill.core.uris import FileInfo
from latentmill.filesystems.base import Storage
from latentmill.filesystems.blocks import block_cache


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
