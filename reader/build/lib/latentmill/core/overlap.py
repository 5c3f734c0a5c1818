"""Find the source rows that several stored episodes hold: overlapping clips, and augmented views."""

from collections.abc import Sequence
from typing import Any


def repeated_rows(parts: Sequence[tuple[Any, int, int]]) -> list[int]:
    """For each (source, first row, number of rows), count its first rows that another part already covers."""
    repeated, ends = [0] * len(parts), dict[Any, int]()
    for number in sorted(range(len(parts)), key=lambda number: parts[number][1]):
        source, start, rows = parts[number]
        end = ends.get(source, start)
        repeated[number], ends[source] = min(max(end - start, 0), rows), max(end, start + rows)
    return repeated
