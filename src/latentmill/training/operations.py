"""What each argument of `Windows` does to one field of a batch. The values may be changed in place."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from latentmill.training.batches import Batch


def apply(name: str, function: Callable[[np.ndarray], np.ndarray], batch: Batch) -> None:
    batch[name] = function(batch[name])


@dataclass(frozen=True)
class Difference:
    """Each array has a value for each channel."""

    is_relative: np.ndarray
    turns: np.ndarray  # of an angle that wraps round, and otherwise 0

    def __call__(self, values: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Subtract each window's `origin` [B, ...] from all of its rows. An angle takes the short way round."""
        dtype = np.result_type(values.dtype, origin.dtype, np.float32)
        origin = np.where(self.is_relative, origin, 0).astype(dtype)
        moves = values - np.expand_dims(origin, tuple(range(1, 1 + values.ndim - origin.ndim)))
        if self.turns.any():
            moves -= self.turns * np.rint(moves / np.where(self.turns, self.turns, np.inf))
        return moves


def make_relative(name: str, difference: Difference, batch: Batch) -> None:
    batch[name] = difference(batch[name], batch.pop(f"{name} origin"))


def clamp(limit: float, values: np.ndarray) -> np.ndarray:
    return values.clip(-limit, limit, out=values)


def one_hot(classes: int, has_one_channel: bool, values: np.ndarray) -> np.ndarray:
    indices = values[..., 0] if has_one_channel else values
    encoded = np.zeros((*indices.shape, classes), np.float32)
    encoded.reshape(-1)[np.arange(indices.size) * classes + indices.ravel()] = 1
    return encoded


def pad_channels(name: str, width: int, batch: Batch) -> None:
    values = batch[name]
    shape, channels = (*values.shape[:-1], width), values.shape[-1]
    batch[name] = np.zeros(shape, values.dtype)
    batch[name][..., :channels] = values
    batch[f"{name}_mask"] = np.tile(np.arange(width) < channels, values.size // channels).reshape(shape)
