"""A version's stamps table: what became of each source episode, by which a run skips the unchanged ones."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentmill.core import RELEASE
from latentmill.store.folder import Folder
from latentmill.store.queries import is_among, present
from latentmill.store.records import FileRef
from latentmill.store.table import STAMP_COLUMNS, read_table


class EpisodeStatus(Enum):
    """Each value is the status's stored spelling, which follows the hash in the `stamp` column."""

    PUBLISHED = ""
    FAILED = "failed in"  # tried again by another release, which may be able to read it
    PROVISIONAL = "misfit"  # failed, perhaps through no fault of its own. Any run that has other work tries it again
    LEFT_OUT = "left out"  # by `source.where`


_STATUSES = {status.value: status for status in EpisodeStatus}


class Stamp(NamedTuple):
    hash: str  # of the episode's files and the job's source keys
    status: EpisodeStatus = EpisodeStatus.PUBLISHED
    release: str = ""  # in which it failed

    @classmethod
    def of(cls, hash: str, status: EpisodeStatus) -> "Stamp":
        return cls(hash, status, RELEASE if status is EpisodeStatus.FAILED else "")

    def is_current(self, hash: str) -> bool:
        return self.hash == hash and self.release in ("", RELEASE)


def _spelt(stamp: Stamp) -> str:
    return " ".join(part for part in (stamp.hash, stamp.status.value, stamp.release) if part)


def _parsed(text: str) -> Stamp:
    hash, _, status = text.partition(" ")
    if text == EpisodeStatus.PROVISIONAL.value:  # a table may have this word with no hash
        return Stamp("", EpisodeStatus.PROVISIONAL)
    if status.startswith(failed := f"{EpisodeStatus.FAILED.value} "):
        return Stamp(hash, EpisodeStatus.FAILED, status.removeprefix(failed))
    # A stamp with an unknown status matches no hash, so its episode is read again.
    return Stamp(hash, _STATUSES[status]) if status in _STATUSES else Stamp(text)


@dataclass(frozen=True)
class StampTable:
    """A source file's own stamp stands beside each of its episodes, but only while all of them are up to date."""

    table: pa.Table = field(default_factory=STAMP_COLUMNS.empty_table)

    @classmethod
    def read(cls, folder: Folder, file: FileRef) -> "StampTable":
        table = read_table(folder, file)
        has_files = "file" in table.column_names  # older tables do not
        return cls(table if has_files else table.append_column("file", pa.nulls(len(table), pa.string())))

    def of(self, episodes: Collection[str]) -> dict[str, Stamp]:
        return _by_episode(self.table.filter(is_among(self.table["episode"], episodes)))

    def outside(self, files: Collection[str] = ()) -> dict[str, Stamp]:
        """The stamps of the episodes that are in none of these files."""
        return _by_episode(self.table.filter(~is_among(self.table["file"], files)) if files else self.table)

    def count_published(self) -> int:
        others = "|".join(status.value for status in EpisodeStatus if status is not EpisodeStatus.PUBLISHED)
        return len(self.table) - int(self._matches(others).sum())

    def finished_files(self, wanted: set[str]) -> set[str]:
        """The stamps of the files with no episode to try again. None is finished if a `wanted` episode is unknown."""
        episodes, files = self.table["episode"], self.table["file"]
        if present(episodes, wanted) != wanted:
            return set()
        unfinished = files.filter(self._matches(EpisodeStatus.PROVISIONAL.value) | is_among(episodes, wanted))
        return set(files.unique().drop_null().to_pylist()) - set(unfinished.unique().to_pylist())

    def has_any(self, files: Collection[str], episodes: Collection[str]) -> bool:
        """Whether one of these files has one of these episodes."""
        return bool((is_among(self.table["file"], files) & is_among(self.table["episode"], episodes)).any())

    def updated(
        self, old: Mapping[str, Stamp], new: Mapping[str, Stamp], complete_files: Mapping[str, Sequence[str]]
    ) -> pa.Table:
        """Put `new` in place of `old`. `complete_files` has the episodes of each up-to-date file, by its stamp."""
        last = self.table
        file_of = {episode: file for file, episodes in complete_files.items() for episode in episodes}
        changed = {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
        # A file's stamp vouches for all of its episodes. If one of them changes, it is taken from the others too.
        outdated = last["file"].filter(is_among(last["episode"], changed | file_of.keys())).unique().drop_null()
        files = pc.if_else(pc.is_in(last["file"], outdated), None, last["file"])
        kept = pa.table([last["episode"], last["stamp"], files], schema=STAMP_COLUMNS)
        names = [name for name in new if name in changed]
        added = pa.table([names, [_spelt(new[name]) for name in names], [None] * len(names)], schema=STAMP_COLUMNS)
        stamps = pa.concat_tables([kept.filter(~is_among(last["episode"], changed)), added])
        places = pc.index_in(stamps["episode"], pa.array(list(file_of), pa.string()))
        files = pc.coalesce(pa.array(list(file_of.values()), pa.string()).take(places), stamps["file"])
        return stamps.set_column(2, "file", files)

    def _matches(self, pattern: str) -> np.ndarray:
        return pc.match_substring_regex(self.table["stamp"], pattern).to_numpy()


def _by_episode(table: pa.Table) -> dict[str, Stamp]:
    return dict(zip(table["episode"].to_pylist(), map(_parsed, table["stamp"].to_pylist()), strict=True))
