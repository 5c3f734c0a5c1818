"""Normalise a field channel by channel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentmill.core.errors import JobError
from latentmill.core.recipe import Recipe
from latentmill.core.statistics import is_constant
from latentmill.store.records import Field

Stats = dict[str, list[Any]]  # plain lists, which both JSON and `torch.save` accept
METHODS = {"zscore": ("mean", "std"), "quantile": ("q01", "q99"), "minmax": ("min", "max")}
_WIDEST_PICTURE = 4  # one side over the other, as for three cameras side by side


@dataclass(frozen=True)
class Normaliser:
    """Maps values to (values - centre) / scale."""

    stats: Stats
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(
        cls, name: str, method: str, stats: Mapping[str, Any], row_shape: tuple[int, ...], axis: int
    ) -> "Normaliser":
        """A nearly constant channel is only centred, because dividing would magnify its rounding errors."""
        channels, keys = row_shape[axis] if row_shape else 1, METHODS[method]
        first, second = (np.array(stats.get(key, ()), np.float64).reshape(-1) for key in keys)
        if not len(first) == len(second) == channels:
            raise JobError(
                f"`stats` needs a `{keys[0]}` and a `{keys[1]}` of {channels} values for `{name}`. "
                "Pass `windows.stats`."
            )
        centre, spread = (first, second) if method == "zscore" else ((first + second) / 2, (second - first) / 2)
        scale = np.where(is_constant(centre, spread), 1, spread)
        own = {keys[0]: first.tolist(), keys[1]: second.tolist()}
        shape = (channels, *[1] * (-1 - axis)) if row_shape else ()
        return cls(own, centre.reshape(shape), scale.reshape(shape))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        dtype = np.float32 if values.itemsize <= 4 else np.float64  # Unix times need float64
        values = values.astype(dtype, copy=False)
        # NumPy is slow over a short last axis, so the constants are first repeated to a whole window.
        window = values.shape[1:] if values[0].size < 2**16 else self.centre.shape
        values -= np.full(window, self.centre, dtype)
        values /= np.full(window, self.scale, dtype)
        return values.astype(np.float32, copy=False)


def channel_axis_of(name: str, field: Field, named: Any, recipe: Recipe) -> int:
    """The axis of a row that has the channels, counted from the end. `named` is the caller's choice, or None."""
    shape = field.shape
    if named is not None:
        if named not in range(-len(shape), len(shape)):
            raise JobError(f"`channel_axis` cannot be {named!r} for `{name}`, whose rows have the shape {shape}.")
        return int(named) % len(shape) - len(shape)
    if len(shape) < 3 or field.grid:
        return -1
    # A row is (C, H, W) or (H, W, C). Which of the two has a picture's proportions?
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


def undo(values: Any, centre: np.ndarray, scale: np.ndarray) -> Any:
    """For an array, or a tensor on any device."""
    if hasattr(values, "new_tensor"):
        return values * values.new_tensor(scale) + values.new_tensor(centre)
    return np.asarray(values) * scale + centre
