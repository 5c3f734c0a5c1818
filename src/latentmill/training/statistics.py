"""The statistics to normalise by: those of the training episodes, which may be the published ones."""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from latentmill.core.errors import JobError
from latentmill.core.overlap import repeated_rows
from latentmill.core.statistics import Moments, Quantiles
from latentmill.training.index import EpisodeIndex
from latentmill.training.operations import Difference
from latentmill.training.reader import WindowReader

MOST_DIFFERENCES = 4_000_000  # rows. Beyond that, `relative` is measured on evenly spaced windows
_WINDOWS_AT_ONCE = 1024


class Statistics:
    def __init__(self, index: EpisodeIndex, reader: WindowReader, is_training: np.ndarray, is_split: bool) -> None:
        self._index, self._reader, self._is_training, self._is_split = index, reader, is_training, is_split

    def of(self, name: str, method: str, difference: Difference | None, axis: int) -> Mapping[str, Any]:
        """For a stored field. `difference` is what `relative` does to it, and `axis` has its channels."""
        caches, needs_quantiles = self._index.caches, method == "quantile"
        if needs_quantiles and self._index.field(name).role == "latent":
            raise JobError(f'Latents have no quantiles. Normalise `{name}` with "zscore" or "minmax".')
        is_published = self._index.is_whole and not self._is_split and difference is None and axis == -1
        if not is_published or (needs_quantiles and len(caches) > 1):
            chunks = self._differences(name, difference) if difference else self._training_rows(name)
            return _measure((np.moveaxis(chunk, axis, -1) for chunk in chunks), needs_quantiles)
        if needs_quantiles:
            return {key: np.nan_to_num(values) for key, values in caches[0].stats[name].items()}
        return _summary(reduce(add, map(_published_moments, self._index.published(name))))

    def _training_rows(self, name: str) -> Iterator[np.ndarray]:
        """As in the published statistics, a source row counts once, and a filler in row 0 not at all."""
        field, index = self._reader.fields[name], self._index
        series, skipped = field.series, np.zeros(len(self._is_training), np.int64)
        episodes = _not_empty(np.flatnonzero(self._is_training & (series.file >= 0)))
        if series.field.role != "latent":
            alignments = [part.version.manifest.alignment for part in index.parts]
            caches = index.cache_numbers[episodes]
            rates = np.array([own.rows_per_frame if field.kind == "rows" else 1 for own in alignments])[caches]
            starts = index.column("first_frame")[episodes] * rates + series.first_row[episodes]
            sources = zip(caches.tolist(), index.column("episode")[episodes], strict=True)
            rows = (series.size[episodes] // series.row_bytes).tolist()
            skipped[episodes] = repeated_rows(list(zip(sources, starts.tolist(), rows, strict=True)))
            if series.field.role in ("actions", "rewards"):
                has_filler = np.array([own.direction == "arriving" for own in alignments])[caches] & (starts == 0)
                skipped[episodes] = np.maximum(skipped[episodes], has_filler)
        return series.all_rows(episodes, skipped)

    def _differences(self, name: str, difference: Difference) -> Iterator[np.ndarray]:
        field, origin = self._reader.fields[name], self._reader.origins[name]
        windows = self._reader.windows(self._is_training & (field.series.file >= 0) & (origin.series.file >= 0))
        _not_empty(np.flatnonzero(windows.counts))
        chosen = min(len(windows), MOST_DIFFERENCES // field.rows + 1)
        for first in range(0, chosen, _WINDOWS_AT_ONCE):
            numbers = np.arange(first, min(first + _WINDOWS_AT_ONCE, chosen))
            episodes, starts = windows.locate(numbers * len(windows) // chosen)
            values, is_pad = field.read(episodes, starts)
            values = difference(values, origin.read_step(episodes, starts))
            yield values.reshape(-1, *field.series.field.shape) if is_pad is None else values[~is_pad]


def _not_empty(episodes: np.ndarray) -> np.ndarray:
    if not len(episodes):
        raise JobError("The training split is empty, so there are no statistics to normalise by. Pass `stats`.")
    return episodes


def _measure(chunks: Iterable[np.ndarray], needs_quantiles: bool) -> Mapping[str, Any]:
    if not needs_quantiles:
        return _summary(reduce(add, map(Moments.of, chunks)))
    quantiles = Quantiles()
    for chunk in chunks:
        quantiles.add(chunk)
    return dict(zip(("q01", "q99"), np.nan_to_num(quantiles.result()), strict=True))


def _summary(moments: Moments) -> dict[str, np.ndarray]:
    low, high = (np.where(moments.finite > 0, values, 0) for values in (moments.min, moments.max))
    return {"mean": moments.mean, "std": np.sqrt(moments.variance), "min": low, "max": high}


def _published_moments(stats: Mapping[str, Any]) -> Moments:
    mean, std, low, high = (np.nan_to_num(np.atleast_1d(stats[key])) for key in ("mean", "std", "min", "max"))
    return Moments(stats["count"], stats["count"] - np.atleast_1d(stats["nan"]).astype(float), mean, std**2, low, high)
