"""A cache of blocks of remote files, shared by all threads, so that opening a file again fetches nothing."""

import functools
import io
import os
import queue
import threading
from collections import OrderedDict
from contextlib import suppress
from itertools import takewhile
from typing import BinaryIO

from latentmill.core.uris import FileInfo
from latentmill.filesystems.base import CONCURRENT_REQUESTS, Storage
from latentmill.filesystems.ranges import RangeReader

BLOCK_BYTES = 2**20
CAPACITY_BYTES = 128 * 2**20  # a long video is read twice, to hash it and to decode it
MOST_BLOCKS_AHEAD = 8


class _Fetch:
    """Consecutive blocks. The first thread that needs them fetches them, and the others wait for it."""

    def __init__(self, storage: Storage, info: FileInfo, blocks: range) -> None:
        self.info, self.blocks, self.start = info, blocks, blocks.start * BLOCK_BYTES
        self.size = min(len(blocks) * BLOCK_BYTES, info.size - self.start)
        self.is_evicted = False
        self._storage, self._fetching = storage, threading.Lock()
        self._data: bytes | None = None

    def data(self) -> bytes:
        with self._fetching:
            if self._data is None:
                self._data = self._storage.read(self.info.uri, self.start, self.size, self.info.stamp)
            return self._data


class BlockCache:
    def __init__(self) -> None:
        self.capacity = CAPACITY_BYTES
        self._blocks: dict[tuple[FileInfo, int], _Fetch] = {}
        self._requests: OrderedDict[_Fetch, None] = OrderedDict()  # the most recently used comes last
        self._bytes = 0
        self._lock = threading.Lock()
        self._queued: queue.SimpleQueue[_Fetch] = queue.SimpleQueue()
        self._fetchers = 0

    def read(self, storage: Storage, info: FileInfo, start: int, size: int) -> bytes | memoryview:
        """Up to `size` bytes, from one request. A large read of bytes that are not here bypasses the cache."""
        index = start // BLOCK_BYTES
        with self._lock:
            request = self._blocks.get((info, index))
            if request or size <= BLOCK_BYTES:
                request = request or self._add(storage, info, range(index, index + 1))
                self._requests.move_to_end(request)
                self._read_ahead(storage, info, index)
        if request is None:
            return storage.read(info.uri, start, size, info.stamp)
        return memoryview(request.data())[start - request.start :][:size]

    def prefetch(self, storage: Storage, info: FileInfo) -> int:
        """Start fetching a whole file with one request. Return the number of bytes that were not here yet."""
        with self._lock:
            return self._queue(storage, info, range(_block_count(info)))

    def clear(self) -> None:
        with self._lock:
            self._evict(down_to=0)

    def _read_ahead(self, storage: Storage, info: FileInfo, index: int) -> None:
        """The longer a file has been read in order, the further ahead we fetch. Less than a quarter can be wasted."""
        earlier = range(index - 1, index - 1 - 8 * MOST_BLOCKS_AHEAD, -1)
        if behind := len(list(takewhile(lambda own: (info, own) in self._blocks, earlier))):
            ahead = -(-behind // 8)
            lacking = next((own for own in range(index + 1, index + 1 + ahead) if (info, own) not in self._blocks), 0)
            if lacking:
                self._queue(storage, info, range(lacking, min(lacking + ahead, _block_count(info))))

    def _queue(self, storage: Storage, info: FileInfo, blocks: range) -> int:
        """Fetch the first run of these blocks that is not here, in the background."""
        first = next((own for own in blocks if (info, own) not in self._blocks), None)
        if first is None:
            return 0
        stop = next((own for own in range(first, blocks.stop) if (info, own) in self._blocks), blocks.stop)
        self._queued.put(request := self._add(storage, info, range(first, stop)))
        if self._fetchers < 2 * CONCURRENT_REQUESTS:  # daemons, since one may be waiting out an outage when we exit
            threading.Thread(target=self._fetch_queued, name="latentmill-fetcher", daemon=True).start()
            self._fetchers += 1
        return request.size

    def _add(self, storage: Storage, info: FileInfo, blocks: range) -> _Fetch:
        request = _Fetch(storage, info, blocks)
        self._evict(down_to=self.capacity - request.size)
        self._blocks.update(((info, index), request) for index in blocks)
        self._requests[request] = None
        self._bytes += request.size
        return request

    def _evict(self, down_to: int) -> None:
        while self._bytes > max(down_to, 0):
            oldest, _ = self._requests.popitem(last=False)
            oldest.is_evicted = True
            self._bytes -= oldest.size
            for index in oldest.blocks:
                del self._blocks[oldest.info, index]

    def _fetch_queued(self) -> None:
        while True:
            request = self._queued.get()
            with suppress(Exception):  # the thread that needs these bytes will request them again, and see the error
                if not request.is_evicted:
                    request.data()
            del request  # or an idle thread would keep its bytes


@functools.cache
def _cache_of(process: int) -> BlockCache:
    return BlockCache()


def block_cache() -> BlockCache:
    """This process's cache. Threads do not survive a fork."""
    return _cache_of(os.getpid())


def open_ranged(storage: Storage, info: FileInfo) -> BinaryIO:
    """Open a remote object as a seekable file, which is read through the cache."""
    return io.BufferedReader(RangeReader(info.size, lambda start, size: block_cache().read(storage, info, start, size)))


def _block_count(info: FileInfo) -> int:
    return -(-info.size // BLOCK_BYTES)
