"""A version's statistics, over exactly the rows that it publishes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from latentmill.core.statistics import Moments, Quantiles
from latentmill.store import receipts
from latentmill.store.folder import Folder
from latentmill.store.records import EpisodeRecord, Slice, Statistics
from latentmill.store.shards import read_slices
from latentmill.store.version import Version

T = TypeVar("T")
Named = tuple[str, Slice]


def compute_statistics(folder: Folder, rows: Sequence[EpisodeRecord], last: Version | None) -> dict[str, Statistics]:
    latents = _latent_moments(folder, rows, last)
    columns: dict[str, Moments] = {}
    quantiles: dict[str, Quantiles] = defaultdict(Quantiles)
    # Quantiles cannot be merged, so the columns, which are small, are read again.
    slices = (item for row in rows for item in row.slices.items() if item[1].field.role != "latent")
    for name, values in _read(folder, _by_file(item for item in slices if item[1].field.has_statistics).values()):
        _add(columns, name, Moments.of(values))
        quantiles[name].add(values)
    statistics = {name: Statistics.of(moments) for name, moments in latents.items()}
    return statistics | {name: Statistics.of(moments, quantiles[name].result()) for name, moments in columns.items()}


def _latent_moments(folder: Folder, rows: Sequence[EpisodeRecord], last: Version | None) -> dict[str, Moments]:
    """From the last version if it only grows, from a shard's receipt if all of it is live, or else from its rows."""
    totals: dict[str, Moments] = {}
    live = Counter(item for row in rows for item in row.latents())
    before = Counter(item for row in last.rows for item in row.latents()) if last else None
    if last and before and before <= live:
        live -= before
        totals = {name: last.manifest.statistics[name].moments() for name, _ in last.rows[0].latents()}
    files = _by_file(live.elements())
    partial = []
    for batch in _batches(list(files), 64):
        found = receipts.read_all(folder, map(receipts.receipt_of, batch))
        for file in batch:
            receipt = found.get(receipts.receipt_of(file))
            outcomes = [outcome for outcome in receipt.outcomes if outcome.encoded_frames] if receipt else []
            written = Counter(item for outcome in outcomes for row in outcome.rows for item in row.latents())
            if receipt and written == Counter(files[file]):
                for name, statistics in receipt.statistics.items():
                    _add(totals, name, statistics.moments())
            else:
                partial.append(files[file])
    for name, values in _read(folder, partial):
        _add(totals, name, Moments.of(values))
    return totals


def _read(folder: Folder, files: Iterable[list[Named]]) -> Iterator[tuple[str, np.ndarray]]:
    """Each field's rows in each file, a few files at a time."""

    def read(slices: list[Named]) -> dict[str, np.ndarray]:
        arrays = defaultdict(list)
        for (name, _), values in zip(slices, read_slices(folder, [stored for _, stored in slices]), strict=True):
            arrays[name].append(values)
        return {name: np.concatenate(parts) for name, parts in arrays.items()}

    with ThreadPoolExecutor(4) as pool:
        for batch in _batches(list(files), 4):
            for arrays in pool.map(read, batch):
                yield from arrays.items()


def _by_file(slices: Iterable[Named]) -> dict[str, list[Named]]:
    files = defaultdict(list)
    for name, stored in slices:
        files[stored.file].append((name, stored))
    return files


def _batches(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _add(totals: dict[str, Moments], name: str, moments: Moments) -> None:
    totals[name] = totals[name] + moments if name in totals else moments
