"""What a source format provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.specs import Direction
from latentmill.sources.tree import Tree


class Source(ABC):
    """`episodes` and `read` may run on different machines, so all that passes between them is in the EpisodeRef."""

    looks_for: ClassVar[str]  # completes "Looked for: ..."
    alignment: ClassVar[Direction] = "leaving"
    reads_in_parallel: ClassVar[bool] = False  # whether several threads may be in `read` at once
    doubts: ClassVar[tuple[str, ...]] = ()  # what files of this format cannot tell, for `inspect`

    def __init__(self, spec: SourceSpec) -> None:
        self.spec = spec
        self.warnings: list[str] = []  # what `episodes` passed over

    @staticmethod
    @abstractmethod
    def recognises(tree: Tree) -> bool: ...

    @abstractmethod
    def episodes(self, tree: Tree) -> Iterable[EpisodeRef]: ...

    @abstractmethod
    def read(self, ref: EpisodeRef) -> Episode:
        """Any error fails the episode, unless it is the machine's fault, a JobError or a SourceError.

        The frames of several episodes are read at once, on other threads, and also after later calls of `read`.
        """

    def close(self) -> None:  # noqa: B027
        pass
