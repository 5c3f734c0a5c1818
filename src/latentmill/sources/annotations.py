"""Apply `source.annotations` and `source.task`, which work alike for every format.

Each row travels in its episode's EpisodeRef, so only the machine that lists the source needs the table.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Episode, EpisodeRef
from latentmill.core.errors import SourceError
from latentmill.core.messages import count, some
from latentmill.core.metadata import storable
from latentmill.core.uris import FileInfo
from latentmill.sources import patterns
from latentmill.sources.filetypes.episode_tables import check_ids, read_rows


def with_annotations(
    refs: Sequence[EpisodeRef], file: FileInfo, spec: SourceSpec
) -> tuple[list[EpisodeRef], list[str]]:
    """Give each episode the cells of its row that are not empty. Also return a warning for rows that match none."""
    rows = read_rows(file)
    columns = dict.fromkeys(name for row in rows for name in row.values)
    if rows and "id" not in columns:
        raise SourceError(f"{file.uri} has no column `id`, only {some(columns)}. Name the episodes' column `id`.")
    check_ids(rows, [row.id for row in rows], file, "Merge them.")
    by_id = {str(row.id): row.values for row in rows}
    # A null says that the column exists, so that an episode with no shift differs from a misspelt name.
    no_shift = {spec.shift_actions: None} if spec.shift_actions in columns else {}

    def cells_of(name: str) -> str:
        cells = {key: value for key, value in by_id.pop(name, {}).items() if key != "id" and not _is_empty(value)}
        return json.dumps(no_shift | cells, sort_keys=True) if cells or no_shift else ""

    refs = [replace(ref, annotations=cells_of(ref.id)) for ref in refs]
    if not by_id:
        return refs, []
    return refs, [
        f"{file.uri} has {count(len(by_id), 'id')} that the source lacks: {some(by_id)}. Correct or remove those rows. "
        f"The source's ids are: {some((ref.id for ref in refs), 3)}."
    ]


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
