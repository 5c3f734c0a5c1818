"""What another package needs to add a source format. These names are public; `docs/sources.md` explains them."""

from typing import BinaryIO

from latentmill.core.episode import Episode, EpisodeRef, Frames
from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree
from latentmill.storage import storage_of

__all__ = ["Episode", "EpisodeError", "EpisodeRef", "Frames", "Source", "Tree", "open_file"]


def open_file(file: FileInfo) -> BinaryIO:
    """One of a tree's files, seekable, whether it lies on a disk, on S3 or on the Hub."""
    return storage_of(file.uri).open(file.uri)
