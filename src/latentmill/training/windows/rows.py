"""Which stored rows a window takes of a field. Each episode's stored `steps` decides."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from latentmill.cache.cache import Cache
from latentmill.core.errors import JobError
from latentmill.core.messages import some
from latentmill.filesystems.base import CONCURRENT_REQUESTS
from latentmill.training.windows.frame_ranges import FrameRanges
from latentmill.training.windows.index import EpisodeIndex, Kind
from latentmill.training.windows.series import Series
from latentmill.training.windows.spans import Places, Spans


class SourceRows:
    """For each latent step of each episode: its source frame, and the first source row of the transition from it.

    Episodes whose `steps` have the same checksum share their entries, so most datasets need only a few reads.
    """

    def __init__(self, index: EpisodeIndex) -> None:
        frames, firsts, size = [], [], 0
        self._rows_by_cache: list[list[np.ndarray]] = []
        all_transitions = np.split(index.transitions, np.cumsum([len(part.table) for part in index.parts]))
        for part, transitions in zip(index.parts, all_transitions, strict=False):
            checksums = part.member("steps", "checksum").dictionary_encode().indices.to_numpy().astype(np.int64)
            _, examples, groups = np.unique(checksums << 32 | transitions, return_index=True, return_inverse=True)
            with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
                steps = list(pool.map(partial(_steps, part.cache), part.positions[examples], transitions[examples]))
            alignment = part.version.manifest.alignment
            frames += [own // alignment.rows_per_frame for own in steps]
            self._rows_by_cache.append([own + alignment.transition(0, 0).start for own in steps])
            starts = size + np.cumsum([0, *map(len, steps)])
            firsts.append(starts[groups])
            size = starts[-1]
        self._index, self._first = index, np.concatenate(firsts)
        rows = [own for tables in self._rows_by_cache for own in tables]
        self._tables = {"frames": np.concatenate(frames), "rows": np.concatenate(rows)}
        self._gaps = [
            {gap for own in tables for gap in np.unique(np.diff(own)).tolist()} for tables in self._rows_by_cache
        ]
        self.is_even = len(set().union(*self._gaps)) <= 1  # whether all transitions span the same number of rows
        self.takes_every_frame = all((np.diff(own) == 1).all() for own in frames)

    def at(self, kind: Kind, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self._tables[kind][self._first[episodes, None] + steps]

    def spans(self, ranges: FrameRanges) -> Spans:
        """The steps of each range: those whose frames all lie inside it. A step of a video model has several."""
        episodes, lasts = ranges.episodes, self._tables["frames"]
        starts, examples = np.unique(self._first, return_index=True)
        sizes = np.diff(starts, append=len(lasts))
        # With `fps`, the gaps between a step's frames differ by one. Rounding down never takes in a frame from outside.
        gaps = np.diff(lasts, prepend=0)
        firsts = lasts - gaps + gaps // self._index.column("time_stride")[examples].repeat(sizes)
        firsts[starts] = 0
        # Frames grow within each episode's entries. With their position in the high bits, they grow throughout.
        high, own, origins = starts.repeat(sizes) << 32, self._first[episodes], self._index.column("first_frame")
        first, stop = (
            np.searchsorted(high + frames, (own << 32) + (bounds - origins[episodes]).clip(0)) - own
            for frames, bounds in ((firsts, ranges.first), (lasts, ranges.end))
        )
        return Spans(episodes, first, stop - 1)

    def steps_within(self, first_row: np.ndarray, end_row: np.ndarray, transitions: np.ndarray) -> np.ndarray:
        """Each episode's first and last step, [2, E], between which all transitions have these rows."""
        table, steps = self._tables["rows"], np.stack([np.zeros_like(transitions), transitions])
        is_short = (table[self._first] < first_row) | (table[self._first + transitions] > end_row)
        for episode in np.flatnonzero(is_short):
            rows = table[self._first[episode] :][: transitions[episode] + 1]
            steps[:, episode] = rows.searchsorted(first_row[episode]), rows.searchsorted(end_row[episode], "right") - 1
        return steps

    def most_rows(self, name: str, span: int) -> int:
        """The most rows that lead from a step to the one `span` later."""
        gaps = sorted(set().union(*self._gaps))
        if self.is_even:
            return span * max(gaps, default=1)
        if all(len(own) <= 1 for own in self._gaps):
            spans = some(map(str, gaps))
            raise JobError(f"A step spans {spans} rows of `{name}` in these caches. Leave it out of `fields`.")
        tables = (own for tables in self._rows_by_cache for own in tables)
        return max(int((own.take(np.arange(len(own)) + span, mode="clip") - own).max()) for own in tables)


