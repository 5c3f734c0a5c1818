"""Garbage collection. It logs what it condemns before it deletes, so no publisher can still pick those files up."""

import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from latentmill.core.errors import DamageError, NotFoundError
from latentmill.core.text import count
from latentmill.store import log, receipts
from latentmill.store.folder import Folder
from latentmill.store.records import Entry
from latentmill.store.table import shard_files
from latentmill.store.version import Version

_PARTS = ("versions", "tables", "shards", "receipts")
_PLAN_SECONDS = 7 * 86400  # no version needs a plan, but a run that is still going does


@dataclass(frozen=True)
class Collected:
    kept: list[int]
    removed: list[int]
    files: int
    bytes: int


def collect(folder: Folder, keep: int, keep_days: float, dry_run: bool = False) -> Collected:
    """Spare the newest `keep` versions, the tagged ones, and whatever was current or written in the last days."""
    cutoff = time.time() - keep_days * 86400 if keep_days else float("inf")

    def attempt(head: Entry) -> Collected:
        files = {path: info for part in _PARTS for path, info in folder.list(part).items()}
        if not files and not head.number:
            raise NotFoundError(f"There is no dataset at {folder.uri}. Check the URI.")
        kept = _kept_versions(folder, head, keep, cutoff)
        live = {path for number in kept for path in _files_of(folder, head, number)}
        unfinished = log.condemned(folder, head) & files.keys()
        # Age only saves a running job's work. What keeps it safe is the entry, which makes its publisher plan again.
        doomed = {path for path, info in files.items() if path not in live and info.modified < cutoff} - unfinished
        removed = sorted(head.versions.keys() - kept)
        size = sum(files[path].size for path in doomed | unfinished)
        if not dry_run:
            if doomed or removed:
                log.append(
                    folder,
                    head,
                    kind="gc",
                    note=f"removed {count(len(removed), 'version')} and {count(len(doomed), 'file')}",
                    versions={number: head.versions[number] for number in kept},
                    condemned=sorted(doomed),
                    collections=[*head.collections, head.number + 1],
                )
            folder.delete(doomed | unfinished)
            folder.delete_partial_files(cutoff)
            abandoned = min(cutoff, time.time() - _PLAN_SECONDS)
            folder.delete({path for path, info in folder.list("plans").items() if info.modified < abandoned})
        return Collected(kept, removed, len(doomed | unfinished), size)

    return log.at_head(folder, attempt)


def _kept_versions(folder: Folder, head: Entry, keep: int, cutoff: float) -> list[int]:
    numbers = sorted(head.versions)
    kept = {*numbers[-max(keep, 1) :], *head.tags.values()}
    # Training may have opened a version at any time until the next one came.
    for number, successor in pairwise(numbers):
        with suppress(DamageError):
            if number not in kept and Version.at(folder, head, successor).manifest.created.timestamp() >= cutoff:
                kept.add(number)
    return sorted(kept)


def _files_of(folder: Folder, head: Entry, number: int) -> set[str]:
    try:
        version = Version.at(folder, head, number)
        shards = shard_files(version.table)
    except DamageError as error:
        raise DamageError(f"gc cannot tell which files v{number} needs, and so deleted nothing. {error}") from None
    records = {head.versions[number], version.manifest.table.path, version.manifest.stamps.path}
    return records | shards | set(map(receipts.receipt_of, shards))
