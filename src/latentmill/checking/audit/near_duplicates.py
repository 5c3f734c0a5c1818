"""Decide whether two episodes are one recording. Their columns must be equal, and their latents close."""

import numpy as np

from latentmill.checking.audit.reading import WholeEpisode, WholeEpisodes
from latentmill.checking.audit.typical import Channels, spread

# How far apart the latents may lie, as a multiple of their spread within the episode. A hand or a sensor leaves a
# tremor that no other episode has, so the latents need only confirm it, and a codec can move them further than another
# episode's lie. A script repeats, so there they must decide.
_SCRIPTED, _SAME_ACTIONS, _SAME_ACTIONS_AND_STATE = 0.3, 1.5, 6
_MIN_CORRELATION = 0.3  # of the two paths that the latents take
_MIN_TREMOR = 0.3  # a channel's fourth differences, over its first
_SAME_TREMOR, _ROUNDING = 0.05, 1e-4  # by how much equal columns differ: of those fourth differences, and of the scale
_MIN_SHARED = 0.5  # of the shorter episode
_MIN_ROWS = 5
_SEARCH = 4  # frames around the offset that are tried, where no column gives it exactly


class CopyTest:
    def __init__(self, episodes: WholeEpisodes, channels: Channels) -> None:
        self._compared = episodes.mask([*episodes.actions, *episodes.states])
        self._scale, self._is_float = channels.scale[self._compared], episodes.is_float[self._compared]
        self._is_action = episodes.mask(episodes.actions)[self._compared]
        self._rate = episodes.alignment.rows_per_frame

    def __call__(self, first: WholeEpisode, second: WholeEpisode, offset: int) -> bool:
        """`offset` is the rows by which the same moment comes later in the second."""
        start, end = max(0, -offset), min(len(first.values), len(second.values) - offset)
        if end - start < max(_MIN_ROWS, _MIN_SHARED * min(len(first.values), len(second.values))):
            return False
        own, other = (
            first.values[start:end, self._compared],
            second.values[start + offset : end + offset, self._compared],
        )
        other = np.where(np.isnan(own), np.nan, other)
        speed, tremor = (_median_size(np.diff(other, order, axis=0)) for order in (1, 4))
        allowed = _SAME_TREMOR * tremor * self._is_float + _ROUNDING * np.nan_to_num(self._scale, posinf=0)
        if (np.nansum(np.abs(own - other), 0) > allowed * len(own)).any():
            return False
        moves = (speed > _ROUNDING * self._scale) & self._is_float
        limit = _SCRIPTED
        if (moves & (tremor > _MIN_TREMOR * speed))[self._is_action].any():
            limit = _SAME_ACTIONS_AND_STATE if moves[~self._is_action].any() else _SAME_ACTIONS
        nudges = [0] if speed.any() else range(-_SEARCH, _SEARCH + 1)
        return any(_look_alike(first, second, offset // self._rate + nudge, limit) for nudge in nudges)

    def reach(self, episode: WholeEpisode, has_columns: bool) -> float:
        """About the largest distance between a step's sketch and that of a copy."""
        limit = _SAME_ACTIONS_AND_STATE if has_columns else _SCRIPTED
        return limit * spread(episode.picture) + (len(episode.frames) < episode.length) * _step_size(episode.picture)


def _look_alike(first: WholeEpisode, second: WholeEpisode, offset: int, limit: float) -> bool:
    frames = first.frames + offset
    is_shared = (frames >= second.frames[0]) & (frames <= second.frames[-1])
    if is_shared.sum() < 2:
        return False
    steps = np.searchsorted((second.frames[1:] + second.frames[:-1]) / 2, frames[is_shared])
    own, other = first.picture[is_shared], second.picture[steps]
    # With a stride, a trimmed copy's steps may lie between the original's.
    slack = _step_size(own) * np.mean(second.frames[steps] != frames[is_shared])
    distance = np.linalg.norm(own - other) / np.sqrt(len(own))
    correlation = np.vdot(own - own.mean(0), other - other.mean(0)) / len(own)
    size, other_size = spread(own), spread(other)
    is_close = distance <= limit * np.hypot(min(size, other_size), slack)
    return bool(is_close and correlation > _MIN_CORRELATION * (size * other_size - slack**2 / 2))


def _step_size(sketches: np.ndarray) -> float:
    return float(np.linalg.norm(sketches[1:] - sketches[:-1]) / np.sqrt(max(len(sketches) - 1, 1)))


def _median_size(values: np.ndarray) -> np.ndarray:
    """Each column's, without its NaN. It is 0 for a column with nothing else."""
    sizes = np.sort(np.abs(values), 0)
    return np.nan_to_num(sizes[np.isfinite(sizes).sum(0) // 2, np.arange(sizes.shape[1])])
