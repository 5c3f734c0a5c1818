"""Find a version's episodes by their content, without loading the rest of its episode table."""

import threading
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentmill.store.records import EpisodeRecord
from latentmill.store.table import open_parquet, system_allocator, to_records
from latentmill.store.version import Version

_PREFIX = 8  # characters of a content hash that are indexed


class ContentIndex:
    """Holds the compressed table, and 16 bytes for each record. Several threads may use it."""

    @system_allocator()
    def __init__(self, version: Version) -> None:
        self._fields, self._file = version.manifest.fields, open_parquet(version.folder, version.manifest.table)
        metadata = self._file.metadata
        self._starts = np.cumsum([0, *(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))])
        batches = self._file.iter_batches(columns=["content"], use_threads=False)
        prefixes = np.concatenate([_prefixes(batch["content"]) for batch in batches])
        self._positions = np.argsort(prefixes)
        self._prefixes = prefixes[self._positions]
        self._lock = threading.Lock()
        self._row_group = lru_cache(2)(lambda number: self._file.read_row_group(number, use_threads=False))

    def find(self, content: str, preferred: str) -> Iterator[list[EpisodeRecord]]:
        """The records of each source episode that has this content, starting with the `preferred` episode."""
        (prefix,) = _prefixes(pa.array([content]))
        first, end = (np.searchsorted(self._prefixes, prefix, side) for side in ("left", "right"))
        if first == end:
            return
        found = self._rows(np.sort(self._positions[first:end]))
        found = found.filter(pc.equal(found["content"], content))
        for episode in sorted(found["episode"].unique().to_pylist(), key=lambda name: name != preferred):
            yield to_records(found.filter(pc.equal(found["episode"], episode)), self._fields)

    def _rows(self, positions: np.ndarray) -> pa.Table:
        groups = np.searchsorted(self._starts, positions, "right") - 1
        with self._lock:
            parts = [
                self._row_group(n).take(positions[groups == n] - self._starts[n]) for n in np.unique(groups).tolist()
            ]
        return pa.concat_tables(parts)


def _prefixes(contents: pa.Array) -> np.ndarray:
    prefixes = pc.binary_slice(contents.cast(pa.binary()), 0, _PREFIX).cast(pa.binary(_PREFIX))
    return np.frombuffer(prefixes.buffers()[1], np.uint64, len(prefixes))
