"""Read a CSV file with Arrow. Its header says what the delimiter is."""

import io
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from latentmill.core.errors import describe
from latentmill.core.messages import some
from latentmill.core.uris import FileInfo
from latentmill.sources.damage import ColumnError, damaged
from latentmill.sources.filetypes.tables import read_text

UNDECODED = "\N{REPLACEMENT CHARACTER}"  # stands for bytes that are not UTF-8
_DELIMITERS = "\t;,|"  # the first of these that the header has outside quotes
_NUMERIC = (pa.int64(), pa.float64())
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|[-+]?inf", re.IGNORECASE)
MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_EMPTY_ROW = re.compile(rf'[{_DELIMITERS}\s"]*')
_ADVICE = "Save it with one header row that names each column once, and a value for each column in every row."


def read_cells(info: FileInfo) -> pa.Table:
    """Read every cell as text, so that the id `007` keeps its zeros. An empty cell is an empty text."""
    lines = _lines(info, errors="strict")
    as_text = dict.fromkeys(_parse(lines, info).column_names, pa.string())
    return _with_header_checked(_parse(lines, info, column_types=as_text), info)


def read_csv(info: FileInfo, named: Collection[str] = (), bare: str | None = None) -> pa.Table:
    """Read each column with the type of its values.

    `named` lists the columns that the job names. Only those may have a number as their name.
    With `bare`, a file of numbers with no header is one column of that name.
    """
    lines = _with_tabs_for_spaces(_lines(info, errors="replace"))
    delimiter = _delimiter(lines[0]) or ","
    first = [cell.strip() for cell in lines[0].split(delimiter)]
    if bare and _is_row_of_numbers(first) and not set(first) & set(named):
        header = delimiter.join(f"column {n}" for n in range(len(first)))
        return _as_one_column(_numbers([header, *lines], info), bare, info)
    table = _numbers(lines, info)
    numeric = [own.name.strip() for own in table.schema if own.name.strip() and own.type in _NUMERIC]
    if numeric and all(_NUMBER.fullmatch(name) and name not in named for name in numeric):
        raise _refusal(info, "has no header", f"its first row holds the numbers {some(numeric, 3)}")
    return _with_header_checked(table, info)


def _is_row_of_numbers(cells: list[str]) -> bool:
    """0, 1, 2 is no such row, since pandas writes that as the header of unnamed columns."""
    return all(map(_NUMBER.fullmatch, cells)) and cells != list(map(str, range(len(cells))))


def _as_one_column(table: pa.Table, name: str, info: FileInfo) -> pa.Table:
    if not all(kind in _NUMERIC for kind in table.schema.types):
        raise _refusal(info, "has no header, and values that are not numbers")
    values = np.column_stack([column.to_numpy() for column in table.columns])
    return pa.table({name: values[:, 0] if table.num_columns == 1 else list(values)})


def _with_tabs_for_spaces(lines: list[str]) -> list[str]:
    """np.savetxt puts spaces between its numbers, and some programs align them with several."""
    rows = [line for line in lines[:10] if not _is_filler(line)]
    if set(lines[0]) & set(_DELIMITERS) or not rows or sum(1 for _ in filter(_NUMBER.fullmatch, rows[-1].split())) < 2:
        return lines
    return [line if _is_filler(line) else "\t".join(line.split()) for line in lines]


def _lines(info: FileInfo, errors: str) -> list[str]:
    """The lines from the header on, without the comments above it, Excel's `sep=` line, and empty rows at the end."""
    text = read_text(info, errors)
    if "\0" in text or text.startswith("version https://git-lfs"):
        raise damaged(info, "it is not a text table")
    lines = re.split(r"\r\n|\r|\n", text)
    while lines and _EMPTY_ROW.fullmatch(lines[-1]):
        lines.pop()
    is_preamble = (line.startswith(("#", "sep=")) or _EMPTY_ROW.fullmatch(line) for line in lines)
    first = next((index for index, skipped in enumerate(is_preamble) if not skipped), len(lines))
    comments, rows = [line for line in lines[:first] if line.startswith("#")], lines[first:]
    if not rows:
        raise _refusal(info, "is empty")
    if comments and any(_NUMBER.fullmatch(cell.strip()) for cell in _cells(rows[0])):
        return [comments[-1].lstrip("# "), *rows]  # np.savetxt writes the header as a comment
    return rows


