"""Summaries of a column's rows that can be merged, and from which its statistics and quantiles follow."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from datasketches import tdigest_double

from latentmill.core.alignment import Alignment
from latentmill.core.overlap import repeated_rows
from latentmill.core.statistics import QUANTILES, Moments, by_channel, quantiles_of_counts, quantiles_of_values
from latentmill.store.records import ColumnSummary, EpisodeRecord, Field, Method, Slice, Statistics

EXACT_VALUES = 2**20  # a column that stores no more, in all its channels, has exact quantiles
# A t-digest is the library's only quantile sketch that draws no random numbers. This one takes 11 kB.
DIGEST_SIZE = 500
LARGE_VALUES = 2**14  # in each channel of one slice. Fewer take hardly more room than their digest


class Rows(NamedTuple):
    """The rows of a column's slice that count in its statistics."""

    record: str
    name: str
    stored: Slice
    skipped: int  # of its first rows

    @property
    def key(self) -> str:
        return f"{self.name}:{self.stored.checksum}:{self.skipped}"

    @property
    def is_large(self) -> bool:
        return (self.stored.rows - self.skipped) * math.prod(self.stored.field.shape[:-1]) >= LARGE_VALUES


def is_summarised(field: Field) -> bool:
    return field.role != "latent" and field.has_statistics


def method_for(dtype: str, values: float = math.inf) -> Method:
    return "counts" if dtype == "uint8" else "values" if values <= EXACT_VALUES else "t-digest"


def kept_bytes(sample: Iterable[EpisodeRecord], scale: float) -> float:
    """The room that exact quantiles take in the summaries of a dataset `scale` times as large as the sample."""
    sizes: Counter[tuple[str, Field]] = Counter()
    for record in sample:
        sizes.update({(name, own.field): own.size for name, own in record.slices.items() if is_summarised(own.field)})
    methods = {
        key: method_for(key[1].dtype, scale * size / np.dtype(key[1].dtype).itemsize) for key, size in sizes.items()
    }
    return sum(scale * size * 4 / 3 for key, size in sizes.items() if methods[key] == "values")  # as base64


def column_rows(records: Sequence[EpisodeRecord], alignment: Alignment) -> Iterator[Rows]:
    """Each source row once, even if overlapping clips or augmented views hold it several times."""
    columns, parts = [], []
    for record in records:
        for name, stored in record.slices.items():
            if is_summarised(stored.field):
                rate = {"rows": alignment.rows_per_frame, "frames": 1, None: 0}[stored.follows]
                columns.append((record.id, name, stored))
                parts.append(((record.episode, name), record.first_frame * rate + stored.first_row, stored.rows))
    for (record_id, name, stored), (_, start, _), repeated in zip(columns, parts, repeated_rows(parts), strict=True):
        # When actions arrive at their frame, none led to the episode's first frame. A row 0 only fills that place.
        is_filler = alignment.direction == "arriving" and stored.field.role in ("actions", "rewards") and start == 0
        yield Rows(record_id, name, stored, max(repeated, int(is_filler)))


def summarise(values: np.ndarray) -> ColumnSummary:
    """Summarise one large slice."""
    summariser = Summariser(method_for(values.dtype.name), values.dtype.name)
    summariser.add(values)
    return summariser.summary()


class Summariser:
    """Adds up one column. The same calls in the same order give the same result."""

    def __init__(self, method: Method, dtype: str) -> None:
        self._method, self._dtype = method, dtype
        self._moments: Moments | None = None
        self._channels: list[_Values | _Counts | _Digest] = []

    def add(self, values: np.ndarray) -> None:
        self._add_moments(Moments.of(values))
        for channel, own in zip(self._channels, by_channel(values).T, strict=True):
            channel.add(own[np.isfinite(own)])

    def merge(self, summary: ColumnSummary) -> None:
        self._add_moments(summary.statistics.moments())
        for channel, data in zip(self._channels, summary.channels, strict=True):
            channel.merge(data)

    def summary(self) -> ColumnSummary:
        assert self._moments
        channels = [channel.dump() for channel in self._channels]
        return ColumnSummary(statistics=Statistics.of(self._moments), method=self._method, channels=channels)

    def statistics(self) -> Statistics:
        assert self._moments
        return Statistics.of(self._moments, np.stack([channel.quantiles() for channel in self._channels], axis=1))

    def _add_moments(self, moments: Moments) -> None:
        if self._moments is None:
            self._channels = [self._new_channel() for _ in moments.mean]
        self._moments = self._moments + moments if self._moments else moments

    def _new_channel(self) -> "_Values | _Counts | _Digest":
        if self._method == "values":
            return _Values(self._dtype)
        return _Counts() if self._method == "counts" else _Digest()


class _Values:
    def __init__(self, dtype: str) -> None:
        self._dtype, self._data = dtype, bytearray()

    def add(self, values: np.ndarray) -> None:
        self._data += values.tobytes()

    def merge(self, data: bytes) -> None:
        self._data += data

    def dump(self) -> bytes:
        return bytes(self._data)

    def quantiles(self) -> np.ndarray:
        return quantiles_of_values(np.frombuffer(self._data, self._dtype))


class _Counts:
    def __init__(self) -> None:
        self._counts = np.zeros(256, np.int64)

    def add(self, values: np.ndarray) -> None:
        self._counts += np.bincount(values, minlength=256)

    def merge(self, data: bytes) -> None:
        self._counts += np.frombuffer(data, np.int64)

    def dump(self) -> bytes:
        return self._counts.tobytes()

    def quantiles(self) -> np.ndarray:
        return quantiles_of_counts(self._counts)


class _Digest:
    def __init__(self) -> None:
        self._digest = tdigest_double(DIGEST_SIZE)

    def add(self, values: np.ndarray) -> None:
        self._digest.update(values.astype(np.float64))

    def merge(self, data: bytes) -> None:
        self._digest.merge(tdigest_double.deserialize(data))

    def dump(self) -> bytes:
        return self._digest.serialize()

    def quantiles(self) -> np.ndarray:
        return np.array([np.nan if self._digest.is_empty() else self._digest.get_quantile(q) for q in QUANTILES])
