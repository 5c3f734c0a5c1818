"""A version's statistics, over exactly the rows that it publishes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from latentmill.core.alignment import Alignment
from latentmill.core.overlap import repeated_rows
from latentmill.core.statistics import Moments, Quantiles
from latentmill.store import receipts
from latentmill.store.folder import Folder
from latentmill.store.records import EpisodeRecord, Slice, Statistics
from latentmill.store.shards import read_slices
from latentmill.store.version import Version

T = TypeVar("T")
Named = tuple[str, Slice]
Rows = tuple[str, Slice, int]  # with the number of its first rows that are left out
Item = TypeVar("Item", Named, Rows)


def compute_statistics(
    folder: Folder, records: Sequence[EpisodeRecord], alignment: Alignment, last: Version | None
) -> dict[str, Statistics]:
    latents = _latent_moments(folder, records, last)
    columns: dict[str, Moments] = {}
    quantiles: dict[str, Quantiles] = defaultdict(Quantiles)
    # Quantiles cannot be merged, so the columns, which are small, are read again.
    for name, values in _read(folder, _column_rows(records, alignment)):
        _add(columns, name, Moments.of(values))
        quantiles[name].add(values)
    statistics = {name: Statistics.of(moments) for name, moments in latents.items()}
    return statistics | {name: Statistics.of(moments, quantiles[name].result()) for name, moments in columns.items()}


def _column_rows(records: Sequence[EpisodeRecord], alignment: Alignment) -> Iterator[Rows]:
    """Each source row once, even if overlapping clips or augmented views hold it several times."""
    columns, parts = [], []
    for record in records:
        for name, stored in record.slices.items():
            if stored.field.role != "latent" and stored.field.has_statistics:
                rate = {"rows": alignment.rows_per_frame, "frames": 1, None: 0}[stored.follows]
                columns.append((name, stored))
                parts.append(((record.episode, name), record.first_frame * rate + stored.first_row, stored.rows))
    for (name, stored), (_, start, _), repeated in zip(columns, parts, repeated_rows(parts), strict=True):
        # When actions arrive at their frame, none led to the episode's first frame. A row 0 only fills that place.
        is_filler = alignment.direction == "arriving" and stored.field.role in ("actions", "rewards") and start == 0
        yield name, stored, max(repeated, int(is_filler))


def _latent_moments(folder: Folder, records: Sequence[EpisodeRecord], last: Version | None) -> dict[str, Moments]:
    """From the last version if it only grows, from a receipt if all of its latents are used, or else from the files."""
    totals: dict[str, Moments] = {}
    live = Counter(item for record in records for item in record.latents())
    before = Counter(item for record in last.records for item in record.latents()) if last else None
    if last and before and before <= live:
        live -= before
        totals = {name: last.manifest.statistics[name].moments() for name, _ in last.records[0].latents()}
    by_receipt = _grouped(live.elements(), lambda stored: receipts.receipt_of(stored.file))
    to_read = []
    for paths in _batches(list(by_receipt), 64):
        found = receipts.read_all(folder, paths)
        for path in paths:
            outcomes = [outcome for outcome in found[path].outcomes if outcome.encoded_frames] if path in found else []
            written = Counter(item for outcome in outcomes for record in outcome.rows for item in record.latents())
            if written == Counter(by_receipt[path]):
                for name, statistics in found[path].statistics.items():
                    _add(totals, name, statistics.moments())
            else:
                to_read += by_receipt[path]
    for name, values in _read(folder, ((name, stored, 0) for name, stored in to_read)):
        _add(totals, name, Moments.of(values))
    return totals


def _read(folder: Folder, slices: Iterable[Rows]) -> Iterator[tuple[str, np.ndarray]]:
    """Each field's rows in each file, a few files at a time."""

    def read(in_file: list[Rows]) -> dict[str, np.ndarray]:
        arrays = defaultdict(list)
        for (name, _, skipped), values in zip(in_file, read_slices(folder, [item[1] for item in in_file]), strict=True):
            arrays[name].append(values[skipped:])
        return {name: np.concatenate(parts) for name, parts in arrays.items()}

    with ThreadPoolExecutor(4) as pool:
        for files in _batches(list(_grouped(slices, lambda stored: stored.file).values()), 4):
            for arrays in pool.map(read, files):
                yield from arrays.items()


def _grouped(slices: Iterable[Item], key: Callable[[Slice], str]) -> dict[str, list[Item]]:
    groups = defaultdict(list)
    for item in slices:
        groups[key(item[1])].append(item)
    return groups


def _batches(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _add(totals: dict[str, Moments], name: str, moments: Moments) -> None:
    totals[name] = totals[name] + moments if name in totals else moments
