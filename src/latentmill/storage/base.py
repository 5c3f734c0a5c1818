"""The interface that every storage backend implements."""

from typing import BinaryIO, Protocol

from latentmill.core.uris import FileInfo

CONCURRENT_REQUESTS = 8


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
