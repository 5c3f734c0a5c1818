"""Shared and exclusive locks on files, which hold between processes and between threads, and end with their process."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# A DataLoader may fork while a thread downloads. The child closes these, or it would keep their locks and disk space.
_descriptors: set[int] = set()
_changing_descriptors = threading.RLock()  # the garbage collector may close one at any time


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True, create: bool = False) -> Iterator[int | None]:
    """Yield the locked file's descriptor. Yield None if there is no such file, or without `wait` if it is locked."""
    with _changing_descriptors:
        if (descriptor := _open(path, shared, create)) is not None:
            _descriptors.add(descriptor)
    if descriptor is None:
        yield None
        return
    try:
        yield descriptor if _lock(descriptor, shared, wait) else None
    finally:
        with _changing_descriptors:
            _descriptors.remove(descriptor)
            os.close(descriptor)


def _open(path: Path, shared: bool, create: bool) -> int | None:
    try:
        # NFS grants an exclusive lock only on a file that is open for writing.
        return os.open(path, os.O_RDWR | os.O_CREAT if create else os.O_RDONLY if shared else os.O_RDWR, 0o666)
    except FileNotFoundError:
        if create:
            raise
        return None
    except PermissionError:
        if not path.exists():
            raise
        return os.open(path, os.O_RDONLY)  # it belongs to another user


def _lock(descriptor: int, shared: bool, wait: bool) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return os.fstat(descriptor).st_nlink > 0  # the lock's last holder may have deleted the file


def _close_in_child() -> None:
    while _descriptors:
        os.close(_descriptors.pop())
    _changing_descriptors.release()


os.register_at_fork(
    before=_changing_descriptors.acquire, after_in_parent=_changing_descriptors.release, after_in_child=_close_in_child
)
