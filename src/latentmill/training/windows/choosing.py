"""Choose episodes by the arguments `episodes` and `split`. Exact copies of an episode are never on two sides."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from latentmill.core.errors import JobError
from latentmill.core.held_out import VALIDATION_NAMES, HeldOut
from latentmill.core.messages import count, some
from latentmill.store.lots import highest_of_copies, lots_of, lots_of_names
from latentmill.training.arguments import check_probability
from latentmill.training.windows.episode_metadata import as_text
from latentmill.training.windows.index import EpisodeIndex

OWN_SPLITS = ("hash", "source", None)  # any other `split_by` is a metadata column
Masks = tuple[np.ndarray, np.ndarray]  # for each episode of the index: whether it is chosen, and is for training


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


def split_episodes(
    index: EpisodeIndex, split: str | None, split_by: str | None, fraction: float | None, groups: np.ndarray | None
) -> Masks:
    """`groups` is the column that `split_by` names, if any, for the whole versions."""
    if split is None:
        for name, value in {"split_by": split_by, "val_fraction": fraction}.items():
            if value is not None:
                raise JobError(f'`{name}` has no effect without `split`. Pass `split="train"` or `split="val"`.')
        everything = np.ones(len(index.positions), bool)
        return everything, everything
    # Whole versions, since a copy counts even if `episodes` leaves it out.
    tables = [part.version.table for part in index.parts]
    if split_by != "source":
        return _by_lot(index, tables, split, 0.1 if fraction is None else fraction, split_by == "hash", groups)
    if fraction is not None:
        raise JobError('`val_fraction` has no effect with `split_by="source"`. Leave it out.')
    return _by_source(index, tables, split)


def _by_lot(
    index: EpisodeIndex,
    tables: Sequence[pa.Table],
    split: str,
    fraction: float,
    is_asked_for: bool,
    groups: np.ndarray | None,
) -> Masks:
    if split not in ("train", "val"):
        raise JobError(f'`split` is "train", "val" or None, not {split!r}. For another, pass `split_by="source"`.')
    check_probability("val_fraction", fraction)
    contents = _joined(tables, "content")
    is_low = _is_low(highest_of_copies(contents, np.concatenate([lots_of(table) for table in tables])), fraction)
    sides = (is_low, ~is_low) if groups is None else _sides_of_groups(contents, groups, is_low, fraction)
    is_validation, is_training = (side[index.positions] for side in sides)
    if copies := index.column("id")[~is_validation & ~is_training].tolist():
        warnings.warn(
            f"Both sides leave out {some(copies)}, whose exact copies `split_by` would put on the other side. Give "
            "copies the same value.",
            stacklevel=4,
        )
    held = highest_of_copies(contents, _held_out(tables))[index.positions]
    # The source's validation episodes do not all join `val`, since an existing model may have trained on them.
    is_left_out = (held == HeldOut.TEST) | ((held == HeldOut.VALIDATION) & ~is_validation & (not is_asked_for))
    if is_left_out.any() and not is_asked_for:
        warnings.warn(
            f"The source has its own split, and holds out {count(int(is_left_out.sum()), 'episode')} that this one "
            'leaves out of both sides. Pass `split_by="source"` to use the source\'s split, or `split_by="hash"`.',
            stacklevel=4,
        )
    is_training &= ~is_left_out
    return is_training if split == "train" else is_validation & ~is_left_out, is_training


def _is_low(lots: np.ndarray, fraction: float) -> np.ndarray:
    limit = fraction * 2**64
    return np.array([lot < limit for lot in lots.tolist()], bool)


def _sides_of_groups(
    contents: pa.ChunkedArray, groups: np.ndarray, is_low: np.ndarray, fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each record is for validation, and for training. One with no value follows its copies, or its own lot.

    A side follows from the value alone, so it never changes. Copies that disagree are on neither side: joining their
    groups would move a whole group when one copy arrives.
    """
    has_value, is_group_low = np.array([value is not None for value in groups]), np.zeros(len(groups), bool)
    is_group_low[has_value] = _is_low(lots_of_names(map(as_text, groups[has_value])), fraction)
    validates, trains = (highest_of_copies(contents, has_value & side) for side in (is_group_low, ~is_group_low))
    return ~trains & (validates | is_low), ~validates & (trains | ~is_low)


def _by_source(index: EpisodeIndex, tables: Sequence[pa.Table], split: str) -> Masks:
    names = index.column("split")
    own = np.array(["val" if name in VALIDATION_NAMES else name for name in names], object)
    if not (is_chosen := own == ("val" if split in VALIDATION_NAMES else split)).any():
        found = some(sorted(set(filter(None, names))))
        raise JobError(f'The source has no split "{split}". It has: {found}. Choose one, or use `split_by="hash"`.')
    # Copies of training episodes leave the other splits, and copies of validation episodes leave the test split.
    exposure = HeldOut.TEST - _held_out(tables)
    is_seen = (exposure < highest_of_copies(_joined(tables, "content"), exposure))[index.positions]
    if copies := index.column("id")[is_chosen & is_seen].tolist():
        message = f'The split "{split}" leaves out {some(copies)}, whose frames are also in another split.'
        warnings.warn(message, stacklevel=4)
    return is_chosen & ~is_seen, own == "train"


def _held_out(tables: Sequence[pa.Table]) -> np.ndarray:
    names = _joined(tables, "split").to_pylist()
    levels = {name: HeldOut.of(name) for name in set(names)}
    return np.array([levels[name] for name in names])


def _joined(tables: Sequence[pa.Table], column: str) -> pa.ChunkedArray:
    return pa.chunked_array([chunk for table in tables for chunk in table[column].chunks])
