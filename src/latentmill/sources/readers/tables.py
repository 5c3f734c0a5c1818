"""Columns from JSON, JSON lines, CSV and Parquet."""

import io
import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.sources.damage import explained
from latentmill.sources.limits import check_size
from latentmill.storage import storage_of


def read_json(info: FileInfo) -> Any:
    """Of JSON lines, a list."""
    with explained(info):
        data = _bytes(info)
        if info.uri.lower().endswith(".jsonl"):
            return [json.loads(line) for line in data.splitlines() if line.strip()]
        return json.loads(data)


def read_parquet(info: FileInfo, skip: str | None = None) -> pa.Table:
    """Without the columns whose names start with `skip`."""
    with explained(info):
        file = pq.ParquetFile(pa.BufferReader(_bytes(info)))
        return file.read([name for name in file.schema_arrow.names if not (skip and name.startswith(skip))])


def read_csv(info: FileInfo) -> pa.Table:
    from pyarrow import csv

    with explained(info):
        data = _bytes(info)
        header, _, body = data.partition(b"\n")
        delimiter = max(",;\t", key=lambda char: header.count(char.encode()))
        point = "," if delimiter != "," and b"." not in body else "."  # as spreadsheets write in much of Europe
        options = {
            "parse_options": csv.ParseOptions(delimiter=delimiter),
            "convert_options": csv.ConvertOptions(decimal_point=point),
        }
        table = csv.read_csv(io.BytesIO(data), **options)
        return table.rename_columns([name.strip() for name in table.column_names])


def is_plain(kind: pa.DataType) -> bool:
    """Numbers or text, or lists of them."""
    if hasattr(kind, "storage_type") or hasattr(kind, "value_type"):
        return is_plain(getattr(kind, "storage_type", None) or kind.value_type)
    return (
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind in (pa.bool_(), pa.string(), pa.large_string())
    )


def to_numpy(column: pa.ChunkedArray, name: str) -> np.ndarray:
    values, shape = column.combine_chunks(), [len(column)]
    values = getattr(values, "storage", values)
    while hasattr(values, "value_lengths"):
        lengths = values.value_lengths().unique().to_pylist()
        if len(lengths) > 1 or values.null_count:
            raise EpisodeError(f"{name} has rows of different lengths. Leave it out with `source.columns`.")
        values, shape = values.flatten(), [*shape, lengths[0] if lengths else 0]
    if values.type in (pa.string(), pa.large_string()):
        return np.array(values.fill_null("").to_pylist(), str).reshape(shape)
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def _bytes(info: FileInfo) -> bytes:
    check_size(info.size, info.uri)
    return storage_of(info.uri).read(info.uri)
