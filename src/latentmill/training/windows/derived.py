"""Read what a function of `derive` takes: columns with every source row from a window's first step to its last."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from latentmill.core.errors import JobError
from latentmill.core.messages import suggest
from latentmill.store.records import Field
from latentmill.training.windows.index import EpisodeIndex, Kind
from latentmill.training.windows.rows import SourceRows
from latentmill.training.windows.spans import Places

Function = Callable[[Mapping[str, np.ndarray]], Any]


class EveryRow:
    """One column, from the step `steps[0]` after a window's start to the step `steps[1]`, both included."""

    def __init__(
        self, name: str, index: EpisodeIndex, kind: Kind, rows: SourceRows, steps: tuple[int, int], pad: bool
    ) -> None:
        self.series = index.series(name)
        rates = np.array([part.version.manifest.alignment.rows_per_frame for part in index.parts])
        self._rates = (rates if kind == "rows" else np.ones_like(rates))[index.cache_numbers]
        self._name, self._index, self._kind = name, index, kind
        self._source_rows, self._steps = rows, np.array(steps)
        span = steps[1] - steps[0]
        self.rows = 1 + rows.most_rows(name, span) // (1 if kind == "rows" else int(rates.min()))
        self._rows_per_step = (self.rows - 1) // max(span, 1)
        self._marks_padding = pad or not rows.is_even or rates.min() < rates.max()

    def read(self, places: Places) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the values [B, R, ...], and where they are padding, which repeats the nearest row."""
        episodes, series = places.episodes, self.series
        steps = places.starts[:, None] + self._steps
        inside = steps.clip(places.first[:, None], places.last[:, None])
        first, last = np.hsplit(self._source_rows.at("frames", episodes, inside) * self._rates[episodes, None], 2)
        begin = np.maximum(first - (inside - steps)[:, :1] * self._rows_per_step, last + 1 - self.rows)
        wanted = begin + np.arange(self.rows)
        # A source need not have an action after an episode's last frame, or before its first.
        lowest = series.first_row[episodes, None]
        rows = wanted.clip(first, last).clip(lowest, lowest + series.size[episodes, None] // series.row_bytes - 1)
        values = series.gather(episodes, rows)
        return values.reshape(*rows.shape, *series.field.shape), rows != wanted if self._marks_padding else None

    def starts_with_all_rows(self, bounds: np.ndarray) -> np.ndarray:
        """Each episode's first and last start, [2, E], of a window that lacks no row. `bounds` are its usable steps."""
        if self._kind != "rows":
            return bounds
        index, (first_row, end_row) = self._index, self._index.stored_rows(self._name)
        # `steps_within` goes by the first row of the transition from a step, which may be the row after the step's own.
        ahead = np.array([part.version.manifest.alignment.transition(0, 0).start for part in index.parts])
        ahead = ahead[index.cache_numbers]
        first, last = self._source_rows.steps_within(first_row + ahead, end_row + ahead - 1, index.transitions)
        is_lacking = np.stack([first > bounds[0], last < bounds[1]])
        return np.where(is_lacking, np.stack([first, last]) - self._steps[:, None], bounds)


class DerivedField:
    """Calls the function once on some windows, to learn which columns it takes and what it returns."""

    def __init__(
        self, name: str, function: Function, names: list[str], column: Callable[[str], EveryRow], places: Places
    ) -> None:
        self.function, probe = function, _ColumnsOnDemand(name, names, column, places)
        result = np.asarray(function(probe))
        if result.dtype.kind not in "biuf" or result.ndim < 2 or len(result) != len(places.starts) or not result.size:
            raise JobError(
                f"`derive` got {result.dtype} {result.shape} for `{name}` in a batch of {len(places.starts)} windows. "
                "Return numbers as (B, rows, ...)."
            )
        self.columns, self.rows = probe.columns, result.shape[1]
        self.field = Field("column", result.dtype.name, result.shape[2:])

    def unmarked_columns(self, pad: bool) -> list[EveryRow]:
        """Those in which a row that the source lacks is not marked as padding, and so must be in no window."""
        return [own for own in self.columns.values() if not (pad and self.rows in (own.rows, own.rows - 1))]

    def read(self, places: Places) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
        """Return the function's columns, and which rows of its result are padding, if it has R or R - 1 of them."""
        read = {name: column.read(places) for name, column in self.columns.items()}
        masks = [mask for _, mask in read.values() if mask is not None]
        masks += [mask[:, :-1] | mask[:, 1:] for mask in masks]
        fitting = [mask for mask in masks if mask.shape[1] == self.rows]
        is_pad = np.logical_or.reduce(fitting) if fitting else None
        return {name: values for name, (values, _) in read.items()}, is_pad


class _ColumnsOnDemand(Mapping[str, np.ndarray]):
    """Reads a column when it is asked for, and remembers which were."""

    def __init__(self, field: str, names: list[str], column: Callable[[str], EveryRow], places: Places) -> None:
        self._field, self._names, self._column, self._places = field, names, column, places
        self.columns: dict[str, EveryRow] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            problem = (
                f"`derive` reads `{name}` for `{self._field}`, and that is not a column of numbers in every episode."
            )
            raise _NoColumnError(f"{problem} {suggest(name, self._names)}")
        if name not in self.columns:
            self.columns[name] = self._column(name)
        return self.columns[name].read(self._places)[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _NoColumnError(JobError, KeyError):
    """Also a KeyError, so that `in` and `get` work as with a dict."""

    __str__ = JobError.__str__


def usable_columns(index: EpisodeIndex, needed: np.ndarray) -> list[str]:
    """The columns that have a row for each frame or action, alike in all caches."""
    names = []
    for name in index.fields:
        with suppress(JobError):
            if index.kind(name, needed) in ("frames", "rows"):
                names.append(name)
    return names
