"""Tell whether the recordings in a folder are the parts of one ROS 2 bag, or an episode each."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from latentmill.core.episode import EpisodeRef
from latentmill.core.messages import natural_key
from latentmill.core.uris import FileInfo
from latentmill.filesystems import storage_of
from latentmill.sources.tree import stem

BAG_INFO, BAG_KEY = "metadata.yaml", "rosbag2_bagfile_information"


@dataclass(frozen=True)
class BagFolder:
    path: str  # below the source
    source_name: str
    recordings: Mapping[str, FileInfo]  # by name, like `journals`
    info: FileInfo | None
    journals: Mapping[str, FileInfo]

    @property
    def files(self) -> tuple[FileInfo, ...]:
        return (*self.recordings.values(), *filter(None, [self.info]), *self.journals.values())

    @property
    def possible_ids(self) -> set[str]:
        return {self.path or self.source_name, *map(self._id_of, self.recordings)}

    def episodes(self, notes: str = "") -> list[EpisodeRef]:
        names = sorted(self.recordings, key=natural_key)
        if self.info and _is_from_rosbag2(self.info):
            refs = [EpisodeRef(self.path or self.source_name, (*(self.recordings[name] for name in names), self.info))]
        else:
            refs = [EpisodeRef(self._id_of(name), (self.recordings[name],)) for name in names]
        return [replace(self._with_journal_checked(ref), notes=notes) for ref in refs]

    def _id_of(self, name: str) -> str:
        return posixpath.join(self.path, stem(name))

    def _with_journal_checked(self, ref: EpisodeRef) -> EpisodeRef:
        """SQLite keeps its latest changes in a file beside the database, until the recorder closes it."""
        for file in ref.files:
            name = posixpath.basename(file.uri)
            if journal := self.journals.get(f"{name}-wal") or self.journals.get(f"{name}-journal"):
                problem = (
                    f"{file.uri} was not closed: {journal.uri} lies beside it. Wait until it is complete. If its "
                    "recorder was killed, repair it with `sqlite3 <file> vacuum`, and then run `ros2 bag reindex`."
                )
                return replace(ref, files=(*ref.files, journal), problem=problem)
        return ref


def in_natural_order(folders: Iterable[BagFolder]) -> Iterator[EpisodeRef]:
    """The episodes of these folders. A folder is looked into only when one of its possible ids comes up."""
    possible = [(name, folder) for folder in folders for name in folder.possible_ids]
    listed: dict[str, dict[str, EpisodeRef]] = {}
    for name, folder in sorted(possible, key=lambda pair: natural_key(pair[0])):
        if folder.path not in listed:
            listed[folder.path] = {ref.id: ref for ref in folder.episodes()}
        if name in listed[folder.path]:
            yield listed[folder.path][name]


def _is_from_rosbag2(info: FileInfo) -> bool:
    """A lab's own metadata.yaml must not join the files beside it into one episode."""
    return bool(info.size) and BAG_KEY.encode() in storage_of(info.uri).read(info.uri, 0, 256)
