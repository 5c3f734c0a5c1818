"""Choose episodes by the argument `episodes`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from latentmill.core.errors import JobError
from latentmill.core.messages import count, some


def positions_of(episodes: Any, ids_by_cache: Sequence[Sequence[str]]) -> np.ndarray:
    """`episodes` has ids and positions, or a boolean for each episode. Positions count through all caches."""
    ids = [name for own in ids_by_cache for name in own]
    if episodes is None:
        return np.arange(len(ids))
    listed = _listed(episodes)
    is_boolean = [isinstance(episode, bool | np.bool_) for episode in listed]
    if not any(is_boolean):
        return _positions(listed, ids)
    if not all(is_boolean):
        raise JobError("The mask in `episodes` has values that are not booleans. Fill them, as with `.eq(True)`.")
    is_series = hasattr(episodes, "iloc")  # pandas need not be installed
    own_index = [position for own in ids_by_cache for position in range(len(own))]
    if is_series and episodes.index.tolist() not in (own_index, ids, list(range(len(ids)))):
        return _by_index(episodes, ids, len(ids_by_cache))
    if len(listed) != len(ids):
        raise JobError(f"The mask in `episodes` has {len(listed):,} values for {len(ids):,} episodes.")
    return np.flatnonzero(listed)


def _listed(episodes: Any) -> list[Any]:
    if isinstance(episodes, str):
        return [episodes]
    is_flat = isinstance(episodes, Iterable) and getattr(episodes, "ndim", 1) == 1
    if not is_flat or isinstance(episodes, Mapping | bytes):
        raise JobError(
            f"`episodes` cannot be this {type(episodes).__name__}. Give a list of ids or of positions, or a boolean "
            "mask. It chooses whole episodes."
        )
    return episodes.tolist() if hasattr(episodes, "tolist") else list(episodes)


def _by_index(mask: Any, ids: Sequence[str], caches: int) -> np.ndarray:
    """The mask is a pandas Series from `cache.episodes` after it was sorted, filtered or indexed by id."""
    labels = mask.index.tolist()
    is_ids = all(isinstance(label, str) for label in labels)
    # Fewer positions may have been counted anew by `reset_index`, or may be those of any one of several caches.
    is_unclear = len(labels) < len(ids) and (caches > 1 or set(labels) == set(range(len(labels))))
    if not mask.index.is_unique or (not is_ids and (is_unclear or mask.index.name is not None)):
        raise JobError(
            f"The mask in `episodes` has {len(mask):,} values for {len(ids):,} episodes, and its index does not say "
            "which they are. Pass their ids, as in `table.id[mask]`."
        )
    _positions(labels, ids)  # every label must be an episode
    return _positions(mask.index[mask.to_numpy(bool)].tolist(), ids)


def _positions(listed: list[Any], ids: Sequence[str]) -> np.ndarray:
    names = {episode for episode in listed if isinstance(episode, str)}
    numbers = [episode for episode in listed if not isinstance(episode, str)]
    if unknown := sorted(names - set(ids)):
        raise JobError(f"There is no episode {some(map(repr, unknown))}. Choose from: {some(map(repr, ids))}.")
    if odd := [n for n in numbers if not isinstance(n, int | float | np.number) or float(n) % 1]:
        raise JobError(f"`episodes` holds {some(map(repr, odd), 3)}. An id is text, and a position is a whole number.")
    if outside := [int(n) for n in numbers if not 0 <= n < len(ids)]:
        example = str(outside[0]) if str(outside[0]) in ids else ids[0]
        raise JobError(
            f"A number in `episodes` is a position, and {count(len(ids), 'episode')} have no position {outside[0]}. "
            f"Give 0 to {len(ids) - 1}, or ids as text, such as {example!r}."
        )
    positions = set(map(int, numbers))
    if len(positions) < len(numbers) == len(ids):
        raise JobError("`episodes` looks like a mask or a column of numbers. Give booleans, as with `.eq(1)`.")
    return np.array([n for n, name in enumerate(ids) if n in positions or name in names], np.int64)
