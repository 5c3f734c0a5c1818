"""Read the argument `ranges`: the source frames of each episode in which windows may lie."""

import re
import warnings
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from latentmill.core.errors import JobError
from latentmill.core.messages import count, some
from latentmill.training.windows.index import EpisodeIndex

MOST_FRAMES = 2**31
_RANGES = re.compile(r"(?:[\s,]*[0-9]+:[0-9]+\b)+\s*")
_NUMBER = re.compile(r"[0-9]+")


class FrameRanges(NamedTuple):
    """A value for each range, sorted by episode and first frame. Frames count from the start of the source episode."""

    episodes: np.ndarray
    first: np.ndarray
    end: np.ndarray


def frame_ranges(index: EpisodeIndex, given: np.ndarray | Mapping[str, Any]) -> FrameRanges:
    """`given` has a value for each episode of the index, or values by id. An episode with no value is whole."""
    ids = index.column("episode")
    values = _by_id(index, given) if isinstance(given, Mapping) else given
    bounds = [_bounds(name, value) for name, value in zip(ids, values, strict=True)]
    episodes = np.repeat(np.arange(len(ids)), [len(own) // 2 for own in bounds])
    first, end = np.fromiter(chain.from_iterable(bounds), float).reshape(-1, 2).T
    for wrong in np.flatnonzero((first < 0) | (end < first))[:1]:
        raise JobError(
            f"`ranges` has {first[wrong]:.0f}:{end[wrong]:.0f} for episode {ids[episodes[wrong]]!r}. A range starts "
            "at frame 0 or later, and cannot end before it starts."
        )
    order = np.lexsort((first, episodes))
    first, end = (frames[order].clip(max=MOST_FRAMES).astype(np.int64) for frames in (first, end))
    return FrameRanges(episodes, first, end)


def _by_id(index: EpisodeIndex, given: Mapping[str, Any]) -> list[Any]:
    """A clip takes the ranges of its source episode, unless its own id has some."""
    tables = [part.version.table for part in index.parts]
    known = {name for table in tables for column in ("id", "episode") for name in table[column].to_pylist()}
    ids = index.column("episode")
    if unknown := [name for name in given if name not in known]:
        problem = (
            f"`ranges` has {count(len(unknown), 'id')} that the dataset lacks: {some(map(repr, unknown))}. Its ids "
            f"are text, such as {some(map(repr, ids[:1]))}."
        )
        if len(unknown) == len(given):
            raise JobError(problem)
        warnings.warn(problem, stacklevel=4)
    return [given.get(own, given.get(name)) for own, name in zip(index.column("id"), ids, strict=True)]


def _bounds(episode: str, value: Any) -> Sequence[int]:
    """The first frame and the end of each range, in one list."""
    if value is None:
        return 0, MOST_FRAMES
    if isinstance(value, str):
        if _RANGES.fullmatch(value):
            return tuple(map(int, _NUMBER.findall(value)))
    elif isinstance(value, Sequence | np.ndarray):
        are_pairs = all(isinstance(pair, Sequence | np.ndarray) and len(pair) == 2 for pair in value)
        if are_pairs and all(isinstance(frame, int | np.integer) for pair in value for frame in pair):
            return [frame for pair in value for frame in pair]
    raise JobError(
        f'`ranges` has {value!r:.80} for episode {episode!r}. Give frames as "0:40 55:120" or [(0, 40), (55, 120)], '
        'or "0:0" for none.'
    )
