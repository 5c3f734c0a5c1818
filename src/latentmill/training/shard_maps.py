"""The shards that windows are read from, memory-mapped so that all workers share their pages."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from latentmill.core.errors import MachineError, describe
from latentmill.reading.disk_cache import DiskCache
from latentmill.storage.base import CONCURRENT_REQUESTS
from latentmill.store.folder import Folder
from latentmill.store.version import unless_removed

MOST_MAPS = 20_000  # Linux allows a process about 65,000


class Shard(NamedTuple):
    folder: Folder
    version: int
    mirror: DiskCache | None
    file: str


class ShardMaps:
    def __init__(self) -> None:
        self.shards: list[Shard] = []
        self.sizes: list[int] = []
        self.limit: int | None = None  # the cache's, if the shards do not all fit
        self._maps: dict[int, memoryview] = {}
        self._readers: dict[int, set[int]] = {}

    def fetch_if_they_fit(self, needed: set[int]) -> None:
        listed = {folder: folder.list("shards") for folder in {shard.folder for shard in self.shards}}
        self.sizes = [getattr(listed[shard.folder].get(shard.file), "size", 0) for shard in self.shards]
        remote = {number: shard.mirror for number, shard in enumerate(self.shards) if shard.mirror and number in needed}
        if remote and sum(self.sizes[n] for n in remote) > (limit := min(mirror.limit for mirror in remote.values())):
            self.limit = limit
        elif absent := [number for number in remote if not self._touch(number)]:
            total = sum(self.sizes[number] for number in absent)
            bar = tqdm(desc="Fetching shards", total=total, unit="B", unit_scale=True, disable=None)
            with bar, ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
                for mapped in pool.map(self._map, absent):
                    bar.update(len(mapped))

    def get(self, numbers: set[int]) -> dict[int, memoryview]:
        """The bytes of these shards, and perhaps of others."""
        if self.limit:
            for number in numbers:
                self._touch(number)
        if absent := sorted(numbers - self._maps.keys()):
            kept = (n for n in self._maps if n in numbers or (len(self._maps) < MOST_MAPS and self._is_on_disk(n)))
            if self.limit or len(self._maps) >= MOST_MAPS:  # a copy that is evicted keeps its space while it is mapped
                self._maps = {number: self._maps[number] for number in kept}
            with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
                self._maps |= zip(absent, (pool.map if self.limit else map)(self._map, absent), strict=True)
        return self._maps

    def is_new_copy(self, number: int, reader: int) -> bool:
        """True once for each reader, after each time that the shard is mapped."""
        is_new = reader not in self._readers[number]
        self._readers[number].add(reader)
        return is_new

    def refetch(self, number: int) -> memoryview:
        """For a shard that failed a checksum, which may be the fault of its copy."""
        folder, _, mirror, file = self.shards[number]
        if mirror:
            mirror.discard(folder, file)
        self._maps[number] = self._map(number)
        return self._maps[number]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": {}}

    def _touch(self, number: int) -> bool:
        folder, _, mirror, file = self.shards[number]
        return mirror is None or mirror.touch(mirror.path(folder, file))

    def _is_on_disk(self, number: int) -> bool:
        folder, _, mirror, file = self.shards[number]
        return mirror is None or mirror.path(folder, file).exists()

    def _map(self, number: int) -> memoryview:
        folder, version, mirror, file = self.shards[number]
        self._readers[number] = set()
        with unless_removed(folder, version):
            if mirror:
                with mirror.holding(folder, file) as path:
                    return _mapped(path)
            try:
                return _mapped(folder.locate(file))
            except FileNotFoundError:
                raise folder.damage(file, "is missing") from None


def _mapped(path: str) -> memoryview:
    size = os.path.getsize(path)
    try:  # Python's own mmap would keep a descriptor open for each shard
        return torch.from_file(path, shared=False, size=size, dtype=torch.uint8).numpy().data
    except RuntimeError as error:
        os.stat(path)
        raise MachineError(f"Cannot map {path}: {describe(error)}. Check its permissions.") from error
