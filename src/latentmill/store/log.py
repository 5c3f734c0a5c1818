"""The numbered log that orders every change to a dataset.

Each entry holds the whole state, so only the newest are kept. Older ones move to the history, without their state.
"""

import re
from collections.abc import Callable, Iterable, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

from latentmill.core import RELEASE
from latentmill.core.errors import DamageError, Error, JobError, MachineError
from latentmill.core.messages import some
from latentmill.filesystems.base import CONCURRENT_REQUESTS
from latentmill.store import history
from latentmill.store.folder import Folder, encode_record, unique_name
from latentmill.store.records import FEATURES, Entry, PastEntry

T = TypeVar("T")

KEPT_ENTRIES = history.SEGMENT_ENTRIES  # no fewer, so that an entry's segment is complete when the entry leaves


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
    while True:
        number = _newest(folder)
        try:
            return read(folder, number)
        except DamageError:
            if _newest(folder) <= number:  # otherwise it may have moved to the history since the listing
                raise


def read_all(folder: Folder, newest: Entry) -> list[PastEntry]:
    """Every entry up to `newest`, oldest first. Call it through `at_head`, since entries move while it reads."""
    listed = numbers(folder)  # first, so that an entry that is no longer listed is in the history that is read next
    found = history.read_all(folder)
    recent = _read_many(folder, [number for number in listed if number not in found])
    found |= {entry.number: PastEntry.of(entry) for entry in recent}
    return [found[number] for number in sorted(found) if number <= newest.number]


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
    return _newest(folder) > base.number


def check_features(folder: Folder, entry: Entry) -> None:
    """Call it before any work that ends in a write or a deletion. Reading needs no such check."""
    if unknown := sorted(set(entry.features) - FEATURES.keys()):
        raise JobError(
            f"{folder.uri} uses {some(unknown)}, which latentmill {RELEASE} does not know and could damage. "
            "Upgrade latentmill to change this dataset. It can still be read."
        )


def append(folder: Folder, base: Entry, **changes: Any) -> Entry:
    """Write the entry after `base`. Raise LostRaceError if another writer did first, since `base` is then outdated."""
    check_features(folder, base)
    fresh = {"number": base.number + 1, "commit": unique_name(), "time": datetime.now(UTC), "note": "", "condemned": []}
    entry = base.model_copy(update=fresh | changes)
    # Create-if-absent also succeeds for a number that has moved to the history. The first check keeps a slow writer
    # from trying, and the last catches one that paused between the two.
    if has_moved(folder, base) or not _create(folder, entry) or _was_taken(folder, entry):
        raise LostRaceError(f"Another writer changed {folder.uri} first. Run again.")
    with suppress(MachineError):  # such as no right to delete. The change has happened, and the next writer trims
        _trim(folder, entry)
    return entry


def condemned(folder: Folder, entry: Entry) -> set[str]:
    """Return the files that a gc marked for deletion, and that may still exist. None of them may be used again."""
    return {path for collection in _read_many(folder, entry.collections) for path in collection.condemned}


def unfinished_collections(folder: Folder, entry: Entry, existing: Set[str]) -> dict[int, set[str]]:
    """For each gc entry that names files that still exist, those files."""
    left = {
        gc.number: {path for path in gc.condemned if path in existing} for gc in _read_many(folder, entry.collections)
    }
    return {number: paths for number, paths in left.items() if paths}


def _create(folder: Folder, entry: Entry) -> bool:
    try:
        return folder.create(_path(entry.number), encode_record(entry))
    except MachineError as error:
        # The write may have succeeded with only its reply lost.
        try:
            return read(folder, entry.number).commit == entry.commit
        except (DamageError, MachineError):
            raise error from None


def _was_taken(folder: Folder, entry: Entry) -> bool:
    return has_moved(folder, entry) and history.has_another(folder, entry)


def _trim(folder: Folder, newest: Entry) -> None:
    """Delete old entries, each only once the history has it. A gc entry stays while its files may exist."""
    if newest.number <= KEPT_ENTRIES:
        return
    old = {number for number in numbers(folder) if number <= newest.number - KEPT_ENTRIES} - set(newest.collections)
    for segment, leaving in groupby(sorted(old), history.segment_of):
        with suppress(DamageError):  # another writer is trimming too, or an entry is damaged and its segment stays
            if not history.has(folder, segment):
                history.write(folder, segment, _read_many(folder, segment))
            folder.delete(set(map(_path, leaving)))


def _newest(folder: Folder) -> int:
    return max(numbers(folder), default=0)


def _read_many(folder: Folder, wanted: Iterable[int]) -> list[Entry]:
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        return list(pool.map(partial(read, folder), wanted))


def _path(number: int) -> str:
    return f"log/{number:010d}.json"
