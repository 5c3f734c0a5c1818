"""Give each new episode a lot, which decides its side of a split, and remember the lots of those that have left."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentmill.core.errors import DamageError
from latentmill.pipeline.publishing.contents import Contents
from latentmill.store.folder import Folder
from latentmill.store.lots import LOT, lots_of, lots_of_names
from latentmill.store.queries import is_among, look_up, starts_episode
from latentmill.store.records import Entry, Field, FileRef
from latentmill.store.table import read_table, release_unused, slices_of, write_parquet
from latentmill.store.version import Version

# The ledger has a row for each content and each id that a dataset ever had. Of several rows, the first counts.
_LEDGER = pa.schema({"episode": pa.string(), "content": pa.string(), "actions": pa.string(), LOT: pa.uint64()})


def assign_lots(folder: Folder, base: Entry, table: pa.Table, contents: Contents) -> tuple[pa.Table, FileRef]:
    """Return the next episode table with its lots, and the next ledger.

    An episode takes the lot of the same frames, or else of the same actions, or else of the same id.
    """
    release_unused()
    ledger = pa.concat_tables([_LEDGER.empty_table(), *_history(folder, base)])
    added, dropped = contents.added.table, contents.dropped["episode"]
    new = _filled(_rows(added, contents.fields, pa.nulls(len(added), pa.uint64())), ledger)
    new = _filled(new, _by_actions(ledger, table, _without_lots(new)))
    ledger = pa.concat_tables([_freed_ids(ledger, dropped, new), ledger])
    new = _filled(new, _by_id(ledger, _without_lots(new), dropped))

    release_unused()
    ledger = pa.concat_tables([new, ledger])
    ledger = ledger.filter(_is_first(ledger["content"]) | _is_first(ledger["episode"]))
    column = look_up(table["content"], ledger["content"], ledger[LOT])
    return table.append_column(LOT, column), write_parquet(folder, "lots", ledger)


def _history(folder: Folder, base: Entry) -> Iterator[pa.Table]:
    """The current version's ledger. If it has none that can be read, what the remaining versions tell, newest first."""
    for number in sorted(base.versions, reverse=True):
        with suppress(DamageError):
            version = Version.at(folder, base, number)
            with suppress(DamageError):
                if version.manifest.lots:
                    yield read_table(folder, version.manifest.lots)
                    return
            yield _rows(version.table, version.manifest.fields, lots_of(version.table))


def _rows(table: pa.Table, fields: Mapping[str, Field], lots: pa.Array | np.ndarray) -> pa.Table:
    """A row of the ledger for each source episode of an episode table."""
    names = sorted(name for name, field in fields.items() if field.role == "actions")
    checksums = [
        slices_of(table, name)["checksum"].fill_null("") for name in names if f"field:{name}" in table.column_names
    ]
    actions = pc.binary_join_element_wise(pa.repeat("", len(table)), *checksums, "")
    columns = [table["episode"], table["content"], pc.if_else(pc.equal(actions, ""), None, actions), lots]
    return pa.table(columns, schema=_LEDGER).filter(starts_episode(table))


def _by_actions(ledger: pa.Table, table: pa.Table, rows: pa.Table) -> pa.Table:
    """Find the episodes whose frames were compressed or chosen anew while they were renumbered.

    Actions identify an episode only if one content had them and has left, and one has them now.
    """
    before = ledger.filter(is_among(ledger["actions"], rows["actions"].drop_null()))
    before = before.append_column("stays", pa.array(is_among(before["content"], table["content"])))
    rows = rows.filter(is_among(rows["actions"], before["actions"]))
    had = before.group_by("actions", use_threads=False).aggregate([(LOT, "min"), (LOT, "max"), ("stays", "any")])
    had = had.filter((pc.field("lot_min") == pc.field("lot_max")) & ~pc.field("stays_any"))
    claims = rows.group_by("actions", use_threads=False).aggregate([("content", "min"), ("content", "max")])
    claims = claims.filter(pc.equal(claims["content_min"], claims["content_max"]))
    lots = look_up(claims["actions"], had["actions"], had["lot_max"])
    return pa.table({"content": claims["content_min"], LOT: lots}).drop_null()


def _freed_ids(ledger: pa.Table, dropped: pa.ChunkedArray, new: pa.Table) -> pa.Table:
    """New lots for the ids whose episodes have moved to other ids.

    Without them, a file that loses its first episode and gains a last one would put all new episodes on one side.
    """
    before = _lots_for(dropped, ledger, "episode")
    has_moved = pc.not_equal(new[LOT], look_up(new["episode"], dropped, before)).fill_null(True)
    is_freed = is_among(before, new[LOT].filter(has_moved).drop_null())
    names, lots = dropped.filter(is_freed), before.filter(is_freed)
    fresh = lots_of_names(f"{name} {lot}" for name, lot in zip(names.to_pylist(), lots.to_pylist(), strict=True))
    unknown = pa.nulls(len(names), pa.string())
    return pa.table([names, unknown, unknown, fresh], schema=_LEDGER)


def _by_id(ledger: pa.Table, rows: pa.Table, published: pa.ChunkedArray) -> pa.Table:
    """An edited episode keeps its id's lot. A new id's lot is its hash, and among copies a published id decides."""
    names = rows["episode"]
    lots = pc.coalesce(_lots_for(names, ledger, "episode"), pa.array(lots_of_names(name.as_py() for name in names)))
    ranked = pa.table({"content": rows["content"], "published": is_among(names, published), LOT: lots})
    return ranked.sort_by([("published", "descending"), (LOT, "descending")])


def _filled(rows: pa.Table, found: pa.Table) -> pa.Table:
    """Give each row that has no lot the first that was `found` for its content."""
    return rows.set_column(3, LOT, pc.coalesce(rows[LOT], _lots_for(rows["content"], found, "content")))


def _without_lots(rows: pa.Table) -> pa.Table:
    return rows.filter(rows[LOT].is_null())


def _lots_for(values: pa.ChunkedArray, ledger: pa.Table, column: str) -> pa.ChunkedArray:
    rows = ledger.select([column, LOT]).filter(is_among(ledger[column], values))  # so that only these are indexed
    return look_up(values, rows[column], rows[LOT])


def _is_first(column: pa.ChunkedArray) -> np.ndarray:
    return pc.index_in(column, column).to_numpy() == np.arange(len(column))
