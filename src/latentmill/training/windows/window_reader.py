"""Read a batch of windows: their stored fields, their drawn latents and goals, and their tasks' embeddings."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from latentmill.cache.task_embeddings import TaskEmbeddings, text_of
from latentmill.core.errors import JobError
from latentmill.store.records import Field
from latentmill.training.arguments import check_probability, whole_numbers
from latentmill.training.batches import Batch
from latentmill.training.noise import Draws
from latentmill.training.windows.derived import DerivedField, EveryRow, Function, usable_columns
from latentmill.training.windows.fields import TEXT_KEYS, FieldSelection, WindowShape, text_keys
from latentmill.training.windows.frame_ranges import FrameRanges
from latentmill.training.windows.index import EpisodeIndex, Kind
from latentmill.training.windows.rows import FieldWindow, SourceRows
from latentmill.training.windows.series import Series
from latentmill.training.windows.spans import Places, SpanIndex, Spans


class WindowReader:
    def __init__(
        self,
        index: EpisodeIndex,
        selection: FieldSelection,
        shape: WindowShape,
        goal: Sequence[int] | None = None,
        ranges: FrameRanges | None = None,
    ) -> None:
        self.index, self.selection, self._shape = index, selection, shape
        self._bounds = self._steps_with(selection.kinds)
        self.transitions: np.ndarray = self._bounds[1] - self._bounds[0]  # that have a row in every field
        self.fields = {name: self._selected(name, kind) for name, kind in selection.kinds.items()}
        self.origins: dict[str, FieldWindow] = {}  # for each relative field, the field that is subtracted from it
        self.derived: dict[str, DerivedField] = {}
        self._goal = goal
        self.goals = {f"goal{name[7:]}": name for name in selection.latents} if goal is not None else {}
        if goal is not None:
            bounds = whole_numbers("goal", goal)
            if len(bounds) != 2 or not 0 <= bounds[0] <= bounds[1]:
                raise JobError(f"`goal` cannot be {goal!r}. Give the fewest and the most steps, such as (1, 50).")
            if not self.goals or self.goals.keys() & self.fields.keys():
                raise JobError("`goal` needs `latents` among the `fields`, and no column that is called `goal`.")
        timed = [field for field in self.fields.values() if field.kind != "single"]
        steps = [int(step) for field in timed for step in (field.offsets.min(), field.last_step)]
        if selection.derived:
            self._derived_steps = _latent_steps(timed, shape)
            steps += self._derived_steps
        if shape.pad:  # every step starts a window, but there must be a transition to repeat
            self._before = self._after = 0
            self.least_transitions = int(any(field.kind == "rows" for field in timed) or bool(selection.derived))
        else:
            self._before, self._after = -min([0, *steps]), max([0, *steps])
            self.least_transitions = self._before + self._after
        self.starts = self._bounds + np.array([[self._before], [-self._after]])  # each episode's first and last
        self.has_ranges = ranges is not None
        spans = Spans(np.arange(len(self.transitions)), *self._bounds)
        if ranges:
            episodes, first, last = self._source_rows.spans(ranges)
            spans = Spans(episodes, np.maximum(first, spans.first[episodes]), np.minimum(last, spans.last[episodes]))
        self.spans = spans.where(spans.last - spans.first >= self.least_transitions)

    @property
    def series(self) -> list[Series]:
        series = [field.series for field in (*self.fields.values(), *self.origins.values())]
        return series + [column.series for field in self.derived.values() for column in field.columns.values()]

    def field(self, name: str) -> Field:
        """The stored field behind a window's field or goal, or what a derived field is like."""
        if name in self.derived:
            return self.derived[name].field
        return self.fields[self.selection.stored(self.goals.get(name, name))].series.field

    def fetch_files(self) -> None:
        is_used = self.windows(self.selection.is_chosen).counts > 0
        files = np.concatenate([series.file[is_used] for series in self.series])
        self.index.maps.fetch_if_they_fit(set(np.unique(files).tolist()))

    def windows(self, is_chosen: np.ndarray) -> SpanIndex:
        spans = self.spans.where(is_chosen[self.spans.episodes])
        return SpanIndex(spans, self._bounds[0], self._before, self._after, self._shape.hop, self.starts)

    def add_origin(self, name: str, origin: str) -> None:
        kind = self._kind_beside_fields(origin)
        self.origins[name] = self.fields.get(origin) or self._window(origin, kind, np.zeros(1, np.int64))

    def add_derived(self, name: str, function: Function) -> None:
        index, needed, pad = self.index, self.selection.needed, self._shape.pad

        def column(name: str) -> EveryRow:
            return EveryRow(name, index, self._kind_beside_fields(name), self._source_rows, self._derived_steps, pad)

        places = self.windows(self.selection.is_chosen).locate(np.zeros(2, np.int64))
        self.derived[name] = DerivedField(name, function, usable_columns(index, needed), column, places)
        for own in self.derived[name].unmarked_columns(pad):
            first, last = own.starts_with_all_rows(self._bounds)
            self.starts = np.stack([np.maximum(self.starts[0], first), np.minimum(self.starts[1], last)])

    def read(self, places: Places, draws: Draws) -> Batch:
        """Also reads `<field>_is_pad`, the goals, which have no axis of time, and what `relative` and `derive` take."""
        read = {name: field.read(places) for name, field in self.fields.items()}
        stored = {name: values for name, (values, _) in read.items()}
        batch: Batch = {}
        for name in self.selection.names:
            batch[name] = self._drawn(name, stored, draws) if name in self.selection.drawn else stored[name]
            if (is_pad := read[self.selection.stored(name)][1]) is not None and name != "steps":
                batch[f"{name}_is_pad"] = is_pad
        for name, derived in self.derived.items():
            batch[f"{name} columns"], is_pad = derived.read(places)
            if is_pad is not None:
                batch[f"{name}_is_pad"] = is_pad
        for name, origin in self.origins.items():
            batch[f"{name} origin"] = origin.read_step(places)
        if self._goal is not None:
            distances = draws.generator.integers(self._goal[0], self._goal[1] + 1, len(places.starts))
            batch |= self._goals(places, distances, draws)
        return batch

    def _goals(self, places: Places, distances: np.ndarray, draws: Draws) -> Batch:
        selection, goals = self.selection, {}
        ahead = distances + max(self.fields[selection.stored(name)].last_step for name in selection.latents)
        for goal, name in self.goals.items():
            stored = {part: self.fields[part].read_step(places, ahead) for part in selection.parts(name)}
            goals[goal] = self._drawn(name, stored, draws) if name in selection.drawn else stored[name]
        return goals

    def _drawn(self, name: str, stored: Mapping[str, np.ndarray], draws: Draws) -> np.ndarray:
        mu, logvar = self.selection.drawn[name]
        if logvar is None:
            return stored[mu].copy() if mu in self.selection.names else stored[mu]
        std = stored[logvar] * np.float32(0.5)
        latents = draws.normal(std.shape)
        latents *= np.exp(std, out=std)
        latents += stored[mu]
        return latents

    def _selected(self, name: str, kind: Kind) -> FieldWindow:
        if (offsets := self.selection.offsets.get(name)) is not None:
            return self._window(name, kind, offsets)
        length, frameskip = self._shape.length or 0, self._shape.frameskip
        return self._window(name, kind, np.arange(length + (kind != "rows")) * frameskip, frameskip)

    def _window(self, name: str, kind: Kind, offsets: np.ndarray, span: int = 1) -> FieldWindow:
        index, rows = self.index, self._source_rows if kind in ("frames", "rows") else None
        return FieldWindow(name, index.series(name), kind, rows, self._bounds, offsets, span, self._shape.pad)

    def _kind_beside_fields(self, name: str) -> Kind:
        """For a column that is read though it need not be a field. It must have the rows of all windows."""
        kind = self.index.kind(name, self.selection.needed)
        if (self._steps_with({**self.selection.kinds, name: kind}) != self._bounds)[:, self.selection.needed].any():
            raise JobError(
                f"`{name}` lacks some rows, since it was shifted. Add it to the `fields`, and derive no field of "
                "that name."
            )
        return kind

    def _steps_with(self, kinds: Mapping[str, Kind]) -> np.ndarray:
        """Each episode's first and last step, [2, E], without the ends that `shift_actions` left with no actions."""
        transitions = self.index.transitions
        if not (stored := [self.index.stored_rows(name) for name, kind in kinds.items() if kind == "rows"]):
            return np.stack([np.zeros_like(transitions), transitions])
        firsts, ends = zip(*stored, strict=True)
        return self._source_rows.steps_within(np.max(firsts, 0), np.min(ends, 0), transitions)

    @cached_property
    def _source_rows(self) -> SourceRows:
        return SourceRows(self.index)


