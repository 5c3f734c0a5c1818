"""List an uncompressed tar from its headers, and read each member in place as a range of bytes."""

import io
import tarfile
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO, NamedTuple

from latentmill.core.uris import FileInfo
from latentmill.filesystems import storage_of
from latentmill.filesystems.ranges import RangeReader
from latentmill.sources.damage import damaged, explained
from latentmill.sources.embedded import Embedded

_HEADER_BYTES = 16 * 2**10  # read at once while listing, so that a few small members cost one request
_MEMBER_BYTES = 4 * 2**20
_MAX_PADDING = 2**20


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    is_link: bool  # or anything else whose content is not these bytes


def members(tar: FileInfo) -> Iterator[Member]:
    """The files in a tar. If it is cut or damaged, an EpisodeError follows the members before the damage."""
    with (
        explained(tar),
        _open_range(tar, 0, tar.size, _HEADER_BYTES) as file,
        tarfile.open(fileobj=file, mode="r:") as archive,
    ):
        for entry in (entry for entry in archive if not entry.isdir()):
            is_link = not entry.isfile() or entry.issparse()
            yield Member(entry.name.removeprefix("./"), entry.offset_data, entry.size, is_link)
        # tarfile stops in silence at a bad header, and at a cut between two members.
        file.seek(archive.offset)
        padding = file.read(_MAX_PADDING + 1)
        if not tarfile.BLOCKSIZE <= len(padding) <= _MAX_PADDING or any(padding):
            raise damaged(tar, f"it has neither a header nor its end at byte {archive.offset:,}")


def embedded(tar: FileInfo, member: Member) -> Embedded:
    opener = partial(_open_range, tar, member.offset, member.size, _MEMBER_BYTES)
    return Embedded.of(f"{tar.uri}/{member.name}", member.size, opener)


def _open_range(tar: FileInfo, start: int, size: int, buffer_bytes: int) -> BinaryIO:
    """Bypass the block cache, whose read-ahead would fetch the whole tar to list it."""
    storage = storage_of(tar.uri)
    raw = RangeReader(size, lambda offset, count: storage.read(tar.uri, start + offset, count, tar.stamp))
    return io.BufferedReader(raw, min(buffer_bytes, size + 1))
