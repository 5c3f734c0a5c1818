"""List only the file groups that have changed. The stamps table has a mark beside the episodes of the others."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from latentmill.core.episode import EpisodeRef
from latentmill.core.hashing import hash_bytes, hash_json
from latentmill.core.uris import FileInfo
from latentmill.filesystems.disk import BROKEN_LINK
from latentmill.sources.annotations import Annotations
from latentmill.sources.file_groups import FileGroup
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree, concurrently
from latentmill.store.stamps import StampTable


@dataclass(frozen=True)
class Marks:
    """A mark is a hash of a group and the job's source keys. With annotations, a hash of its episodes' rows follows."""

    root: str
    settings: str
    annotations: Annotations | None

    def stamp_of(self, group: FileGroup) -> str:
        files = [(file.uri.removeprefix(self.root), file.stamp, file.inode) for file in group.files]
        return hash_bytes(f"{self.settings} {files} {group.notes}".encode(errors="backslashreplace"))

    def of(self, stamp: str, episodes: Iterable[str]) -> str:
        return f"{stamp} {hash_json(list(map(self.annotations.of, sorted(episodes))))}" if self.annotations else stamp

    def finished(self, tables: Sequence[StampTable], wanted: set[str]) -> dict[str, str]:
        """The marks of the groups that all of these datasets are up to date with, by the groups' stamps."""
        marks = set.intersection(*(table.finished_groups(wanted) for table in tables)) if tables else set()
        if marks and self.annotations:
            marks = {mark for mark, ids in tables[0].by_group(marks) if mark == self.of(mark.partition(" ")[0], ids)}
        return {mark.partition(" ")[0]: mark for mark in marks}


@dataclass
class Found:
    refs: list[EpisodeRef] = field(default_factory=list)
    skipped: dict[str, tuple[FileInfo, ...]] = field(default_factory=dict)  # the files of each such group, by its mark
    # The included episodes of each listed group that a later run may skip, by its mark.
    groups: dict[str, list[str]] = field(default_factory=dict)


class _Listed(NamedTuple):
    group: FileGroup
    stamp: str
    refs: list[EpisodeRef]
    has_warned: bool


def list_changed(
    source: Source, tree: Tree, marks: Marks, finished: dict[str, str], is_included: Callable[[str], bool]
) -> Found:
    found = Found()

    def take(item: EpisodeRef | FileGroup) -> _Listed | None:
        if isinstance(item, EpisodeRef):
            found.refs.append(item)
        elif (stamp := marks.stamp_of(item)) in finished:
            found.skipped[finished[stamp]] = item.files
        else:
            warned, refs = len(source.warnings), list(item.episodes())
            return _Listed(item, stamp, refs, len(source.warnings) > warned)
        return None

    items = source.episodes(tree)
    groups = list(filter(None, concurrently(take, items) if source.lists_concurrently else map(take, items)))
    # A skipped group's files count as read, which must hide no warning.
    unread = {file for name, file in tree.files.items() if name not in source.known_files} if groups else set()
    for group, stamp, refs, has_warned in groups:
        found.refs += refs
        read = {file for ref in refs for file in ref.files}
        is_exact = read.issubset(group.files) and read.issuperset(unread.intersection(group.files))
        is_sound = not any(ref.problem for ref in refs) and all(file.stamp != BROKEN_LINK for file in group.files)
        if is_exact and is_sound and not has_warned:
            ids = [ref.id for ref in refs if is_included(ref.id)]
            found.groups[marks.of(stamp, ids)] = ids
    return found
