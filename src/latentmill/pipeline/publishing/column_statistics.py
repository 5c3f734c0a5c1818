"""The statistics of a version's columns, in bounded memory.

A sketch can gain values and cannot lose them. So the episode table is cut into blocks, each with its own summaries,
and a publish summarises only the new episodes and the blocks that lost one. Blocks and the order of adding follow the
table, and not the shard files, so the result does not depend on which worker encoded what.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentmill.core.alignment import Alignment
from latentmill.core.batches import in_batches
from latentmill.core.errors import DamageError
from latentmill.filesystems.base import CONCURRENT_REQUESTS
from latentmill.pipeline.summaries import Rows, Summariser, column_rows, is_summarised, method_for, summarise
from latentmill.store import receipts
from latentmill.store.folder import Folder, encode_record, unique_name
from latentmill.store.queries import records_at, starts_episode
from latentmill.store.records import ColumnSummary, Field, FileRef, Statistics, Summaries, SummaryBlock
from latentmill.store.shards import read_in_order, read_slice
from latentmill.store.splicing import ADDED, Spliced
from latentmill.store.table import slices_of
from latentmill.store.version import Version

BLOCK_RECORDS = 2048  # in a new block, which is split when it has doubled
MOST_NEW_BLOCKS = 64  # a larger table gets larger blocks, since every publish merges and stores them all


class ColumnStatistics(NamedTuple):
    statistics: dict[str, Statistics]
    estimated: list[str]  # the columns whose quantiles are not exact
    file: FileRef  # of the summaries


def column_statistics(
    folder: Folder,
    spliced: Spliced,
    fields: Mapping[str, Field],
    alignment: Alignment,
    last: Version | None,
) -> ColumnStatistics:
    """Update the last version's summaries, and store them."""
    columns = _Columns(folder, spliced.table, fields, alignment)
    last_blocks = _stored_blocks(last) if last and last.manifest.alignment == alignment else []
    blocks = list(columns.next_blocks(last_blocks, spliced.origins))
    totals = columns.summarisers()
    for block in blocks:
        for name, summary in block.columns.items():
            totals[name].merge(summary)
    return ColumnStatistics(
        {name: total.statistics() for name, total in totals.items()},
        [name for name, method in columns.methods.items() if method == "t-digest"],
        folder.write(f"tables/{unique_name()}.summaries.json", encode_record(Summaries(blocks=blocks))),
    )


def _stored_blocks(version: Version) -> list[SummaryBlock]:
    """The version's summaries. If it has none, or their file is gone, the columns are read again."""
    with suppress(DamageError):
        if file := version.manifest.summaries:
            return version.folder.read_record(file.path, Summaries).blocks
    return []


@dataclass
class _Columns:
    folder: Folder
    table: pa.Table
    fields: Mapping[str, Field]
    alignment: Alignment

    def __post_init__(self) -> None:
        self._episode_starts = np.append(np.flatnonzero(starts_episode(self.table)), len(self.table))
        self.methods = {
            name: method_for(field.dtype, pc.sum(slices_of(self.table, name)["rows"]).as_py() * math.prod(field.shape))
            for name, field in self.fields.items()
            if is_summarised(field)
        }

    def summarisers(self) -> dict[str, Summariser]:
        return {name: Summariser(method, self.fields[name].dtype) for name, method in self.methods.items()}

    def next_blocks(self, last: list[SummaryBlock], origins: np.ndarray) -> Iterator[SummaryBlock]:
        size = max(BLOCK_RECORDS, len(origins) // MOST_NEW_BLOCKS)
        last = last or [SummaryBlock(records=0, columns={})]
        # An added record joins the block of the last kept record before it.
        last_ends = np.cumsum([block.records for block in last[:-1]])
        ends = [*np.searchsorted(np.maximum.accumulate(origins), last_ends).tolist(), len(origins)]
        for block, start, end in zip(last, [0, *ends], ends, strict=False):
            added = start + np.flatnonzero(origins[start:end] == ADDED)
            is_whole = end - start - len(added) == block.records
            has_methods = all(self.methods.get(name) == own.method for name, own in block.columns.items())
            if block.records and is_whole and has_methods and end - start <= 2 * size:
                yield self._grown(block, added) if len(added) else block
            else:
                yield from (self._grown(None, part) for part in self._cut(np.arange(start, end), size))

    def _cut(self, positions: np.ndarray, size: int) -> list[np.ndarray]:
        """Cut the positions into parts of about `size` records, between episodes."""
        starts = self._episode_starts[np.searchsorted(self._episode_starts, positions[size::size])]
        return [part for part in np.split(positions, np.searchsorted(positions, starts)) if len(part)]

    def _grown(self, block: SummaryBlock | None, positions: np.ndarray) -> SummaryBlock:
        totals, names = self.summarisers(), set(block.columns if block else ())
        for name, summary in block.columns.items() if block else ():
            totals[name].merge(summary)
        for part in self._cut(positions, BLOCK_RECORDS):
            rows = list(column_rows(records_at(self.table, self.fields, part), self.alignment))
            names.update(own.name for own in rows)
            self._add(totals, rows)
        summaries = {name: total.summary() for name, total in totals.items() if name in names}
        return SummaryBlock(records=len(positions) + (block.records if block else 0), columns=summaries)

    def _add(self, totals: dict[str, Summariser], rows: Sequence[Rows]) -> None:
        """Small slices are read. A large one is merged, as its worker summarised it if its receipt is still there."""
        large = [own for own in rows if own.is_large and self.methods[own.name] != "values"]
        small = [own for own in rows if not own.is_large or self.methods[own.name] == "values"]
        for batch in read_in_order(self.folder, small):
            by_name = defaultdict(list)
            for own, values in batch:
                by_name[own.name].append(values[own.skipped :])
            for name, arrays in by_name.items():
                totals[name].add(np.concatenate(arrays))
        by_receipt = groupby(large, lambda own: receipts.receipt_of(own.stored.file))
        for runs in in_batches(((path, list(own)) for path, own in by_receipt), CONCURRENT_REQUESTS):
            known = {path: receipt.summaries for path, receipt in receipts.read_each(self.folder, dict(runs))}
            for path, in_file in runs:
                for own in in_file:
                    totals[own.name].merge(known.get(path, {}).get(own.key) or self._summarise(own))

    def _summarise(self, rows: Rows) -> ColumnSummary:
        return summarise(read_slice(self.folder, rows.stored)[rows.skipped :])
