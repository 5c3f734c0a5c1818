"""Episode records in Arrow, at a stage when a field may still differ in shape or dtype from one to another."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from latentmill.core.batches import in_batches
from latentmill.core.messages import natural_key
from latentmill.store.queries import starts_episode, taken
from latentmill.store.records import EpisodeRecord, Field
from latentmill.store.table import PYTHON_RECORDS, each_row, release_unused, to_record, to_table

Layout = tuple[tuple[str, Field], ...]  # a record's fields, in its order

_LAYOUT = "layout"  # a further column, with the number of each record's


class RecordTable:
    """In natural order. It changes in place, so that a large table is never in memory twice."""

    def __init__(self) -> None:
        self._numbers: dict[Layout, int] = {}
        self.table = self._to_table([])

    def __len__(self) -> int:
        return len(self.table)

    def add(self, records: Iterable[EpisodeRecord]) -> None:
        """The records of one episode must come together."""
        parts = map(self._to_table, in_batches(records, PYTHON_RECORDS))
        self.table = pa.concat_tables([self.table, *parts], promote_options="default")
        keys = [natural_key(name) for chunk in self.table["episode"].chunks for name in chunk.to_pylist()]
        order = np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)
        del keys
        self._take(order)

    def keep(self, is_kept: np.ndarray) -> None:
        if not is_kept.all():
            self._take(np.flatnonzero(is_kept))

    def records(self, is_wanted: np.ndarray | None = None) -> Iterator[EpisodeRecord]:
        layouts = list(map(dict, self._numbers))
        parts = [self.table] if is_wanted is None else taken(self.table, np.flatnonzero(is_wanted))
        return (to_record(cells, layouts[cells[_LAYOUT]]) for part in parts for cells in each_row(part))

    def by_layout(self) -> Iterator[tuple[Layout, pa.Array]]:
        """The episodes that have each layout, which is that of their first record."""
        layouts = list(self._numbers)
        episodes = self.table.select(["episode", _LAYOUT]).filter(starts_episode(self.table))
        groups = episodes.group_by(_LAYOUT, use_threads=False).aggregate([("episode", "list")])
        found = zip(groups[_LAYOUT].to_pylist(), groups["episode_list"], strict=True)
        in_order = sorted(found, key=lambda group: natural_key(group[1][0].as_py()))
        return ((layouts[number], names.values) for number, names in in_order)

    def _to_table(self, records: list[EpisodeRecord]) -> pa.Table:
        layouts = (tuple((name, stored.field) for name, stored in record.slices.items()) for record in records)
        numbers = pa.array([self._numbers.setdefault(layout, len(self._numbers)) for layout in layouts], pa.int32())
        fields = {name: field for layout in self._numbers for name, field in layout}
        return to_table(records, fields).append_column(_LAYOUT, numbers)

    def _take(self, positions: np.ndarray) -> None:
        names, columns = self.table.column_names, self.table.columns
        del self.table
        for index in range(len(columns)):
            columns[index] = columns[index].take(positions)
            release_unused()
        self.table = pa.table(columns, names=names)
