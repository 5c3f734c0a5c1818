"""The orders in which a sampler yields the windows of an epoch."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from latentmill.training.frameworks import rank_and_world
from latentmill.training.sampling.weights import WindowWeights
from latentmill.training.windows.series import Series
from latentmill.training.windows.shard_maps import ShardMaps
from latentmill.training.windows.spans import SpanIndex

# A block that has this many groups and this many episodes is mixed well enough, and takes no more.
ENOUGH_GROUPS, ENOUGH_EPISODES = 64, 1024
# At the end of a block, workers read from two. Room for a third keeps the files that both need from being evicted.
_BLOCKS_IN_DISK_CACHE = 3


class SampleOrder(Protocol):
    block_bytes: int | None  # depends on the machine's disk, so a resumed run takes it from the state
    weights_hash: str | None  # a run resumes only with the same weights

    def blocks(self, seed: list[int], rank: int, share: range) -> Iterator[np.ndarray]:
        """Yield the indices at the positions `share` of an order that all ranks agree on."""


@dataclass
class PlainOrder:
    """Shuffles all indices at once."""

    length: int
    block_bytes: int | None = None
    weights_hash: str | None = None

    def blocks(self, seed: list[int], rank: int, share: range) -> Iterator[np.ndarray]:
        yield np.random.default_rng(seed).permutation(self.length)[share.start : share.stop]


class ShardOrder:
    """Shuffles groups of episodes, cuts that order into blocks, and shuffles the windows within each block.

    A group is the episodes that share a shard file of the largest field. A small disk cache thus fetches each file
    once an epoch. Each rank gets its own part of the order.
    """

    def __init__(
        self, index: SpanIndex, series: Collection[Series], maps: ShardMaps, weights: WindowWeights | None = None
    ) -> None:
        self._index, self._weights = index, weights
        self.weights_hash = weights.hash if weights else None
        episodes = np.flatnonzero(index.counts)
        largest = max(series, key=lambda field: field.size[episodes].sum())
        episodes = episodes[np.argsort(largest.file[episodes], kind="stable")]
        _, firsts, groups = np.unique(largest.file[episodes], return_index=True, return_inverse=True)
        self._groups = np.split(episodes, firsts[1:])
        # An episode can lie in several files, and a group needs room for all the files of its episodes.
        pairs = np.unique(np.concatenate([np.stack([groups, field.file[episodes]], 1) for field in series]), axis=0)
        self._group_bytes = np.bincount(pairs[:, 0], np.array(maps.sizes)[pairs[:, 1]])
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", rank_and_world()[1]))  # they share the disk cache
        self.block_bytes = maps.limit // _BLOCKS_IN_DISK_CACHE // local_ranks if maps.limit else None

    def blocks(self, seed: list[int], rank: int, share: range) -> Iterator[np.ndarray]:
        random = np.random.default_rng([*seed, 1 + rank])
        return (random.permutation(np.concatenate(block)) for block in self._blocks(seed, share))

    def _blocks(self, seed: list[int], share: range) -> Iterator[list[np.ndarray]]:
        block: list[np.ndarray] = []
        size = episodes = 0
        for group, windows in self._windows_of_this_rank(seed, share):
            is_enough = len(block) >= ENOUGH_GROUPS and episodes >= ENOUGH_EPISODES
            is_full = self.block_bytes is not None and size + self._group_bytes[group] > self.block_bytes
            if block and (is_enough or is_full):
                yield block
                block, size, episodes = [], 0, 0
            block.append(windows)
            size += self._group_bytes[group]
            episodes += len(self._groups[group])
        yield block

    def _windows_of_this_rank(self, seed: list[int], share: range) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each group that this rank reads from, with the indices of the windows that it takes."""
        random, weights, passed = np.random.default_rng(seed), self._weights, 0
        order, offset = random.permutation(len(self._groups)), random.random()
        firsts = weights.first_points(offset) if weights else self._index.firsts
        for group in order:
            episodes = self._groups[group]
            count = int((firsts[episodes + 1] - firsts[episodes]).sum())
            if count and passed + count > share.start and passed < share.stop:
                points = np.concatenate([np.arange(firsts[episode], firsts[episode + 1]) for episode in episodes])
                points = points[max(0, share.start - passed) : share.stop - passed]
                yield group, weights.windows_at(points + offset) if weights else points
            passed += count
