"""The statistics of a version's latents, over exactly the steps that it publishes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentmill.core.errors import DamageError
from latentmill.core.statistics import Moments
from latentmill.pipeline.publishing.contents import Contents
from latentmill.store import receipts
from latentmill.store.folder import Folder
from latentmill.store.queries import records_at
from latentmill.store.records import EpisodeRecord, Receipt, Slice, Statistics
from latentmill.store.shards import read_in_order
from latentmill.store.table import slices_of
from latentmill.store.version import Version

_RECEIPTS_AT_ONCE = 64
_RECORDS_AT_ONCE = 4096


class _Latents(NamedTuple):
    name: str
    stored: Slice


def latent_statistics(
    folder: Folder, table: pa.Table, old: Contents, new: Contents, last: Version | None, known: Mapping[str, Receipt]
) -> dict[str, Statistics]:
    """Update the last version's statistics, or else add up all receipts. `known` has the receipts already read."""
    names = [name for name, field in new.fields.items() if field.role == "latent"]
    before, after = _latents_of(old.records), _latents_of(new.records)
    totals = None
    # Only untouched episodes show that the recipe is the same, and that no removed slice is known to be damaged.
    if last and (new.untouched.episodes or before <= after):
        totals = _remaining(folder, {name: last.manifest.statistics[name].moments() for name in names}, before - after)
    if totals is None:
        totals = {}
        for positions in _by_file(table, names[0]):
            _add(totals, folder, _latents_of(records_at(table, new.fields, positions)), known)
    else:
        _add(totals, folder, after - before, known)
    return {name: Statistics.of(totals[name]) for name in names}


def _latents_of(records: Iterable[EpisodeRecord]) -> Counter[_Latents]:
    return Counter(_Latents(*item) for record in records for item in record.latents())


def _remaining(folder: Folder, totals: dict[str, Moments], removed: Counter[_Latents]) -> dict[str, Moments] | None:
    """The totals without the removed latents, if they can be told from those alone."""
    parts: dict[str, Moments] = {}
    try:
        _add(parts, folder, removed, {})
    except DamageError:  # forcing a run is a way to replace damaged latents
        return None
    for name, part in parts.items():
        if (rest := totals[name].without(part)) is None:
            return None
        totals[name] = rest
    return totals


def _by_file(table: pa.Table, name: str) -> Iterator[np.ndarray]:
    """The positions of all records, in groups that keep those of one shard file together."""
    column = slices_of(table, name)["file"]
    files = pc.index_in(column, column.unique()).to_numpy()
    order = np.argsort(files, kind="stable")
    files = files[order]
    cuts = np.searchsorted(files, files[_RECORDS_AT_ONCE::_RECORDS_AT_ONCE])
    return (np.sort(group) for group in np.split(order, cuts))


def _add(totals: dict[str, Moments], folder: Folder, latents: Counter[_Latents], known: Mapping[str, Receipt]) -> None:
    """Add the latents' moments: from a receipt if all of its latents are used, or else from the shard files."""
    by_receipt: dict[str, Counter[_Latents]] = defaultdict(Counter)
    for item, times in latents.items():
        by_receipt[receipts.receipt_of(item.stored.file)][item] = times
    paths, to_read = list(by_receipt), list[_Latents]()
    for start in range(0, len(paths), _RECEIPTS_AT_ONCE):
        batch = paths[start : start + _RECEIPTS_AT_ONCE]
        found = receipts.read_all(folder, (path for path in batch if path not in known))
        for path in batch:
            receipt = known.get(path) or found.get(path)
            if receipt and _written_for(receipt, path) == by_receipt[path]:
                for name, statistics in receipt.statistics.items():
                    _add_moments(totals, name, statistics.moments())
            else:
                to_read += by_receipt[path].elements()
    for read in read_in_order(folder, to_read):
        for item, values in read:
            _add_moments(totals, item.name, Moments.of(values))


def _written_for(receipt: Receipt, path: str) -> Counter[_Latents]:
    """Its records may also have parts that were kept, which lie in the files of other receipts."""
    latents = _latents_of(record for outcome in receipt.outcomes for record in outcome.rows)
    return Counter({item: n for item, n in latents.items() if receipts.receipt_of(item.stored.file) == path})


def _add_moments(totals: dict[str, Moments], name: str, moments: Moments) -> None:
    totals[name] = totals[name] + moments if name in totals else moments
