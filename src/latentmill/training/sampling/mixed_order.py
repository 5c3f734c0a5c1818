"""The order of an epoch of a `Mixture`: one shuffle of its items, or file by file if the disk cache is too small."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from latentmill.training.sampling.lines import Groups, Line
from latentmill.training.sampling.orders import ShardOrder
from latentmill.training.windows.copies import Copy, bytes_of

GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # its multiples spread most evenly
_LEAST_PIECES = 1024  # so that each rank's stretch of the line has the mixture's proportions


def spreading_strides(sizes: np.ndarray) -> np.ndarray:
    """For each size, a number whose multiples visit all of range(size), with neighbours far apart."""
    strides = np.rint(sizes * GOLDEN_RATIO).astype(np.int64)
    while (is_wrong := np.gcd(strides, sizes) != 1).any():
        strides += is_wrong
    return strides


class MixedOrder:
    """Files and groups are numbered through all datasets."""

    def __init__(self, parts: Sequence[ShardOrder], shares: np.ndarray, first_windows: np.ndarray) -> None:
        self._parts, self._shares, self._first_windows = parts, shares, first_windows
        self._used = np.flatnonzero(shares).tolist()
        self._first_files = np.cumsum([0, *(part.file_count for part in parts)]).tolist()
        self.copies: dict[int, Copy] = {
            self._first_files[n] + file: copy for n in self._used for file, copy in parts[n].copies.items()
        }
        self.weights_hash: str | None = None

    def line(self, seed: Sequence[int], block_bytes: int | None) -> Line:
        if block_bytes is not None:
            return self._file_by_file(seed)
        items = np.random.default_rng(seed).permutation(int(self._shares.sum()))
        no_groups = np.zeros((1, 0), np.int64)  # all files fit, so there is nothing to plan
        return Line(np.array([0, len(items)]), no_groups, self._groups, items.__getitem__, is_shuffled=True)

    def files_of(self, windows: np.ndarray) -> set[int]:
        numbers, files = np.searchsorted(self._first_windows, windows, side="right") - 1, set[int]()
        for n in np.unique(numbers).tolist():
            own = self._parts[n].files_of(windows[numbers == n] - self._first_windows[n])
            files.update(self._first_files[n] + file for file in own)
        return files

    def bytes_without_limit(self) -> float:
        return bytes_of(self.copies.values())

    def largest_files(self) -> list[int]:
        return [self._first_files[n] + file for n in self._used for file in self._parts[n].largest_files()]

    @cached_property
    def _groups(self) -> Groups:
        parts = [(self._parts[n].groups, self._first_files[n]) for n in self._used]
        shifted = [groups._replace(files=groups.files + first) for groups, first in parts]
        return Groups(*map(np.concatenate, zip(*shifted, strict=True)))

    def _file_by_file(self, seed: Sequence[int]) -> Line:
        """All datasets go through their groups side by side, so that each piece of the line has their proportions."""
        lines = [_share_of(self._parts[n], int(self._shares[n]), seed, n) for n in self._used]
        ends = [line.edges / len(line) for line in lines]
        times = np.unique(np.concatenate([np.linspace(0, 1, _LEAST_PIECES + 1), *ends]))
        taken = np.rint(times[:, None] * self._shares[self._used]).astype(np.int64)  # [pieces + 1, datasets]
        cells = np.append(0, np.diff(taken, axis=0).cumsum())  # in a piece, the datasets follow one another
        groups, first_group = [], 0
        for line, own in zip(lines, taken[:-1].T, strict=True):
            pieces = np.searchsorted(line.edges, np.minimum(own, len(line) - 1), side="right") - 1
            groups.append(first_group + line.piece_groups[pieces, 0])
            first_group += len(line.groups.sizes)

        def windows_at(positions: np.ndarray) -> np.ndarray:
            cell = np.searchsorted(cells, positions, side="right") - 1
            windows, numbers = taken.ravel()[cell] + positions - cells[cell], cell % len(lines)
            for n in np.unique(numbers).tolist():
                own = numbers == n
                windows[own] = self._first_windows[self._used[n]] + lines[n].windows_at(windows[own])
            return windows

        return Line(cells[:: len(lines)], np.stack(groups, 1), self._groups, windows_at, names_windows=True)


def _share_of(part: ShardOrder, share: int, seed: Sequence[int], number: int) -> Line:
    """The windows that a dataset gives in one pass, with each of its groups in one piece.

    Passes go round and round one fixed line, so that all windows come equally often in time.
    """
    fixed, groups = np.random.default_rng([seed[0], number, 0, 0, 1]), len(part.groups.sizes)
    first = (seed[1] + seed[2]) * share
    circle = part.laid_out(fixed.permutation(groups), (fixed.random() + first // part.windows * GOLDEN_RATIO) % 1)
    sizes = np.diff(circle.edges)
    before, after = (
        laps * sizes + (rest - circle.edges[:-1]).clip(0, sizes)
        for laps, rest in (divmod(taken, len(circle)) for taken in (first, first + share))
    )
    order = np.random.default_rng([*seed, number, 2]).permutation(groups)
    edges, strides = np.append(0, (after - before)[order].cumsum()), spreading_strides(sizes)

    def windows_at(positions: np.ndarray) -> np.ndarray:
        pieces = np.searchsorted(edges, positions, side="right") - 1
        own = order[pieces]
        # A block may hold only a part of a piece, which should still come from all of the group's episodes.
        turns = (before[own] + positions - edges[pieces]) % sizes[own]
        return circle.windows_at(circle.edges[own] + turns * strides[own] % sizes[own])

    return Line(edges, circle.piece_groups[order], part.groups, windows_at)
