"""The next version's two tables: the current version's, with the touched episodes replaced."""

from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from latentmill.pipeline.publishing.contents import Contents
from latentmill.store.queries import is_among
from latentmill.store.splicing import Spliced, splice
from latentmill.store.table import STAMP_COLUMNS, to_table
from latentmill.store.version import Version


def next_table(current: Version | None, old: Contents, new: Contents) -> Spliced:
    dropped = {name for name, records in old.episodes.items() if new.episodes.get(name) != records}
    added = {name: records for name, records in new.episodes.items() if name in dropped or name not in old.episodes}
    return splice(current.table if current else to_table([], {}), dropped, added, new.fields)


def next_stamps(
    current: Version | None, old: Contents, new: Contents, complete_files: Mapping[str, Sequence[str]]
) -> pa.Table:
    """`complete_files` has the episodes of each source file that this version is up to date with, by its stamp."""
    last = current.stamp_table if current else STAMP_COLUMNS.empty_table()
    file_of = {episode: file for file, episodes in complete_files.items() for episode in episodes}
    changed = {name for name in old.stamps.keys() | new.stamps.keys() if old.stamps.get(name) != new.stamps.get(name)}
    # A file's stamp vouches for all of its episodes. If one of them changes, it is taken from the others too.
    outdated = last["file"].filter(is_among(last["episode"], changed | file_of.keys())).unique().drop_null()
    files = pc.if_else(pc.is_in(last["file"], outdated), None, last["file"])
    kept = pa.table([last["episode"], last["stamp"], files], schema=STAMP_COLUMNS)
    names = [name for name in new.stamps if name in changed]
    added = pa.table([names, [new.stamps[name] for name in names], [None] * len(names)], schema=STAMP_COLUMNS)
    stamps = pa.concat_tables([kept.filter(~is_among(last["episode"], changed)), added])
    places = pc.index_in(stamps["episode"], pa.array(list(file_of), pa.string()))
    files = pc.coalesce(pa.array(list(file_of.values()), pa.string()).take(places), stamps["file"])
    return stamps.set_column(2, "file", files)
