"""Choose the shard files that are mostly dead or tiny, and copy their live slices into new files.

Slices come as one Arrow table for each field, with a row for each episode or task, and nulls where it lacks the field.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentmill.filesystems.base import CONCURRENT_REQUESTS
from latentmill.store.folder import Folder, unique_name
from latentmill.store.receipts import shard_path
from latentmill.store.records import TEXT_DTYPES, Field, Slice
from latentmill.store.shards import Piece, check_slice, write_shard
from latentmill.store.table import PLACE_MEMBERS

# A new file ends once it has this much. Training fetches a columns file for a few of its episodes, so those stay small.
FILE_BYTES = {"latents": 64 * 2**20, "columns": 4 * 2**20, "text": 64 * 2**20}
TINY_SHARE = 1 / 4  # of FILE_BYTES
SLICE_OVERHEAD = 512  # bytes added to each slice's size, which bounds the number of slices in memory
_LARGEST_GAP = 2**16  # slices that lie closer than this are read with one request


@dataclass(frozen=True)
class Moves:
    """Where slices were copied to. For each field: the old place as `key`, and the new `file`, `offset` and `start`."""

    tables: dict[str, pa.Table]

    @property
    def files(self) -> set[str]:
        return shard_files_of(self.tables)

    def apply(self, name: str, slices: pa.Table, usable: Set[str]) -> pa.Table:
        """Point a field's slices at those of their copies that are in `usable` files."""
        if (moves := self.tables.get(name)) is None:
            return slices
        moves = moves.filter(pc.is_in(moves["file"], pa.array(list(usable), pa.string())))
        copies = moves.take(pc.index_in(_keys(slices), moves["key"]))
        for member in ("file", "offset", "start"):
            moved = pc.coalesce(copies[member], slices[member])
            slices = slices.set_column(slices.column_names.index(member), member, moved)
        return slices


def repack(
    folder: Folder,
    kind: str,
    fields: Mapping[str, Field],
    slices: Mapping[str, pa.Table],
    sizes: Mapping[str, int],
) -> Moves:
    """Repack the files of one kind, which hold these fields. Only one new file is in memory at a time."""
    live = {name: _distinct(slices[name]) for name in fields}
    chosen = pa.array(_choose(folder, list(live.values()), sizes, FILE_BYTES[kind]), pa.string())
    if not len(chosen):
        return Moves({})
    leaving = {name: table.filter(pc.is_in(table["file"], chosen)) for name, table in live.items()}
    moves = defaultdict(list)
    for batch in _batches(leaving, FILE_BYTES[kind]):
        path = shard_path(f"{unique_name()}.compacted", kind)
        for name, table in _copy(folder, fields, batch, path).items():
            moves[name].append(table)
    return Moves({name: pa.concat_tables(tables) for name, tables in moves.items()})


def shard_files_of(slices: Mapping[str, pa.Table]) -> set[str]:
    return {path for table in slices.values() for path in table["file"].unique().drop_null().to_pylist()}


def _keys(slices: pa.Table) -> pa.ChunkedArray:
    """What tells a field's slices apart. An empty slice has the same start as the next."""
    parts = (slices[member].cast(pa.large_string()) for member in ("file", "start", "rows"))
    return pc.binary_join_element_wise(*parts, pa.scalar(":", pa.large_string()))


def _distinct(slices: pa.Table) -> pa.Table:
    """Each slice once, with the `position` of its first row. Episodes with the same frames may share slices."""
    keys = _keys(slices)
    positions = pc.index_in(keys.unique().drop_null(), keys)
    return slices.select(PLACE_MEMBERS).take(positions).append_column("position", positions)


def _choose(folder: Folder, live: Sequence[pa.Table], sizes: Mapping[str, int], file_bytes: int) -> list[str]:
    totals = pa.concat_tables(live).group_by("file").aggregate([("size", "sum"), ("size", "count")])
    chosen = {
        file["file"]: file["size_sum"]
        for file in totals.to_pylist()
        if 2 * file["size_sum"] < sizes.get(file["file"], 0)
        or file["size_sum"] + SLICE_OVERHEAD * file["size_count"] < TINY_SHARE * file_bytes
    }
    if len(chosen) == 1:  # there is nothing to merge it with, so only dead bytes count, and a header is not dead
        [(path, live_bytes)] = chosen.items()
        header_bytes = 8 + int.from_bytes(folder.read(path, 0, 8), "little")
        return [path] if max(1, 2 * live_bytes) <= sizes.get(path, 0) - header_bytes else []
    return list(chosen)


def _batches(slices: Mapping[str, pa.Table], file_bytes: int) -> Iterator[dict[str, pa.Table]]:
    """The slices of each new file: whole episodes, in their order."""
    positions = {name: table["position"].to_numpy() for name, table in slices.items()}
    weights = [table["size"].to_numpy() + SLICE_OVERHEAD for table in slices.values()]
    totals = np.bincount(np.concatenate(list(positions.values())), np.concatenate(weights)).cumsum()
    start = 0
    while start < len(totals):
        end = 1 + int(totals.searchsorted((totals[start - 1] if start else 0) + file_bytes))
        spans = {name: own.searchsorted([start, end]) for name, own in positions.items()}
        yield {name: slices[name][first:last] for name, (first, last) in spans.items() if last > first}
        start = end


def _copy(folder: Folder, fields: Mapping[str, Field], batch: Mapping[str, pa.Table], path: str) -> dict[str, pa.Table]:
    old = [
        (name, Slice(fields[name], first_row=0, follows=None, **members))
        for name, table in batch.items()
        for members in table.select(PLACE_MEMBERS).to_pylist()
    ]
    pieces = _read_pieces(folder, [stored for _, stored in old])
    written = write_shard(folder, path, [{name: pieces[stored]} for name, stored in old])
    moves = {}
    for name, table in batch.items():
        new = [placed[name] for placed in written if name in placed]
        places = {member: [getattr(stored, member) for stored in new] for member in ("file", "offset", "start")}
        moves[name] = pa.table({"key": _keys(table), **places})
    return moves


def _read_pieces(folder: Folder, slices: Sequence[Slice]) -> dict[Slice, Piece]:
    """Read the bytes as they are stored, and check them, so that damage is never copied."""

    def read(run: list[Slice]) -> dict[Slice, Piece]:
        start = run[0].offset
        view = memoryview(folder.read(run[0].file, start, run[-1].offset + run[-1].size - start))
        return {stored: _piece(folder, stored, bytes(view[stored.offset - start :][: stored.size])) for stored in run}

    runs: list[list[Slice]] = []
    for stored in sorted(slices, key=lambda stored: (stored.file, stored.offset, stored.size)):
        last = runs[-1][-1] if runs else None
        if last is None or last.file != stored.file or stored.offset - last.offset - last.size > _LARGEST_GAP:
            runs.append([])
        runs[-1].append(stored)
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        return {stored: piece for pieces in pool.map(read, runs) for stored, piece in pieces.items()}


def _piece(folder: Folder, stored: Slice, data: bytes) -> Piece:
    check_slice(folder, stored, data)
    field = stored.field
    if field.dtype in TEXT_DTYPES:
        values = np.frombuffer(data, np.uint8)
    else:
        values = np.frombuffer(data, field.dtype).reshape(stored.rows, *field.shape)
    return Piece(field, values, stored.rows, stored.first_row, stored.checksum, stored.follows)
