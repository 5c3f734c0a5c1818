"""Read an Arrow IPC or Parquet file of one episode. Columns of pictures are read a few rows at a time."""

import math
import mmap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from latentmill.core.episode import Camera, Frames
from latentmill.core.uris import FileInfo, is_remote
from latentmill.filesystems import open_file, read_file
from latentmill.sources.columns import is_image, unsupported_type
from latentmill.sources.damage import explained
from latentmill.sources.filetypes import images, tables
from latentmill.sources.limits import CHUNK_BYTES, check_frame_shape, check_size

_ENCODED_ROWS = 32  # pictures that are read at once


class ArrowFile:
    """The field `x` of a struct `action` has the key `action/x`. `shapes` restores rows that were stored flat."""

    def __init__(self, info: FileInfo, shapes: Mapping[str, Sequence[int]]) -> None:
        self.info, self._is_parquet = info, info.uri.endswith(".parquet")
        self._map: mmap.mmap | None = None
        with explained(info):
            if self._is_parquet:
                with open_file(info) as stream:
                    file = pq.ParquetFile(stream)
                    schema, self.rows = file.schema_arrow, file.metadata.num_rows
            else:
                schema, self.rows = self._table.schema, len(self._table)
        self._fields = {"/".join(path): (path, field) for path, field in _leaves(schema, ())}
        self._shapes = {key: shapes.get(key, _stated_shape(field)) for key, (_, field) in self._fields.items()}
        kinds = {key: field.type for key, (_, field) in self._fields.items()}
        self.keys = [key for key, kind in kinds.items() if tables.is_plain(kind) or tables.is_binary(kind)]
        self.skipped = {key: unsupported_type(kind) for key, kind in kinds.items() if key not in self.keys}

    def holds_pictures(self, key: str) -> bool:
        return tables.is_binary(self._fields[key][1].type) or is_image((self.rows, *(self._shapes[key] or ())))

    def array(self, key: str) -> np.ndarray:
        return self._to_numpy(key, pa.chunked_array(list(self._batches(key, self.rows)), self._fields[key][1].type))

    def frames(self, key: str) -> Camera:
        def pictures() -> Iterator[tuple[FileInfo, bytes]]:
            return ((self.info, row or b"") for rows in self._batches(key, _ENCODED_ROWS) for row in rows.to_pylist())

        if tables.is_binary(self._fields[key][1].type):
            return images.EncodedPictures(self.rows, pictures)
        check_frame_shape(shape := tuple(self._shapes[key] or ()), f"{self.info.uri}: `{key}`")
        step = CHUNK_BYTES // math.prod(shape)
        return Frames(self.rows, lambda: (self._to_numpy(key, pa.chunked_array([b])) for b in self._batches(key, step)))

    @cached_property
    def _table(self) -> pa.Table:
        """An IPC file is one batch, which Arrow reads whole. So a local file is mapped."""
        if is_remote(self.info.uri):
            check_size(self.info.size, self.info.uri)
            data: Any = read_file(self.info)
        else:
            with open_file(self.info) as stream:
                data = self._map = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        table = pa.ipc.open_file(pa.py_buffer(data)).read_all()
        table.validate(full=True)  # a damaged offset would otherwise be followed
        return table

    def _batches(self, key: str, rows: int) -> Iterator[pa.Array]:
        path, rows = self._fields[key][0], max(rows, 1)
        with explained(self.info):
            for batch in self._parquet_batches(path, rows) if self._is_parquet else self._table.to_batches(rows):
                values = batch[path[0]]
                for name in path[1:]:
                    values = values.field(name)
                yield values
                if self._map:
                    self._map.madvise(mmap.MADV_DONTNEED)  # release the pages that have been read

    def _parquet_batches(self, path: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
        with open_file(self.info) as stream:
            file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            yield from file.iter_batches(rows, columns=[".".join(path)], use_threads=False)

    def _to_numpy(self, key: str, column: pa.ChunkedArray) -> np.ndarray:
        values, shape = tables.to_numpy(column, f"{self.info.uri}: `{key}`"), self._shapes[key]
        with explained(self.info):
            return values if shape is None else values.reshape(len(values), *shape)


def _leaves(fields: Iterable[pa.Field], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], pa.Field]]:
    for field in fields:
        own = (*path, field.name)
        yield from _leaves(field.type, own) if pa.types.is_struct(field.type) else [(own, field)]


def _stated_shape(field: pa.Field) -> list[int] | None:
    text = (field.metadata or {}).get(b"shape")
    return None if text is None else [int(side) for side in text.split(b",") if side]
