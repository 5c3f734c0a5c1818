"""Storage on a local or mounted file system."""

import errno
import os
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from latentmill.core.uris import FileInfo
from latentmill.filesystems.partial_file import PartialFile, disk_failure

BROKEN_LINK = "broken link"  # the stamp of a symbolic link whose target does not exist


class Disk:
    def stat(self, uri: str) -> FileInfo | None:
        with suppress(FileNotFoundError), _explained("read", uri):
            status = os.stat(uri)
            return _info(uri, status) if stat.S_ISREG(status.st_mode) else None
        return None

    def stat_many(self, uris: Collection[str]) -> dict[str, FileInfo | None]:
        return {uri: self.stat(uri) for uri in uris}

    def walk(self, uri: str, broken_links: bool = False) -> list[FileInfo]:
        files: list[FileInfo] = []
        with _explained("list", uri):
            _gather(uri, files, links=())
        return files if broken_links else [file for file in files if file.stamp != BROKEN_LINK]

    def read(self, uri: str, start: int = 0, size: int | None = None, stamp: str | None = None) -> bytes:
        with _explained("read", uri), open(uri, "rb") as file:
            file.seek(start)
            return file.read(size)

    def open(self, uri: str) -> BinaryIO:
        with _explained("read", uri):
            return open(uri, "rb")

    def create(self, uri: str, data: bytes) -> bool:
        file = PartialFile(uri)
        try:
            file.write(0, 0, [memoryview(data)])
            return file.finish()
        finally:
            file.discard()

    def start_upload(self, uri: str) -> PartialFile:
        return PartialFile(uri)

    def delete(self, uris: list[str]) -> None:
        for uri in uris:
            with suppress(FileNotFoundError), _explained("delete", uri):
                os.unlink(uri)


def _info(path: str, status: os.stat_result) -> FileInfo:
    stamp = f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    return FileInfo(path, status.st_size, status.st_mtime, stamp, status.st_ino)


def _gather(folder: str, files: list[FileInfo], links: tuple[str, ...]) -> None:
    """Add the files below `folder`. `links` holds the targets of the links that were followed to reach it.

    A run with nothing to do spends most of its time here, so a regular file costs only one system call.
    """
    try:
        entries = list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        if entry.is_symlink() and not os.path.exists(entry.path):
            files.append(FileInfo(entry.path, 0, 0, BROKEN_LINK))
        elif entry.is_file():
            try:  # noqa: SIM105
                files.append(_info(entry.path, entry.stat()))
            except FileNotFoundError:
                pass
        elif entry.is_dir(follow_symlinks=False):
            if not entry.name.startswith(".") and entry.name != "lost+found":
                _gather(entry.path, files, links)
        elif entry.is_dir():
            target = os.path.realpath(entry.path)
            if target not in links and not f"{os.path.realpath(folder)}/".startswith(f"{target}/"):  # no loops
                _gather(entry.path, files, (*links, target))


@contextmanager
def _explained(verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(errno.ENOENT, "No such file", path) from None
    except OSError as error:
        raise disk_failure(verb, error.filename or path, error) from error
