"""An episode's lot: a uint64 that decides its side of every split. A lot below `val_fraction` x 2^64 is `val`."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

LOT = "lot"  # the episode table's column. Older tables lack it


def lots_of_names(names: Iterable[str]) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(name.encode()) for name in names], np.uint64)


def lots_of(table: pa.Table) -> np.ndarray:
    """The lot of each episode record. A table without that column is split by its source episodes' ids."""
    if LOT in table.column_names:
        return table[LOT].to_numpy()
    return highest_of_copies(table["content"], lots_of_names(table["episode"].to_pylist()))


def highest_of_copies(contents: pa.ChunkedArray, values: np.ndarray) -> np.ndarray:
    """Give all records of one content the highest of their values.

    With lots, copies are then in `val` only if all of them were, so no model is validated on what it has trained on.
    """
    groups = pc.index_in(contents, contents.unique()).to_numpy()
    highest = np.zeros(len(values), values.dtype)
    np.maximum.at(highest, groups, values)
    return highest[groups]
