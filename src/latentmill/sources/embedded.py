"""A file that lies inside another, such as a video in a table or an archive."""

from collections.abc import Callable
from typing import BinaryIO

from latentmill import filesystems
from latentmill.core.uris import FileInfo
from latentmill.sources.limits import check_size


class Embedded(FileInfo):
    """Its `uri` only names it in messages. It is made in `Source.read`, and never put in an EpisodeRef."""

    open: Callable[[], BinaryIO]

    @classmethod
    def of(cls, name: str, size: int, open: Callable[[], BinaryIO]) -> "Embedded":
        file = cls(name, size, 0.0, "")
        file.open = open
        return file


def open_file(info: FileInfo) -> BinaryIO:
    return info.open() if isinstance(info, Embedded) else filesystems.open_file(info)


def read_file(info: FileInfo) -> bytes:
    check_size(info.size, info.uri)
    with open_file(info) as stream:
        return stream.read()
