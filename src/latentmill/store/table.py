"""A version's Parquet files: the episode table, the stamps, and where each task's text embedding lies."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from latentmill.store.folder import Folder, unique_name
from latentmill.store.records import EpisodeRecord, Field, FileRef, Slice, StoredText

EPISODE_COLUMNS = {
    "id": pa.string(),
    "episode": pa.string(),
    "first_frame": pa.int64(),
    "length": pa.int64(),
    "time_stride": pa.int64(),
    "content": pa.string(),
    "task": pa.string(),
    "split": pa.string(),
    "frozen": pa.list_(pa.string()),
    "black": pa.list_(pa.string()),
    "only_output": pa.string(),
    "unread": pa.list_(pa.string()),  # older tables lack it
    "first_step_frames": pa.int64(),  # likewise
    "frame_rate": pa.float64(),  # likewise
}
_SLICE_MEMBERS = {
    "file": pa.string(),
    "offset": pa.int64(),
    "size": pa.int64(),
    "start": pa.int64(),
    "rows": pa.int64(),
    "first_row": pa.int64(),
    "checksum": pa.string(),
    "follows": pa.string(),
}
_FIELD_PREFIX = "field:"
_JSON_COLUMNS = ("metadata", "channels")  # a JSON object as text, or null. Older tables lack them
# `file` marks the episodes of a file group that needs no listing while it is unchanged. Older tables lack it.
STAMP_COLUMNS = pa.schema({"episode": pa.string(), "stamp": pa.string(), "file": pa.string()})
BATCH_RECORDS = 16_384  # in a Parquet row group, and in a chunk in memory
PYTHON_RECORDS = 2048  # that are Python objects at one time, each of which takes several kB
_UNIQUE = ("id", "episode", "content", "stamp", "checksum", "offset", "start")  # a dictionary would only slow these
PLACE_MEMBERS = ["file", "offset", "size", "start", "rows", "checksum"]  # those that say where a slice lies


@contextmanager
def system_allocator() -> Iterator[None]:
    """Let Arrow allocate with malloc for a while. Its own pool takes twice a table's size to read and update it."""
    before = pa.default_memory_pool()
    pa.set_memory_pool(pa.system_memory_pool())
    try:
        yield
    finally:
        pa.set_memory_pool(before)


def release_unused() -> None:
    """After work on a large table. Otherwise the allocator keeps several times its size."""
    pa.default_memory_pool().release_unused()


def to_table(records: Sequence[EpisodeRecord], fields: Mapping[str, Field]) -> pa.Table:
    columns = {
        name: pa.array([getattr(record, name) for record in records], kind) for name, kind in EPISODE_COLUMNS.items()
    }
    for name in _JSON_COLUMNS:
        values = (getattr(record, name) for record in records)
        columns[name] = pa.array([json.dumps(value) if value else None for value in values], pa.large_string())
    for name in fields:
        slices = (record.slices.get(name) for record in records)
        members = [stored and tuple(getattr(stored, key) for key in _SLICE_MEMBERS) for stored in slices]
        columns[_FIELD_PREFIX + name] = pa.array(members, pa.struct(_SLICE_MEMBERS))
    return pa.table(columns)


def open_parquet(folder: Folder, file: FileRef) -> pq.ParquetFile:
    return pq.ParquetFile(pa.BufferReader(folder.read_checked(file)))


def read_table(folder: Folder, file: FileRef) -> pa.Table:
    parquet = open_parquet(folder, file)
    table = pa.Table.from_batches(parquet.iter_batches(BATCH_RECORDS, use_threads=False), parquet.schema_arrow)
    release_unused()
    return table


def to_records(table: pa.Table, fields: Mapping[str, Field]) -> list[EpisodeRecord]:
    return [to_record(cells, fields) for cells in each_row(table)]


def each_row(table: pa.Table) -> Iterator[dict[str, Any]]:
    return (cells for batch in table.to_batches(PYTHON_RECORDS) for cells in batch.to_pylist())


def to_record(cells: dict[str, Any], fields: Mapping[str, Field]) -> EpisodeRecord:
    members = {name: cells[_FIELD_PREFIX + name] for name in fields}
    slices = {name: Slice(fields[name], **stored) for name, stored in members.items() if stored}
    plain = {name: cells[name] for name in EPISODE_COLUMNS if name in cells}
    objects = {name: json.loads(cells.get(name) or "{}") for name in _JSON_COLUMNS}
    return EpisodeRecord(**plain, **objects, slices=slices)


def metadata_of(table: pa.Table) -> list[dict[str, Any]]:
    texts = table["metadata"].to_pylist() if "metadata" in table.column_names else [None] * len(table)
    return [json.loads(text or "{}") for text in texts]


def channel_names(table: pa.Table, column: str) -> list[str] | None:
    """The names of a column's channels, if the episodes that name them agree."""
    texts = table["channels"].unique().drop_null().to_pylist() if "channels" in table.column_names else []
    found = {tuple(names) for text in texts if (names := json.loads(text).get(column))}
    return list(found.pop()) if len(found) == 1 else None


def first_step_frames(table: pa.Table) -> int:
    """The frames in a first latent step, which is the same for all episodes."""
    return table["first_step_frames"][0].as_py() if "first_step_frames" in table.column_names else 1


def slices_of(table: pa.Table, field: str) -> dict[str, pa.ChunkedArray]:
    """Return one column for each member of the field's slices (`file`, `offset` and so on), over all episodes."""
    return dict(zip(_SLICE_MEMBERS, table[_FIELD_PREFIX + field].flatten(), strict=True))


def with_slices(table: pa.Table, slices: Mapping[str, pa.Table]) -> pa.Table:
    """Replace the slices of some fields. Each is a table with the columns that `slices_of` returns."""
    for name, members in slices.items():
        arrays = [members[member].combine_chunks() for member in _SLICE_MEMBERS]
        column = pa.StructArray.from_arrays(arrays, list(_SLICE_MEMBERS), mask=arrays[0].is_null())
        table = table.set_column(table.column_names.index(_FIELD_PREFIX + name), _FIELD_PREFIX + name, column)
    return table


def shard_files(table: pa.Table) -> set[str]:
    columns = (table[name] for name in table.column_names if name.startswith(_FIELD_PREFIX))
    return {file for column in columns for file in column.flatten()[0].unique().drop_null().to_pylist()}


def write_stamps(folder: Folder, stamps: pa.Table) -> FileRef:
    return write_parquet(folder, "stamps", stamps)


def write_parquet(folder: Folder, kind: str, table: pa.Table) -> FileRef:
    release_unused()
    buffer = io.BytesIO()
    leaves = [name for name in table.slice(0, 0).flatten().column_names if name.rpartition(".")[2] not in _UNIQUE]
    pq.write_table(table, buffer, BATCH_RECORDS, compression="zstd", use_dictionary=leaves, write_statistics=False)
    return folder.write(f"tables/{unique_name()}.{kind}.parquet", buffer.getvalue())


def write_text_table(folder: Folder, embeddings: Mapping[str, Slice]) -> FileRef:
    places = {key: [getattr(stored, key) for stored in embeddings.values()] for key in PLACE_MEMBERS}
    return write_parquet(folder, "text", pa.table({"task": pa.array(list(embeddings), pa.string()), **places}))


def read_text_table(folder: Folder, text: StoredText) -> dict[str, Slice]:
    return {
        row["task"]: Slice(text.field, first_row=0, follows=None, **{key: row[key] for key in PLACE_MEMBERS})
        for row in read_table(folder, text.table).to_pylist()
    }
