"""Reduce each column of a signal to the part that its own past does not predict."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_ORDER = 4  # how many earlier values predict the next one
_KEPT = 0.97  # the share of values that are no outliers
_MAX_AUTOCORRELATION = 0.3  # of a whitened column. One with more is periodic or too smooth to time anything


@dataclass(frozen=True)
class Whitening:
    """An autoregression on every `stride`-th earlier row. Each array has a last axis for the columns."""

    stride: int
    weights: np.ndarray  # of a value and the `_ORDER` before it, which give its error together with `bias`
    bias: np.ndarray
    limit: np.ndarray  # errors are clipped to it
    mean: np.ndarray
    gain: np.ndarray  # zero for a useless column

    @classmethod
    def fit(cls, episodes: Sequence[np.ndarray], stride: int = 1) -> "Whitening":
        lagged = np.concatenate([np.stack(_lagged(episode, stride), -1) for episode in episodes])
        fits = np.array([_fit(own[np.isfinite(own).all(1)], stride) for own in lagged.swapaxes(0, 1)]).T
        return cls(stride, fits[: _ORDER + 1], *fits[_ORDER + 1 :])

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Map [rows, columns] to errors with a deviation of 1. They are NaN where an earlier row is missing."""
        errors = self.bias
        for weight, earlier in zip(self.weights, _lagged(values, self.stride), strict=True):
            errors = errors + weight * earlier
        return (errors.clip(-self.limit, self.limit) - self.mean) * self.gain


def _lagged(values: np.ndarray, stride: int) -> list[np.ndarray]:
    padded = np.concatenate([np.full((_ORDER * stride, values.shape[1]), np.nan), values])
    return [padded[(_ORDER - back) * stride :][: len(values)] for back in range(_ORDER + 1)]


def _fit(lagged: np.ndarray, stride: int) -> list[float]:
    """Return one column's weights, bias, limit, mean and gain. `lagged` has each value and those before it."""
    if len(lagged) <= 2 * _ORDER:
        return [np.nan] * (_ORDER + 5)
    centre = lagged.mean(0)
    centred = lagged - centre
    past = np.column_stack([centred[:, 1:], np.ones(len(lagged))])
    # The largest jumps are left out of the fit, and the largest errors are clipped, so that no reset or glitch decides.
    jumps = np.abs(np.diff(lagged)).max(1)
    calm = jumps <= np.quantile(jumps, _KEPT)
    solution = np.linalg.lstsq(past[calm], centred[calm, 0], rcond=None)[0]
    errors = centred[:, 0] - past @ solution
    limit = np.quantile(np.abs(errors), _KEPT)
    errors = errors.clip(-limit, limit)
    if limit <= 1e-6 * np.abs(lagged).max() or not errors.std():  # only rounding is left
        return [0] * (_ORDER + 5)
    white = (errors - errors.mean()) / errors.std()
    echoes = (white[n:] @ white[:-n] / len(white) for n in range(stride, 2 * _ORDER * stride + 1, stride))
    is_white = max(map(abs, echoes)) < _MAX_AUTOCORRELATION
    weights = np.array([1, *-solution[:-1]])
    return [*weights, -solution[-1] - centre @ weights, limit, errors.mean(), is_white / errors.std()]
