"""Give each new episode a lot, which decides its side of a split, and remember the lots of those that have left."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentmill.core.errors import DamageError
from latentmill.pipeline.publishing.contents import Contents
from latentmill.store.folder import Folder
from latentmill.store.lots import LOT, lots_of, lots_of_names
from latentmill.store.queries import is_among, starts_episode
from latentmill.store.records import Entry, EpisodeRecord, Field, FileRef
from latentmill.store.table import read_table, slices_of, write_parquet
from latentmill.store.version import Version

# The ledger has a row for each content and each id that a dataset ever had. Of several rows, the first counts.
_LEDGER = pa.schema({"episode": pa.string(), "content": pa.string(), "actions": pa.string(), LOT: pa.uint64()})


def assign_lots(folder: Folder, base: Entry, table: pa.Table, old: Contents, new: Contents) -> tuple[pa.Table, FileRef]:
    """Return the next episode table with its lots, and the next ledger.

    An episode takes the lot of the same frames, or else of the same actions, or else of the same id.
    """
    ledger = pa.concat_tables([_LEDGER.empty_table(), *_history(folder, base)])
    touched = {name: records[0] for name, records in new.episodes.items()}
    lots = _first_lots(ledger, "content", {record.content for record in touched.values()})
    lots |= _by_actions(ledger, table, [record for record in touched.values() if record.content not in lots])
    freed = _freed_ids(ledger, old, touched, lots)
    ledger = pa.concat_tables([freed, ledger])
    lots |= _by_id(ledger, [record for record in touched.values() if record.content not in lots], old.episodes)

    rows = [(name, own.content, _actions_of(own), lots[own.content]) for name, own in touched.items()]
    ledger = pa.concat_tables([_as_ledger(rows), ledger])
    ledger = ledger.filter(_is_first(ledger["content"]) | _is_first(ledger["episode"]))
    column = ledger[LOT].take(pc.index_in(table["content"], ledger["content"]))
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
            table = version.table
            checksums = [slices_of(table, name)["checksum"] for name in _action_fields(version.manifest.fields)]
            actions = pc.binary_join_element_wise(*checksums, "") if checksums else pa.nulls(len(table), pa.string())
            rows = pa.table([table["episode"], table["content"], actions, lots_of(table)], schema=_LEDGER)
            yield rows.filter(starts_episode(table))


def _by_actions(ledger: pa.Table, table: pa.Table, records: Iterable[EpisodeRecord]) -> dict[str, int]:
    """Find the episodes whose frames were compressed or chosen anew while they were renumbered.

    Actions identify an episode only if one content had them and has left, and one has them now.
    """
    claims: dict[str, set[str]] = {}
    for record in records:
        if actions := _actions_of(record):
            claims.setdefault(actions, set()).add(record.content)
    rows = ledger.filter(is_among(ledger["actions"], claims))
    rows = rows.append_column("stays", pc.is_in(rows["content"], table["content"]))
    found = rows.group_by("actions").aggregate([(LOT, "min"), (LOT, "max"), ("stays", "any")]).to_pylist()
    return {
        min(claims[row["actions"]]): row["lot_max"]
        for row in found
        if row["lot_min"] == row["lot_max"] and not row["stays_any"] and len(claims[row["actions"]]) == 1
    }


def _freed_ids(
    ledger: pa.Table, old: Contents, touched: Mapping[str, EpisodeRecord], lots: Mapping[str, int]
) -> pa.Table:
    """New lots for the ids whose episodes have moved to other ids.

    Without them, a file that loses its first episode and gains a last one would put all new episodes on one side.
    """
    before = _first_lots(ledger, "episode", old.episodes)
    moved = {
        lots[own.content] for name, own in touched.items() if lots.get(own.content) not in (None, before.get(name))
    }
    names = [name for name, lot in before.items() if lot in moved]
    fresh = lots_of_names(f"{name} {before[name]}" for name in names).tolist()
    return _as_ledger((name, None, None, lot) for name, lot in zip(names, fresh, strict=True))


def _by_id(ledger: pa.Table, records: Collection[EpisodeRecord], published: Collection[str]) -> dict[str, int]:
    """An edited episode keeps its id's lot. A new id's lot is its hash, and among copies a published id decides."""
    names = [record.episode for record in records]
    by_name = dict(zip(names, lots_of_names(names).tolist(), strict=True)) | _first_lots(ledger, "episode", names)
    ranked = sorted(records, key=lambda record: (record.episode in published, by_name[record.episode]))
    return {record.content: by_name[record.episode] for record in ranked}


def _first_lots(ledger: pa.Table, column: str, values: Collection[str]) -> dict[str, int]:
    rows = ledger.filter(is_among(ledger[column], values))
    return dict(zip(rows[column].to_pylist()[::-1], rows[LOT].to_pylist()[::-1], strict=True))


def _is_first(column: pa.ChunkedArray) -> np.ndarray:
    return pc.index_in(column, column).to_numpy() == np.arange(len(column))


def _as_ledger(rows: Iterable[tuple[str, str | None, str | None, int]]) -> pa.Table:
    return pa.Table.from_pylist([dict(zip(_LEDGER.names, row, strict=True)) for row in rows], _LEDGER)


def _actions_of(record: EpisodeRecord) -> str | None:
    names = _action_fields({name: stored.field for name, stored in record.slices.items()})
    return "".join(record.slices[name].checksum for name in names) or None


def _action_fields(fields: Mapping[str, Field]) -> list[str]:
    return sorted(name for name, field in fields.items() if field.role == "actions")
