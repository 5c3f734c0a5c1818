"""Local copies of shards, within a size limit, for any number of processes. A shard's name is never used again."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from latentmill.core.errors import JobError, MachineError
from latentmill.core.hashing import hash_bytes
from latentmill.core.machine import cache_folder
from latentmill.store.folder import Folder

SHARE_OF_FREE_SPACE = 0.8  # the limit, where none is given
_LOCKS = 64  # shards share them, so that lock files do not pile up
_SUFFIX = ".shard"


class DiskCache:
    def __init__(self, folder: str | os.PathLike[str] | None = None, size: int | str | None = None) -> None:
        self.folder = cache_folder("shards") if folder is None else Path(folder).expanduser().absolute()
        with self._explained():
            self.folder.mkdir(parents=True, exist_ok=True)
            usable = shutil.disk_usage(self.folder).free + sum(status.st_size for _, status in self._copies())
        self.limit = int(SHARE_OF_FREE_SPACE * usable) if size is None else _as_bytes(size)

    def path(self, folder: Folder, file: str) -> Path:
        return self.folder / (hash_bytes(folder.locate(file).encode()) + _SUFFIX)

    @contextmanager
    def holding(self, folder: Folder, file: str) -> Iterator[str]:
        """The copy's path. Nobody removes it meanwhile, and a file that is open or mapped outlives its name."""
        path, data = self.path(folder, file), None
        with self._explained(), FileLock(self.folder / f"{int(path.stem, 16) % _LOCKS}.lock"):
            while True:
                with FileLock(self.folder / "room.lock"):
                    if data is not None:
                        self._make_room(len(data))
                        # Not synced: checksums guard every use, and a copy that a power cut spoilt is fetched again.
                        (partial := self.folder / "partial").write_bytes(data)
                        partial.replace(path)
                    if path.exists():
                        self.touch(path)
                        yield str(path)
                        return
                data = folder.read(file)

    def touch(self, path: Path) -> bool:
        """Mark a copy as just used, and say whether it is still there."""
        with suppress(FileNotFoundError):
            with suppress(PermissionError):  # another user's
                os.utime(path, ns=(now := time.time_ns(), now))
            return True
        return False

    def discard(self, folder: Folder, file: str) -> None:
        with self._explained(), FileLock(self.folder / "room.lock"):
            self.path(folder, file).unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        if size > self.limit:
            raise JobError(f"`cache_size` is {self.limit:,} bytes, and one shard has {size:,}. Raise it.")
        copies = sorted(self._copies(), key=lambda copy: copy[1].st_mtime_ns)
        excess = size + sum(status.st_size for _, status in copies) - self.limit
        for path, status in copies:
            if excess <= 0:
                return
            os.unlink(path)
            excess -= status.st_size

    def _copies(self) -> Iterator[tuple[str, os.stat_result]]:
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                if entry.name.endswith(_SUFFIX):
                    yield entry.path, entry.stat()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MachineError(
                f"Cannot use {self.folder} as the cache: {error.strerror}. Lower `cache_size`, or set `cache_dir`."
            ) from error


def _as_bytes(size: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d+)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not (match and float(match[1])):
        raise JobError(f'`cache_size` cannot be {size!r}. Give bytes, or text such as "200GB".')
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
