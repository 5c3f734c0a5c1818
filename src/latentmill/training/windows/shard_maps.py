"""The shard files that windows are read from. Those that are read in place are memory-mapped.

A map would keep an evicted copy's disk space for as long as its process lives. So copies in a disk cache are mapped
only if they all fit and the user has set no `cache_size`. Otherwise each is opened for each read, which is slower.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from latentmill.cache.disk_cache import DiskCache, OpenCopy
from latentmill.core.errors import MachineError, describe
from latentmill.store.folder import Folder
from latentmill.store.version import unless_removed
from latentmill.training.frameworks import NumPy
from latentmill.training.windows.copies import Copy, Demand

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
        self.copies: dict[int, Copy] = {}  # of the files that windows need from a disk cache
        self._demand: Demand | None = None
        self._mappable: dict[int, int] = {}  # the stamp of the one copy of each file that every process may map
        self._maps: dict[int, memoryview] = {}  # the oldest comes first

    def fetch_if_they_fit(self, needed: set[int]) -> None:
        """Fill `copies`, and download them now if the disk cache can hold them all."""
        remote = {number: self.files[number] for number in sorted(needed) if self.files[number].disk_cache}
        listed = {folder: folder.list("shards") for folder in {file.folder for file in remote.values()}}
        for number, (folder, version, disk_cache, path) in remote.items():
            assert disk_cache
            disk_cache.check_room(size := getattr(listed[folder].get(path), "size", 0))
            self.copies[number] = Copy(disk_cache, disk_cache.path(folder, path), folder, version, path, size)
        self._demand = Demand(self.copies.values())
        if self._demand.fetch_if_it_fits() and all(copy.disk_cache.has_default_limit for copy in self.copies.values()):
            with suppress(FileNotFoundError):
                self._mappable = {number: copy.path.stat().st_mtime_ns for number, copy in self.copies.items()}

    def mapped(self, numbers: set[int]) -> dict[int, memoryview] | None:
        """The bytes of each of these files, if all are mapped already."""
        maps = self._maps
        return maps if numbers <= maps.keys() else None

    @contextmanager
    def opened(self, number: int) -> Iterator[memoryview | OpenCopy]:
        """Open one file at a time."""
        if number not in self._maps and (copy := self._copy(number)):
            with copy.opened() as file:
                if file.stamp != self._mappable.get(number):
                    yield file
                    return
                self._keep(number, self._mapped(str(copy.path)))
        elif number not in self._maps:
            self._keep(number, self._map(number))
        yield self._maps[number]

    def discard(self, number: int) -> None:
        """Make `opened` get a file anew after a checksum failed, since only the local copy may be damaged."""
        self._maps.pop(number, None)
        if copy := self._copy(number):
            copy.disk_cache.discard(copy.path)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": {}}

    def _keep(self, number: int, mapped: memoryview) -> None:
        if len(self._maps) >= MAX_MAPS:
            del self._maps[next(iter(self._maps))]
        self._maps[number] = mapped

    def _copy(self, number: int) -> Copy | None:
        folder, version, disk_cache, path = self.files[number]
        if number in self.copies or disk_cache is None:
            return self.copies.get(number)
        return Copy(disk_cache, disk_cache.path(folder, path), folder, version, path, 0)  # as statistics may need

    def _map(self, number: int) -> memoryview:
        folder, version, _, path = self.files[number]
        with unless_removed(folder, version):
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
