"""Shuffling a few shards at a time, so that an epoch fetches each shard once however small the cache."""

import os
from collections.abc import Iterator

import numpy as np
from torch.utils.data import Sampler

from latentmill.training.batches import WindowIndex
from latentmill.training.noise import Noise, rank_and_world

MOST_SHARDS_AT_ONCE = 64
_BLOCKS_IN_CACHE = 3  # the workers are in two at the end of each, and a third spares the files that both need


class ShardSampler(Sampler[int]):
    """Each rank gets a stretch of the shuffled shards, and the same number of windows, as gradient exchange needs."""

    def __init__(
        self, index: WindowIndex, shard: np.ndarray, sizes: np.ndarray, limit: int | None, noise: Noise
    ) -> None:
        """`shard` has each episode's, and `sizes` the bytes that go with each shard."""
        self._index, self._sizes, self._noise = index, sizes, noise
        episodes = np.flatnonzero(index.counts)
        episodes = episodes[np.argsort(shard[episodes], kind="stable")]
        self._shards, firsts = np.unique(shard[episodes], return_index=True)
        self._episodes = np.split(episodes, firsts[1:])
        self._rank, self._world = rank_and_world()
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", self._world))  # they share the cache
        self._budget = limit / _BLOCKS_IN_CACHE / neighbours if limit else np.inf
        self._passes = (noise.epoch, 0)

    def __len__(self) -> int:
        return -(-len(self._index) // self._world)

    def set_epoch(self, epoch: int) -> None:
        self._noise.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        passes = self._passes[1] if self._passes[0] == self._noise.epoch else 0  # so it reshuffles unasked, too
        self._passes = self._noise.epoch, passes + 1
        seed = [self._noise.seed or 0, self._noise.epoch[0], passes]  # the same on every rank
        order = np.random.default_rng(seed).permutation(len(self._shards))
        own = np.random.default_rng([*seed, 1 + self._rank])
        block: list[np.ndarray] = []
        size = 0
        for position, windows in self._own_windows(order):
            if block and (
                size + self._sizes[self._shards[position]] > self._budget or len(block) == MOST_SHARDS_AT_ONCE
            ):
                yield from map(int, own.permutation(np.concatenate(block)))
                block, size = [], 0
            block.append(windows)
            size += self._sizes[self._shards[position]]
        yield from map(int, own.permutation(np.concatenate(block)))

    def _own_windows(self, order: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        start, passed = self._rank * len(self._index) // self._world, 0
        for position in order:
            episodes = self._episodes[position]
            count = int(self._index.counts[episodes].sum())
            if passed + count > start and passed < start + len(self):
                firsts = self._index.firsts
                windows = np.concatenate([np.arange(firsts[episode], firsts[episode + 1]) for episode in episodes])
                yield position, windows[max(0, start - passed) : start + len(self) - passed]
            passed += count
