"""Local copies of shard files, within a size limit, shared by any number of processes.

A shard file never changes and its name is never reused, so a copy cannot become stale. A reader keeps a copy open and
locked only while it reads, and a locked copy is not evicted. So a deleted copy never goes on taking space.

A copy's access time says when it was last wanted. Its modification time tells it from other copies of the same file.
"""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import cast

import numpy as np

from latentmill.cache.file_locks import locked
from latentmill.core.errors import DamageError, JobError, MachineError
from latentmill.core.hashing import hash_bytes
from latentmill.core.machine import cache_folder
from latentmill.filesystems import connect
from latentmill.store.folder import Folder
from latentmill.store.records import Slice
from latentmill.store.shards import decode, read_slice
from latentmill.store.version import unless_removed

SHARE_OF_FREE_SPACE = 0.8  # the default limit
CHUNK_BYTES = 16 * 2**20  # how much of a file is in memory while it is copied
_DOWNLOAD_LOCKS = 64  # shared among the files, so that lock files do not pile up
_HEADROOM = 0.01  # eviction frees this share of the limit on top, so that not every download has to scan the folder
_USAGE_BYTES = 20  # the most that the file `usage` takes
_COPY, _PARTIAL = ".shard", ".partial"


class OpenCopy:
    """A copy that cannot be evicted for now. Slicing it reads those bytes."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self.stamp = descriptor, os.fstat(descriptor).st_mtime_ns

    def __getitem__(self, part: slice) -> memoryview:
        data, done = np.empty(part.stop - part.start, np.uint8).data, 0
        while done < len(data) and (more := os.preadv(self._descriptor, [data[done:]], part.start + done)):
            done += more
        return data[:done]

    def touch(self) -> None:
        with suppress(PermissionError):  # it belongs to another user
            os.utime(self._descriptor, ns=(time.time_ns(), self.stamp))


class DiskCache:
    def __init__(self, folder: str | os.PathLike[str] | None = None, size: int | str | None = None) -> None:
        self.folder = cache_folder("shards") if folder is None else Path(folder).expanduser().absolute()
        with self._explained():
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._folder_lock():
                self._record_usage(used := sum(status.st_size for _, status in self._files()))
            usable = shutil.disk_usage(self.folder).free + used
        self.has_default_limit = size is None
        self.limit = int(SHARE_OF_FREE_SPACE * usable) if size is None else _as_bytes(size)
        self._room = self.limit - _USAGE_BYTES

    def path(self, folder: Folder, file: str) -> Path:
        return self.folder / (hash_bytes(folder.locate(file).encode()) + _COPY)

    @contextmanager
    def holding(self, path: Path, folder: Folder, file: str, size: int | None = None) -> Iterator[OpenCopy]:
        """Open the file's copy at `path`, and download it if needed. Knowing its `size` saves a request.

        Hold one copy at a time: two processes that each held one and waited for room could wait for ever.
        """
        with self._explained(), ExitStack() as stack:
            while (descriptor := stack.enter_context(locked(path, shared=True))) is None:
                stack.close()
                self._download(path, folder, file, size)
            (copy := OpenCopy(descriptor)).touch()
            yield copy

    def touch(self, path: Path) -> bool:
        """Mark a copy as just used, and return whether it exists."""
        with self._explained(), locked(path, shared=True) as descriptor:
            if descriptor is not None:
                OpenCopy(descriptor).touch()
            return descriptor is not None

    def discard(self, path: Path) -> None:
        with self._explained():
            _delete(path, wait=True)

    def check_room(self, size: int) -> None:
        if size > self._room:
            raise JobError(f"`cache_size` is {self.limit:,} bytes, and one shard file has {size:,}. Raise it.")

    def _download(self, path: Path, folder: Folder, file: str, size: int | None) -> None:
        """Copy a file in chunks. There is no fsync: readers verify checksums, and fetch a damaged copy again."""
        partial = self.folder / f"{int(path.stem, 16) % _DOWNLOAD_LOCKS}{_PARTIAL}"
        with locked(partial.with_suffix(".lock"), create=True):
            if path.exists():  # another process downloaded it while this one waited
                return
            self.check_room(size := size or _size_of(folder, file))
            partial.unlink(missing_ok=True)
            try:
                while not self._reserve(partial, size):
                    time.sleep(0.01)  # all other files are being downloaded or read, and can soon be evicted
                with locked(partial) as descriptor, open(cast(int, descriptor), "wb", closefd=False) as copy:
                    for start in range(0, size, CHUNK_BYTES):
                        copy.write(folder.read(file, start, min(CHUNK_BYTES, size - start)))
                        copy.flush()  # or a forked process would hold bytes that are not yet written
                os.utime(partial, ns=(now := time.time_ns(), now))
                with self._folder_lock():
                    partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def _reserve(self, partial: Path, size: int) -> bool:
        """Create `partial` at its full size if there is room, so that other processes count it."""
        with self._folder_lock():
            used = self._recorded_usage()
            if used + size > self._room:
                used = self._evict(size)
            if has_room := used + size <= self._room:
                self._record_usage(used + size)
                with locked(partial, create=True):
                    os.truncate(partial, size)
            return has_room

    def _evict(self, size: int) -> int:
        """Delete the least recently used copies to make room for `size` bytes. Return the bytes still in use."""
        files = sorted(self._files(), key=lambda file: file[1].st_atime_ns)
        used = sum(status.st_size for _, status in files)
        target = (1 - _HEADROOM) * self._room - size if used + size > self._room else used
        for path, status in files:
            if used <= target:
                break
            if _delete(Path(path)) if path.endswith(_COPY) else _delete_if_abandoned(Path(path)):
                used -= status.st_size
        return used

    def _recorded_usage(self) -> int:
        """Return an upper bound on the bytes in use. It saves listing 100,000 files for every download."""
        with suppress(FileNotFoundError, ValueError):
            return int((self.folder / "usage").read_bytes())
        return self.limit

    def _record_usage(self, used: int) -> None:
        (path := self.folder / "usage").unlink(missing_ok=True)  # it may belong to another user
        path.write_bytes(b"%d" % used)

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                if entry.name.endswith((_COPY, _PARTIAL)):
                    yield entry.path, entry.stat()

    def _folder_lock(self) -> AbstractContextManager[int | None]:
        return locked(self.folder / "room.lock", create=True)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MachineError(
                f"Cannot use {self.folder} as the disk cache: {error.strerror}. Lower `cache_size`, or set `cache_dir`."
            ) from error


def _size_of(folder: Folder, file: str) -> int:
    uri = folder.locate(file)
    if (info := connect(uri).stat(uri)) is None:
        raise folder.damage(file, "is missing")
    return info.size


def _delete(copy: Path, wait: bool = False) -> bool:
    """Delete a copy unless it is being read."""
    with locked(copy, wait=wait) as descriptor:
        if descriptor is not None:
            copy.unlink(missing_ok=True)
        return descriptor is not None


def _delete_if_abandoned(partial: Path) -> bool:
    """A process that has died in a download has released its lock."""
    with locked(partial.with_suffix(".lock"), wait=False, create=True) as descriptor:
        if descriptor is not None:
            partial.unlink(missing_ok=True)
        return descriptor is not None


def _as_bytes(size: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d+)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not (match and float(match[1])):
        raise JobError(f'`cache_size` cannot be {size!r}. Give bytes, or text such as "200GB".')
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def read_stored(folder: Folder, version: int, disk_cache: DiskCache | None, stored: Slice) -> np.ndarray:
    """Read one slice of a version, through the disk cache if there is one."""
    with unless_removed(folder, version):
        if disk_cache:
            path = disk_cache.path(folder, stored.file)
            with suppress(DamageError), disk_cache.holding(path, folder, stored.file) as copy:
                return decode(folder, stored, bytes(copy[stored.offset : stored.offset + stored.size]))
            disk_cache.discard(path)
        return read_slice(folder, stored)
