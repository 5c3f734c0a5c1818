"""Run the batch steps of one column on values that come from no dataset, forwards and backwards."""

from typing import TypeVar, cast

import numpy as np

from latentmill.core.errors import JobError
from latentmill.training.processor.settings import Settings
from latentmill.training.steps.batch_steps import Derive, NormalizeField, OneHot, PadChannels, Relative, denormalize
from latentmill.training.steps.pose_delta import PoseDelta

T = TypeVar("T")


class ColumnSteps:
    """Values have any leading axes. A `state` is one row, or a row for each entry of their first axis."""

    def __init__(self, settings: Settings, name: str) -> None:
        self._name, self._field, self._function = name, settings.fields[name], settings.functions.get(name)
        self._steps = [step for step in settings.steps if step.field == name]
        self._relative, self._one_hot = self._step(Relative), self._step(OneHot)
        self._pad = self._step(PadChannels)
        self._delta = cast(PoseDelta, derive.function) if (derive := self._step(Derive)) else None

    def forwards(self, values: np.ndarray, state: np.ndarray | None) -> np.ndarray:
        """From the robot's units to a window's. With `state`, the values of a `PoseDelta` are the poses after it."""
        name, (rows, origin, is_batched) = self._name, self._as_batch(values, state)
        if self._delta and origin is not None:
            self._check_rows(values, origin.shape[1:])
            later, start = _with_start(rows, origin)
            poses = np.concatenate([start[..., None, :], later], -2)
            rows = self._delta({self._delta.field: poses}).reshape(*rows.shape[:-1], -1)
        self._check_rows(rows[0], self._field.shape)
        if self._one_hot and not np.isin(rows, range(self._one_hot.classes)).all():
            raise JobError(f"`{name}` takes whole numbers from 0 to {self._one_hot.classes - 1}.")
        # The dataset's dtype rounds them as in training, unless it would change them. The steps write into this copy.
        stored = rows.astype(self._field.dtype)
        batch = {name: stored if stored.dtype.kind == "f" or (stored == rows).all() else rows.astype(np.float32)}
        if self._relative and origin is not None:
            batch[f"{name} origin"] = origin.astype(np.result_type(self._field.dtype, np.float32))
        for step in self._steps:
            if not isinstance(step, Derive):
                batch = step(batch)
        return batch[name] if is_batched else batch[name][0]

    def backwards(self, values: np.ndarray, state: np.ndarray | None) -> np.ndarray:
        """From a window's units to the robot's. Only clamping is not undone."""
        rows, origin, is_batched = self._as_batch(values, state)
        shape = self._field.shape
        if self._one_hot:
            shape = (*(() if self._one_hot.has_one_channel else shape), self._one_hot.classes)
        if self._pad and rows.shape[-1] == self._pad.width:
            rows = self._pad.undo(rows)
        self._check_rows(rows[0], shape)
        if self._one_hot:
            rows = self._one_hot.undo(rows)
        if self._step(NormalizeField):
            rows = denormalize(self._steps, self._name, rows).astype(np.result_type(self._field.dtype, np.float32))
        if self._relative and origin is not None:
            rows = self._relative.undo(rows, origin)
        if self._delta and origin is not None:
            rows = self._delta.inverse(*_with_start(rows, origin)).reshape(*rows.shape[:-1], -1)
        return np.array(rows if is_batched else rows[0])

    def _as_batch(self, values: np.ndarray, state: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None, bool]:
        """Both with a first axis of windows, and whether they came with one."""
        name, relative = self._name, self._relative
        if state is None:
            if relative:
                raise JobError(f"`{name}` is relative to `{relative.origin}`. Pass its present value as `state=`.")
            return values[None], None, False
        if self._function:
            raise JobError(
                f"`{name}` comes from your function `{self._function}`. Leave `state` out, and undo that yourself."
            )
        if not (relative or self._delta):
            raise JobError(f"`{name}` is neither `relative` nor a `PoseDelta`. Leave `state` out.")
        row = self._field.shape if relative else state.shape[-1:]
        if state.shape == row and values.ndim >= state.ndim:
            return values[None], state[None], False
        if values.ndim < state.ndim or state.shape != (*values.shape[:1], *row):
            raise JobError(
                f"`state` has the shape {state.shape}, and `{name}` has {values.shape}. Give one row of {row}, or one "
                "for each entry of the first axis."
            )
        return values, state, True

    def _check_rows(self, values: np.ndarray, row: tuple[int, ...]) -> None:
        if not values.size or values.ndim < len(row) or values.shape[values.ndim - len(row) :] != row:
            raise JobError(f"A row of `{self._name}` has the shape {row}, and these values have {values.shape}.")

    def _step(self, kind: type[T]) -> T | None:
        return next((step for step in self._steps if isinstance(step, kind)), None)


def _with_start(rows: np.ndarray, origin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Map rows [B, C] or [B, ..., n, C] and poses [B, C'] to sequences [B, ..., n, C] and a pose for each."""
    rows = rows[:, None] if rows.ndim == 2 else rows
    origin = np.expand_dims(origin, tuple(range(1, rows.ndim - 2)))
    return rows, np.broadcast_to(origin, (*rows.shape[:-2], origin.shape[-1]))
