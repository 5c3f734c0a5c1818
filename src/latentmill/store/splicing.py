"""Make the next episode table from the last one. Batches in which nothing changes are shared, and not copied."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from latentmill.core.messages import natural_key
from latentmill.store.records import Field
from latentmill.store.table import BATCH_RECORDS, to_table

ADDED = -1


class Spliced(NamedTuple):
    table: pa.Table
    origins: np.ndarray  # each record's position in the last table, or ADDED


def splice(last: pa.Table, stays: np.ndarray, added: pa.Table, fields: Mapping[str, Field]) -> Spliced:
    """Keep the records of `last` that stay, and add others. Both are in natural order, and so is the result."""
    schema = to_table([], fields).schema
    last, new = _conformed(last, schema), _conformed(added, schema)
    if not stays.any():
        return Spliced(new, np.full(len(new), ADDED))
    before = np.fromiter(_places(last["episode"], new["episode"]), np.int64, len(new))
    parts, origins = [], []
    for start in range(0, len(last) + 1, BATCH_RECORDS):
        part = last.slice(start, BATCH_RECORDS)
        kept = np.flatnonzero(stays[start : start + BATCH_RECORDS])
        first, end = np.searchsorted(before, [start, start + BATCH_RECORDS]).tolist()
        rows = np.insert(kept, np.searchsorted(kept, before[first:end] - start), len(part) + np.arange(end - first))
        origins.append(np.where(rows < len(part), start + rows, ADDED))
        is_same = len(rows) == len(kept) == len(part)
        parts.append(part if is_same else pa.concat_tables([part, new[first:end]]).take(rows))
    return Spliced(pa.concat_tables(parts), np.concatenate(origins))


def _places(names: pa.ChunkedArray, added: pa.ChunkedArray) -> Iterator[int]:
    """The position in `names` before which each added one goes."""

    @lru_cache(1024)  # neighbours take nearly the same path through the search
    def key_at(position: int) -> tuple[str, str]:
        return natural_key(names[position].as_py())

    return (bisect_left(range(len(names)), natural_key(name.as_py()), key=key_at) for name in added)


def _conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Give the table exactly the schema's columns. It may lack a new field, or a column that is optional."""
    defaults = {"unread": [], "first_step_frames": 1}

    def column(wanted: pa.Field) -> pa.ChunkedArray | pa.Array:
        if wanted.name in table.column_names:
            return table[wanted.name]
        if wanted.name in defaults:
            return pa.repeat(pa.scalar(defaults[wanted.name], wanted.type), len(table))
        return pa.nulls(len(table), wanted.type)

    return pa.table([column(wanted) for wanted in schema], names=schema.names)
