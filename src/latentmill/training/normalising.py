"""Normalise a field channel by channel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentmill.core.errors import JobError
from latentmill.core.statistics import is_constant

Stats = dict[str, list[Any]]  # plain lists, which both JSON and `torch.save` accept
METHODS = {"zscore": ("mean", "std"), "quantile": ("q01", "q99"), "minmax": ("min", "max")}


@dataclass(frozen=True)
class Normaliser:
    """Maps values to (values - centre) / scale."""

    stats: Stats
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, name: str, method: str, stats: Mapping[str, Any], row_shape: tuple[int, ...]) -> "Normaliser":
        """A nearly constant channel is only centred, because dividing would magnify its rounding errors."""
        channels, keys = row_shape[-1] if row_shape else 1, METHODS[method]
        first, second = (np.array(stats.get(key, ()), np.float64).reshape(-1) for key in keys)
        if not len(first) == len(second) == channels:
            raise JobError(
                f"`stats` needs a `{keys[0]}` and a `{keys[1]}` of {channels} values for `{name}`. "
                "Pass `windows.stats`."
            )
        centre, spread = (first, second) if method == "zscore" else ((first + second) / 2, (second - first) / 2)
        scale = np.where(is_constant(centre, spread), 1, spread)
        own = {keys[0]: first.tolist(), keys[1]: second.tolist()}
        return cls(own, centre.reshape(row_shape[-1:]), scale.reshape(row_shape[-1:]))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        dtype = np.float32 if values.itemsize <= 4 else np.float64  # Unix times need float64
        values = values.astype(dtype, copy=False)
        # NumPy is slow over a short last axis, so the constants are first repeated to a whole window.
        window = values.shape[1:] if values[0].size < 2**16 else self.centre.shape
        values -= np.full(window, self.centre, dtype)
        values /= np.full(window, self.scale, dtype)
        return values.astype(np.float32, copy=False)


def undo(values: Any, centre: np.ndarray, scale: np.ndarray) -> Any:
    """For an array, or a tensor on any device."""
    if hasattr(values, "new_tensor"):
        return values * values.new_tensor(scale) + values.new_tensor(centre)
    return np.asarray(values) * scale + centre
