"""Draw windows in proportion to their episodes' `weights`."""

import numpy as np

from latentmill.core.errors import JobError
from latentmill.core.hashing import hash_bytes
from latentmill.core.messages import count, some


def checked_weights(column: str, values: np.ndarray, ids: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Each episode's weight. It is NaN only for an episode that has no number, and no window."""
    weights = np.array([value if isinstance(value, int | float) else np.nan for value in values], float)
    if len(wrong := np.flatnonzero(is_used & ~(weights >= 0))):
        found = (f"{ids[n]!r} has {'none' if values[n] is None else repr(values[n])}" for n in wrong[:3])
        raise JobError(
            f"`weights` needs a number from 0 up in `{column}`, which is not so for {count(len(wrong), 'episode')}: "
            f"{some(found, 3, len(wrong))}. Give each a weight, or leave them out with `episodes`."
        )
    if not weights[is_used].any():
        raise JobError(f"`{column}` is 0 for every episode that has a window, so `weights` leaves nothing to draw.")
    return weights


class WindowWeights:
    """Lays the windows along a line, each as wide as its weight. The line's length is the number of windows.

    An epoch takes the windows at the points 0, 1, 2 and so on, all moved by one random offset below 1. Each window
    thus comes as often as its weight says, rounded up or down (systematic sampling).
    """

    def __init__(self, weights: np.ndarray, firsts: np.ndarray) -> None:
        """`firsts` has the first window of each episode, and the end of the last."""
        counts = np.diff(firsts)
        weights = np.where(counts > 0, weights, 0)
        edges = np.concatenate([[0], np.cumsum(weights / weights.max() * counts)])
        self._firsts, self._edges = firsts, edges / edges[-1] * firsts[-1]
        self.hash = hash_bytes(self._edges.view(np.uint8))

    def first_points(self, offset: float) -> np.ndarray:
        """The first point in each episode, and the end of the last."""
        return np.ceil(self._edges - offset).astype(np.int64)

    def windows_at(self, points: np.ndarray) -> np.ndarray:
        points = np.minimum(points, np.nextafter(self._edges[-1], 0))
        episodes = np.searchsorted(self._edges, points, side="right") - 1
        (left, right), (first, stop) = (own[[episodes, episodes + 1]] for own in (self._edges, self._firsts))
        return np.minimum(first + ((points - left) / (right - left) * (stop - first)).astype(np.int64), stop - 1)
