"""Pack the table of all episodes for the page, whose script searches, sorts and draws it."""

import base64
import gzip
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from latentmill.report.audited_episodes import AuditedEpisode

MAX_TASK_CHARACTERS = 200
MAX_METADATA_COLUMNS, MAX_METADATA_VALUES = 6, 100  # a column such as `success` or `scene` has few values


def packed_table(episodes: Sequence[AuditedEpisode]) -> str:
    """Return a list of columns, as JSON in gzip in base64. A column without any value is left out."""
    sizes = Counter(each.group for each in episodes)
    columns: list[tuple[str, list[Any]]] = [
        ("episode", [each.id for each in episodes]),
        ("outlier", [each.outlier for each in episodes]),
        ("why", [each.why for each in episodes]),
        ("idle %", [_idle_percent(each) for each in episodes]),
        ("shift", [each.shift for each in episodes]),
        ("group", [each.group if sizes[each.group] > 1 else None for each in episodes]),
        ("frames", [each.frames for each in episodes]),
        *islice(_metadata_columns(episodes), MAX_METADATA_COLUMNS),
        ("task", [each.task and each.task[:MAX_TASK_CHARACTERS] for each in episodes]),
    ]
    shown = [{"name": name, "values": values} for name, values in columns if values.count(None) < len(values)]
    return base64.b64encode(gzip.compress(json.dumps(shown, separators=(",", ":")).encode(), 6, mtime=0)).decode()


def as_text(value: Any) -> str:
    """A metadata value, as a table or a job would write it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _idle_percent(episode: AuditedEpisode) -> float | None:
    if episode.active is None or not episode.frames:
        return None
    return round(100 * (1 - sum(end - first for first, end in episode.active) / episode.frames), 1)


def _metadata_columns(episodes: Sequence[AuditedEpisode]) -> Iterator[tuple[str, list[Any]]]:
    for key in dict.fromkeys(key for each in episodes for key in each.metadata):
        values = [each.metadata.get(key) for each in episodes]
        if not any(isinstance(value, list | dict) for value in values) and 1 < len(set(values)) <= MAX_METADATA_VALUES:
            yield key, values
