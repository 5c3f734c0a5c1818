"""How strongly a source's files point to a format. Detection chooses the format with the strongest evidence."""

from enum import IntEnum, auto

from latentmill.sources import suffixes
from latentmill.sources.tree import Tree


class Evidence(IntEnum):
    NONE = 0
    LOOSE_FILES = auto()  # arrays or pictures. One stray file is enough for this and the next three
    LOOSE_VIDEOS = auto()
    CAMERA_FOLDERS = auto()
    UNKNOWN_HDF5 = auto()
    CONTAINER = auto()  # files that could hold anything, such as tars, and that outnumber the loose files
    LAYOUT = auto()  # file names or keys that only this format has


def outnumbers_loose_files(tree: Tree, *containers: str) -> bool:
    """Whether files with these suffixes are the source, and not an archive that lies beside its unpacked content."""
    loose = tree.ending(*suffixes.VIDEOS, *suffixes.ARRAYS, *suffixes.PICTURES)
    return len(tree.ending(*containers)) >= max(len(loose), 1)
