"""A seekable file over anything that can read a range of bytes."""

import io
import os
from collections.abc import Callable
from typing import Any


class RangeReader(io.RawIOBase):
    def __init__(self, size: int, read: Callable[[int, int], bytes | memoryview]) -> None:
        """`read(start, size)` may return fewer bytes than it is asked for."""
        self._size, self._read, self._position = size, read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(self._size), b""))

    def _next(self, size: int) -> bytes | memoryview:
        if (size := min(size, self._size - self._position)) <= 0:
            return b""
        data = self._read(self._position, size)
        self._position += len(data)
        return data