def _cells(line: str) -> list[str]:
    return re.split(f"[{_DELIMITERS}]", line) if set(line) & set(_DELIMITERS) else line.split()


def _is_filler(line: str) -> bool:
    return not line.strip() or line.startswith("#")


def _delimiter(header: str) -> str:
    """Empty for a file of one column. Quoted names do not count, and nor does a tab that only pads a delimiter."""
    marks = re.sub(r'"[^"]*("|$)|\t+(?=[;,|])|(?<=[;,|])\t+', "", header)
    return next((mark for mark in _DELIMITERS if mark in marks), "")


def _parse(lines: list[str], info: FileInfo, **conversion: Any) -> pa.Table:
    delimiter = _delimiter(lines[0])
    options = pyarrow.csv.ParseOptions(
        delimiter=delimiter or ",",
        newlines_in_values=True,
        # In a file of one column an empty line is a missing value, and skipping it would shift the rows below.
        ignore_empty_lines=bool(delimiter),
        invalid_row_handler=lambda row: "skip" if _is_filler(row.text) else "error",
    )
    text = "\n".join([*lines, ""])
    if delimiter and (f"{delimiter} " in text or f" {delimiter}" in text):
        # Spaces around a cell are layout, unless they are inside its quotes.
        end = re.escape(delimiter) + "\n"
        text = re.sub(rf'(?<![^{end}]) *("(?:[^"]|"")*"|[^{end}]*?) *(?=[{end}])', r"\1", text)
    data = io.BytesIO(text.encode())
    try:
        return pyarrow.csv.read_csv(
            data, pyarrow.csv.ReadOptions(use_threads=False), options, pyarrow.csv.ConvertOptions(**conversion)
        )
    except pa.ArrowInvalid as error:
        detail = f"the first line is `{lines[0][:80]}`, and {describe(error)}"
        raise _refusal(info, "has rows with another number of columns than its header", detail) from None


def _numbers(lines: list[str], info: FileInfo) -> pa.Table:
    """Parse with decimal points, or else with the decimal commas that spreadsheets write in much of Europe."""
    with_points = _parse(lines, info)
    kinds = with_points.schema.types
    if pa.string() not in kinds or (_delimiter(lines[0]) in ("", ",") and pa.float64() in kinds):
        return with_points
    with_commas = _parse(lines, info, decimal_point=",")
    pairs = zip(with_points.columns, with_commas.columns, strict=True)
    converted = (text for text, numbers in pairs if (text.type, numbers.type) == (pa.string(), pa.float64()))
    cells = [cell.strip() for column in converted for cell in column.to_pylist() if "," in (cell or "")]
    if not cells:
        return with_points
    if pa.float64() in kinds or all(map(MAYBE_THOUSANDS.fullmatch, cells)):
        advice = "Save the numbers with a decimal point and no thousands separator."
        raise _refusal(info, "has numbers whose commas or points could mark decimals or thousands", cells[0], advice)
    return with_commas


def _with_header_checked(table: pa.Table, info: FileInfo) -> pa.Table:
    """Drop the empty columns that a delimiter at the end of each line makes, and check the names of the others."""
    table = table.rename_columns([name.strip() for name in table.column_names])
    table = table.select([n for n, name in enumerate(table.column_names) if name or _has_values(table[n])])
    names = table.column_names
    # Only the first column may have no name, as the index that pandas writes.
    if "" in names[1:]:
        raise _refusal(info, "has a header that leaves a column without a name", f"`{some(names)}`")
    if twice := [name for name, times in Counter(names).items() if times > 1]:
        raise _refusal(info, "has a header that repeats a name", f"`{twice[0]}`")
    return table


def _has_values(column: pa.ChunkedArray) -> bool:
    return any(value not in (None, "") for value in column.to_pylist())


def _refusal(info: FileInfo, problem: str, detail: str = "", advice: str = _ADVICE) -> ColumnError:
    return ColumnError(f"{info.uri} {problem}{detail and ': '}{detail}. {advice}", f"It {problem}. {advice}")
