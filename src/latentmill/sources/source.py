"""The base class of all source formats, and the evidence by which detection ranks them."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from enum import IntEnum, auto
from typing import Any, ClassVar, TypeVar

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.specs import Direction
from latentmill.core.uris import absolute
from latentmill.filesystems import use_settings
from latentmill.sources import suffixes
from latentmill.sources.annotations import annotated
from latentmill.sources.file_groups import FileGroup
from latentmill.sources.inclusion import Choice
from latentmill.sources.tree import Tree

K = TypeVar("K")
T = TypeVar("T")


class Evidence(IntEnum):
    """How strongly a source's files point to a format, from weakest to strongest."""

    NONE = 0
    UNKNOWN_TABLE = auto()  # a Lance table with no steps, such as an index of the files beside it
    LOOSE_FILES = auto()  # arrays or pictures
    LOOSE_VIDEOS = auto()
    CAMERA_FOLDERS = auto()
    UNKNOWN_HDF5 = auto()
    CONTAINER = auto()  # files that could hold anything, such as tars, and that outnumber the loose files
    LAYOUT = auto()  # file names or keys that only this format has


def outnumbers_loose_files(tree: Tree, *containers: str) -> bool:
    """Whether files with these suffixes are the source, and not an archive that lies beside its unpacked content."""
    loose = tree.ending(*suffixes.VIDEOS, *suffixes.ARRAYS, *suffixes.PICTURES)
    return len(tree.ending(*containers)) >= max(len(loose), 1)


class Source(ABC):
    """`episodes` and `read` may run on different machines, so the EpisodeRef must hold all that `read` needs."""

    looks_for: ClassVar[str]  # completes "Looked for: ..."
    evidence: ClassVar[Evidence] = Evidence.LAYOUT  # how much it means if `recognises` is true
    alignment: ClassVar[Direction] = "leaving"
    lists_concurrently: ClassVar[bool] = False  # whether its file groups may be listed on several threads
    doubts: ClassVar[tuple[str, ...]] = ()  # what `inspect` asks the user to check for this format

    def __init__(self, spec: SourceSpec) -> None:
        self.spec = spec
        use_settings(spec.path, spec.storage)
        self.warnings: list[str] = []  # added by `episodes`, and shown in the run
        self.known_files: set[str] = set()  # paths that no episode lists but that need no warning, such as metadata
        self._includes = Choice(spec)
        self._last_opened: tuple[Any, Any] | None = None

    @staticmethod
    @abstractmethod
    def recognises(tree: Tree) -> bool: ...

    @classmethod
    def evidence_in(cls, tree: Tree) -> Evidence:
        return cls.evidence if cls.recognises(tree) else Evidence.NONE

    @abstractmethod
    def episodes(self, tree: Tree) -> Iterable[EpisodeRef | FileGroup]:
        """Unless `lists_concurrently` is set, a group is listed or skipped before the next item is asked for."""

    @abstractmethod
    def read(self, ref: EpisodeRef) -> Episode:
        """Open an episode. An exception fails it, except that a machine fault, JobError or SourceError ends the run.

        Several processes read at once, each with a Source of its own. Frames are read later, possibly after `read` has
        opened other episodes.
        """

    def read_annotated(self, ref: EpisodeRef) -> Episode:
        """`read`, with `source.annotations` and `source.task` applied. No format overrides it."""
        return annotated(self.read(ref), ref, self.spec.task)

    def close(self) -> None:
        self._last_opened = None

    def _kept_open(self, files: K, open: Callable[[K], T]) -> T:
        """Return `open(files)`, and keep it for the next episode, which often lies in the same files."""
        if (last := self._last_opened) is None or last[0] != files:
            self._last_opened = last = files, open(files)
        return last[1]

    def _uri_of(self, path: str) -> str:
        return posixpath.join(self.spec.path, path).rstrip("/")

    @property
    def _source_name(self) -> str:
        """The last part of the source's path. It names an episode that lies at the top of the source."""
        return posixpath.basename(absolute(self.spec.path))
