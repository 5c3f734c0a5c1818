"""Write a file on a disk whole or not at all: under a hidden name first, and then linked into place."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from latentmill.core.errors import JobError, MachineError

PARTIAL_PREFIX = ".partial-"


class PartialFile:
    def __init__(self, target: str) -> None:
        self._target, self._folder = target, os.path.dirname(target) or "."
        with self._explained():
            _make_folder(self._folder)
            self._open()

    def write(self, number: int, offset: int, buffers: Sequence[memoryview]) -> None:
        with self._explained():
            for buffer in buffers:
                while buffer:
                    written = os.pwrite(self._file.fileno(), buffer, offset)
                    buffer, offset = buffer[written:], offset + written

    def finish(self) -> bool:
        try:
            with self._explained():
                while (created := self._link()) is None:
                    with self._file as deleted:  # gc took it for a dead writer's, but it is still open
                        self._open()
                        deleted.seek(0)
                        shutil.copyfileobj(deleted, self._file)
                _sync(self._folder)
            return created
        finally:
            self.discard()

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            os.unlink(self._path)

    def _open(self) -> None:
        self._path = os.path.join(self._folder, PARTIAL_PREFIX + uuid.uuid4().hex)
        self._file = open(self._path, "x+b")  # noqa: SIM115

    def _link(self) -> bool | None:
        """Whether the target was created, or None if the partial file is gone."""
        self._file.flush()
        os.fsync(self._file.fileno())
        try:
            os.link(self._path, self._target)  # unlike a rename, this refuses to replace its target
        except FileExistsError:
            # NFS may have repeated our own request.
            return os.path.exists(self._path) and os.path.samefile(self._path, self._target)
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            raise JobError(
                f"Cannot write {self._target}: its file system has no hard links, which safe publishing needs. "
                "Choose a store on another disk, or in a bucket."
            ) from error
        return True

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise disk_failure("write", self._target, error) from error


def disk_failure(verb: str, path: str, error: OSError) -> MachineError:
    fix = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check the path and its permissions"
    return MachineError(f"Cannot {verb} {path}: {error.strerror}. {fix}, then run again.")


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        parent = os.path.dirname(folder) or "."
        _make_folder(parent)
        os.makedirs(folder, exist_ok=True)
        _sync(parent)


def _sync(folder: str) -> None:
    """A new name survives a power cut only once its folder is synced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
