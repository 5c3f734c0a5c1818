"""Zarr arrays, read by the zarr library through our own storage."""

import asyncio
import io
import itertools
import posixpath
from collections.abc import Iterator
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from latentmill.core.errors import EpisodeError, describe, raise_if_machine_fault
from latentmill.core.storage import FileInfo, storage_of
from latentmill.sources.chunked import ChunkedRows
from latentmill.sources.damage import damaged, explained
from latentmill.sources.tables import read_json


class ZarrArray:
    def __init__(self, metadata: FileInfo) -> None:
        self.metadata, self.uri = metadata, posixpath.dirname(metadata.uri)
        described = read_json(metadata)
        if "pickle" in str(described).lower():
            raise EpisodeError(f"{self.uri} holds Python objects, and unpickling them can run any code. Save numbers.")
        with explained(metadata):
            self._array: Any = zarr.Array.from_dict(zarr.storage.StorePath(_Files(self.uri)), described)
        self.shape, self.dtype = self._array.shape, self._array.dtype
        self._stored = self._array.shards or self._array.chunks  # the shape of what one file holds
        self.rows = ChunkedRows(self.uri, self.shape, self.dtype, (*self._array.chunks, 1)[0], self._load)

    def chunk_names(self, rows: range) -> Iterator[str]:
        """The files that hold these rows."""
        first = range(rows.start // self._stored[0], -(-rows.stop // self._stored[0]))
        others = (range(-(-size // step)) for size, step in zip(self.shape[1:], self._stored[1:], strict=True))
        return map(self._array.metadata.encode_chunk_key, itertools.product(first, *others))

    def _load(self, start: int, stop: int) -> np.ndarray:
        try:
            values = self._array[start:stop]
        except Exception as error:
            raise_if_machine_fault(error, f"Reading {self.uri}")
            files = (storage_of(self.uri).stat(f"{self.uri}/{name}") for name in self.chunk_names(range(start, stop)))
            raise damaged(next(filter(None, files), self.metadata), describe(error)) from None
        return np.array(values.tolist(), str) if values.dtype.kind in "OT" else values


class _Files(Store):
    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, root: str) -> None:
        super().__init__(read_only=True)
        self._root = root

    def __eq__(self, other: object) -> bool:
        return other is self

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            return prototype.buffer.from_bytes(await asyncio.to_thread(self._read, f"{self._root}/{key}", byte_range))
        except FileNotFoundError:
            return None

    @staticmethod
    def _read(uri: str, part: Any) -> bytes:
        storage = storage_of(uri)
        if isinstance(part, RangeByteRequest):
            return storage.read(uri, part.start, part.end - part.start)
        if part is None or isinstance(part, OffsetByteRequest):
            return storage.read(uri, part.offset if part else 0)
        info = storage.stat(uri)
        return storage.read(uri, max(0, info.size - part.suffix) if info else 0)

    def _unused(self, *arguments: Any, **options: Any) -> Any:
        """zarr requires these of every store, and calls none of them to read an array's chunks."""
        raise io.UnsupportedOperation("this store only reads chunks")

    get_partial_values = exists = set = delete = list = list_prefix = list_dir = _unused
