"""Per-channel statistics in float64. The channel is the last axis; a field of scalars has one."""

from dataclasses import dataclass

import numpy as np

QUANTILES = (0.01, 0.99)
_BLOCK_VALUES = 2**18  # keeps the float64 copy in the processor's cache


def by_channel(values: np.ndarray) -> np.ndarray:
    """[rows, ..., C] or [rows] to [n, C]."""
    return values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)


@dataclass(frozen=True)
class Moments:
    """What can be merged exactly. Each array is float64 [C], and leaves out NaN and infinity."""

    count: int  # values in each channel
    finite: np.ndarray  # those of them that are finite
    mean: np.ndarray
    variance: np.ndarray  # divided by n
    min: np.ndarray
    max: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        table = by_channel(values)
        rows = max(1, _BLOCK_VALUES // table.shape[1])
        total = cls._of_block(table[:rows])
        for start in range(rows, len(table), rows):
            total += cls._of_block(table[start : start + rows])
        return total

    @classmethod
    def _of_block(cls, block: np.ndarray) -> "Moments":
        block = block.astype(np.float64)
        is_finite = np.isfinite(block)
        where = True if is_finite.all() else is_finite
        finite = np.full(block.shape[1], float(len(block))) if where is True else is_finite.sum(0, dtype=np.float64)
        low, high = block.min(0, initial=np.inf, where=where), block.max(0, initial=-np.inf, where=where)
        with np.errstate(over="ignore", invalid="ignore"):
            mean = block.sum(0, where=where) / np.maximum(finite, 1)
            block -= mean
            variance = np.square(block, out=block).sum(0, where=where) / np.maximum(finite, 1)
        return cls(len(block), finite, mean, variance, low, high)

    def __add__(self, other: "Moments") -> "Moments":
        finite = self.finite + other.finite
        share = other.finite / np.maximum(finite, 1)
        with np.errstate(over="ignore", invalid="ignore"):
            gap = other.mean - self.mean
            variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * gap**2
            mean = self.mean + share * gap
        low, high = np.minimum(self.min, other.min), np.maximum(self.max, other.max)
        return Moments(self.count + other.count, finite, mean, variance, low, high)

    def without(self, part: "Moments") -> "Moments | None":
        """The moments of the other values. None if `part` may hold an extreme, or most of a channel's spread."""
        if not ((part.min > self.min) & (part.max < self.max)).all():
            return None
        finite = self.finite - part.finite
        share = part.finite / self.finite
        mean = (self.mean - share * part.mean) / (1 - share)
        variance = (self.variance - share * part.variance) / (1 - share) - share * (part.mean - mean) ** 2
        is_accurate = (variance > self.variance / 2).all()
        return Moments(self.count - part.count, finite, mean, variance, self.min, self.max) if is_accurate else None


class Quantiles:
    """Exact quantiles of all rows added. Bytes, as in label images, are counted; other values are kept."""

    def __init__(self) -> None:
        self._tables: list[np.ndarray] = []
        self._counts: np.ndarray | None = None

    def add(self, values: np.ndarray) -> None:
        table = by_channel(values)
        if table.dtype != np.uint8:
            self._tables.append(table)
            return
        counts = np.stack([np.bincount(channel, minlength=256) for channel in table.T])
        self._counts = counts if self._counts is None else self._counts + counts

    def result(self) -> np.ndarray:
        """float64 [2, C], interpolated as NumPy does; NaN for a channel with no finite value."""
        if self._counts is not None:
            return np.stack([quantiles_of_counts(counts) for counts in self._counts], axis=1)
        return np.stack([quantiles_of_values(channel) for channel in np.concatenate(self._tables).T], axis=1)


def quantiles_of_values(values: np.ndarray) -> np.ndarray:
    values = values[np.isfinite(values)].astype(np.float64)
    return np.quantile(values, QUANTILES) if len(values) else np.full(2, np.nan)


def quantiles_of_counts(counts: np.ndarray) -> np.ndarray:
    if not counts.any():
        return np.full(2, np.nan)
    ranks = np.array(QUANTILES) * (counts.sum() - 1)
    below, above = np.searchsorted(counts.cumsum(), [np.floor(ranks), np.ceil(ranks)], side="right")
    return below + (above - below) * (ranks % 1)


def is_constant(mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """For each channel, whether it varies by no more than rounding or a sensor's last digit would."""
    return std <= np.maximum(1e-6, 1e-4 * np.abs(mean))


def plain_moments(values: np.ndarray) -> np.ndarray:
    """float64 [4, C]: each channel's mean, variance, minimum and maximum. A NaN or an infinity shows in them."""
    if not values.size or values.dtype.kind == "c":  # the schemas refuse these
        return np.zeros((4, 0))
    table = by_channel(values).astype(np.float64)
    low, high = table.min(0), table.max(0)
    with np.errstate(over="ignore", invalid="ignore"):
        table -= (mean := table.mean(0))
        return np.stack([mean, np.einsum("nc,nc->c", table, table) / len(table), low, high])
