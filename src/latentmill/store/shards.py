"""Shard files: safetensors files with one tensor per field, and the episodes end to end."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from latentmill.core.alignment import Column, Follows
from latentmill.core.episode import Role
from latentmill.core.hashing import hash_bytes, raw_bytes
from latentmill.store.folder import Folder
from latentmill.store.records import TEXT_DTYPES, Field, Slice

T = TypeVar("T")

BATCH_BYTES = 32 * 2**20
_THREADS = 4  # each may hold a whole shard file


@dataclass(frozen=True)
class Piece:
    """One episode's rows of one field, ready to be stored."""

    field: Field
    data: np.ndarray
    rows: int
    first_row: int
    checksum: str
    follows: Follows | None

    @classmethod
    def of(cls, column: Column, role: Role, **details: Any) -> "Piece":
        """`details` are the further keys of its Field."""
        if (values := column.values).dtype.kind in "US":
            dtype = "str" if values.dtype.kind == "U" else "bytes"
            text = values if dtype == "str" else np.char.decode(values, "latin-1")
            data = np.frombuffer(json.dumps(text.tolist()).encode(), np.uint8)
        else:
            dtype = values.dtype.name
            data = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
        field = Field(role, dtype, values.shape[1:], **details)
        return cls(field, data, len(values), column.first_row, hash_bytes(data), column.follows)

    def is_stored_as(self, stored: Slice) -> bool:
        mine = (self.field, self.rows, self.first_row, self.checksum, self.follows)
        return mine == (stored.field, stored.rows, stored.first_row, stored.checksum, stored.follows)


def write_shard(folder: Folder, path: str, episodes: Sequence[Mapping[str, Piece]]) -> list[dict[str, Slice]]:
    """Write the episodes into one file, and return where each piece lies. Pieces of one name must have one Field."""
    parts = defaultdict(list)
    for episode in episodes:
        for name, piece in episode.items():
            parts[name].append(piece.data)
    if not parts:
        return [{} for _ in episodes]
    names = sorted(parts, key=lambda name: (-parts[name][0].itemsize, name))  # so that each tensor is aligned
    shapes = {name: (sum(map(len, parts[name])), *parts[name][0].shape[1:]) for name in names}
    header, offsets = safetensors_header({name: (parts[name][0].dtype, shapes[name]) for name in names})
    folder.write(path, b"".join([header, *(raw_bytes(part) for name in names for part in parts[name])]))
    starts = dict.fromkeys(parts, 0)

    def place(name: str, piece: Piece) -> Slice:
        offset, start, size = offsets[name], starts[name], piece.data.nbytes
        offsets[name] += size
        starts[name] += len(piece.data)
        return Slice(piece.field, path, offset, size, start, piece.rows, piece.first_row, piece.checksum, piece.follows)

    return [{name: place(name, piece) for name, piece in episode.items()} for episode in episodes]


def safetensors_header(tensors: Mapping[str, tuple[np.dtype, tuple[int, ...]]]) -> tuple[bytes, dict[str, int]]:
    """The header for tensors that follow in this order, and the offset of each in the file.

    The safetensors library can neither write a file in parts, nor write one without copying its data four times.
    """
    described: dict[str, Any] = {}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + dtype.itemsize * math.prod(shape)
        kind = "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        described[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + tensor["data_offsets"][0] for name, tensor in described.items()}


def is_complete(folder: Folder, path: str, size: int) -> bool:
    """Whether a shard file of `size` bytes is as long as its header says."""
    header_size = int.from_bytes(folder.read(path, 0, 8), "little") if size > 8 else size
    if 8 + header_size > size:
        return False
    try:
        tensors = json.loads(folder.read(path, 8, header_size)).values()
        return size == 8 + header_size + max(tensor["data_offsets"][1] for tensor in tensors)
    except (ValueError, KeyError):
        return False


def read_slice(folder: Folder, stored: Slice) -> np.ndarray:
    return decode(folder, stored, folder.read(stored.file, stored.offset, stored.size))


def read_slices(folder: Folder, slices: Sequence[Slice]) -> Iterator[np.ndarray]:
    """Read slices of one file with one request."""
    start = min(stored.offset for stored in slices)
    data = folder.read(slices[0].file, start, max(stored.offset + stored.size for stored in slices) - start)
    for stored in slices:
        yield decode(folder, stored, data[stored.offset - start : stored.offset - start + stored.size])


def check_slice(folder: Folder, stored: Slice, data: bytes) -> None:
    if hash_bytes(data) != stored.checksum:
        raise folder.damage(stored.file, f"does not match its checksum in the {stored.size:,} bytes at {stored.offset}")


def decode(folder: Folder, stored: Slice, data: bytes) -> np.ndarray:
    """Check a slice's bytes, and return them as an array of the caller's own."""
    check_slice(folder, stored, data)
    shape = (stored.rows, *stored.field.shape)
    if stored.field.dtype in TEXT_DTYPES:
        text = np.array(json.loads(data), str).reshape(shape)
        return text if stored.field.dtype == "str" else np.char.encode(text, "latin-1")
    return np.frombuffer(data, stored.field.dtype).reshape(shape).copy()


class HasSlice(Protocol):
    @property
    def stored(self) -> Slice: ...


S = TypeVar("S", bound=HasSlice)


def read_in_order(folder: Folder, items: Iterable[S]) -> Iterator[list[tuple[S, np.ndarray]]]:
    """Read the items' slices in bounded memory, with few requests. Where batches end does not depend on the files."""

    def read(slices: list[Slice]) -> Iterator[np.ndarray]:
        return iter(list(read_slices(folder, slices)))

    with ThreadPoolExecutor(_THREADS) as pool:
        for batch in batched_by_size(items, lambda item: item.stored.size, BATCH_BYTES):
            by_file = defaultdict(list)
            for item in batch:
                by_file[item.stored.file].append(item.stored)
            arrays = dict(zip(by_file, pool.map(read, by_file.values()), strict=True))
            yield [(item, next(arrays[item.stored.file])) for item in batch]


def batched_by_size(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """A batch ends with the item that brings it to `limit`."""
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
