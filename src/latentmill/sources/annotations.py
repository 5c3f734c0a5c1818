"""Apply `source.annotations` and `source.task`, which work alike for every format.

Each row travels in its episode's EpisodeRef, so only the machine that lists the source needs the tables.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import SourceError
from latentmill.core.messages import count, natural_key, some
from latentmill.core.metadata import storable
from latentmill.core.uris import FileInfo
from latentmill.sources import patterns
from latentmill.sources.filetypes.episode_tables import check_ids, read_rows


class Annotations:
    """The cells of all tables that are not empty. Where two have the same cell, the later table wins."""

    def __init__(self, files: Sequence[FileInfo], spec: SourceSpec) -> None:
        self._ids: dict[str, list[str]] = {}  # by table
        self._cells: dict[str, dict[str, Any]] = {}  # by episode
        self._no_shift: dict[str, None] = {}
        for file in files:
            self._add(file, spec)

    def of(self, episode: str) -> str:
        """An episode's cells, as JSON."""
        cells = self._no_shift | self._cells.get(episode, {})
        return json.dumps(cells, sort_keys=True) if cells else ""

    def warnings(self, ids: set[str], is_included: Callable[[str], bool]) -> list[str]:
        """For the rows that match none of the `ids`, which are those of the episodes that the job includes."""
        return [
            f"{uri} has {count(len(unknown), 'id')} that the source lacks: {some(unknown)}. Correct or remove "
            f"those rows. The source's ids are: {some(sorted(ids, key=natural_key), 3)}."
            for uri, own in self._ids.items()
            if (unknown := [name for name in own if name not in ids and is_included(name)])
        ]

    def _add(self, file: FileInfo, spec: SourceSpec) -> None:
        rows = read_rows(file)
        columns = dict.fromkeys(name for row in rows for name in row.values)
        if rows and "id" not in columns:
            raise SourceError(f"{file.uri} has no column `id`, only {some(columns)}. Name the episodes' column `id`.")
        check_ids(rows, [row.id for row in rows], file, "Merge them.")
        self._ids[file.uri] = [str(row.id) for row in rows]
        for row in rows:
            cells = {key: own for key, own in row.values.items() if key != "id" and not _is_empty(own)}
            self._cells.setdefault(str(row.id), {}).update(cells)
        # A null says that the column exists, so that an episode with no shift differs from a misspelt name.
        self._no_shift |= {name: None for name in columns if name == spec.shift_actions}


def annotated(episode: Episode, ref: EpisodeRef, pattern: str | None) -> Episode:
    """An annotation's task replaces the episode's. It also replaces a `pattern`, unless that has a place for it."""
    if not (ref.annotations or pattern):
        return episode
    cells = json.loads(ref.annotations or "{}")
    has_own_task = "task" in cells
    task = str(cells.pop("task")) if has_own_task else episode.task
    metadata = cells | dict(episode.metadata) | {key: value for key, value in cells.items() if value is not None}
    if pattern and (not has_own_task or "task" in patterns.names_in(pattern)):
        values = {"id": ref.id} | storable(metadata)[0] | ({"task": task} if task else {})
        task = patterns.fill(pattern, values, "source.task") or None
    return replace(episode, task=task, metadata=metadata)


def _is_empty(value: Any) -> bool:
    return value is None or value == "" or value != value  # the last is NaN
