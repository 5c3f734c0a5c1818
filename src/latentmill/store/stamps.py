"""A version's stamps table: what became of each source episode, by which a run skips the unchanged ones."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentmill.core import RELEASE
from latentmill.store.folder import Folder
from latentmill.store.queries import Names, is_among, look_up, present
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
    """A file group's mark stands beside each of its episodes, but only while all of them are up to date."""

    table: pa.Table = field(default_factory=STAMP_COLUMNS.empty_table)

    @classmethod
    def read(cls, folder: Folder, file: FileRef) -> "StampTable":
        table = read_table(folder, file)
        has_files = "file" in table.column_names  # older tables do not
        return cls(table if has_files else table.append_column("file", pa.nulls(len(table), pa.string())))

    @classmethod
    def holding(cls, stamps: Mapping[str, Stamp]) -> "StampTable":
        spelt = list(map(_spelt, stamps.values()))
        return cls(pa.table([list(stamps), spelt, [None] * len(stamps)], schema=STAMP_COLUMNS))

    def of(self, episodes: Names) -> dict[str, Stamp]:
        return _by_episode(self.table.filter(is_among(self.table["episode"], episodes)))

    def outside(self, marks: Collection[str] = ()) -> dict[str, Stamp]:
        """The stamps of the episodes that are in none of these groups."""
        return _by_episode(self.table.filter(~is_among(self.table["file"], marks)))

    def inside(self, marks: Collection[str]) -> pa.ChunkedArray:
        """The episodes of these groups."""
        return self.table["episode"].filter(is_among(self.table["file"], marks))

    def by_group(self, marks: Collection[str]) -> Iterator[tuple[str, list[str]]]:
        own = self.table.filter(is_among(self.table["file"], marks))
        groups = own.group_by("file", use_threads=False).aggregate([("episode", "list")])
        return ((mark.as_py(), ids.as_py()) for mark, ids in zip(groups["file"], groups["episode_list"], strict=True))

    def count_published(self) -> int:
        others = "|".join(status.value for status in EpisodeStatus if status is not EpisodeStatus.PUBLISHED)
        return len(self.table) - int(pc.match_substring_regex(self.table["stamp"], others).to_numpy().sum())

    def failed_in_other_releases(self) -> np.ndarray:
        stamps, failed = self.table["stamp"], f" {EpisodeStatus.FAILED.value} "
        return pc.match_substring(stamps, failed).to_numpy() & ~pc.ends_with(stamps, failed + RELEASE).to_numpy()

    def finished_groups(self, wanted: set[str]) -> set[str]:
        """The marks of the groups with no episode to try again. None is finished if a `wanted` episode is unknown."""
        episodes, marks = self.table["episode"], self.table["file"]
        if present(episodes, wanted) != wanted:
            return set()
        is_provisional = pc.ends_with(self.table["stamp"], EpisodeStatus.PROVISIONAL.value).to_numpy()
        unfinished = marks.filter(is_provisional | self.failed_in_other_releases() | is_among(episodes, wanted))
        return set(marks.unique().drop_null().to_pylist()) - set(unfinished.unique().to_pylist())

    def without(self, episodes: Names) -> "StampTable":
        is_gone = is_among(self.table["episode"], episodes)
        return StampTable(self._unmarked(is_gone).filter(~is_gone)) if is_gone.any() else self

    def updated(self, new: "StampTable") -> "StampTable":
        """Add the stamps of `new`, in place of any that these episodes had."""
        changed = new.table.filter(self._lacks(new))
        return StampTable(pa.concat_tables([self.without(changed["episode"]).table, changed]))

    def marked(self, groups: Mapping[str, Sequence[str]]) -> "StampTable":
        """`groups` has the episodes of each group that is now up to date, by its mark."""
        lists = pa.array(list(groups.values()), pa.list_(pa.string()))
        places = pc.index_in(self.table["episode"], lists.flatten())
        marks = pa.array(list(groups), pa.string()).take(pc.list_parent_indices(lists).take(places))
        table = self._unmarked(places.is_valid().to_numpy())
        return StampTable(table.set_column(2, "file", pc.coalesce(marks, table["file"])))

    def equals(self, other: "StampTable") -> bool:
        """In any order, and whatever the marks."""
        return len(self.table) == len(other.table) and not self._lacks(other).any()

    def _lacks(self, other: "StampTable") -> np.ndarray:
        """For each of the other's stamps, whether its episode has another one here, or none."""
        own = self.table.filter(is_among(self.table["episode"], other.table["episode"]))
        stamps = look_up(other.table["episode"], own["episode"], own["stamp"])
        return pc.not_equal(stamps, other.table["stamp"]).fill_null(True).to_numpy()

    def _unmarked(self, has_changed: np.ndarray) -> pa.Table:
        """A mark vouches for all episodes of its group. If one of them changes, it is taken from the others too."""
        marks = self.table["file"]
        is_outdated = is_among(marks, marks.filter(has_changed).unique().drop_null())
        return self.table.set_column(2, "file", pc.if_else(is_outdated, None, marks))


def _by_episode(table: pa.Table) -> dict[str, Stamp]:
    return dict(zip(table["episode"].to_pylist(), map(_parsed, table["stamp"].to_pylist()), strict=True))
