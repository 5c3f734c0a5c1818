"""Questions about an episode table, answered in Arrow, with no Python object for each episode record."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentmill.core.messages import some
from latentmill.store.records import EpisodeRecord, Field
from latentmill.store.table import BATCH_RECORDS, each_row, slices_of, to_record

Names: TypeAlias = Collection[str] | pa.Array | pa.ChunkedArray


def is_among(column: pa.ChunkedArray, values: Names) -> np.ndarray:
    if not (len(column) and len(values)):
        return np.zeros(len(column), bool)
    is_arrow = isinstance(values, pa.Array | pa.ChunkedArray)
    return pc.is_in(column, values if is_arrow else pa.array(list(values), pa.string())).to_numpy()


def present(column: pa.ChunkedArray, values: Names) -> set[str]:
    """Those of the values that the column has."""
    return set(column.filter(is_among(column, values)).unique().to_pylist())


def look_up(wanted: pa.ChunkedArray, keys: pa.ChunkedArray, values: pa.ChunkedArray) -> pa.ChunkedArray:
    """The value beside the first of the `keys` that equals each of `wanted`, or null."""
    return values.take(pc.index_in(wanted, keys, skip_nulls=True))


def starts_episode(table: pa.Table) -> np.ndarray:
    """For each record, whether it is the first of its source episode. An episode's clips and views are adjacent."""
    names, starts = table["episode"], np.ones(len(table), bool)
    if len(table) > 1:
        starts[1:] = pc.not_equal(names[1:], names[:-1]).to_numpy()
    return starts


def has_field(table: pa.Table, name: str) -> np.ndarray:
    return table[f"field:{name}"].is_valid().to_numpy()


def distinct_metadata(table: pa.Table) -> Iterator[dict[str, Any]]:
    return (json.loads(text.as_py()) for text in table["metadata"].unique().drop_null())


def records_at(table: pa.Table, fields: Mapping[str, Field], positions: np.ndarray) -> list[EpisodeRecord]:
    return list(each_record(table, fields, positions))


def each_record(table: pa.Table, fields: Mapping[str, Field], positions: np.ndarray) -> Iterator[EpisodeRecord]:
    """The records at these ascending positions, of which only a batch is in memory."""
    return (to_record(cells, fields) for part in taken(table, positions) for cells in each_row(part))


def each_episode(records: Iterable[EpisodeRecord]) -> Iterator[list[EpisodeRecord]]:
    """Group a table's records by their source episode."""
    return (list(own) for _, own in groupby(records, lambda record: record.episode))


def taken(table: pa.Table, positions: np.ndarray) -> Iterator[pa.Table]:
    """Take the rows a batch at a time, since `take` first copies all of a table's chunks into one."""
    for batch in np.unique(positions // BATCH_RECORDS).tolist():
        start = batch * BATCH_RECORDS
        first, end = np.searchsorted(positions, [start, start + BATCH_RECORDS])
        yield table.slice(start, BATCH_RECORDS).take(positions[first:end] - start)


def file_ends(table: pa.Table, fields: Iterable[str]) -> dict[str, int]:
    """The least size that each of the table's shard files must have."""
    ends: dict[str, int] = {}
    for slices in (slices_of(table, name) for name in fields):
        own = pa.table({"file": slices["file"], "end": pc.add(slices["offset"], slices["size"])})
        largest = own.group_by("file", use_threads=False).aggregate([("end", "max")]).drop_null()
        for file, end in zip(largest["file"].to_pylist(), largest["end_max"].to_pylist(), strict=True):
            ends[file] = max(ends.get(file, 0), end)
    return ends


def some_of(names: Any, most: int = 8) -> str:
    """Like `some`, for an Arrow array."""
    return some(names[:most].to_pylist(), most, total=len(names))
