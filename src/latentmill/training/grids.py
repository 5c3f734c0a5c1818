"""Arrange latents: `layout`, and `join_cameras`."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from latentmill.core.errors import JobError
from latentmill.core.messages import some
from latentmill.store.records import Field
from latentmill.training.arguments import check_choice
from latentmill.training.batches import Batch

_GRID_JOINS = ("height", "width")


class Arrangement:
    """Takes fields as [B, T, positions, C]. A goal has one step, and loses its axis of time."""

    def __init__(
        self,
        fields: Mapping[str, Field],
        goals: Collection[str],
        cameras: Sequence[str],
        layout: str | None,
        join: str | None,
    ) -> None:
        check_choice("layout", layout, ("cthw", "tchw", "thwc", None))
        check_choice("join_cameras", join, ("width", "height", "stack", None))
        self._fields, self._goals, self._layout, self._join = fields, goals, layout, join
        self._needs_grid = layout is not None or join in _GRID_JOINS
        groups = defaultdict(list)
        for name, field in fields.items():
            if layout or join or name in goals:
                groups[name.removesuffix(f".{field.camera}") if join else name].append(name)
        self.groups = dict(groups)  # the fields that each arranged one is made of
        if (layout or join) and not fields:
            raise JobError("`layout` and `join_cameras` arrange latents, and `fields` has none.")
        for names in self.groups.values():
            self._check(names, cameras)

    def __call__(self, batch: Batch) -> None:
        for joined, names in self.groups.items():
            batch[joined] = self.arrange(joined, [batch.pop(name) for name in names])
            masks = [batch.pop(f"{name}_is_pad") for name in names if f"{name}_is_pad" in batch]
            if masks:
                batch[f"{joined}_is_pad"] = np.logical_or.reduce(masks)

    def arrange(self, joined: str, parts: list[np.ndarray]) -> np.ndarray:
        name = self.groups[joined][0]
        if self._needs_grid:
            parts = [part.reshape(*part.shape[:2], *self._fields[name].grid or (), -1) for part in parts]
        axes = self._layout or "thwc"
        if self._layout:  # as views, so that joining is the only copy
            parts = [part.transpose(0, *("bthwc".index(axis) for axis in axes)) for part in parts]
        if self._join == "stack":
            values = np.stack(parts, 1, out=np.empty((len(parts[0]), len(parts), *parts[0].shape[1:]), parts[0].dtype))
        elif self._join:
            shape, axis = list(parts[0].shape), 1 + axes.index(self._join[0])
            shape[axis] *= len(parts)
            values = np.concatenate(parts, axis, out=np.empty(shape, parts[0].dtype))
            values = values if self._layout else values.reshape(*shape[:2], -1, shape[-1])
        else:
            values = np.ascontiguousarray(parts[0])
        return values.squeeze(1 + axes.index("t") + (self._join == "stack")) if name in self._goals else values

    def _check(self, names: list[str], cameras: Sequence[str]) -> None:
        fields = [self._fields[name] for name in names]
        for name, field in zip(names, fields, strict=True):
            if self._needs_grid and (field.grid is None or len(field.shape) != 2):
                raise JobError(
                    f"`{name}` has rows of shape {field.shape}, not a grid of vectors. It takes no `layout`, and can "
                    'only be joined with "stack".'
                )
        if self._join in _GRID_JOINS and len(names) < 2:
            raise JobError(f"`join_cameras` needs several cameras of `{names[0]}`. The dataset has: {some(cameras)}.")
        if len({(field.grid, field.shape) for field in fields}) > 1:
            grids = ", ".join(f"`{name}` is {own.grid or own.shape}" for name, own in zip(names, fields, strict=True))
            raise JobError(f"`join_cameras` needs equal grids, but {grids}. Join them in a `transform`.")
