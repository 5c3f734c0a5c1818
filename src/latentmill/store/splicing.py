"""Make the next episode table from the last one. Batches in which nothing changes are shared, and not copied."""

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from latentmill.core.messages import natural_key
from latentmill.store.queries import is_among
from latentmill.store.records import EpisodeRecord, Field
from latentmill.store.table import BATCH_RECORDS, to_table

ADDED = -1


class Spliced(NamedTuple):
    table: pa.Table
    origins: np.ndarray  # each record's position in the last table, or ADDED


def splice(
    last: pa.Table, dropped: Collection[str], added: Mapping[str, Sequence[EpisodeRecord]], fields: Mapping[str, Field]
) -> Spliced:
    """Drop and add source episodes. `last` and `added` are in natural order, and so is the result."""
    new = to_table([record for records in added.values() for record in records], fields)
    last, is_dropped = _conformed(last, new.schema), is_among(last["episode"], dropped)
    names = last["episode"]
    places = [bisect_left(names, natural_key(name), key=lambda other: natural_key(other.as_py())) for name in added]
    before = np.repeat(np.array(places, np.int64), [len(records) for records in added.values()])
    parts, origins = [], []
    for start in range(0, len(last) + 1, BATCH_RECORDS):
        part = last.slice(start, BATCH_RECORDS)
        kept = np.flatnonzero(~is_dropped[start : start + BATCH_RECORDS])
        first, end = np.searchsorted(before, [start, start + BATCH_RECORDS]).tolist()
        rows = np.insert(kept, np.searchsorted(kept, before[first:end] - start), len(part) + np.arange(end - first))
        origins.append(np.where(rows < len(part), start + rows, ADDED))
        is_same = len(rows) == len(kept) == len(part)
        parts.append(part if is_same else pa.concat_tables([part, new[first:end]]).take(rows))
    return Spliced(pa.concat_tables(parts), np.concatenate(origins))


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
