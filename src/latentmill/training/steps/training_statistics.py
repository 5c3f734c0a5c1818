"""The statistics to normalise by: those of the training episodes, which may be the published ones."""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from latentmill.core.errors import JobError
from latentmill.core.overlap import repeated_rows
from latentmill.core.recipe import Recipe
from latentmill.core.statistics import Moments, Quantiles, is_constant
from latentmill.store.records import Field
from latentmill.training.steps.batch_steps import Derive, Relative, Stats
from latentmill.training.windows.spans import Places
from latentmill.training.windows.window_reader import WindowReader

MOST_COMPUTED_ROWS = 4_000_000  # beyond that, a derived or relative field is measured on evenly spaced windows
_WINDOWS_AT_ONCE = 1024
METHODS = {"zscore": ("mean", "std"), "quantile": ("q01", "q99"), "minmax": ("min", "max")}
_WIDEST_PICTURE = 4  # one side over the other, as for three cameras side by side


class TrainingStatistics:
    def __init__(self, reader: WindowReader, is_training: np.ndarray, is_split: bool) -> None:
        self._index, self._reader, self._is_training = reader.index, reader, is_training
        self._is_whole = reader.index.is_whole and is_training.all() and not (is_split or reader.has_ranges)

    def of(self, name: str, method: str, step: Derive | Relative | None, axis: int) -> Mapping[str, Any]:
        """For a stored field, or one that `step` computes from stored ones, with `axis` for its channels."""
        parts, needs_quantiles = self._index.parts, method == "quantile"
        if needs_quantiles and step is None and self._index.field(name).role == "latent":
            raise JobError(f'Latents have no quantiles. Normalise `{name}` with "zscore" or "minmax".')
        is_published = self._is_whole and step is None and axis == -1
        if not is_published or (needs_quantiles and len(parts) > 1):
            chunks = self._computed_rows(step) if step else self._training_rows(name)
            return _measure((np.moveaxis(chunk, axis, -1) for chunk in chunks), needs_quantiles)
        if needs_quantiles:
            return {key: np.nan_to_num(values) for key, values in parts[0].stats(name).items()}
        return _summary(reduce(add, map(_published_moments, self._index.published(name))))

    def _training_rows(self, name: str) -> Iterator[np.ndarray]:
        """As in the published statistics, each source row counts once, and padding in row 0 is left out."""
        field, index, spans = self._reader.fields[name], self._index, self._reader.spans
        series = field.series
        is_counted = self._is_training & (series.file >= 0)
        if self._reader.has_ranges:
            spans = spans.where(is_counted[spans.episodes])
            episodes, (firsts, stops) = spans.episodes, field.bounds(spans)
        else:
            episodes = np.flatnonzero(is_counted)
            firsts = series.first_row[episodes]
            stops = firsts + series.size[episodes] // series.row_bytes
        sources, starts = _not_empty(episodes).tolist(), firsts
        alignments, caches = [part.version.manifest.alignment for part in index.parts], index.cache_numbers[episodes]
        if series.field.role != "latent":  # the clips and views of an episode share its columns
            rates = np.array([own.rows_per_frame if field.kind == "rows" else 1 for own in alignments])[caches]
            starts = index.column("first_frame")[episodes] * rates + firsts
            sources = list(zip(caches.tolist(), index.column("episode")[episodes], strict=True))
        skipped = np.array(repeated_rows(list(zip(sources, starts.tolist(), (stops - firsts).tolist(), strict=True))))
        if series.field.role in ("actions", "rewards"):
            has_filler = np.array([own.direction == "arriving" for own in alignments])[caches] & (starts == 0)
            skipped = np.maximum(skipped, has_filler)
        stored = series.first_row[episodes]
        return series.all_rows(episodes, firsts + skipped - stored, stops - stored)

    def _computed_rows(self, step: Derive | Relative) -> Iterator[np.ndarray]:
        """The rows of the training windows after this step, without padding."""
        reader, name = self._reader, step.field
        if isinstance(step, Derive):
            series = [column.series for column in reader.derived[name].columns.values()]
            rows = reader.derived[name].rows
        else:
            series, rows = [reader.fields[name].series, reader.origins[name].series], reader.fields[name].rows
        windows = reader.windows(np.logical_and.reduce([self._is_training, *(own.file >= 0 for own in series)]))
        _not_empty(np.flatnonzero(windows.counts))
        chosen = min(len(windows), MOST_COMPUTED_ROWS // rows + 1)
        for first in range(0, chosen, _WINDOWS_AT_ONCE):
            numbers = np.arange(first, min(first + _WINDOWS_AT_ONCE, chosen))
            values, is_pad = self._computed(step, windows.locate(numbers * len(windows) // chosen))
            yield values.reshape(-1, *reader.field(name).shape) if is_pad is None else values[~is_pad]

    def _computed(self, step: Derive | Relative, places: Places) -> tuple[np.ndarray, np.ndarray | None]:
        reader, name = self._reader, step.field
        if isinstance(step, Derive):
            columns, is_pad = reader.derived[name].read(places)
            return step({f"{name} columns": columns})[name], is_pad
        values, is_pad = reader.fields[name].read(places)
        return step({name: values, f"{name} origin": reader.origins[name].read_step(places)})[name], is_pad


def constants(
    name: str, method: str, stats: Mapping[str, Any], row_shape: tuple[int, ...], axis: int
) -> tuple[Stats, np.ndarray, np.ndarray]:
    """Return the statistics that `method` uses, and the centre and the scale, which broadcast to a row."""
    channels, keys = row_shape[axis] if row_shape else 1, METHODS[method]
    first, second = (np.array(stats.get(key, ()), np.float64).reshape(-1) for key in keys)
    if not len(first) == len(second) == channels:
        raise JobError(
            f"`stats` needs a `{keys[0]}` and a `{keys[1]}` of {channels} values for `{name}`. Pass `windows.stats`."
        )
    centre, spread = (first, second) if method == "zscore" else ((first + second) / 2, (second - first) / 2)
    # A nearly constant channel is only centred, because dividing would magnify its rounding errors.
    scale = np.where(is_constant(centre, spread), 1, spread)
    shape = (channels, *[1] * (-1 - axis)) if row_shape else ()
    return {keys[0]: first.tolist(), keys[1]: second.tolist()}, centre.reshape(shape), scale.reshape(shape)


def channel_axis_of(name: str, field: Field, named: Any, recipe: Recipe) -> int:
    """The axis of a row that has the channels, counted from the end. `named` is the caller's choice, or None."""
    shape = field.shape
    if named is not None:
        if named not in range(-len(shape), len(shape)):
            raise JobError(f"`channel_axis` cannot be {named!r} for `{name}`, whose rows have the shape {shape}.")
        return int(named) % len(shape) - len(shape)
    if len(shape) < 3 or field.grid:
        return -1
    # A row is (C, H, W) or (H, W, C). The other two axes must have a picture's proportions.
    sides = {-3: shape[1:], -1: shape[:2]} if len(shape) == 3 else {}
    axes = [axis for axis, own in sides.items() if max(own) <= _WIDEST_PICTURE * min(own)]
    if len(axes) == 2 and field.role == "latent" and len(set(shape)) > 1:  # a square, laid out as the model's input was
        given = -1 if recipe.options.get("input") == "uint8" else -3
        axes = [given] if len(set(sides[given])) == 1 else axes
    if len(axes) != 1:
        raise JobError(
            f"A row of `{name}` has the shape {shape}, which does not tell where its channels are. To normalise it, "
            f'pass channel_axis={{"{name}": 0}} if they come first, or -1 if they come last.'
        )
    return axes[0]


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
