"""What a source format provides, and the files that it is shown."""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import EpisodeError, JobError, SourceError
from latentmill.core.job import Direction, SourceSpec
from latentmill.core.storage import FileInfo, storage_of


@dataclass(frozen=True)
class Tree:
    """The files of a source by their path below it, from one listing. Hidden files are left out."""

    files: dict[str, FileInfo]
    is_one_file: bool

    @classmethod
    def scan(cls, path: str) -> "Tree":
        storage = storage_of(path)
        if file := storage.stat(path):
            return cls({posixpath.basename(path): file}, is_one_file=True)
        prefix = path.rstrip("/") + "/"
        files = {file.uri.removeprefix(prefix): file for file in storage.walk(path)}
        if not files:
            raise JobError(f"The source {path} does not exist, or holds no files. Check the path and its mount.")
        return cls({name: file for name, file in files.items() if "/." not in "/" + name}, is_one_file=False)

    def ending(self, *suffixes: str) -> dict[str, FileInfo]:
        return {name: file for name, file in self.files.items() if name.lower().endswith(suffixes)}

    def parts(
        self, files: Mapping[str, FileInfo], spans: Callable[[FileInfo], Iterable[tuple[int, int]]]
    ) -> Iterator[EpisodeRef]:
        """The episodes of files that hold several. `spans` gives the first row and the length of each."""
        for name, info in files.items():
            try:
                found = list(spans(info))
            except (EpisodeError, SourceError) as error:
                if self.is_one_file:
                    raise SourceError(str(error)) from None
                yield EpisodeRef(stem(name), (info,), problem=str(error))
                continue
            for index, span in enumerate(found):
                yield EpisodeRef(str(index) if self.is_one_file else f"{stem(name)}/{index}", (info,), span, span[1])


class Source(Protocol):
    looks_for: ClassVar[str]  # completes "Looked for: ..."
    alignment: ClassVar[Direction]

    def __init__(self, spec: SourceSpec) -> None: ...

    @staticmethod
    def recognises(tree: Tree) -> bool: ...

    def episodes(self, tree: Tree) -> Iterable[EpisodeRef]: ...

    def read(self, ref: EpisodeRef) -> Episode:
        """Any error fails the episode, unless it is the machine's fault, a JobError or a SourceError."""

    def close(self) -> None: ...


def stem(name: str) -> str:
    return posixpath.splitext(name)[0]
