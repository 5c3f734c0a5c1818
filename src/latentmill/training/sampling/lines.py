"""A line is an epoch's windows in one order that all ranks agree on, with the windows of each shard file together.

Each rank takes a stretch of the line, cuts it into blocks that fit the disk cache, and shuffles each block. A run that
resumes on other ranks does the same with the line of the windows that are left.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

# A block that has this many groups and this many episodes is mixed well enough, and takes no more.
ENOUGH_GROUPS, ENOUGH_EPISODES = 64, 1024


class Groups(NamedTuple):
    """A group is the episodes that share a shard file of the largest field. Arrays have a value for each group."""

    episodes: np.ndarray  # how many it has
    sizes: np.ndarray  # the bytes that its files take in the disk cache
    file_counts: np.ndarray
    files: np.ndarray  # the numbers of those files, group after group

    def files_of(self, groups: Sequence[int]) -> list[int]:
        ends = self.file_counts.cumsum()
        return [file for n in groups for file in self.files[ends[n] - self.file_counts[n] : ends[n]].tolist()]


class ShuffleBlock(NamedTuple):
    positions: range
    groups: list[int]


@dataclass(frozen=True)
class Line:
    """It is made of pieces, each of which reads from the same few groups throughout."""

    edges: np.ndarray  # the first position of each piece, and the end of the last
    piece_groups: np.ndarray  # [pieces, n]
    groups: Groups
    windows_at: Callable[[np.ndarray], np.ndarray]
    is_shuffled: bool = False  # if so, blocks are taken as they are
    names_windows: bool = False  # whether `windows_at` gives a mixture's windows, and not its indices

    def __len__(self) -> int:
        return int(self.edges[-1])

    def share(self, rank: int, world: int) -> range:
        """All shares have one length, so a share may end with the first position of the next."""
        first = rank * len(self) // world
        return range(first, first - (-len(self) // world))

    def blocks(self, share: range, block_bytes: int | None) -> Iterator[ShuffleBlock]:
        edges, groups = self.edges.clip(share.start, share.stop), self.groups
        first, size, episodes = share.start, 0, 0
        block: dict[int, None] = {}
        for piece in np.flatnonzero(np.diff(edges)).tolist():
            own = self.piece_groups[piece].tolist()
            new = [group for group in own if group not in block]
            is_enough = len(block) >= ENOUGH_GROUPS and episodes >= ENOUGH_EPISODES
            is_full = block_bytes is not None and size + groups.sizes[new].sum() > block_bytes
            if block and new and (is_enough or is_full):
                yield ShuffleBlock(range(first, edges[piece]), list(block))
                first, size, episodes, block, new = int(edges[piece]), 0, 0, {}, own
            block |= dict.fromkeys(new)
            size += groups.sizes[new].sum()
            episodes += groups.episodes[new].sum()
        if first < share.stop:
            yield ShuffleBlock(range(first, share.stop), list(block))

    def shuffled(
        self, seed: Sequence[int], rank: int, world: int, block_bytes: int | None
    ) -> Iterator[tuple[ShuffleBlock, np.ndarray]]:
        """Yield a rank's blocks, each with its positions in the order in which they are taken."""
        random = np.random.default_rng([*seed, 1 + rank])
        for block in self.blocks(self.share(rank, world), block_bytes):
            positions = np.arange(block.positions.start, block.positions.stop)
            if not self.is_shuffled:
                random.shuffle(positions)
            yield block, positions

    def left_after(self, seed: Sequence[int], world: int, block_bytes: int | None, seen: int) -> "Line":
        """The line of the windows that no rank has taken after each has taken so many."""
        taken = []
        for rank in range(world):
            share = self.share(rank, world)[:seen]
            for block, positions in self.shuffled(seed, rank, world, block_bytes):
                if block.positions.stop >= share.stop:
                    own = np.sort(positions[: share.stop - block.positions.start])
                    taken += [np.array([[share.start, block.positions.start]]), _runs(own)]
                    break
        return self._without(np.concatenate(taken)) if taken else self

    def _without(self, runs: np.ndarray) -> "Line":
        """`runs` [n, 2] has the first position and the end of each run that is to go. Runs may overlap."""
        runs = runs[np.argsort(runs[:, 0], kind="stable")]
        starts = np.append(0, np.maximum.accumulate(runs[:, 1]))  # of the runs that stay
        lengths = np.maximum(np.append(runs[:, 0], len(self)) - starts, 0)
        firsts = np.cumsum(lengths) - lengths

        def windows_at(positions: np.ndarray) -> np.ndarray:
            run = np.searchsorted(firsts, positions, side="right") - 1
            return self.windows_at(starts[run] + positions - firsts[run])

        run = np.searchsorted(starts, self.edges, side="right") - 1
        edges = firsts[run] + np.minimum(self.edges - starts[run], lengths[run])
        return replace(self, edges=edges, windows_at=windows_at)


def _runs(positions: np.ndarray) -> np.ndarray:
    """The first position and the end of each run of consecutive ones, [n, 2]."""
    is_first = np.diff(positions, prepend=-2) > 1
    return np.stack([positions[is_first], positions[np.roll(is_first, -1)] + 1], 1)
