"""Files whose episodes are listed together. A run does not list a group again until its files or notes change."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import EpisodeError, Error, SourceError
from latentmill.core.uris import FileInfo


@dataclass(frozen=True)
class FileGroup:
    """A format yields one in place of episodes that take time to list, as when a file has to be opened for that."""

    files: tuple[FileInfo, ...]  # all that listing or reading its episodes opens
    episodes: Callable[[], Iterable[EpisodeRef]]
    notes: str = ""  # whatever else decides its episodes, such as their entries in an index that the groups share

    def then(self, change: Callable[[Iterable[EpisodeRef]], Iterable[EpisodeRef]]) -> "FileGroup":
        return replace(self, episodes=lambda: change(self.episodes()))


def named_group(
    name: str,
    files: tuple[FileInfo, ...],
    list_refs: Callable[[], Iterable[EpisodeRef]],
    other_files: Iterable[FileInfo] = (),
    errors: tuple[type[Error], ...] = (EpisodeError,),
) -> FileGroup:
    """One file, folder or table of a source. Its `name` goes before each id.

    If listing it fails, it becomes one failed episode, of its `files`. With no name it is the source, so the run ends.
    """

    def episodes() -> list[EpisodeRef]:
        try:
            return [replace(ref, id=f"{name}/{ref.id}") if name else ref for ref in list_refs()]
        except errors as error:
            if not name:
                raise SourceError(str(error)) from None
            return [EpisodeRef(name, files, problem=str(error))]

    return FileGroup((*files, *other_files), episodes, name)


def episodes_of(found: Iterable[EpisodeRef | FileGroup]) -> list[EpisodeRef]:
    """List every group."""
    return [ref for own in found for ref in (own.episodes() if isinstance(own, FileGroup) else [own])]
