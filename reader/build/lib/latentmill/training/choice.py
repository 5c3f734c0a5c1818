"""Choose episodes: by `episodes`, and by `split`."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from latentmill.core.errors import JobError
from latentmill.core.text import some
from latentmill.training.arguments import check_choice

_VALIDATION_NAMES = ("val", "valid", "validation")


def positions_of(episodes: Any, ids: Sequence[str]) -> np.ndarray:
    """`episodes` has ids and positions, or a boolean for each episode."""
    if episodes is None:
        return np.arange(len(ids))
    listed = [episodes] if isinstance(episodes, str) else episodes.tolist() if hasattr(episodes, "tolist") else episodes
    listed = list(listed)
    is_boolean = [isinstance(episode, bool | np.bool_) for episode in listed]
    if any(is_boolean):
        if not all(is_boolean):
            raise JobError("The mask in `episodes` has values that are not booleans. Fill them, as with `.eq(True)`.")
        if len(listed) != len(ids):
            raise JobError(f"The mask in `episodes` has {len(listed):,} values for {len(ids):,} episodes.")
        return np.flatnonzero(listed)
    names = {episode for episode in listed if isinstance(episode, str)}
    numbers = [episode for episode in listed if not isinstance(episode, str)]
    if unknown := [*(names - set(ids)), *(n for n in numbers if n is None or not 0 <= n < len(ids) or n % 1)]:
        raise JobError(f"There is no episode {some(map(repr, unknown))}. Choose from: {some(ids)}.")
    positions = set(map(int, numbers))
    if len(listed) == len(ids) > 2 and not names and positions <= {0, 1}:
        raise JobError("`episodes` looks like a mask of zeros and ones. Give booleans, as with `.eq(1)`.")
    return np.array([n for n, name in enumerate(ids) if n in positions or name in names], np.int64)


def split_episodes(
    sources: np.ndarray, source_splits: np.ndarray, split: str | None, split_by: str | None, fraction: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each episode is in the chosen split, and whether it is in the training split."""
    check_choice("split_by", split_by, ("hash", "source", None))
    if split_by and not split:
        raise JobError('`split_by` has no effect without `split`. Pass `split="train"` or `split="val"`.')
    own = np.array(["val" if name in _VALIDATION_NAMES else name for name in source_splits], object)
    if split_by == "source":
        if fraction is not None:
            raise JobError('`val_fraction` has no effect with `split_by="source"`. Leave it out.')
        if not (is_chosen := own == ("val" if split in _VALIDATION_NAMES else split)).any():
            found = some(sorted(set(filter(None, source_splits))))
            raise JobError(f'The source has no split "{split}". It has: {found}. Choose one, or use `split_by="hash"`.')
        return is_chosen, own == "train"
    fraction = 0.1 if fraction is None else fraction
    if split not in (None, "train", "val") or not 0 <= fraction <= 1:
        raise JobError(f'`split` is "train", "val" or None, and `val_fraction` 0 to 1; not {split!r} and {fraction}.')
    if not split:
        return (everything := np.ones(len(sources), bool)), everything
    if split_by is None and {"train", "val"} <= set(own):
        message = 'The source has its own split, which this one ignores. Pass `split_by="source"` or `split_by="hash"`.'
        warnings.warn(message, stacklevel=3)
    # By a hash of the source episode's id, so that it and its clips stay in one split as the data grows.
    is_validation = np.array([xxhash.xxh3_64_intdigest(name.encode()) < fraction * 2**64 for name in sources], bool)
    return is_validation if split == "val" else ~is_validation, ~is_validation
