"""Read the stored fields of a batch of windows, and draw their latents and goals."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from latentmill.core.errors import JobError
from latentmill.training.arguments import whole_numbers
from latentmill.training.batches import Batch, WindowIndex
from latentmill.training.fields import FieldSelection, Shape
from latentmill.training.index import EpisodeIndex, Kind
from latentmill.training.noise import Draws
from latentmill.training.rows import FieldWindow, Timeline
from latentmill.training.series import Series


class WindowReader:
    def __init__(
        self, index: EpisodeIndex, selection: FieldSelection, shape: Shape, goal: Sequence[int] | None = None
    ) -> None:
        self._index, self._selection, self._shape = index, selection, shape
        self.fields = {name: self._field(name, kind) for name, kind in selection.kinds.items()}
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

    def windows(self, is_chosen: np.ndarray) -> WindowIndex:
        transitions = self._index.transitions
        usable = np.where(is_chosen & (transitions >= self.least_transitions), transitions, -1)
        return WindowIndex(usable, self._before + self._after, self._shape.hop, self._before)

    def add_origin(self, name: str, origin: str) -> None:
        kind = self._index.kind(origin, self._selection.needed)
        self.origins[name] = self.fields.get(origin) or self._window(origin, kind, np.zeros(1, np.int64))

    def read(self, episodes: np.ndarray, starts: np.ndarray, draws: Draws) -> Batch:
        """Also reads `<field>_is_pad`, the goals with one step each, and `<field> origin` for `relative`."""
        read = {name: field.read(episodes, starts) for name, field in self.fields.items()}
        stored = {name: values for name, (values, _) in read.items()}
        batch: Batch = {}
        for name in self._selection.names:
            batch[name] = self._drawn(name, stored, draws) if name in self._selection.drawn else stored[name]
            if (is_pad := read[self._selection.stored(name)][1]) is not None and name != "steps":
                batch[f"{name}_is_pad"] = is_pad
        for name, origin in self.origins.items():
            batch[f"{name} origin"] = origin.read_step(episodes, starts)
        if self._goal is not None:
            distances = draws.generator.integers(self._goal[0], self._goal[1] + 1, len(starts))
            batch |= self._goals(episodes, starts + distances, draws)
        return batch

    def _goals(self, episodes: np.ndarray, later_starts: np.ndarray, draws: Draws) -> Batch:
        selection, goals = self._selection, {}
        steps = later_starts + max(self.fields[selection.stored(name)].last_step for name in selection.latents)
        for goal, name in self.goals.items():
            stored = {part: self.fields[part].read_step(episodes, steps)[:, None] for part in selection.parts(name)}
            goals[goal] = self._drawn(name, stored, draws) if name in selection.drawn else stored[name]
        return goals

    def _drawn(self, name: str, stored: Mapping[str, np.ndarray], draws: Draws) -> np.ndarray:
        mu, logvar = self._selection.drawn[name]
        if logvar is None:
            return stored[mu].copy() if mu in self._selection.names else stored[mu]
        std = stored[logvar] * np.float32(0.5)
        latents = draws.normal(std.shape)
        latents *= np.exp(std, out=std)
        latents += stored[mu]
        return latents

    def _field(self, name: str, kind: Kind) -> FieldWindow:
        if (offsets := self._selection.offsets.get(name)) is not None:
            return self._window(name, kind, offsets)
        length, frameskip = self._shape.length or 0, self._shape.frameskip
        return self._window(name, kind, np.arange(length + (kind != "rows")) * frameskip, frameskip)

    def _window(self, name: str, kind: Kind, offsets: np.ndarray, span: int = 1) -> FieldWindow:
        index, timeline = self._index, self._timeline if kind in ("frames", "rows") else None
        return FieldWindow(name, index.series(name), kind, timeline, index.transitions, offsets, span, self._shape.pad)

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline(self._index)
