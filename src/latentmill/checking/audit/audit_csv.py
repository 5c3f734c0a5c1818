"""An audit as a CSV file that is valid as `source.annotations`, and as a summary."""

import csv
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from latentmill.checking.alignment.check import named_shifts
from latentmill.checking.audit.audit import AUDIT_COLUMNS, Audit
from latentmill.core.errors import JobError
from latentmill.core.messages import count, some
from latentmill.core.spreadsheet import as_text_cell
from latentmill.sources.filetypes.csv_files import read_cells
from latentmill.sources.filetypes.episode_tables import find_table

_HEADER = ("id", *AUDIT_COLUMNS)
_SHOWN = 5


def check_target(path: Path) -> None:
    """An earlier audit may be replaced, but not a table that holds a person's labels."""
    if path.suffix.lower() != ".csv":
        raise JobError(f"--out cannot be {path}. Give a name that ends in .csv.")
    if not (path.is_file() and path.stat().st_size):
        return
    if others := [name for name in read_cells(find_table(str(path), "--out")).column_names if name not in _HEADER]:
        raise JobError(
            f"{path} has columns that the audit would delete: {some(others)}. Choose another --out. "
            "`source.annotations` takes a list of tables."
        )


def write_csv(audit: Audit, file: IO[str]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(_HEADER)
    for row in (row for batch in audit.table.to_batches(4096) for row in batch.to_pylist()):
        # An empty cell would mean that nothing is known.
        active = " ".join(f"{first}:{end}" for first, end in row["active"]) or "0:0"
        # What the job has mended counts too. Otherwise the next run with this file would move those actions back.
        shift = row["moved"] + (row["shift"] or 0) if row["moved"] else row["shift"]
        texts = map(as_text_cell, (row["id"], active, row["group"]))
        writer.writerow([*texts, row["outlier"], as_text_cell(row["why"] or ""), shift])


def findings(audit: Audit) -> dict[str, Any]:
    """The figures of the summary, as JSON values."""
    column = {name: audit.table[name].to_pylist() for name in audit.table.column_names}
    ids, sizes = column["id"], Counter(column["group"])
    idle = [
        frames - sum(end - first for first, end in ranges)
        for frames, ranges in zip(column["frames"], column["active"], strict=True)
    ]
    groups: dict[str, list[str]] = {}
    for episode, group in zip(ids, column["group"], strict=True):
        if sizes[group] > 1:
            groups.setdefault(group, []).append(episode)
    scored = sorted(zip(column["outlier"], ids, column["why"], strict=True), key=lambda each: -each[0])
    return {
        "episodes": len(ids),
        "frames": sum(column["frames"]),
        "idle_frames": sum(idle),
        "episodes_with_idle_frames": sum(map(bool, idle)),
        "groups": groups,
        "outliers": [{"id": episode, "outlier": score, "why": why} for score, episode, why in scored if why],
        "shifted": {episode: rows for episode, rows in zip(ids, column["shift"], strict=True) if rows},
        "shift_unknown": column["shift"].count(None),
        "already_moved": sum(map(bool, column["moved"])),
        "checked": audit.checked,
        "unchecked": audit.unchecked,
    }


def summary(found: dict[str, Any], tables: list[str]) -> Iterator[str]:
    """`tables` are the job's annotations with the audit's file, as a job names them."""
    for name, result in RESULTS.items():
        if name in found["unchecked"]:
            yield f"{name}: NOT CHECKED: {found['unchecked'][name]}."
        else:
            first, *more = result(found)
            yield f"{name}: {first}"
            yield from (f"  {line}" for line in (*more, f"Checked: {found['checked'][name]}."))
    yield from ("", "Next, set this under `source` in the job, and run the job again. No frame is encoded.")
    yield f"  annotations: [{', '.join(tables)}]" if len(tables) > 1 else f"  annotations: {tables[0]}"
    if found["shifted"] or found["already_moved"]:
        yield "  shift_actions: shift"
    if found["outliers"]:
        yield "Look at the odd episodes, and list those that are faulty under `source.exclude`."
    yield "Then train on the active frames, with each group on one side of the split:"
    yield '  latentmill.Windows(cache, length=4, ranges="active", split="train", split_by="group")'


def _idle(found: dict[str, Any]) -> Iterator[str]:
    idle, episodes = found["idle_frames"], count(found["episodes_with_idle_frames"], "episode")
    share = f"{idle:,} of {count(found['frames'], 'frame')} ({idle / found['frames']:.1%})"
    yield f"{share} are marked as idle, in {episodes}." if idle else "No frame is idle."


def _groups(found: dict[str, Any]) -> Iterator[str]:
    groups = list(found["groups"].values())
    copies = count(sum(map(len, groups)), "episode")
    yield f"{copies} are near-duplicates, in {count(len(groups), 'group')}." if groups else "No near-duplicates."
    yield from map(some, groups[:_SHOWN])


def _outliers(found: dict[str, Any]) -> Iterator[str]:
    odd = found["outliers"]
    yield f"{count(len(odd), 'episode')} with a score of 1 or more." if odd else "No episode stands out."
    yield from (f"{each['id']} ({each['outlier']:g}): {each['why']}." for each in odd[:_SHOWN])


def _shifts(found: dict[str, Any]) -> Iterator[str]:
    shifted, unknown = found["shifted"], found["shift_unknown"]
    aligned = found["episodes"] - unknown - len(shifted)
    yield f"{len(shifted):,} shifted, {aligned:,} aligned, and {unknown:,} for which it cannot be told."
    if shifted:
        yield f"{named_shifts(shifted)}."
    if moved := found["already_moved"]:
        yield f"The job already moves the actions of {count(moved, 'episode')}. The file's `shift` includes that."


# For each column, what `findings` says of it: a sentence, and then any details.
RESULTS = {"active": _idle, "group": _groups, "outlier": _outliers, "shift": _shifts}