def _steps(cache: Cache, position: int, transitions: int) -> np.ndarray:
    return cache[position]["steps"][: transitions + 1]


class FieldWindow:
    """One field at some `offsets`, in latent steps from a window's start. A transition spans `span` steps."""

    def __init__(
        self,
        name: str,
        series: Series,
        kind: Kind,
        source_rows: SourceRows | None,  # only columns need it
        bounds: np.ndarray,  # [2, E]: the first and the last step of each episode that may be read
        offsets: np.ndarray,
        span: int = 1,
        pad: bool = False,
    ) -> None:
        self.series, self.kind, self.offsets = series, kind, offsets
        self._source_rows, (self._first, self._last), self._span, self._pad = source_rows, bounds, span, pad
        self._width = source_rows.most_rows(name, span) if source_rows and kind == "rows" else 1
        self.rows = len(offsets) * self._width
        self._shape = (len(offsets), self._width) if self._width > 1 else (len(offsets),)
        self._marks_padding = pad or (source_rows is not None and kind == "rows" and not source_rows.is_even)
        is_adjacent = bool((np.diff(offsets) == (span if kind == "rows" else 1)).all())
        skips_frames = source_rows is not None and kind == "frames" and not source_rows.takes_every_frame
        self._is_one_run = is_adjacent and not (self._marks_padding or skips_frames)

    @property
    def transitions(self) -> np.ndarray:
        return self._last - self._first

    @property
    def last_step(self) -> int:
        """The last step that the field needs, counted from the window's start."""
        return int(self.offsets.max()) + (self._span if self.kind == "rows" else 0)

    def read(self, places: Places) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the values [B, n, ...], or [B, n, k, ...] for transitions of k rows, and where they are padding."""
        episodes, starts = places.episodes, places.starts
        if self.kind == "single":
            series = self.series
            count = int(series.size[episodes[0]]) // series.row_bytes if series.field.made_by else 1
            values = series.gather(episodes, np.zeros((len(episodes), 1), np.int64), count)
            return values.reshape(len(episodes), count, *series.field.shape), None
        shape = (len(episodes), *self._shape)
        if self._is_one_run:
            rows, is_pad = self._rows_at(episodes, starts[:, None] + self.offsets[0]), None
            values = self.series.gather(episodes, rows, self.rows)
        else:
            rows, is_pad = self._all_rows(places)
            values = self.series.gather(episodes, rows.reshape(len(episodes), -1))
        return values.reshape(*shape, *values.shape[1:]), None if is_pad is None else is_pad.reshape(shape)

    def read_step(self, places: Places, ahead: np.ndarray | int = 0) -> np.ndarray:
        """One row for each window, [B, ...]: that of the step so far `ahead` of its start, or of its span's last."""
        steps = (places.starts + ahead).clip(places.first, places.last - (self.kind == "rows"))
        return self.series.gather(places.episodes, self._rows_at(places.episodes, steps[:, None]))

    def bounds(self, spans: Spans) -> tuple[np.ndarray, np.ndarray]:
        """The first row of each span, and the end of its last."""
        if self.kind == "single":
            return np.zeros_like(spans.first), np.ones_like(spans.first)
        first, last = self._rows_at(spans.episodes, np.stack([spans.first, spans.last], 1)).T
        return first, last + (self.kind != "rows")

    def read_episode(self, episode: int) -> np.ndarray:
        """The row of each of an episode's steps, or the first row of each of its transitions."""
        episodes, steps = (
            np.array([episode]),
            np.arange(self._first[episode], self._last[episode] + (self.kind != "rows")),
        )
        return self.series.gather(episodes, self._rows_at(episodes, steps[None]))

    def _rows_at(self, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self._source_rows.at(self.kind, episodes, steps) if self._source_rows else steps

    def _all_rows(self, places: Places) -> tuple[np.ndarray, np.ndarray | None]:
        """Padding repeats the nearest row of the window's span."""
        episodes, first, last = places.episodes, places.first[:, None], places.last[:, None]
        steps = places.starts[:, None] + self.offsets
        inside = steps.clip(first, last) if self._pad else steps
        rows = self._rows_at(episodes, inside)
        if self.kind != "rows":
            return rows, inside != steps if self._pad else None
        rows = rows[..., None] + np.arange(self._width)
        if not self._marks_padding:
            return rows, None
        ends = self._rows_at(episodes, (steps + self._span).clip(first, last))[..., None]
        lowest = self._rows_at(episodes, first)[..., None]
        return np.maximum(np.minimum(rows, ends - 1), lowest), rows >= ends
