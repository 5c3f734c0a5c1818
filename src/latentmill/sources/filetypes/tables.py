"""Read JSON, JSON lines and Parquet, and convert Arrow columns to NumPy."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from latentmill.core.errors import EpisodeError, describe
from latentmill.core.uris import FileInfo
from latentmill.sources.damage import ColumnError, damaged, explained
from latentmill.sources.embedded import read_file
from latentmill.sources.limits import check_size

_TEXT = (pa.string(), pa.large_string(), pa.string_view())


def read_text(info: FileInfo, errors: str = "strict") -> str:
    """Decode a file as `json.loads` would: UTF-8 or UTF-16, with or without a byte-order mark."""
    with explained(info):
        data = read_file(info)
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        raise EpisodeError(f"{info.uri} is not UTF-8 text, at byte {error.start:,}. Save it as UTF-8.") from None


def read_json(info: FileInfo, **options: Any) -> Any:
    """A file of JSON lines gives a list. The `options` are those of `json.loads`."""
    text = read_text(info)
    try:
        if info.uri.lower().endswith(".jsonl"):
            return [json.loads(line, **options) for line in text.replace("\r", "\n").split("\n") if line.strip()]
        return json.loads(text, **options)
    except (ValueError, RecursionError) as error:
        raise damaged(info, f"it is not valid JSON ({describe(error)})") from None


def read_parquet(info: FileInfo, skip: str | None = None) -> pa.Table:
    """Read all columns except those whose names start with `skip`."""
    with explained(info):
        file = pq.ParquetFile(pa.BufferReader(read_file(info)))
        return read_columns(
            file, info, [name for name in file.schema_arrow.names if not (skip and name.startswith(skip))]
        )


def read_columns(file: pq.ParquetFile, info: FileInfo, names: Collection[str]) -> pa.Table:
    """Read these columns. The field `x` of a struct `action` becomes the column `action.x`."""
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
    check_size(values * 4, info.uri, info.size)  # most values take four bytes or more
    table = file.read(list(names), use_threads=False)
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def is_plain(kind: pa.DataType) -> bool:
    """Whether a column holds numbers or text, or lists of them."""
    if hasattr(kind, "storage_type") or hasattr(kind, "value_type"):
        return is_plain(getattr(kind, "storage_type", None) or kind.value_type)
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind in (pa.bool_(), *_TEXT)


def is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary())


def to_numpy(column: pa.ChunkedArray, name: str) -> np.ndarray:
    values, shape = column.combine_chunks(), [len(column)]
    values = getattr(values, "storage", values)
    while hasattr(values, "value_lengths"):
        lengths = values.value_lengths().unique().to_pylist()
        if len(lengths) > 1 or values.null_count:
            problem = "has rows of different lengths, which is not supported. Pad them to one length."
            raise ColumnError(f"{name} {problem}", f"It {problem}")
        values, shape = values.flatten(), [*shape, lengths[0] if lengths else 0]
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if values.type in _TEXT:
        return np.array([text or "" for text in values.to_pylist()], str).reshape(shape)
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def reordering(names: Sequence[str], order: Sequence[str]) -> list[int] | None:
    """The position in `names` of each name of `order`, since recordings of one robot may list its joints in any order.

    None unless both have the same names, each once.
    """
    if list(names) == list(order):
        return list(range(len(names)))
    is_same_set = sorted(names) == sorted(set(order)) and len(names) == len(order)
    return [names.index(name) for name in order] if is_same_set else None
