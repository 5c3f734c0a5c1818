"""Read many slices in bounded memory, with few requests."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

import numpy as np

from latentmill.store.folder import Folder
from latentmill.store.records import Slice
from latentmill.store.shards import read_slices

BATCH_BYTES = 32 * 2**20
_THREADS = 4  # each may hold a whole shard file


class HasSlice(Protocol):
    @property
    def stored(self) -> Slice: ...


T = TypeVar("T", bound=HasSlice)


def read_in_order(folder: Folder, items: Iterable[T]) -> Iterator[list[tuple[T, np.ndarray]]]:
    """The items with their values, in batches. Where a batch ends does not depend on the files."""

    def read(slices: list[Slice]) -> Iterator[np.ndarray]:
        return iter(list(read_slices(folder, slices)))

    with ThreadPoolExecutor(_THREADS) as pool:
        for batch in _batches(items):
            by_file = defaultdict(list)
            for item in batch:
                by_file[item.stored.file].append(item.stored)
            arrays = dict(zip(by_file, pool.map(read, by_file.values()), strict=True))
            yield [(item, next(arrays[item.stored.file])) for item in batch]


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        if (size := size + item.stored.size) >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
