"""Fetching and decompressing HDF5 chunks ourselves. h5py would do both under one lock, on one core."""

import math
import zlib
from collections.abc import Callable
from functools import partial

import h5py
import numpy as np

from latentmill.core.storage import storage_of

Loader = Callable[[int, int], np.ndarray | None]  # None leaves these rows to h5py, which can say what is wrong
Decoder = Callable[[memoryview, np.ndarray], None]

_GZIP, _BLOSC = 1, 32001


def direct_loader(dataset: h5py.Dataset, uri: str) -> Loader | None:
    """For plain numbers in chunks of whole rows, with gzip, Blosc or no filter."""
    settings = dataset.id.get_create_plist()
    filters = tuple(settings.get_filter(index)[0] for index in range(settings.get_nfilters()))
    decode = {(): _copy, (_GZIP,): _inflate, (_BLOSC,): _unblosc}.get(filters)
    is_plain = dataset.dtype.kind in "iuf" and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    if not (decode and is_plain) or dataset.file.userblock_size:
        return None
    if not dataset.chunks:
        offset = dataset.id.get_offset()
        return None if offset is None else partial(_contiguous, uri, offset, dataset.shape[1:], dataset.dtype)
    if dataset.chunks[1:] != dataset.shape[1:]:
        return None
    places: dict[int, tuple[int, int, int]] = {}
    dataset.id.chunk_iter(lambda c: places.__setitem__(c.chunk_offset[0], (c.byte_offset, c.size, c.filter_mask)))
    return partial(_chunks, uri, places, dataset.chunks, dataset.dtype, decode)


def _contiguous(
    uri: str, offset: int, row: tuple[int, ...], dtype: np.dtype, start: int, stop: int
) -> np.ndarray | None:
    row_bytes = math.prod(row) * dtype.itemsize
    data = storage_of(uri).read(uri, offset + start * row_bytes, (stop - start) * row_bytes)
    return np.frombuffer(data, dtype).reshape(-1, *row) if len(data) == (stop - start) * row_bytes else None


def _chunks(
    uri: str,
    places: dict[int, tuple[int, int, int]],
    chunk: tuple[int, ...],
    dtype: np.dtype,
    decode: Decoder,
    start: int,
    stop: int,
) -> np.ndarray | None:
    wanted = [place for row in range(start, stop, chunk[0]) if (place := places.get(row))]
    if not wanted or len(wanted) * chunk[0] < stop - start:
        return None
    values = np.empty((len(wanted), *chunk), dtype)
    low, high = min(offset for offset, _, _ in wanted), max(offset + size for offset, size, _ in wanted)
    fetch = partial(storage_of(uri).read, uri)
    together = memoryview(fetch(low, high - low)) if high - low <= 4 * values.nbytes else None  # in one request
    for (offset, size, is_unfiltered), target in zip(wanted, values, strict=True):
        data = memoryview(fetch(offset, size)) if together is None else together[offset - low : offset - low + size]
        try:
            (_copy if is_unfiltered else decode)(data, target.reshape(-1).view(np.uint8))
        except (ValueError, RuntimeError, zlib.error):
            return None
    return values.reshape(-1, *chunk[1:])[: stop - start]


def _copy(data: bytes | memoryview, target: np.ndarray) -> None:
    if len(data) != len(target):
        raise ValueError
    target[:] = np.frombuffer(data, np.uint8)


def _inflate(data: memoryview, target: np.ndarray) -> None:
    stream = zlib.decompressobj()
    _copy(stream.decompress(data, len(target) + 1), target)
    if not stream.eof:
        raise ValueError


def _unblosc(data: memoryview, target: np.ndarray) -> None:
    from numcodecs import blosc

    # The library trusts both sizes in the header.
    if [int.from_bytes(data[at : at + 4], "little") for at in (4, 12)] != [len(target), len(data)]:
        raise ValueError
    blosc.decompress(data, target)
