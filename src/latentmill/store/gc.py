"""Garbage collection. It logs the files that it will delete before deleting them, so that no publish can use them."""

import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from latentmill.core.errors import DamageError, NotFoundError
from latentmill.core.messages import count
from latentmill.store import log, receipts
from latentmill.store.folder import Folder
from latentmill.store.records import Entry
from latentmill.store.table import shard_files
from latentmill.store.version import Version

_PARTS = ("versions", "tables", "shards", "receipts")
_PLAN_SECONDS = 7 * 86400  # how long a plan is kept; only a run that is still going needs one


@dataclass(frozen=True)
class Collected:
    kept: list[int]
    removed: list[int]
    files: int
    bytes: int


def collect(folder: Folder, keep: int, keep_days: float, dry_run: bool = False) -> Collected:
    """Delete all but the newest `keep` versions, tagged ones, and what was current or written in `keep_days` days."""
    cutoff = time.time() - keep_days * 86400 if keep_days else float("inf")

    def attempt(head: Entry) -> Collected:
        log.check_features(folder, head)
        files = {path: info for part in _PARTS for path, info in folder.list(part).items()}
        if not files and not head.number:
            raise NotFoundError(f"There is no dataset at {folder.uri}. Check the URI.")
        kept = _kept_versions(folder, head, keep, cutoff)
        live = {path for number in kept for path in _files_of(folder, head, number)}
        interrupted = log.unfinished_collections(folder, head, files.keys())
        unfinished = {path for paths in interrupted.values() for path in paths}
        # The age limit only saves a running job from redoing work. Safety comes from the log entry, which makes that
        # job plan again before it publishes.
        unused = {path for path, info in files.items() if path not in live and info.modified < cutoff} - unfinished
        removed = sorted(head.versions.keys() - kept)
        size = sum(files[path].size for path in unused | unfinished)
        if not dry_run:
            if unused or removed:
                log.append(
                    folder,
                    head,
                    kind="gc",
                    note=f"removed {count(len(removed), 'version')} and {count(len(unused), 'file')}",
                    versions={number: head.versions[number] for number in kept},
                    condemned=sorted(unused),
                    # A finished gc is dropped: a publisher checks that its files exist after it reads the log.
                    collections=[*interrupted, head.number + 1],
                )
            folder.delete(unused | unfinished)
            folder.delete_partial_files(cutoff)
            abandoned = min(cutoff, time.time() - _PLAN_SECONDS)
            folder.delete({path for path, info in folder.list("plans").items() if info.modified < abandoned})
        return Collected(kept, removed, len(unused | unfinished), size)

    return log.at_head(folder, attempt)


def _kept_versions(folder: Folder, head: Entry, keep: int, cutoff: float) -> list[int]:
    numbers = sorted(head.versions)
    kept = {*numbers[-max(keep, 1) :], *head.tags.values()}
    # A version counts as recent until its successor is old, since training could open it up to then.
    for number, successor in pairwise(numbers):
        with suppress(DamageError):
            if number not in kept and Version.at(folder, head, successor).manifest.created.timestamp() >= cutoff:
                kept.add(number)
    return sorted(kept)


def _files_of(folder: Folder, head: Entry, number: int) -> set[str]:
    try:
        version = Version.at(folder, head, number)
        files = shard_files(version.table) | {stored.file for stored in version.embeddings.values()}
    except DamageError as error:
        raise DamageError(f"gc cannot tell which files v{number} needs, and so deleted nothing. {error}") from None
    metadata = {head.versions[number], version.manifest.table.path, version.manifest.stamps.path}
    metadata |= {file.path for file in (version.manifest.summaries, version.manifest.lots) if file}
    metadata.update(text.table.path for text in version.manifest.texts.values())
    return metadata | files | set(map(receipts.receipt_of, files))
