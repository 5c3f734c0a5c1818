"""Find the channels that are angles and wrap round, so that `relative` takes the short way across the seam."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from latentmill.core.errors import JobError
from latentmill.training.windows.rows import FieldWindow
from latentmill.training.windows.window_reader import WindowReader

_TURNS = np.array([[math.tau], [360.0]])
# All of these are in turns.
_LOWEST, _HIGHEST = -0.55, 1.05  # an angle runs from -1/2 to 1/2 or from 0 to 1, and a command may overshoot
_LARGE, _ACROSS = 0.25, 0.75  # above these, a move is a jump, and a jump may have crossed the seam
_AT_SEAM = 0.04  # a jump this close to a whole turn has clearly crossed it
_ENOUGH_JUMPS = 100


def named_turns(name: str, angles: Any, width: int) -> np.ndarray:
    """Each channel's full turn from the argument `angles`, or 0 for a channel that does not wrap."""
    turns = np.zeros(width)
    is_valid = isinstance(angles, Mapping) and all(
        channel in range(-width, width) and isinstance(turn, int | float | np.number) and 0 < turn < math.inf
        for channel, turn in angles.items()
    )
    if not is_valid:
        raise JobError(
            f"`angles` cannot be {angles!r} for `{name}`, which has {width} channels. Give each angle's channel and "
            "its full turn, as in {3: 2 * math.pi}."
        )
    turns[list(map(int, angles))] = list(angles.values())
    return turns


def found_turns(reader: WindowReader, name: str, origin: str, is_relative: np.ndarray) -> np.ndarray:
    """Each channel's full turn from the stored values, or 0. An angle moves a little, or jumps by nearly a turn."""
    index = reader.index
    stats = [*index.published(name), *index.published(origin)]
    spans = np.fmax.reduce([own["max"] for own in stats]) - np.fmin.reduce([own["min"] for own in stats])
    is_possible = is_relative.reshape(-1) & (spans.reshape(-1) > _ACROSS * _TURNS)  # [turns, channels]
    across, halfway, nearest = np.zeros(is_possible.shape), np.zeros(is_possible.shape), np.ones(is_possible.shape)
    for values, moves in _episodes(reader.fields[name], reader.origins[name]) if is_possible.any() else ():
        values, moves = values[:, None] / _TURNS, np.abs(moves[:, None]) / _TURNS
        is_possible &= ~((values < _LOWEST) | (values > _HIGHEST)).any(0)
        across += (moves > _ACROSS).sum(0)
        halfway += ((moves > _LARGE) & (moves <= _ACROSS)).sum(0)
        nearest = np.fmin(nearest, np.fmin.reduce(np.abs(moves - 1), initial=1))
        if (across[is_possible] >= _ENOUGH_JUMPS).all():
            break
    is_angle = is_possible & (across > 0)
    is_unclear = is_angle & ((nearest > _AT_SEAM) | (halfway > across))
    for unit, channel in np.argwhere(is_unclear).tolist():
        turn = ("2 * math.pi", "360")[unit]
        raise JobError(
            f"Channel {channel} of `{name}` and `{origin}` jumps by nearly {turn}, and may be an angle that wraps "
            f'round. For `relative`, list the angles, as in angles={{"{name}": {{{channel}: {turn}}}}}, or pass '
            f'angles={{"{name}": {{}}}} if there are none.'
        )
    return (is_angle * _TURNS).max(0)


def _episodes(field: FieldWindow, origin: FieldWindow) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each episode's values, and its moves: from step to step, and from the origin to the field. Both are [n, C]."""
    for episode in np.flatnonzero((field.transitions > 0) & (field.series.file >= 0) & (origin.series.file >= 0)):
        own, other = (each.read_episode(int(episode)).astype(np.float64) for each in (field, origin))
        moves = [np.diff(own, axis=0), np.diff(other, axis=0), own[: len(other)] - other[: len(own)]]
        width = own.shape[-1] if own.ndim > 1 else 1
        yield np.concatenate([own, other]).reshape(-1, width), np.concatenate(moves).reshape(-1, width)
