"""The numbered log that orders every change to a dataset."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from latentmill.core.errors import DamageError, Error, MachineError
from latentmill.storage.base import CONCURRENT_REQUESTS
from latentmill.store.folder import Folder, encode_record, unique_name
from latentmill.store.records import Entry

T = TypeVar("T")


class LostRaceError(Error):
    """Another writer added the entry first."""


def numbers(folder: Folder) -> list[int]:
    matches = (re.fullmatch(r"log/(\d{10})\.json", path) for path in folder.list("log"))
    return sorted(int(match[1]) for match in matches if match)


def read(folder: Folder, number: int) -> Entry:
    """Read one entry. Entry 0 is the empty state before the first."""
    entry = folder.read_record(_path(number), Entry) if number else Entry()
    if entry.number != number:
        raise folder.damage(_path(number), f"holds entry {entry.number}")
    return entry


def head(folder: Folder) -> Entry:
    return read(folder, max(numbers(folder), default=0))


def read_all(folder: Folder) -> list[Entry]:
    return _read_many(folder, numbers(folder))


def at_head(folder: Folder, attempt: Callable[[Entry], T]) -> T:
    """Call `attempt` with the newest entry. If it fails and another writer has added an entry, call it again."""
    while True:
        base = head(folder)
        try:
            return attempt(base)
        except (LostRaceError, DamageError):
            if not has_moved(folder, base):
                raise


def has_moved(folder: Folder, base: Entry) -> bool:
    """Whether the log has grown past `base`. If it has, gc may have deleted a file that seemed to be missing."""
    return max(numbers(folder), default=0) > base.number


def append(folder: Folder, base: Entry, **changes: Any) -> Entry:
    """Write the entry after `base`. Raise LostRaceError if another writer did first, since `base` is then outdated."""
    fresh = {"number": base.number + 1, "commit": unique_name(), "time": datetime.now(UTC), "note": "", "condemned": []}
    entry = base.model_copy(update=fresh | changes)
    try:
        created = folder.create(_path(entry.number), encode_record(entry))
    except MachineError as error:
        # The write may have succeeded with only its reply lost.
        try:
            created = read(folder, entry.number).commit == entry.commit
        except (DamageError, MachineError):
            raise error from None
    if not created:
        raise LostRaceError(f"Another writer changed {folder.uri} first. Run again.")
    return entry


def condemned(folder: Folder, entry: Entry) -> set[str]:
    """Return every file that a gc up to `entry` marked for deletion. None of them may be used again."""
    return {path for collection in _read_many(folder, entry.collections) for path in collection.condemned}


def _read_many(folder: Folder, wanted: list[int]) -> list[Entry]:
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        return list(pool.map(partial(read, folder), wanted))


def _path(number: int) -> str:
    return f"log/{number:010d}.json"
