"""The interface that every storage backend implements."""

from collections.abc import Collection, Sequence
from typing import Protocol

from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo

CONCURRENT_REQUESTS = 8


class ArchivedError(EpisodeError):
    """An object is listed, but cannot be read until it is restored. In a source, that costs only its episodes."""


class Upload(Protocol):
    """A file that is written in parts, and appears whole or not at all."""

    def write(self, number: int, offset: int, buffers: Sequence[memoryview]) -> None:
        """Write one part, from any thread and in any order. Parts count from 0."""

    def finish(self) -> bool:
        """Make the file appear. Return False, and change nothing, if it exists."""

    def discard(self) -> None: ...


class Storage(Protocol):
    """An absent file is a FileNotFoundError. Every other failure is one of our errors."""

    def stat(self, uri: str) -> FileInfo | None:
        """The file at `uri`; None for a folder or for nothing."""

    def stat_many(self, uris: Collection[str]) -> dict[str, FileInfo | None]: ...

    def walk(self, uri: str) -> list[FileInfo]:
        """Every file below `uri`, in no order. Hidden folders may be left out."""

    def read(self, uri: str, start: int = 0, size: int | None = None, stamp: str | None = None) -> bytes:
        """Given the `stamp` from a listing, a bucket refuses a file that has been replaced since."""

    def create(self, uri: str, data: bytes) -> bool:
        """Write a file whole or not at all. Return False, and change nothing, if it exists."""

    def start_upload(self, uri: str) -> Upload: ...

    def delete(self, uris: list[str]) -> None:
        """Delete those of the files that exist."""
