"""Read a batch of windows: their stored fields, their drawn latents and goals, and their tasks' embeddings."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from latentmill.cache.task_embeddings import TaskEmbeddings, text_of
from latentmill.core.errors import JobError
from latentmill.store.records import Field
from latentmill.training.arguments import check_probability, whole_numbers
from latentmill.training.batches import Batch, WindowIndex
from latentmill.training.noise import Draws
from latentmill.training.windows.fields import TEXT_KEYS, FieldSelection, WindowShape
from latentmill.training.windows.index import EpisodeIndex, Kind
from latentmill.training.windows.rows import FieldWindow, SourceRows
from latentmill.training.windows.series import Series


class WindowReader:
    def __init__(
        self, index: EpisodeIndex, selection: FieldSelection, shape: WindowShape, goal: Sequence[int] | None = None
    ) -> None:
        self.index, self.selection, self._shape = index, selection, shape
        self._bounds = self._steps_with(selection.kinds)
        self.transitions: np.ndarray = self._bounds[1] - self._bounds[0]  # that have a row in every field
        self.fields = {name: self._selected(name, kind) for name, kind in selection.kinds.items()}
        self.origins: dict[str, FieldWindow] = {}  # for each relative field, the field that is subtracted from it
        self._goal = goal
        self.goals = {f"goal{name[7:]}": name for name in selection.latents} if goal is not None else {}
        if goal is not None:
            bounds = whole_numbers("goal", goal)
            if len(bounds) != 2 or not 0 <= bounds[0] <= bounds[1]:
                raise JobError(f"`goal` cannot be {goal!r}. Give the fewest and the most steps, such as (1, 50).")
            if not self.goals or self.goals.keys() & self.fields.keys():
                raise JobError("`goal` needs `latents` among the `fields`, and no column that is called `goal`.")
        timed = [field for field in self.fields.values() if field.kind != "single"]
        if shape.pad:  # every step starts a window, but there must be a transition to repeat
            self._before = self._after = 0
            self.least_transitions = int(any(field.kind == "rows" for field in timed))
        else:
            self._before = -min([0, *(int(field.offsets.min()) for field in timed)])
            self._after = max([0, *(field.last_step for field in timed)])
            self.least_transitions = self._before + self._after

    @property
    def series(self) -> list[Series]:
        return [field.series for field in (*self.fields.values(), *self.origins.values())]

    def field(self, name: str) -> Field:
        """The stored field behind a window's field or goal."""
        return self.fields[self.selection.stored(self.goals.get(name, name))].series.field

    def fetch_files(self) -> None:
        is_used = self.windows(self.selection.is_chosen).counts > 0
        files = np.concatenate([series.file[is_used] for series in self.series])
        self.index.maps.fetch_if_they_fit(set(np.unique(files).tolist()))

    def windows(self, is_chosen: np.ndarray) -> WindowIndex:
        transitions = self.transitions
        usable = np.where(is_chosen & (transitions >= self.least_transitions), transitions, -1)
        return WindowIndex(usable, self._before + self._after, self._shape.hop, self._bounds[0] + self._before)

    def add_origin(self, name: str, origin: str) -> None:
        kind = self.index.kind(origin, self.selection.needed)
        if (self._steps_with({**self.selection.kinds, origin: kind}) != self._bounds)[:, self.selection.needed].any():
            raise JobError(f"`{origin}` lacks some rows, since it was shifted. Add it to the `fields`.")
        self.origins[name] = self.fields.get(origin) or self._window(origin, kind, np.zeros(1, np.int64))

    def read(self, episodes: np.ndarray, starts: np.ndarray, draws: Draws) -> Batch:
        """Also reads `<field>_is_pad`, the goals, which have no axis of time, and `<field> origin` for `relative`."""
        read = {name: field.read(episodes, starts) for name, field in self.fields.items()}
        stored = {name: values for name, (values, _) in read.items()}
        batch: Batch = {}
        for name in self.selection.names:
            batch[name] = self._drawn(name, stored, draws) if name in self.selection.drawn else stored[name]
            if (is_pad := read[self.selection.stored(name)][1]) is not None and name != "steps":
                batch[f"{name}_is_pad"] = is_pad
        for name, origin in self.origins.items():
            batch[f"{name} origin"] = origin.read_step(episodes, starts)
        if self._goal is not None:
            distances = draws.generator.integers(self._goal[0], self._goal[1] + 1, len(starts))
            batch |= self._goals(episodes, starts + distances, draws)
        return batch

    def _goals(self, episodes: np.ndarray, later_starts: np.ndarray, draws: Draws) -> Batch:
        selection, goals = self.selection, {}
        steps = later_starts + max(self.fields[selection.stored(name)].last_step for name in selection.latents)
        for goal, name in self.goals.items():
            stored = {part: self.fields[part].read_step(episodes, steps) for part in selection.parts(name)}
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


class TaskReader:
    """Reads `task_embedding` and `task_mask`, and applies `task_dropout`."""

    def __init__(self, index: EpisodeIndex, texts: list[TaskEmbeddings], dropout: float) -> None:
        self._texts, self._dropout, self._framework = texts, dropout, index.maps.framework
        numbers: dict[tuple[int, str], int] = {(0, ""): 0}
        pairs = zip(index.cache_numbers.tolist(), index.column("task"), strict=True)
        self._of_episode = np.array([numbers.setdefault((cache, task or ""), len(numbers)) for cache, task in pairs])
        self._tasks = list(numbers)
        self.recipe_hash = texts[0].recipe_hash

    @classmethod
    def of(cls, index: EpisodeIndex, fields: Sequence[str] | None, dropout: float) -> "TaskReader | None":
        """None if the windows are to have no text."""
        check_probability("task_dropout", dropout)
        is_named = fields is not None and any(key in fields for key in TEXT_KEYS)
        if fields is not None and not is_named:
            if dropout:
                raise JobError("`task_dropout` needs `task_embedding` among the `fields`.")
            return None
        texts = [text for cache in index.caches if (text := text_of(cache))]
        if len(texts) < len(index.caches):
            if not (is_named or dropout):
                return None
            uri = next(cache.uri for cache in index.caches if not text_of(cache))
            raise JobError(f"{uri} has no text embeddings. Add `text` to its job, which encodes no frame again.")
        if len({text.recipe_hash for text in texts}) > 1:
            raise JobError("The caches differ in their `text` settings. Leave `task_embedding` out of `fields`.")
        return cls(index, texts, dropout)

    def read(self, episodes: np.ndarray, draws: Draws) -> Batch:
        """float32 [B, max_length, D], padded with zeros, and a mask [B, max_length] of the tokens."""
        numbers, first = self._of_episode[episodes], self._texts[0]
        if self._dropout:
            numbers[draws.generator.random(len(numbers)) < self._dropout] = 0
        embeddings = np.zeros((len(numbers), first.max_length, first.width), np.float32)
        mask = np.zeros(embeddings.shape[:2], bool)
        for number in np.unique(numbers).tolist():
            cache, task = self._tasks[number]
            stored, own = self._texts[cache].embedding(task), numbers == number
            self._framework.copy(tokens := np.empty(stored.shape, np.float32), stored)
            embeddings[own, : len(tokens)], mask[own, : len(tokens)] = tokens, True
        return dict(zip(TEXT_KEYS, (embeddings, mask), strict=True))
