"""What another package needs to add a source format. These names are public; `docs/sources.md` explains them."""

from latentmill.core.episode import Episode, EpisodeRef, Frames
from latentmill.core.errors import EpisodeError
from latentmill.filesystems import open_file
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree

__all__ = ["Episode", "EpisodeError", "EpisodeRef", "Frames", "Source", "Tree", "open_file"]
