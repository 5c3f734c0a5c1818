"""A version's statistics, over exactly the rows that it publishes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from latentmill.core.alignment import Alignment
from latentmill.core.statistics import Moments, Quantiles
from latentmill.store import receipts
from latentmill.store.folder import Folder
from latentmill.store.records import EpisodeRecord, Slice, Statistics
from latentmill.store.shards import read_slices
from latentmill.store.version import Version

T = TypeVar("T")
Named = tuple[str, Slice]


def compute_statistics(
    folder: Folder, records: Sequence[EpisodeRecord], alignment: Alignment, last: Version | None
) -> dict[str, Statistics]:
    latents = _latent_moments(folder, records, last)
    columns: dict[str, Moments] = {}
    quantiles: dict[str, Quantiles] = defaultdict(Quantiles)
    # Quantiles cannot be merged, so the columns, which are small, are read again.
    originals = (record for record in records if not record.is_augmented)
    slices = (item for record in originals for item in record.slices.items() if item[1].field.role != "latent")
    fillers = set(_starting_with_filler(records)) if alignment.direction == "arriving" else set()
    for name, values in _read(folder, (item for item in slices if item[1].field.has_statistics), fillers):
        _add(columns, name, Moments.of(values))
        quantiles[name].add(values)
    statistics = {name: Statistics.of(moments) for name, moments in latents.items()}
    return statistics | {name: Statistics.of(moments, quantiles[name].result()) for name, moments in columns.items()}


def _starting_with_filler(records: Sequence[EpisodeRecord]) -> Iterator[Slice]:
    """When actions arrive at their frame, none led to the episode's first frame. A row 0 only fills that place."""
    for record in records:
        for stored in record.slices.values() if record.first_frame == 0 else ():
            if stored.field.role in ("actions", "rewards") and stored.first_row == 0:
                yield stored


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
    for name, values in _read(folder, to_read):
        _add(totals, name, Moments.of(values))
    return totals


def _read(folder: Folder, slices: Iterable[Named], fillers: Collection[Slice] = ()) -> Iterator[tuple[str, np.ndarray]]:
    """Each field's rows in each file, a few files at a time. The first row of each of the `fillers` is left out."""

    def read(in_file: list[Named]) -> dict[str, np.ndarray]:
        arrays = defaultdict(list)
        for (name, stored), values in zip(in_file, read_slices(folder, [item[1] for item in in_file]), strict=True):
            arrays[name].append(values[1:] if fillers and stored in fillers else values)
        return {name: np.concatenate(parts) for name, parts in arrays.items()}

    with ThreadPoolExecutor(4) as pool:
        for files in _batches(list(_grouped(slices, lambda stored: stored.file).values()), 4):
            for arrays in pool.map(read, files):
                yield from arrays.items()


def _grouped(slices: Iterable[Named], key: Callable[[Slice], str]) -> dict[str, list[Named]]:
    groups = defaultdict(list)
    for name, stored in slices:
        groups[key(stored)].append((name, stored))
    return groups


def _batches(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _add(totals: dict[str, Moments], name: str, moments: Moments) -> None:
    totals[name] = totals[name] + moments if name in totals else moments
