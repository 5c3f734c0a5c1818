"""A shard file with one large tensor, sent to the store in parts while the rest of it is still being encoded."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

import numpy as np

from latentmill.core.errors import Error, MachineError
from latentmill.core.hashing import raw_bytes
from latentmill.store.folder import Folder
from latentmill.store.shards import safetensors_header

T = TypeVar("T")

PART_BYTES = 8 * 2**20
_MOST_PARTS = 10_000  # S3's limit


class UploadPool:
    """Threads that write parts. `submit` waits while all of them are busy, which bounds the parts in memory."""

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, "latentmill-upload")
        self._free = threading.Semaphore(threads)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        self._free.acquire()
        future = self._pool.submit(work)
        future.add_done_callback(lambda _: self._free.release())
        return future

    def close(self) -> None:
        self._pool.shutdown()


class StreamedFile:
    """The tensor's shape is known beforehand, so its header comes first. The file appears only on `finish`."""

    def __init__(
        self, folder: Folder, path: str, name: str, dtype: np.dtype, shape: tuple[int, ...], pool: UploadPool
    ) -> None:
        header, _ = safetensors_header({name: (dtype, shape)})
        self.path, self.data_offset = path, len(header)
        self._folder, self._pool = folder, pool
        self._size = len(header) + dtype.itemsize * int(np.prod(shape))
        self._part_bytes = max(PART_BYTES, -(-self._size // _MOST_PARTS))
        self._upload = pool.submit(lambda: folder.start_upload(path))
        self._parts: list[Future[None]] = []
        self._buffers: list[memoryview] = []  # of the next part
        self._appended = 0
        self._append(memoryview(header))

    def append(self, values: np.ndarray) -> None:
        """Add the next rows. They must not change afterwards, since they are not copied."""
        self._append(raw_bytes(values))

    def finish(self) -> None:
        try:
            for part in self._parts:
                part.result()
            if self._appended != self._size or not self._upload.result().finish():
                raise MachineError(f"{self._folder.uri}/{self.path} could not be completed. Run again.")
        except BaseException:
            self.discard()
            raise

    def discard(self) -> None:
        wait(self._parts)
        with suppress(Error):
            self._upload.result().discard()

    def _append(self, data: memoryview) -> None:
        while data:
            room = self._part_bytes - self._appended % self._part_bytes
            self._buffers.append(data[:room])
            self._appended += len(self._buffers[-1])
            data = data[room:]
            if self._appended % self._part_bytes == 0 or self._appended == self._size:
                self._send()

    def _send(self) -> None:
        number, buffers, self._buffers = len(self._parts), self._buffers, []
        for part in self._parts[-64:]:
            if part.done():
                part.result()  # a store that fails ends the run now, and not at the end of a long episode
        offset = number * self._part_bytes
        self._parts.append(self._pool.submit(lambda: self._upload.result().write(number, offset, buffers)))
