"""Read a Zarr array with the zarr library, which gets its chunks through our storage."""

import asyncio
import io
import itertools
import json
import math
import posixpath
from collections.abc import Iterator
from typing import Any, Protocol

import numcodecs
import numpy as np
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from latentmill.core.errors import EpisodeError, JobError, describe, raise_if_machine_fault
from latentmill.core.uris import FileInfo
from latentmill.sources.damage import ColumnError, damaged, explained
from latentmill.sources.filetypes.chunked import ChunkedRows, never_written
from latentmill.sources.limits import check_size
from latentmill.sources.read_errors import require

# Zarr v2 chunks that are pictures: JPEG XL, as UMI writes them, or JPEG 2000, as Diffusion Policy does.
_PICTURE_DECODERS = {"imagecodecs_jpegxl": "jpegxl_decode", "imagecodecs_jpeg2k": "jpeg2k_decode"}


class ChunkFiles(Protocol):
    """Where an array's files lie: a storage, or a zip archive."""

    def stat(self, uri: str) -> FileInfo | None: ...

    def read(self, uri: str, start: int = 0, size: int | None = None) -> bytes: ...


class ZarrArray:
    def __init__(self, metadata: FileInfo, may_be_sparse: bool, files: ChunkFiles) -> None:
        """With `may_be_sparse`, a chunk that is absent from a shard is read as the fill value."""
        self.metadata, self.uri, self._files = metadata, posixpath.dirname(metadata.uri), files
        self._array = _open(metadata, files)
        self.shape, self.dtype = self._array.shape, self._array.dtype
        self.fill_value = self._array.metadata.fill_value
        self._file_shape = self._array.shards or self._array.chunks  # the part of the array that one file holds
        self._checks_shards = bool(self._array.shards) and not may_be_sparse
        self.rows = ChunkedRows(self.uri, self.shape, self.dtype, (*self._array.chunks, 1)[0], self._load)

    def file_count(self, rows: range) -> int:
        return math.prod(map(len, self._grid(rows, self._file_shape)))

    def file_names(self, rows: range) -> Iterator[str]:
        """The names of the chunk or shard files that hold these rows."""
        return map(self._array.metadata.encode_chunk_key, itertools.product(*self._grid(rows, self._file_shape)))

    def _grid(self, rows: range, cell: tuple[int, ...]) -> list[range]:
        others = (range(-(-size // step)) for size, step in zip(self.shape[1:], cell[1:], strict=True))
        return [range(rows.start // cell[0], -(-rows.stop // cell[0])), *others]

    def _load(self, start: int, stop: int) -> np.ndarray:
        try:
            values = self._array[start:stop]
        except JobError:  # the codec's library is not installed
            raise
        except Exception as error:
            raise_if_machine_fault(error, f"Reading {self.uri}")
            files = (self._files.stat(f"{self.uri}/{name}") for name in self.file_names(range(start, stop)))
            raise damaged(next(filter(None, files), self.metadata), describe(error)) from None
        if self._checks_shards and values.dtype.kind in "biuf":
            self._check_written(values, start)
        return np.array(values.tolist(), str) if values.dtype.kind in "OT" else values

    def _check_written(self, values: np.ndarray, start: int) -> None:
        """A listing cannot show that a shard lacks a chunk. So look up each chunk that reads as the fill value."""
        chunk = self._array.chunks
        for position in itertools.product(*self._grid(range(start, start + len(values)), chunk)):
            corner = np.multiply(position, chunk)
            corner[0] -= start
            part = values[tuple(map(slice, corner, corner + chunk))]
            if self._is_fill(part.flat[0]) and self._is_fill(part) and not self._is_in_its_shard(position):
                raise never_written(self.uri, position[0] * chunk[0])

    def _is_fill(self, values: Any) -> bool:
        return bool(np.all(np.isnan(values) if np.isnan(self.fill_value) else values == self.fill_value))

    def _is_in_its_shard(self, position: tuple[int, ...]) -> bool:
        """A shard's index has an offset and a size for each chunk. Both have all bits set if the chunk is absent."""
        per_shard = np.floor_divide(self._file_shape, self._array.chunks)
        shard, inner = np.divmod(position, per_shard)
        uri = f"{self.uri}/{self._array.metadata.encode_chunk_key(tuple(shard.tolist()))}"
        if (file := self._files.stat(uri)) is None:
            return False
        settings = self._array.metadata.codecs[0].to_dict()["configuration"]
        checksum_bytes = 4 * sum(codec["name"] == "crc32c" for codec in settings["index_codecs"])
        index = 0 if settings["index_location"] == "start" else file.size - 16 * per_shard.prod() - checksum_bytes
        entry = int(index + 16 * np.ravel_multi_index(tuple(inner), tuple(per_shard)))
        return self._files.read(uri, entry, 16) != b"\xff" * 16


def _open(metadata: FileInfo, files: ChunkFiles) -> Any:
    uri = posixpath.dirname(metadata.uri)
    check_size(metadata.size, metadata.uri)
    with explained(metadata):
        described = _with_picture_codec(json.loads(files.read(metadata.uri)))
    if "pickle" in str(described).lower():
        raise EpisodeError(f"{uri} holds Python objects, and unpickling them can run any code. Save numbers.")
    try:
        return zarr.Array.from_dict(zarr.storage.StorePath(_ChunkStore(uri, files)), described)
    except Exception as error:  # the JSON is well-formed, so zarr does not know something in it, such as a codec
        raise_if_machine_fault(error, f"Reading {uri}")
        problem = f"is not supported: zarr says {describe(error)}. Save it with Blosc or Zstandard."
        raise ColumnError(f"{uri} {problem}", f"It {problem}") from None


class _ChunkStore(Store):
    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, root: str, files: ChunkFiles) -> None:
        super().__init__(read_only=True)
        self._root, self._files = root, files

    def __eq__(self, other: object) -> bool:
        return other is self

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            return prototype.buffer.from_bytes(await asyncio.to_thread(self._read, f"{self._root}/{key}", byte_range))
        except FileNotFoundError:
            return None

    def _read(self, uri: str, part: Any) -> bytes:
        if isinstance(part, RangeByteRequest):
            return self._files.read(uri, part.start, part.end - part.start)
        if part is None or isinstance(part, OffsetByteRequest):
            return self._files.read(uri, part.offset if part else 0)
        info = self._files.stat(uri)
        return self._files.read(uri, max(0, info.size - part.suffix) if info else 0)

    def _unused(self, *arguments: Any, **options: Any) -> Any:
        """Every zarr store must define these methods, but reading an array's chunks calls none of them."""
        raise io.UnsupportedOperation("this store only reads chunks")

    get_partial_values = exists = set = delete = list = list_prefix = list_dir = _unused


def _with_picture_codec(described: dict[str, Any]) -> dict[str, Any]:
    """Replace a picture compressor in an array's metadata. Its settings only concern encoding, and vary by release."""
    if (decoder := _PICTURE_DECODERS.get((described.get("compressor") or {}).get("id", ""))) is None:
        return described
    numcodecs.register_codec(_PictureCodec)
    settings = {"decoder": decoder, "shape": described["chunks"], "dtype": described["dtype"]}
    return described | {"compressor": {"id": _PictureCodec.codec_id, **settings}}


class _PictureCodec(numcodecs.abc.Codec):  # type: ignore[misc]
    codec_id = "latentmill_pictures"

    def __init__(self, decoder: str, shape: list[int], dtype: str) -> None:
        self.decoder, self.shape, self.dtype = decoder, shape, dtype

    def decode(self, buf: Any, out: Any = None) -> np.ndarray:
        imagecodecs = require("imagecodecs", "imagecodecs", "Zarr chunks of JPEG XL or JPEG 2000")
        # Given its output, the decoder refuses a picture of another size before it allocates anything.
        return getattr(imagecodecs, self.decoder)(buf, out=np.empty(self.shape, self.dtype).squeeze())

    def encode(self, buf: Any) -> bytes:
        """numcodecs requires this method of every codec."""
        raise io.UnsupportedOperation("sources are read-only")
