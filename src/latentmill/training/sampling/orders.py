"""The order of an epoch of `Windows`, and how much of the disk cache a block of it may take."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import tee
from typing import Protocol

import numpy as np

from latentmill.core.errors import JobError
from latentmill.training.sampling.lines import ENOUGH_EPISODES, ENOUGH_GROUPS, Groups, Line
from latentmill.training.sampling.weights import WindowWeights
from latentmill.training.windows.copies import Copy, Upcoming, bytes_of, limit_of
from latentmill.training.windows.series import Series
from latentmill.training.windows.shard_maps import ShardMaps
from latentmill.training.windows.spans import SpanIndex

# Slower workers still read the last block while others read this one, and the next one is fetched.
_BLOCKS_IN_DISK_CACHE = 3


class SampleOrder(Protocol):
    weights_hash: str | None  # a run resumes only with the same weights

    @property
    def copies(self) -> Mapping[int, Copy]:
        """By the number of their file."""

    def line(self, seed: Sequence[int], block_bytes: int | None) -> Line:
        """The line of one pass. `seed` is the sampler's seed, the epoch and the pass."""

    def files_of(self, windows: np.ndarray) -> set[int]: ...

    def bytes_without_limit(self) -> float:
        """About how much a block takes if nothing limits it."""

    def largest_files(self) -> list[int]:
        """The files that a batch needs at the end of a block, however small blocks are."""


def block_bytes_of(order: SampleOrder, world: int) -> int | None:
    """The limit of a block, which must be the same on all ranks. None if the disk cache sets none."""
    copies = order.copies.values()
    if not copies or bytes_of(copies) <= (limit := limit_of(copies)):
        return None
    if (least := bytes_of(order.copies[file] for file in order.largest_files() if file in order.copies)) > limit:
        raise JobError(
            f"`cache_size` is {limit:,} bytes, and the shard files of one batch can have {least:,}. Raise it."
        )
    local_ranks = min(world, int(os.environ.get("LOCAL_WORLD_SIZE", world)))  # they share the disk cache
    block_bytes = limit // _BLOCKS_IN_DISK_CACHE // local_ranks
    if world == 1 or not any(copy.disk_cache.has_default_limit for copy in copies):
        return block_bytes
    if order.bytes_without_limit() > block_bytes:
        raise JobError(
            "The shard files do not fit in the disk cache, so its size decides their order, and all ranks must agree "
            f'on it. Pass `open` the same `cache_size` on each. Here there is room for "{limit // 10**6}MB".'
        )
    return None


def upcoming_files(
    blocks: Iterator[list[int]], copies: Mapping[int, Copy], block_bytes: int | None
) -> Iterator[Upcoming]:
    """For the files of each block: those, and the next block's if they fit beside the last one's.

    A mixture's blocks can be short and share most files, so further ones follow while all fit in two blocks' room.
    """

    def fit(files: list[int], room: int) -> bool:
        return block_bytes is None or bytes_of(copies[file] for file in files) <= room * block_bytes

    last: list[int] = []
    while (now := next(blocks, None)) is not None:
        (blocks, later), upcoming = tee(blocks), now
        for distance, files in enumerate(later):
            more = list(dict.fromkeys(upcoming + files))
            if not fit(last + more, _BLOCKS_IN_DISK_CACHE) or (distance and not (block_bytes and fit(more, 2))):
                break
            upcoming = more
        yield tuple(dict.fromkeys(upcoming))
        last = now


class ShardOrder:
    """Shuffles the groups of episodes, so that a small disk cache fetches each file once an epoch."""

    def __init__(
        self, index: SpanIndex, series: Collection[Series], maps: ShardMaps, weights: WindowWeights | None = None
    ) -> None:
        self._index, self._series, self._weights = index, series, weights
        self.copies: Mapping[int, Copy] = maps.copies
        self.windows, self.file_count = len(index), len(maps.files)
        self.weights_hash = weights.hash if weights else None

    @cached_property
    def groups(self) -> Groups:
        episodes, groups = self._episodes_and_groups
        sizes = np.zeros(self.file_count, np.int64)
        sizes[list(self.copies)] = [copy.size for copy in self.copies.values()]
        # An episode can lie in several files, and a group needs room for all the files of its episodes.
        pairs = np.unique(np.concatenate([groups * len(sizes) + field.file[episodes] for field in self._series]))
        owners, files = np.divmod(pairs, len(sizes))
        return Groups(np.bincount(groups), np.bincount(owners, sizes[files]), np.bincount(owners), files)

    def line(self, seed: Sequence[int], block_bytes: int | None) -> Line:
        random = np.random.default_rng(seed)
        return self.laid_out(random.permutation(len(self.groups.sizes)), random.random())

    def laid_out(self, order: np.ndarray, offset: float) -> Line:
        """The line with its groups in this order. `offset` decides how weights are rounded."""
        (episodes, groups), weights = self._episodes_and_groups, self._weights
        episodes = episodes[np.argsort(np.argsort(order)[groups], kind="stable")]
        firsts = weights.first_points(offset) if weights else self._index.firsts
        edges = np.append(0, np.cumsum(firsts[episodes + 1] - firsts[episodes]))

        def windows_at(positions: np.ndarray) -> np.ndarray:
            own = np.searchsorted(edges, positions, side="right") - 1
            points = firsts[episodes[own]] + positions - edges[own]
            return weights.windows_at(points + offset) if weights else points

        group_edges = edges[np.append(0, np.cumsum(self.groups.episodes[order]))]
        return Line(group_edges, order[:, None], self.groups, windows_at)

    def files_of(self, windows: np.ndarray) -> set[int]:
        episodes = self._index.locate(windows).episodes
        return {number for field in self._series for number in field.file[episodes].tolist()}

    def bytes_without_limit(self) -> float:
        return self.groups.sizes.mean() * max(ENOUGH_GROUPS, ENOUGH_EPISODES / self.groups.episodes.mean())

    def largest_files(self) -> list[int]:
        """Those of one window from each of the two largest groups."""
        episodes, groups = self._episodes_and_groups
        chosen = [episodes[np.argmax(groups == group)] for group in np.argsort(self.groups.sizes)[-2:]]
        return [int(field.file[episode]) for field in self._series for episode in chosen]

    @cached_property
    def _episodes_and_groups(self) -> tuple[np.ndarray, np.ndarray]:
        """The episodes that have windows, and the group of each."""
        episodes = np.flatnonzero(self._index.counts)
        largest = max(self._series, key=lambda field: field.size[episodes].sum())
        return episodes, np.unique(largest.file[episodes], return_inverse=True)[1]
