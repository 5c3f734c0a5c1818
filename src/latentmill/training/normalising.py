"""Normalise fields with a mean and a standard deviation per channel."""

from collections.abc import Iterable, Mapping
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentmill.core.errors import JobError
from latentmill.core.statistics import Moments, is_constant


def merged(parts: Iterable[Moments]) -> dict[str, list[float]]:
    """Combine moments into a `mean` and a `std`, as plain lists that both JSON and `torch.save` accept."""
    total = reduce(add, parts)
    return {"mean": total.mean.tolist(), "std": np.sqrt(total.variance).tolist()}


def published_moments(stats: Mapping[str, Any]) -> Moments:
    mean, std, low, high = (np.nan_to_num(np.atleast_1d(stats[key])) for key in ("mean", "std", "min", "max"))
    return Moments(stats["count"], stats["count"] - np.atleast_1d(stats["nan"]).astype(float), mean, std**2, low, high)


class Normaliser:
    """Scales each channel to mean 0 and standard deviation 1.

    A nearly constant channel is only centred, because dividing would magnify its rounding errors.
    """

    def __init__(self, name: str, stats: Mapping[str, Any], row_shape: tuple[int, ...]) -> None:
        channels = row_shape[-1] if row_shape else 1
        mean, std = (np.array(stats.get(key, ()), np.float64).reshape(-1) for key in ("mean", "std"))
        if not len(mean) == len(std) == channels:
            raise JobError(
                f"`stats` needs a `mean` and a `std` of {channels} values for `{name}`. Pass `windows.stats`."
            )
        self.stats = {"mean": mean.tolist(), "std": std.tolist()}
        scale = np.where(is_constant(mean, std), 1, std)
        self._mean, self._scale = (torch.from_numpy(values.reshape(row_shape[-1:])) for values in (mean, scale))

    def __call__(self, values: Tensor) -> Tensor:
        dtype = torch.float32 if values.element_size() <= 4 else torch.float64  # Unix times need float64
        return (values.to(dtype) - self._mean.to(dtype)).div_(self._scale.to(dtype)).float()

    def inverse(self, values: Any) -> Any:
        if not isinstance(values, Tensor):
            return np.asarray(values) * self._scale.numpy() + self._mean.numpy()
        return values * self._scale.to(values) + self._mean.to(values)
