"""Shards: safetensors files with one tensor per field, and the episodes end to end."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentmill.core.alignment import Column, Follows
from latentmill.core.episode import Role
from latentmill.core.hashing import hash_bytes, raw_bytes
from latentmill.store.folder import Folder
from latentmill.store.records import TEXT_DTYPES, Field, Slice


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
    """Write the episodes, whose pieces of one name share a field, and return where each piece lies."""
    parts = defaultdict(list)
    for episode in episodes:
        for name, piece in episode.items():
            parts[name].append(piece.data)
    if not parts:
        return [{} for _ in episodes]
    data, offsets = _serialised(parts)
    folder.write(path, data)
    starts = dict.fromkeys(parts, 0)

    def place(name: str, piece: Piece) -> Slice:
        offset, start, size = offsets[name], starts[name], piece.data.nbytes
        offsets[name] += size
        starts[name] += len(piece.data)
        return Slice(piece.field, path, offset, size, start, piece.rows, piece.first_row, piece.checksum, piece.follows)

    return [{name: place(name, piece) for name, piece in episode.items()} for episode in episodes]


def _serialised(parts: Mapping[str, list[np.ndarray]]) -> tuple[bytes, dict[str, int]]:
    """The file, and where each tensor starts. The safetensors library would copy the data four times."""
    names = sorted(parts, key=lambda name: (-parts[name][0].itemsize, name))  # so that each is aligned
    tensors: dict[str, Any] = {}
    end = 0
    for name in names:
        first, start, end = parts[name][0], end, end + sum(part.nbytes for part in parts[name])
        dtype = "BOOL" if first.dtype == bool else f"{first.dtype.kind.upper()}{8 * first.itemsize}"
        shape = [sum(map(len, parts[name])), *first.shape[1:]]
        tensors[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(tensors, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    data = b"".join([header, *(raw_bytes(part) for name in names for part in parts[name])])
    return data, {name: len(header) + tensors[name]["data_offsets"][0] for name in names}


def read_slice(folder: Folder, stored: Slice) -> np.ndarray:
    return decode(folder, stored, folder.read(stored.file, stored.offset, stored.size))


def read_slices(folder: Folder, slices: Sequence[Slice]) -> Iterator[np.ndarray]:
    """Read slices of one file with one request."""
    start = min(stored.offset for stored in slices)
    data = folder.read(slices[0].file, start, max(stored.offset + stored.size for stored in slices) - start)
    for stored in slices:
        yield decode(folder, stored, data[stored.offset - start : stored.offset - start + stored.size])


def decode(folder: Folder, stored: Slice, data: bytes) -> np.ndarray:
    """Check a slice's bytes, and return them as an array of the caller's own."""
    if hash_bytes(data) != stored.checksum:
        raise folder.damage(stored.file, f"does not match its checksum in the {stored.size:,} bytes at {stored.offset}")
    shape = (stored.rows, *stored.field.shape)
    if stored.field.dtype in TEXT_DTYPES:
        text = np.array(json.loads(data), str).reshape(shape)
        return text if stored.field.dtype == "str" else np.char.encode(text, "latin-1")
    return np.frombuffer(data, stored.field.dtype).reshape(shape).copy()
