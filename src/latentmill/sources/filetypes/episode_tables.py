"""Read a table with a row for each episode, such as a manifest or annotations."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from latentmill.core.errors import JobError, SourceError
from latentmill.core.spreadsheet import from_cell
from latentmill.core.uris import FileInfo
from latentmill.filesystems import storage_of
from latentmill.sources.filetypes import csv_files, tables
from latentmill.sources.read_errors import failing_the_source

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".txt")
_TEXT_COLUMNS = ("id", "task")
# With a leading zero or more digits than a float holds, it is a name: 007 must not become 7.
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,14})")
_DECIMAL = re.compile(r"[-+]?((0|[1-9][0-9]*)?\.[0-9]+(e[-+]?[0-9]+)?|[0-9]e[-+][0-9]+|nan|inf)", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    number: int  # from 1, without the header
    written: dict[str, Any]  # a CSV file's cells are text here, so that a path gets `1.50` as it is written
    values: dict[str, Any]  # JSON values. An empty cell is None

    @property
    def id(self) -> str | None:
        value = self.written.get("id")
        if isinstance(value, float) and value.is_integer():  # pandas makes floats of a column with an empty cell
            value = int(value)
        return None if value in (None, "") else str(value)


def find_table(uri: str, key: str) -> FileInfo:
    """`key` is the job's key that names it."""
    if not uri.lower().endswith(SUFFIXES):
        raise JobError(f"`{key}` cannot be {uri}. Save the table as CSV, JSON, JSON lines or Parquet.")
    if (file := storage_of(uri).stat(uri)) is None:
        raise JobError(f"There is no file {uri}. Check `{key}`.")
    return file


def read_rows(file: FileInfo) -> list[Row]:
    """The rows that hold anything."""
    with failing_the_source():
        if file.uri.lower().endswith((".csv", ".tsv")):
            rows = _csv_rows(file)
        else:
            rows = [Row(number, record, record) for number, record in enumerate(_records(file), 1)]
    return [row for row in rows if any(value is not None for value in row.values.values())]


def check_ids(rows: Sequence[Row], ids: Sequence[str | None], file: FileInfo, advice: str) -> None:
    """Refuse a row with no id, and an id that is repeated. `advice` says how to mend the latter."""
    first: dict[str, Row] = {}
    for row, name in zip(rows, ids, strict=True):
        if not name:
            raise SourceError(f"{file.uri}: row {row.number} has no `id`. Fill it in, or remove the row.")
        if (other := first.setdefault(name, row)) is not row:
            raise SourceError(f"{file.uri}: rows {other.number} and {row.number} both have the id `{name}`. {advice}")


def _records(file: FileInfo) -> list[dict[str, Any]]:
    if file.uri.lower().endswith(".txt"):
        return [{"id": line.strip() or None} for line in tables.read_text(file).splitlines()]
    if file.uri.lower().endswith(".parquet"):
        table = tables.read_parquet(file)
        if binary := [own.name for own in table.schema if tables.is_binary(own.type)]:
            raise SourceError(f"{file.uri}: `{binary[0]}` holds bytes. Save the table with paths in their place.")
        return list(json.loads(json.dumps(table.to_pylist(), default=str)))  # dates and decimals become text
    records = _json_records(tables.read_json(file, object_pairs_hook=partial(_without_repeats, file)))
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise SourceError(f"{file.uri} is no table of episodes. Save a list with an object for each episode.")
    return records


def _without_repeats(file: FileInfo, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An object's keys may be ids, and `json` would keep only the last of two that are the same."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise SourceError(f"{file.uri} has the key `{key}` twice in one object. Remove one.")
        found[key] = value
    return found


def _json_records(document: Any) -> Any:
    """An object holds the list of episodes beside single values, or else has each episode or its actions by id."""
    if not isinstance(document, dict):
        return document
    lists = [value for value in document.values() if isinstance(value, list)]
    if len(lists) == 1 and all(isinstance(item, dict) for item in lists[0]):
        return lists[0]
    rows = {name: {"actions": own} if isinstance(own, list) else own for name, own in document.items()}
    return [{"id": name, **row} if isinstance(row, dict) else row for name, row in rows.items()]


def _csv_rows(file: FileInfo) -> list[Row]:
    table = csv_files.read_cells(file)
    # A column with no name is the index that pandas writes.
    cells = {name: table[name].to_pylist() for name in table.column_names if name}
    cells = {name.lower() if name.lower() in {*_TEXT_COLUMNS} - {*cells} else name: cells[name] for name in cells}
    parsers = {name: from_cell if name in _TEXT_COLUMNS else _parser(own, name, file) for name, own in cells.items()}
    return [
        Row(
            index + 1,
            {name: from_cell(own[index]) for name, own in cells.items()},
            {name: parsers[name](own[index]) if own[index].strip() else None for name, own in cells.items()},
        )
        for index in range(len(table))
    ]


def _parser(column: list[str], name: str, file: FileInfo) -> Callable[[str], Any]:
    """A column's cells are numbers or booleans only if all of them are."""
    cells = {cell.strip() for cell in column} - {""}
    if all(cell.lower() in ("true", "false") for cell in cells):
        return lambda cell: cell.strip().lower() == "true"
    if not all(_INTEGER.fullmatch(cell) or _DECIMAL.fullmatch(cell.replace(",", ".")) for cell in cells):
        return from_cell
    commas = sorted(cell for cell in cells if "," in cell)
    if commas and (all(map(csv_files.MAYBE_THOUSANDS.fullmatch, commas)) or any("." in cell for cell in cells)):
        raise SourceError(
            f"{file.uri}: the comma of {commas[0]} in `{name}` could mark decimals or thousands. "
            "Save the numbers with a decimal point and no thousands separator."
        )
    return _number


def _number(cell: str) -> float | None:
    if _INTEGER.fullmatch(cell.strip()):
        return int(cell)
    return value if math.isfinite(value := float(cell.replace(",", "."))) else None
