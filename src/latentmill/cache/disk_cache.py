"""Local copies of shard files, within a size limit, shared by any number of processes.

A shard file never changes and its name is never reused, so a copy cannot become stale.
"""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from latentmill.core.errors import DamageError, JobError, MachineError
from latentmill.core.hashing import hash_bytes
from latentmill.core.machine import cache_folder
from latentmill.filesystems import connect
from latentmill.filesystems.disk import Disk
from latentmill.store.folder import Folder
from latentmill.store.records import Slice
from latentmill.store.shards import decode, read_slice
from latentmill.store.version import unless_removed

SHARE_OF_FREE_SPACE = 0.8  # the default limit
CHUNK_BYTES = 16 * 2**20  # how much of a file is in memory while it is copied
_DOWNLOAD_LOCKS = 64  # shared among the files, so that lock files do not pile up
_HEADROOM = 0.01  # eviction frees this share of the limit on top, so that not every download has to scan the folder
_COPY, _PARTIAL = ".shard", ".partial"


class DiskCache:
    def __init__(self, folder: str | os.PathLike[str] | None = None, size: int | str | None = None) -> None:
        self.folder = cache_folder("shards") if folder is None else Path(folder).expanduser().absolute()
        with self._explained():
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._folder_lock():
                self._record_usage(used := sum(status.st_size for _, status in self._files()))
            usable = shutil.disk_usage(self.folder).free + used
        self.limit = int(SHARE_OF_FREE_SPACE * usable) if size is None else _as_bytes(size)

    def path(self, folder: Folder, file: str) -> Path:
        return self.folder / (hash_bytes(folder.locate(file).encode()) + _COPY)

    @contextmanager
    def holding(self, folder: Folder, file: str) -> Iterator[str]:
        """Yield the path of the file's copy, downloading it if needed. Nothing is evicted inside the block.

        A copy that is open or memory-mapped stays readable after it is evicted.
        """
        path, lock = self.path(folder, file), self._folder_lock()
        with self._explained():
            with lock:
                if self.touch(path):
                    yield str(path)
                    return
            partial = self.folder / f"{int(path.stem, 16) % _DOWNLOAD_LOCKS}{_PARTIAL}"
            with FileLock(partial.with_suffix(".lock")):
                with lock:
                    if self.touch(path):  # another process downloaded it while this one waited
                        yield str(path)
                        return
                try:
                    self._download(folder, file, partial)
                    with lock:
                        partial.replace(path)
                        self.touch(path)
                        yield str(path)
                finally:
                    partial.unlink(missing_ok=True)

    def touch(self, path: Path) -> bool:
        """Mark a copy as just used, and return whether it exists."""
        with suppress(FileNotFoundError):
            with suppress(PermissionError):  # it belongs to another user
                os.utime(path, ns=(now := time.time_ns(), now))
            return True
        return False

    def discard(self, folder: Folder, file: str) -> None:
        with self._explained(), self._folder_lock():
            self.path(folder, file).unlink(missing_ok=True)

    def _download(self, folder: Folder, file: str, partial: Path) -> None:
        """Copy a file in chunks. There is no fsync: readers verify checksums, and fetch a damaged copy again."""
        uri = folder.locate(file)
        if (info := connect(uri).stat(uri)) is None:
            raise folder.damage(file, "is missing")
        if info.size > self.limit:
            raise JobError(f"`cache_size` is {self.limit:,} bytes, and one shard file has {info.size:,}. Raise it.")
        partial.unlink(missing_ok=True)
        while not self._reserve(partial, info.size):
            time.sleep(0.05)  # other downloads fill the disk cache, and can be evicted once they finish
        with partial.open("r+b") as copy:
            for start in range(0, info.size, CHUNK_BYTES):
                copy.write(folder.read(file, start, min(CHUNK_BYTES, info.size - start)))

    def _reserve(self, partial: Path, size: int) -> bool:
        """Create `partial` at its full size if there is room, so that other processes count it."""
        with self._folder_lock():
            used = self._recorded_usage()
            if used + size > self.limit:
                used = self._evict(size)
            if has_room := used + size <= self.limit:
                self._record_usage(used + size)
                with partial.open("wb") as copy:
                    copy.truncate(size)
            return has_room

    def _evict(self, size: int) -> int:
        """Delete the least recently used copies to make room for `size` bytes. Return the bytes still in use."""
        files = sorted(self._files(), key=lambda file: file[1].st_mtime_ns)
        used = sum(status.st_size for _, status in files)
        target = (1 - _HEADROOM) * self.limit - size if used + size > self.limit else used
        for path, status in files:
            if used <= target:
                break
            if path.endswith(_COPY) or _is_abandoned(Path(path)):
                Path(path).unlink(missing_ok=True)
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

    def _folder_lock(self) -> FileLock:
        return FileLock(self.folder / "room.lock")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MachineError(
                f"Cannot use {self.folder} as the disk cache: {error.strerror}. Lower `cache_size`, or set `cache_dir`."
            ) from error


def _is_abandoned(partial: Path) -> bool:
    """Whether the process that was downloading into this file has died, and so released its lock."""
    with suppress(Timeout), FileLock(partial.with_suffix(".lock"), timeout=0):
        return True
    return False


def _as_bytes(size: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d+)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not (match and float(match[1])):
        raise JobError(f'`cache_size` cannot be {size!r}. Give bytes, or text such as "200GB".')
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def read_stored(folder: Folder, version: int, disk_cache: DiskCache | None, stored: Slice) -> np.ndarray:
    """Read one slice of a version, through the disk cache if there is one."""
    with unless_removed(folder, version):
        if disk_cache:
            with suppress(DamageError), disk_cache.holding(folder, stored.file) as path:
                return decode(folder, stored, Disk().read(path, stored.offset, stored.size))
            disk_cache.discard(folder, stored.file)
        return read_slice(folder, stored)
