"""Zarr arrays, read by the zarr library through our own storage. Plainly stored frames bypass it, and its copy."""

import asyncio
import io
import itertools
import math
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from latentmill.core.errors import EpisodeError, describe, raise_if_machine_fault
from latentmill.core.uris import FileInfo
from latentmill.sources.damage import damaged, explained
from latentmill.sources.readers import codecs
from latentmill.sources.readers.buffers import Buffers
from latentmill.sources.readers.chunked import ChunkedRows
from latentmill.sources.readers.tables import read_json
from latentmill.storage import storage_of

_DECODERS = {(): codecs.copy, ("blosc",): codecs.unblosc, ("zstd",): codecs.unzstd}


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
        self._decode, self._buffers = _decoder(described, self._array), Buffers()
        self.rows = ChunkedRows(self.uri, self.shape, self.dtype, (*self._array.chunks, 1)[0], self._load)

    def chunk_names(self, rows: range) -> Iterator[str]:
        """The files that hold these rows."""
        first = range(rows.start // self._stored[0], -(-rows.stop // self._stored[0]))
        others = (range(-(-size // step)) for size, step in zip(self.shape[1:], self._stored[1:], strict=True))
        return map(self._array.metadata.encode_chunk_key, itertools.product(first, *others))

    def _load(self, start: int, stop: int) -> np.ndarray:
        if self._decode and (values := self._load_directly(self._decode, start, stop)) is not None:
            return values
        try:
            values = self._array[start:stop]
        except Exception as error:
            raise_if_machine_fault(error, f"Reading {self.uri}")
            files = (storage_of(self.uri).stat(f"{self.uri}/{name}") for name in self.chunk_names(range(start, stop)))
            raise damaged(next(filter(None, files), self.metadata), describe(error)) from None
        return np.array(values.tolist(), str) if values.dtype.kind in "OT" else values

    def _load_directly(self, decode: codecs.Decoder, start: int, stop: int) -> np.ndarray | None:
        """None leaves these rows to zarr, which knows what an absent chunk means and can say what is wrong."""
        uris = [f"{self.uri}/{name}" for name in self.chunk_names(range(start, stop))]
        values = self._buffers.empty((len(uris), *self._stored), self.dtype)
        with suppress(FileNotFoundError):
            chunks = (memoryview(storage_of(uri).read(uri)) for uri in uris)
            if all(codecs.fills(decode, data, target) for data, target in zip(chunks, values, strict=True)):
                return values.reshape(-1, *self.shape[1:])[: stop - start]
        return None


def _decoder(described: dict[str, Any], array: Any) -> codecs.Decoder | None:
    """For bytes in large chunks of whole rows, with at most a compressor. zarr fetches small chunks side by side."""
    if array.dtype != np.uint8 or array.chunks[1:] != array.shape[1:] or math.prod(array.chunks) < 2**20:
        return None
    if array.metadata.zarr_format == 2:
        steps = [*(described.get("filters") or ()), *filter(None, [described.get("compressor")])]
        return _DECODERS.get(tuple(step["id"] for step in steps)) if array.metadata.order == "C" else None
    first, *others = (codec.to_dict()["name"] for codec in array.metadata.codecs)
    return _DECODERS.get(tuple(others)) if first == "bytes" else None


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
