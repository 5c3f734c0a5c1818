"""Files by URI, whether they lie on a disk, in a bucket or on the Hugging Face Hub."""

import os
import unicodedata
from typing import BinaryIO, NamedTuple, Protocol

from latentmill.core.errors import JobError

CONCURRENT_REQUESTS = 8


class FileInfo(NamedTuple):
    uri: str
    size: int
    modified: float  # seconds since the epoch
    stamp: str  # moves whenever the content may have
    inode: int = 0  # tells apart files that a renamed folder swapped; may differ between machines


class Storage(Protocol):
    """An absent file is a FileNotFoundError. Every other failure is one of our errors."""

    def stat(self, uri: str) -> FileInfo | None:
        """The file at `uri`; None for a folder or for nothing."""

    def walk(self, uri: str) -> list[FileInfo]:
        """Every file below `uri`, in no order. Hidden folders may be left out."""

    def read(self, uri: str, start: int = 0, size: int | None = None) -> bytes: ...

    def open(self, uri: str) -> BinaryIO: ...

    def create(self, uri: str, data: bytes) -> bool:
        """Write a file whole or not at all. Return False, and change nothing, if it exists."""

    def delete(self, uris: list[str]) -> None:
        """Delete those of the files that exist."""


def storage_of(uri: str) -> Storage:
    if uri.startswith("hf://"):
        from latentmill.core.hub import Hub

        return Hub()
    if is_remote(uri):
        from latentmill.core.bucket import connect

        return connect()
    from latentmill.core.disk import Disk

    return Disk()


def is_remote(uri: str) -> bool:
    return uri.startswith(("s3://", "hf://"))


def resolve(uri: str | os.PathLike[str], base: str = "") -> str:
    """Start a relative path at `base`, and spell the result in one way."""
    uri = os.fspath(uri).removeprefix("file://")
    if is_remote(uri):
        return uri.rstrip("/")
    if "://" in uri:
        raise JobError(f"{uri}: this is no local path, s3:// or hf:// URI. Copy or mount it, and name that path.")
    if is_remote(base) and not os.path.isabs(uri):
        scheme, _, folder = base.partition("://")
        return f"{scheme}://{os.path.normpath(os.path.join(folder, uri))}"
    path = os.path.normpath(os.path.join(base, os.path.expanduser(uri)))
    return path if path.isascii() else _as_on_disk(path)


def _as_on_disk(path: str) -> str:
    """An accent can be one character or two, which look the same. macOS writes the latter."""
    try:
        os.fsencode(path)
    except UnicodeEncodeError:
        raise JobError(f"{path!a} cannot be named in this locale. Set LC_ALL=C.UTF-8.") from None
    spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next(filter(os.path.exists, spellings), path)


def absolute(uri: str) -> str:
    return uri if is_remote(uri) else os.path.abspath(uri)
