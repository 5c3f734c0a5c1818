"""What the report knows of every source episode, with the audit's columns where they are cheap to get."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, Field, ValidationError

from latentmill.checking.audit.audit import AUDIT_COLUMNS, SCHEMA, Audit, audit, moved_rows
from latentmill.core.messages import count
from latentmill.store.queries import starts_episode
from latentmill.store.table import metadata_of, slices_of
from latentmill.store.version import Version

# Up to this size the report runs the audit itself, which reads every episode.
MAX_AUDITED_RECORDS, MAX_AUDITED_GIB = 5000, 1
_HOW_TO_AUDIT = "Write audit.csv with `latentmill audit`, add it to `source.annotations`, and run the job again."


@dataclass(frozen=True, slots=True)
class AuditedEpisode:
    id: str
    task: str | None
    metadata: dict[str, Any]  # without the audit's columns
    frames: int | None  # of the source, up to the last one that is stored
    # As in the audit's table. They are None if it has no row for this episode.
    active: list[list[int]] | None = None
    group: str | None = None
    outlier: float | None = None
    why: str | None = None
    shift: int | None = None


@dataclass(frozen=True)
class EpisodeList:
    episodes: list[AuditedEpisode]  # in the version's order
    audit: Audit  # its table may lack some episodes, or all
    origin: str  # where the audit's columns are from, or how to get them


class _AuditCells(BaseModel, coerce_numbers_to_str=True, allow_inf_nan=False):
    """A row of audit.csv, as annotations leave it in the metadata. A lab's own columns may have the same names."""

    active: str = Field(pattern=r"^[0-9]{1,18}:[0-9]{1,18}( [0-9]{1,18}:[0-9]{1,18})*$")
    group: str
    outlier: float
    why: str | None = None
    shift: int | None = None


def list_episodes(version: Version) -> EpisodeList:
    is_first = starts_episode(version.table)
    firsts = version.table.select([n for n in ("episode", "task", "metadata") if n in version.table.column_names])
    firsts = firsts.filter(is_first)
    ids, metadata = firsts["episode"].to_pylist(), metadata_of(firsts)
    frames = np.maximum.reduceat(_end_frames(version), np.flatnonzero(is_first)).tolist()
    annotated = {row["id"]: row for each in zip(ids, frames, metadata, strict=True) if (row := _row(version, *each))}
    found, origin = _audit(version, list(annotated.values()), len(ids))
    rows = {row.pop("id"): row for row in found.table.drop_columns("moved").to_pylist()}
    episodes = []
    for name, task, own, length in zip(ids, firsts["task"].to_pylist(), metadata, frames, strict=True):
        others = {key: value for key, value in own.items() if name not in annotated or key not in AUDIT_COLUMNS}
        episodes.append(AuditedEpisode(name, task, others, **rows.get(name, {"frames": length or None})))
    return EpisodeList(episodes, found, origin)


def _audit(version: Version, annotated: list[dict[str, Any]], episodes: int) -> tuple[Audit, str]:
    lacking = episodes - len(annotated)
    if lacking and _is_small(version):
        return audit(version), "The report audited every episode."
    found = Audit(pa.Table.from_pylist(annotated, SCHEMA), {}, {})
    if not annotated:
        limit = f"{MAX_AUDITED_RECORDS:,} episodes or clips, and {MAX_AUDITED_GIB} GiB"
        return found, f"The report runs the audit itself only for up to {limit}. {_HOW_TO_AUDIT}"
    origin = "The audit's results are those that `source.annotations` brought."
    return found, origin + f" They lack {count(lacking, 'episode')}. {_HOW_TO_AUDIT}" * bool(lacking)


def _is_small(version: Version) -> bool:
    size = sum(pc.sum(slices_of(version.table, name)["size"]).as_py() or 0 for name in version.manifest.fields)
    return len(version.table) <= MAX_AUDITED_RECORDS and size <= MAX_AUDITED_GIB * 2**30


def _row(version: Version, name: str, frames: int, metadata: dict[str, Any]) -> dict[str, Any] | None:
    """Return the episode's row of the audit's table, if its metadata has one."""
    with suppress(ValidationError):
        cells, moved = _AuditCells.model_validate(metadata), moved_rows(version.manifest, metadata)
        active = [list(map(int, span.split(":"))) for span in cells.active.split()]
        # The file's shift is that of the source, and the table's is that of the stored actions.
        shift = None if cells.shift is None else cells.shift - moved
        frames = max(frames, active[-1][1], 1)
        return cells.model_dump() | {"id": name, "frames": frames, "active": active, "shift": shift, "moved": moved}
    return None


def _end_frames(version: Version) -> np.ndarray:
    """Return the source frame after each record's last, or 0 if the table cannot tell."""
    table, manifest = version.table, version.manifest
    extents = (table["length"].to_numpy() - 1) * manifest.alignment.frame_stride + 1
    extents *= not manifest.recipe.skips_or_repeats_frames
    for name in manifest.fields:
        slices = slices_of(table, name)
        rows = pc.add(slices["first_row"], slices["rows"]).fill_null(0).to_numpy()
        for follows, rate in (("frames", 1), ("rows", manifest.alignment.rows_per_frame)):
            does_follow = pc.equal(slices["follows"], follows).fill_null(False).to_numpy()
            extents = np.maximum(extents, -(-rows // rate) * does_follow)
    return np.where(extents > 0, table["first_frame"].to_numpy() + extents, 0)
