"""The shard files that windows are read from, memory-mapped so that all DataLoader workers share their pages."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from tqdm import tqdm

from latentmill.cache.disk_cache import DiskCache
from latentmill.core.errors import MachineError, describe
from latentmill.filesystems.base import CONCURRENT_REQUESTS
from latentmill.store.folder import Folder
from latentmill.store.version import unless_removed
from latentmill.training.frameworks import NumPy

MAX_MAPS = 8192  # Linux allows a process about 65,000, and one process may have several `Windows`


class ShardFile(NamedTuple):
    folder: Folder
    version: int
    disk_cache: DiskCache | None
    path: str


class ShardMaps:
    """Maps files on demand, and unmaps the oldest. A file is known by its position in `files`."""

    def __init__(self, framework: NumPy) -> None:
        self.framework = framework
        self.files: list[ShardFile] = []
        self.sizes: list[int] = []  # in bytes; 0 for a file that is read in place
        self.limit: int | None = None  # the size of the disk cache, if the files do not all fit in it
        self._maps: dict[int, memoryview] = {}  # the oldest comes first
        self._readers: dict[int, set[int]] = {}  # who has asked `is_new_copy` since each file was mapped

    def fetch_if_they_fit(self, needed: set[int]) -> None:
        """Download the needed files now if the disk cache can hold them all. Otherwise set `limit`."""
        listed = {folder: folder.list("shards") for folder in {file.folder for file in self.files if file.disk_cache}}
        self.sizes = [getattr(listed.get(file.folder, {}).get(file.path), "size", 0) for file in self.files]
        remote = {number: cache for number in sorted(needed) if (cache := self.files[number].disk_cache)}
        if remote and sum(self.sizes[n] for n in remote) > (limit := min(cache.limit for cache in remote.values())):
            self.limit = limit
        elif absent := [number for number in remote if not self._touch(number)]:
            total = sum(self.sizes[number] for number in absent)
            bar = tqdm(desc="Fetching shard files", total=total, unit="B", unit_scale=True, disable=None)
            with bar, ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
                for size in pool.map(lambda number: len(self._map(number)), absent):
                    bar.update(size)

    def get(self, numbers: set[int]) -> dict[int, memoryview]:
        """Return the bytes of each of these files."""
        if self.limit:
            for number in numbers:
                self._touch(number)
        if absent := sorted(number for number in numbers if number not in self._maps):
            self._unmap_unused(numbers, len(absent))
            with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
                self._maps |= zip(absent, (pool.map if self.limit else map)(self._map, absent), strict=True)
        return {number: self._maps[number] for number in numbers}

    def is_new_copy(self, number: int, reader: int) -> bool:
        """Return True the first time that `reader` asks after the file was mapped."""
        readers = self._readers.setdefault(number, set())
        is_new = reader not in readers
        readers.add(reader)
        return is_new

    def refetch(self, number: int) -> memoryview:
        """Download and map a file again after a checksum failed, since only the local copy may be damaged."""
        folder, _, disk_cache, path = self.files[number]
        if disk_cache:
            disk_cache.discard(folder, path)
        self._readers.pop(number, None)
        self._maps[number] = self._map(number)
        return self._maps[number]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": {}, "_readers": {}}

    def _unmap_unused(self, in_use: set[int], incoming: int) -> None:
        """Stay within MAX_MAPS, and let go of evicted copies, which keep their disk space while they are mapped."""
        excess = len(self._maps) + incoming - MAX_MAPS
        if excess <= 0 and not self.limit:
            return
        for age, number in enumerate([number for number in self._maps if number not in in_use]):
            folder, _, disk_cache, path = self.files[number]
            if age < excess or (self.limit and disk_cache and not disk_cache.path(folder, path).exists()):
                del self._maps[number]
                self._readers.pop(number, None)

    def _touch(self, number: int) -> bool:
        folder, _, disk_cache, path = self.files[number]
        return disk_cache is None or disk_cache.touch(disk_cache.path(folder, path))

    def _map(self, number: int) -> memoryview:
        folder, version, disk_cache, path = self.files[number]
        with unless_removed(folder, version):
            if disk_cache:
                with disk_cache.holding(folder, path) as copy:
                    return self._mapped(copy)
            try:
                return self._mapped(folder.locate(path))
            except FileNotFoundError:
                raise folder.damage(path, "is missing") from None

    def _mapped(self, path: str) -> memoryview:
        try:
            return self.framework.map_file(path)
        except (OSError, RuntimeError) as error:
            os.stat(path)  # raises FileNotFoundError if the file has just been deleted
            raise MachineError(f"Cannot map {path}: {describe(error)}. Check its permissions.") from error
