"""Fetch and decompress HDF5 chunks without h5py, whose global lock would limit both to one thread."""

import math
from collections.abc import Callable
from functools import partial

import h5py
import numpy as np

from latentmill.core.uris import FileInfo, is_remote
from latentmill.sources.readers import codecs
from latentmill.storage import storage_of
from latentmill.storage.ranges import SharedReader

# Reads the rows from start to stop. If it returns None, h5py reads them instead and reports what is wrong.
Loader = Callable[[int, int], np.ndarray | None]

_DECODERS = {(): codecs.copy, (1,): codecs.inflate, (32001,): codecs.unblosc}  # by the numbers of HDF5's filters


class DirectReader:
    """Reads the datasets of one file."""

    def __init__(self, info: FileInfo) -> None:
        storage = storage_of(info.uri)
        self._fetch = SharedReader(storage, info).read if is_remote(info.uri) else partial(storage.read, info.uri)

    def loader(self, dataset: h5py.Dataset) -> Loader | None:
        """Return None unless the dataset holds plain numbers in chunks of whole rows, with gzip, Blosc or no filter."""
        settings = dataset.id.get_create_plist()
        decode = _DECODERS.get(tuple(settings.get_filter(index)[0] for index in range(settings.get_nfilters())))
        is_plain = dataset.dtype.kind in "iuf" and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        if not (decode and is_plain) or dataset.file.userblock_size:
            return None
        if not dataset.chunks:
            offset = dataset.id.get_offset()
            return None if offset is None else partial(self._contiguous, offset, dataset.shape[1:], dataset.dtype)
        if dataset.chunks[1:] != dataset.shape[1:]:
            return None
        places: dict[int, tuple[int, int, int]] = {}
        dataset.id.chunk_iter(lambda c: places.__setitem__(c.chunk_offset[0], (c.byte_offset, c.size, c.filter_mask)))
        return partial(self._chunks, places, dataset.chunks, dataset.dtype, decode)

    def _contiguous(
        self, offset: int, row: tuple[int, ...], dtype: np.dtype, start: int, stop: int
    ) -> np.ndarray | None:
        row_bytes = math.prod(row) * dtype.itemsize
        data = self._fetch(offset + start * row_bytes, (stop - start) * row_bytes)
        return np.frombuffer(data, dtype).reshape(-1, *row) if len(data) == (stop - start) * row_bytes else None

    def _chunks(
        self,
        places: dict[int, tuple[int, int, int]],
        chunk: tuple[int, ...],
        dtype: np.dtype,
        decode: codecs.Decoder,
        start: int,
        stop: int,
    ) -> np.ndarray | None:
        wanted = [place for row in range(start, stop, chunk[0]) if (place := places.get(row))]
        if not wanted or len(wanted) * chunk[0] < stop - start:
            return None
        values, fetch = np.empty((len(wanted), *chunk), dtype), self._fetch
        low, high = min(offset for offset, _, _ in wanted), max(offset + size for offset, size, _ in wanted)
        together = memoryview(fetch(low, high - low)) if high - low <= 4 * values.nbytes else None  # in one request
        for (offset, size, is_unfiltered), target in zip(wanted, values, strict=True):
            data = memoryview(fetch(offset, size)) if together is None else together[offset - low : offset - low + size]
            if not codecs.try_decode(codecs.copy if is_unfiltered else decode, data, target):
                return None
        return values.reshape(-1, *chunk[1:])[: stop - start]
