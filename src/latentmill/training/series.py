"""One field of many episodes: where its rows lie, and gathering those of a batch of windows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from latentmill.core.hashing import hash_bytes
from latentmill.store.records import Field
from latentmill.training.shard_maps import ShardMaps

_LARGE_ROW_BYTES = 512  # beyond which it pays not to copy the rows that a window skips
_SLICES_PER_CALL = 16  # that Python cuts in the time of one call into NumPy


@dataclass
class Series:
    """Each array has a value for each episode. None holds Python objects, whose counts a forked worker would copy."""

    field: Field
    shape: tuple[int, ...]  # of a window's rows: (L + 1,), (L,) or (L, k)
    skip: int  # stored rows from one of a window's rows to the next
    pace: int  # stored rows for each latent step
    shard: np.ndarray
    offset: np.ndarray  # of the episode's slice, in bytes
    size: np.ndarray
    checksum: np.ndarray
    origin: np.ndarray  # the stored row at which a window from step 0 starts

    def __post_init__(self) -> None:
        self._row_bytes = math.prod(self.field.shape) * np.dtype(self.field.dtype).itemsize
        self._is_checked = torch.zeros(len(self.shard), dtype=torch.bool).share_memory_()  # once for all workers

    def gather(self, maps: ShardMaps, episodes: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """[B, *shape, *field.shape], in memory of its own."""
        shards = self.shard[episodes]
        files = self._checked(maps, episodes, numbers := set(shards.tolist()))
        at = self.offset[episodes] + (self.origin[episodes] + starts * self.pace) * self._row_bytes
        rows, skip = math.prod(self.shape), self.skip
        size = ((rows - 1) * skip + 1) * self._row_bytes
        if skip > 1 and self._row_bytes > _LARGE_ROW_BYTES:
            at = (at[:, None] + np.arange(rows) * skip * self._row_bytes).ravel()
            shards, size, skip = shards.repeat(rows), self._row_bytes, 1
        data = _copied(files, numbers, shards, at, size)
        values = np.frombuffer(data, self.field.dtype).reshape(len(episodes), -1, *self.field.shape)[:, ::skip]
        return np.ascontiguousarray(values).reshape(len(episodes), *self.shape, *self.field.shape)

    def whole(self, maps: ShardMaps, episodes: np.ndarray) -> Iterator[np.ndarray]:
        """All rows of these episodes, a shard at a time."""
        episodes = episodes[np.argsort(self.shard[episodes], kind="stable")]
        for group in np.split(episodes, np.flatnonzero(np.diff(self.shard[episodes])) + 1):
            file = self._checked(maps, group, {number := int(self.shard[group[0]])})[number]
            data = b"".join(self._slice(file, episode) for episode in group)
            yield np.frombuffer(data, self.field.dtype).reshape(-1, *self.field.shape)

    def _checked(self, maps: ShardMaps, episodes: np.ndarray, shards: set[int]) -> dict[int, memoryview]:
        files, is_checked = maps.get(shards), self._is_checked.numpy()
        for number in shards if maps.limit else ():
            if maps.is_new_copy(number, id(self)):  # it was evicted and fetched again, so it is not what was checked
                is_checked[self.shard == number] = False
        for episode in set(episodes[~is_checked[episodes]].tolist()):
            number = int(self.shard[episode])
            if not (self._is_sound(files[number], episode) or self._is_sound(maps.refetch(number), episode)):
                folder, _, _, file = maps.shards[number]
                raise folder.damage(file, f"does not match its checksum at byte {self.offset[episode]}")
            is_checked[episode] = True
        return files

    def _is_sound(self, file: memoryview, episode: int) -> bool:
        return hash_bytes(np.frombuffer(self._slice(file, episode), np.uint8)).encode() == self.checksum[episode]

    def _slice(self, file: memoryview, episode: int) -> memoryview:
        return file[self.offset[episode] : self.offset[episode] + self.size[episode]]


def _copied(
    files: dict[int, memoryview], numbers: set[int], shards: np.ndarray, at: np.ndarray, size: int
) -> bytearray | np.ndarray:
    """`size` bytes from each offset in each shard, end to end. `numbers` are the distinct shards."""
    if len(numbers) * _SLICES_PER_CALL > len(at):
        return bytearray().join([files[n][a : a + size] for n, a in zip(shards.tolist(), at.tolist(), strict=True)])
    data = np.empty(len(at), f"V{size}")
    for number in numbers:
        # An item that starts at every byte, so that one index copies them all.
        items = np.ndarray(len(files[number]) - size + 1, data.dtype, files[number], strides=1)
        if len(numbers) == 1:
            return items[at]
        own = shards == number
        data[own] = items[at[own]]
    return data
