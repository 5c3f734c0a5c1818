"""The base class of all source formats."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.specs import Direction
from latentmill.filesystems import use_settings
from latentmill.sources.evidence import Evidence
from latentmill.sources.tree import Tree


class Source(ABC):
    """`episodes` and `read` may run on different machines, so the EpisodeRef must hold all that `read` needs."""

    looks_for: ClassVar[str]  # completes "Looked for: ..."
    evidence: ClassVar[Evidence] = Evidence.LAYOUT  # how much it means if `recognises` is true
    alignment: ClassVar[Direction] = "leaving"
    # Whether each file lists its episodes alone, and they read no other file. A run then opens no unchanged file.
    has_independent_files: ClassVar[bool] = False
    doubts: ClassVar[tuple[str, ...]] = ()  # what `inspect` asks the user to check for this format

    def __init__(self, spec: SourceSpec) -> None:
        self.spec = spec
        use_settings(spec.path, spec.storage)
        self.warnings: list[str] = []  # added by `episodes`, and shown in the run
        self.known_files: set[str] = set()  # paths that no episode lists but that need no warning, such as metadata

    @staticmethod
    @abstractmethod
    def recognises(tree: Tree) -> bool: ...

    @classmethod
    def evidence_in(cls, tree: Tree) -> Evidence:
        return cls.evidence if cls.recognises(tree) else Evidence.NONE

    @staticmethod
    def yields_to_videos(spec: SourceSpec) -> bool:
        """Whether the job's keys ask for this layout's videos to be read as loose videos."""
        return bool(spec.side_file) or spec.actions == ()

    @abstractmethod
    def episodes(self, tree: Tree) -> Iterable[EpisodeRef]: ...

    @abstractmethod
    def read(self, ref: EpisodeRef) -> Episode:
        """Open an episode. An exception fails it, except that a machine fault, JobError or SourceError ends the run.

        Several processes read at once, each with a Source of its own. Frames are read later, possibly after `read` has
        opened other episodes.
        """

    def close(self) -> None:  # noqa: B027
        pass