def _latent_steps(timed: Sequence[FieldWindow], shape: WindowShape) -> tuple[int, int]:
    """A window's first and last latent step, counted from its start. With no latents, those of its other fields."""
    if fields := [field for field in timed if field.series.field.role == "latent"] or timed:
        return min(int(field.offsets.min()) for field in fields), max(field.last_step for field in fields)
    return 0, (shape.length or 0) * shape.frameskip


class TaskReader:
    """Reads each text field with its mask, and applies `task_dropout`."""

    def __init__(self, index: EpisodeIndex, texts: dict[tuple[str, str], list[TaskEmbeddings]], dropout: float) -> None:
        self._texts, self._dropout, self._framework = texts, dropout, index.maps.framework
        numbers: dict[tuple[int, str], int] = {(0, ""): 0}
        pairs = zip(index.cache_numbers.tolist(), index.column("task"), strict=True)
        self._of_episode = np.array([numbers.setdefault((cache, task or ""), len(numbers)) for cache, task in pairs])
        self._tasks = list(numbers)
        self.fields = [name for name, _ in texts]
        self.recipe_hash = [own[0].recipe_hash for own in texts.values()]

    @classmethod
    def of(cls, index: EpisodeIndex, fields: Sequence[str] | None, dropout: float) -> "TaskReader | None":
        """None if the windows are to have no text."""
        check_probability("task_dropout", dropout)
        keys, texts = text_keys(index), {}
        for pair in dict.fromkeys(keys[key] for key in keys if fields is None or key in fields):
            own = [text for cache in index.caches if (text := text_of(cache, pair[0]))]
            if len(own) < len(index.caches):
                if fields is None and not (dropout and len(keys) == len(TEXT_KEYS)):
                    continue
                uri = next(cache.uri for cache in index.caches if not text_of(cache, pair[0]))
                key = "text" if pair == TEXT_KEYS else f"extra.{pair[0]}"
                raise JobError(f"{uri} has no text embeddings. Add `{key}` to its job, which encodes no frame again.")
            if len({text.recipe_hash for text in own}) > 1:
                raise JobError(f"The caches differ in their `text` settings. Leave `{pair[0]}` out of `fields`.")
            texts[pair] = own
        if dropout and not texts:
            raise JobError("`task_dropout` needs `task_embedding` among the `fields`.")
        return cls(index, texts, dropout) if texts else None

    def read(self, episodes: np.ndarray, draws: Draws) -> Batch:
        numbers, batch = self._of_episode[episodes], Batch()
        if self._dropout:
            numbers[draws.generator.random(len(numbers)) < self._dropout] = 0
        for keys, texts in self._texts.items():
            batch.update(zip(keys, self._padded(texts, numbers), strict=True))
        return batch

    def _padded(self, texts: list[TaskEmbeddings], numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """float32 [B, max_length, D], padded with zeros, and a mask [B, max_length] of the tokens."""
        embeddings = np.zeros((len(numbers), texts[0].max_length, texts[0].width), np.float32)
        mask = np.zeros(embeddings.shape[:2], bool)
        for number in np.unique(numbers).tolist():
            cache, task = self._tasks[number]
            stored, own = texts[cache].embedding(task), numbers == number
            self._framework.copy(tokens := np.empty(stored.shape, np.float32), stored)
            embeddings[own, : len(tokens)], mask[own, : len(tokens)] = tokens, True
        return embeddings, mask
