"""Fetch shard files into a disk cache: all at the start if they fit, those of a batch, and those of the next block."""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from latentmill.cache.disk_cache import DiskCache, OpenCopy
from latentmill.core.errors import Error, JobError
from latentmill.filesystems.base import CONCURRENT_REQUESTS
from latentmill.store.folder import Folder
from latentmill.store.version import unless_removed

_SHARE_OF_TIME_TOUCHING = 0.02

Upcoming = tuple[int, ...]  # the numbers of the files that a rank reads now and next, in that order


class Copy(NamedTuple):
    """Where a shard file's copy belongs. It need not be there."""

    disk_cache: DiskCache
    path: Path
    folder: Folder
    version: int
    file: str
    size: int  # 0 if it is not known

    @contextmanager
    def opened(self) -> Iterator[OpenCopy]:
        disk_cache, path, folder, version, file, size = self
        with unless_removed(folder, version), disk_cache.holding(path, folder, file, size) as copy:
            yield copy

    def fetch(self) -> int:
        with self.opened():
            return self.size

    def touch(self) -> bool:
        return self.disk_cache.touch(self.path)


def bytes_of(copies: Iterable[Copy]) -> int:
    return sum({copy.path: copy.size for copy in copies}.values())


def limit_of(copies: Iterable[Copy]) -> int:
    return min(copy.disk_cache.limit for copy in copies)


class Demand:
    """The copies that one `Windows` needs. Those of the others in this process compete for the same room."""

    def __init__(self, copies: Collection[Copy]) -> None:
        self._copies = list(copies)
        _demands.add(self)

    def fetch_if_it_fits(self) -> bool:
        folders = {copy.disk_cache.folder for copy in self._copies}
        wanted = (copy for demand in _demands for copy in demand._copies if copy.disk_cache.folder in folders)
        if not self._copies or bytes_of(wanted) > limit_of(self._copies):
            return False
        if absent := [copy for copy in self._copies if not copy.touch()]:
            bar = tqdm(desc="Fetching shard files", total=bytes_of(absent), unit="B", unit_scale=True, disable=None)
            with bar, ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
                for size in pool.map(Copy.fetch, absent):
                    bar.update(size)
        return True


_demands: weakref.WeakSet[Demand] = weakref.WeakSet()


class Fetcher:
    """Runs in each process that reads batches. Those of one rank fetch the same files, and only one downloads each."""

    def __init__(self, copies: Mapping[int, Copy]) -> None:
        self._copies, self._limit = copies, limit_of(copies.values())
        self._planned: tuple[int, Upcoming] | None = None  # with the process, since a forked one has no threads
        self._queue: deque[Copy] = deque()
        self._next_touch = 0.0

    def prepare(self, files: Iterable[int], upcoming: Upcoming | None) -> None:
        """Download a batch's files side by side, and then start on the `upcoming` ones in the background."""
        needed = [self._copies[number] for number in files if number in self._copies]
        if (size := bytes_of(needed)) > self._limit:
            raise JobError(
                f"`cache_size` is {self._limit:,} bytes, and the shard files of one batch have {size:,}. Raise it, or "
                "make the batch smaller. In place of `shuffle=True`, use `sampler()`, which reads few files at a time."
            )
        is_new = self._planned != (os.getpid(), upcoming)
        later = self._keep(upcoming) if upcoming and (is_new or time.monotonic() > self._next_touch) else []
        if not all(copy.path.exists() for copy in needed):
            absent = [copy for copy in needed if not copy.touch()]
            with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
                list(pool.map(Copy.fetch, absent))
        if upcoming and is_new:
            self._queue.clear()
            self._planned, self._queue = (os.getpid(), upcoming), deque(later)
            for _ in later[:CONCURRENT_REQUESTS]:
                threading.Thread(target=_fetch_all, args=[self._queue], name="latentmill-fetch", daemon=True).start()

    def _keep(self, upcoming: Upcoming) -> list[Copy]:
        """Mark these copies as used, so that any process evicts others first. Return those that are absent."""
        started = time.monotonic()
        absent = [copy for number in upcoming if not (copy := self._copies[number]).touch()]
        self._next_touch = started + (time.monotonic() - started) / _SHARE_OF_TIME_TOUCHING
        return absent


def _fetch_all(queue: deque[Copy]) -> None:
    with suppress(IndexError):
        while copy := queue.popleft():
            with suppress(Error):  # the batch that needs the file tries again, and raises it
                copy.fetch()
