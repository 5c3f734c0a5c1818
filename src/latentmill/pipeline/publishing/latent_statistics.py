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
from latentmill.store.queries import each_record
from latentmill.store.records import EpisodeRecord, Field, Receipt, Slice, Statistics
from latentmill.store.shards import read_in_order
from latentmill.store.table import PYTHON_RECORDS, slices_of
from latentmill.store.version import Version

Totals = dict[str, Moments]  # by field


class _Latents(NamedTuple):
    name: str
    stored: Slice


def latent_statistics(
    folder: Folder, table: pa.Table, contents: Contents, last: Version | None, may_subtract: bool
) -> dict[str, Statistics]:
    """Update the last version's statistics, or else add up all receipts."""
    fields = {name: field for name, field in contents.fields.items() if field.role == "latent"}
    totals = _updated(folder, fields, contents, last, may_subtract) if last else None
    if totals is None:
        totals = _add({}, folder, table, fields, np.arange(len(table)))
    return {name: Statistics.of(totals[name]) for name in fields}


def _updated(
    folder: Folder, fields: Mapping[str, Field], contents: Contents, last: Version, may_subtract: bool
) -> Totals | None:
    """None if the totals cannot be told from the latents that leave and arrive."""
    if fields != {name: field for name, field in last.manifest.fields.items() if field.role == "latent"}:
        return None
    totals = {name: last.manifest.statistics[name].moments() for name in fields}
    added = contents.added.table
    # Latents that only move to another record, as those of a renamed episode do, change nothing.
    before, after = _places(last.table, fields, ~contents.stays), _places(added, fields, np.ones(len(added), bool))
    removed = np.flatnonzero(~contents.stays)[_surplus(before, after)]
    if len(removed) and not (may_subtract and len(removed) < len(last.table)):
        return None
    try:
        parts = _add({}, folder, last.table, fields, removed)
    except DamageError:  # forcing a run is a way to replace damaged latents
        return None
    for name, part in parts.items():
        if (rest := totals[name].without(part)) is None:
            return None
        totals[name] = rest
    return _add(totals, folder, added, fields, _surplus(after, before))


def _places(table: pa.Table, fields: Iterable[str], is_wanted: np.ndarray) -> pa.ChunkedArray:
    """For each wanted record, a text that says where its latents lie."""
    if not is_wanted.any():
        return pa.chunked_array([], pa.string())
    members = (slices_of(table, name)[key].filter(is_wanted) for name in fields for key in ("file", "offset"))
    return pc.binary_join_element_wise(*(member.cast(pa.string()) for member in members), " ")


def _surplus(own: pa.ChunkedArray, others: pa.ChunkedArray) -> np.ndarray:
    """The positions in `own` that are left once each of the `others` has cancelled one equal value."""
    if not (len(own) and len(others)):
        return np.arange(len(own))
    kinds = pc.index_in(own, own).to_numpy()
    cancelled = np.bincount(pc.index_in(others, own).drop_null().to_numpy(), minlength=len(own))
    order = np.argsort(kinds, kind="stable")
    rank = np.arange(len(own)) - np.searchsorted(kinds[order], kinds[order])
    return np.sort(order[rank >= cancelled[kinds[order]]])


def _add(totals: Totals, folder: Folder, table: pa.Table, fields: Mapping[str, Field], positions: np.ndarray) -> Totals:
    """Add these records' moments: from a receipt if all of its latents are used, or else from the shard files."""
    for group in _by_file(table, next(iter(fields)), positions) if len(positions) else ():
        unknown: dict[str, Counter[_Latents]] = defaultdict(Counter)
        for item in _latents_of(each_record(table, fields, group)):
            unknown[receipts.receipt_of(item.stored.file)][item] += 1
        for path, receipt in receipts.read_each(folder, list(unknown)):
            if _written_for(receipt, path) == unknown[path]:
                del unknown[path]
                for name, statistics in receipt.statistics.items():
                    _add_moments(totals, name, statistics.moments())
        for read in read_in_order(folder, [item for own in unknown.values() for item in own.elements()]):
            for item, values in read:
                _add_moments(totals, item.name, Moments.of(values))
    return totals


def _by_file(table: pa.Table, name: str, positions: np.ndarray) -> Iterator[np.ndarray]:
    """The positions, in groups that keep the records of one shard file together."""
    column = slices_of(table, name)["file"]
    files = pc.index_in(column, column.unique()).to_numpy()[positions]
    order = np.argsort(files, kind="stable")
    files = files[order]
    cuts = np.searchsorted(files, files[PYTHON_RECORDS::PYTHON_RECORDS])
    return (np.sort(positions[group]) for group in np.split(order, cuts))


def _latents_of(records: Iterable[EpisodeRecord]) -> Iterator[_Latents]:
    return (_Latents(*item) for record in records for item in record.latents())


def _written_for(receipt: Receipt, path: str) -> Counter[_Latents]:
    """Its records may also have parts that were kept, which lie in the files of other receipts."""
    latents = _latents_of(record for outcome in receipt.outcomes for record in outcome.rows)
    return Counter(item for item in latents if receipts.receipt_of(item.stored.file) == path)


def _add_moments(totals: Totals, name: str, moments: Moments) -> None:
    totals[name] = totals[name] + moments if name in totals else moments
