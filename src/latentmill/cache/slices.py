"""Read one slice of a version, through the disk cache if there is one."""

from contextlib import suppress

import numpy as np

from latentmill.cache.disk_cache import DiskCache
from latentmill.core.errors import DamageError
from latentmill.filesystems.disk import Disk
from latentmill.store.folder import Folder
from latentmill.store.records import Slice
from latentmill.store.shards import decode, read_slice
from latentmill.store.version import unless_removed


def read_stored(folder: Folder, version: int, disk_cache: DiskCache | None, stored: Slice) -> np.ndarray:
    with unless_removed(folder, version):
        if disk_cache:
            with suppress(DamageError), disk_cache.holding(folder, stored.file) as path:
                return decode(folder, stored, Disk().read(path, stored.offset, stored.size))
            disk_cache.discard(folder, stored.file)
        return read_slice(folder, stored)
