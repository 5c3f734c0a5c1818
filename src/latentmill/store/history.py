"""The history: what is kept of old log entries, in files that each cover a fixed range of entry numbers."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from latentmill.filesystems.base import CONCURRENT_REQUESTS
from latentmill.store.folder import Folder, encode_record
from latentmill.store.records import Entry, HistorySegment, PastEntry

SEGMENT_ENTRIES = 32  # part of the stored format: every writer must agree on which file has an entry


def segment_of(number: int) -> range:
    first = number - (number - 1) % SEGMENT_ENTRIES
    return range(first, first + SEGMENT_ENTRIES)


def has(folder: Folder, segment: range) -> bool:
    return folder.has(_path(segment))


def write(folder: Folder, segment: range, entries: Iterable[Entry]) -> None:
    """If two writers try, the first wins. It read its entries before any of them could be deleted."""
    folder.create(_path(segment), encode_record(HistorySegment(entries=list(map(PastEntry.of, entries)))))


def has_another(folder: Folder, entry: Entry) -> bool:
    """Whether the history gives this entry's number to another entry."""
    segment = segment_of(entry.number)
    return has(folder, segment) and entry.commit not in {past.commit for past in _read(folder, _path(segment))}


def read_all(folder: Folder) -> dict[int, PastEntry]:
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        segments = pool.map(lambda path: _read(folder, path), folder.list("history"))
        return {entry.number: entry for segment in segments for entry in segment}


def _read(folder: Folder, path: str) -> list[PastEntry]:
    return folder.read_record(path, HistorySegment).entries


def _path(segment: range) -> str:
    return f"history/{segment.start:010d}.json"
