"""Choose episodes by `split`. Exact copies of an episode are never on two sides."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from latentmill.core.errors import JobError
from latentmill.core.held_out import VALIDATION_NAMES, HeldOut
from latentmill.core.messages import count, some
from latentmill.store.lots import highest_of_copies, lots_of
from latentmill.training.arguments import check_choice, check_probability
from latentmill.training.index import EpisodeIndex


class Split(NamedTuple):
    """A boolean for each episode of the index."""

    is_chosen: np.ndarray
    is_training: np.ndarray


def split_episodes(index: EpisodeIndex, split: str | None, split_by: str | None, fraction: float | None) -> Split:
    check_choice("split_by", split_by, ("hash", "source", None))
    if split is None:
        for name, value in {"split_by": split_by, "val_fraction": fraction}.items():
            if value is not None:
                raise JobError(f'`{name}` has no effect without `split`. Pass `split="train"` or `split="val"`.')
        return Split(everything := np.ones(len(index.positions), bool), everything)
    # Whole versions, since a copy counts even if `episodes` leaves it out.
    tables = [part.version.table for part in index.parts]
    if split_by != "source":
        return _by_lot(index, tables, split, 0.1 if fraction is None else fraction, is_asked_for=split_by == "hash")
    if fraction is not None:
        raise JobError('`val_fraction` has no effect with `split_by="source"`. Leave it out.')
    return _by_source(index, tables, split)


def _by_lot(index: EpisodeIndex, tables: Sequence[pa.Table], split: str, fraction: float, is_asked_for: bool) -> Split:
    if split not in ("train", "val"):
        raise JobError(f'`split` is "train", "val" or None, not {split!r}. For another, pass `split_by="source"`.')
    check_probability("val_fraction", fraction)
    contents = _joined(tables, "content")
    lots = highest_of_copies(contents, np.concatenate([lots_of(table) for table in tables]))[index.positions]
    held = highest_of_copies(contents, _held_out(tables))[index.positions]
    is_validation = np.array([lot < fraction * 2**64 for lot in lots.tolist()], bool)
    # The source's validation episodes do not all join `val`, since an existing model may have trained on them.
    is_left_out = (held == HeldOut.TEST) | ((held == HeldOut.VALIDATION) & ~is_validation & (not is_asked_for))
    if is_left_out.any() and not is_asked_for:
        warnings.warn(
            f"The source has its own split, and holds out {count(int(is_left_out.sum()), 'episode')} that this one "
            'leaves out of both sides. Pass `split_by="source"` to use the source\'s split, or `split_by="hash"`.',
            stacklevel=4,
        )
    is_training = ~is_validation & ~is_left_out
    return Split(is_training if split == "train" else is_validation & ~is_left_out, is_training)


def _by_source(index: EpisodeIndex, tables: Sequence[pa.Table], split: str) -> Split:
    names = index.column("split")
    own = np.array(["val" if name in VALIDATION_NAMES else name for name in names], object)
    if not (is_chosen := own == ("val" if split in VALIDATION_NAMES else split)).any():
        found = some(sorted(set(filter(None, names))))
        raise JobError(f'The source has no split "{split}". It has: {found}. Choose one, or use `split_by="hash"`.')
    held = _held_out(tables)
    # A copy of a training episode validates nothing, and a copy of a validation episode tests nothing.
    is_seen = (HeldOut.TEST - held < highest_of_copies(_joined(tables, "content"), HeldOut.TEST - held))[
        index.positions
    ]
    if copies := index.column("id")[is_chosen & is_seen].tolist():
        message = f'The split "{split}" leaves out {some(copies)}, whose frames are also in another split.'
        warnings.warn(message, stacklevel=4)
    return Split(is_chosen & ~is_seen, own == "train")


def _held_out(tables: Sequence[pa.Table]) -> np.ndarray:
    names = _joined(tables, "split").to_pylist()
    levels = {name: HeldOut.of(name) for name in set(names)}
    return np.array([levels[name] for name in names])


def _joined(tables: Sequence[pa.Table], column: str) -> pa.ChunkedArray:
    return pa.chunked_array([chunk for table in tables for chunk in table[column].chunks])
