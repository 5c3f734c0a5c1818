"""Read a CSV file. Python's `csv` module finds the delimiter, and Arrow parses the values."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.csv

from latentmill.core.errors import describe
from latentmill.core.messages import some
from latentmill.core.uris import FileInfo
from latentmill.sources.damage import ColumnError, damaged
from latentmill.sources.filetypes.tables import read_text

UNDECODED = "\N{REPLACEMENT CHARACTER}"  # stands for bytes that are not UTF-8
_DELIMITERS = ",;\t|"
_SNIFFED_LINES = 10
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|[-+]?inf", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_EMPTY_ROW = re.compile(rf'[{_DELIMITERS}\s"]*')
_UNEVEN = "has rows with another number of columns than its header"
_ADVICE = "Save it with one header row that names each column once, and one row of values for each step."


def read_csv(info: FileInfo, named: Collection[str] = (), bare: str | None = None) -> pa.Table:
    """`named` lists the columns that the job names. Only those may have a number as their name.

    With `bare`, a file of numbers with no header is one column of that name.
    """
    text = read_text(info, errors="replace")
    if "\0" in text or text.startswith("version https://git-lfs"):
        raise damaged(info, "it is not a text table")
    lines = _from_header(re.split(r"\r\n|\r|\n", text))
    if not lines:
        raise _refusal(info, "is empty")
    lines = _with_tabs_for_spaces(lines)
    delimiter = _delimiter(lines, info)
    first = [cell.strip() for cell in lines[0].split(delimiter)]
    if bare and _is_row_of_numbers(first) and not set(first) & set(named):
        header = delimiter.join(f"column {n}" for n in range(len(first)))
        return _as_one_column(_table([header, *lines], delimiter, info), bare, info)
    table = _table(lines, delimiter, info)
    _check_header(table, named, info)
    return table


def _table(lines: list[str], delimiter: str, info: FileInfo) -> pa.Table:
    table = _parse(lines, delimiter, ".", info)
    if pa.string() in table.schema.types and (delimiter != "," or pa.float64() not in table.schema.types):
        table = _with_decimal_commas(table, _parse(lines, delimiter, ",", info), info)
    table = table.rename_columns([name.strip() for name in table.column_names])
    return table.select([n for n, column in enumerate(table.schema) if column.name or column.type != pa.null()])


def _is_row_of_numbers(cells: list[str]) -> bool:
    """0, 1, 2 is no such row, since pandas writes that as the header of unnamed columns."""
    return all(map(_NUMBER.fullmatch, cells)) and cells != list(map(str, range(len(cells))))


def _as_one_column(table: pa.Table, name: str, info: FileInfo) -> pa.Table:
    if not all(kind in (pa.int64(), pa.float64()) for kind in table.schema.types):
        raise _refusal(info, "has no header, and values that are not numbers")
    values = np.column_stack([column.to_numpy() for column in table.columns])
    return pa.table({name: values[:, 0] if table.num_columns == 1 else list(values)})


def _with_tabs_for_spaces(lines: list[str]) -> list[str]:
    """np.savetxt puts spaces between its numbers, and some programs align them with several."""
    rows = [line for line in lines[:_SNIFFED_LINES] if not _is_filler(line)]
    if set(lines[0]) & set(_DELIMITERS) or not rows or sum(1 for _ in filter(_NUMBER.fullmatch, rows[-1].split())) < 2:
        return lines
    return [line if _is_filler(line) else "\t".join(line.split()) for line in lines]


def _from_header(lines: list[str]) -> list[str]:
    """Drop the comments above the header, Excel's `sep=` line, and empty rows at either end."""
    while lines and _EMPTY_ROW.fullmatch(lines[-1]):
        lines.pop()
    is_preamble = (line.startswith(("#", "sep=")) or _EMPTY_ROW.fullmatch(line) for line in lines)
    first = next((index for index, skipped in enumerate(is_preamble) if not skipped), len(lines))
    comments, rows = [line for line in lines[:first] if line.startswith("#")], lines[first:]
    if comments and rows and any(_NUMBER.fullmatch(cell.strip()) for cell in _cells(rows[0])):
        return [comments[-1].lstrip("# "), *rows]  # np.savetxt writes the header as a comment
    return rows


def _cells(line: str) -> list[str]:
    return re.split(f"[{_DELIMITERS}]", line) if set(line) & set(_DELIMITERS) else line.split()


def _is_filler(line: str) -> bool:
    return not line.strip() or line.startswith("#")


def _delimiter(lines: list[str], info: FileInfo) -> str:
    if not set(lines[0]) & set(_DELIMITERS):
        return ","  # there is only one column
    sample = [line for line in lines[1:_SNIFFED_LINES] if not _is_filler(line)]
    try:
        # Quoted cells may hold any character, so they are hidden from the sniffer.
        return csv.Sniffer().sniff(re.sub(r'"[^"]*("|$)', "", "\n".join([lines[0], *sample])), _DELIMITERS).delimiter
    except csv.Error:
        raise _refusal(info, _UNEVEN, f"the first line is `{lines[0][:80]}`") from None


def _parse(lines: list[str], delimiter: str, point: str, info: FileInfo) -> pa.Table:
    options = pyarrow.csv.ParseOptions(
        delimiter=delimiter,
        newlines_in_values=True,
        # In a file of one column an empty line is a missing value, and skipping it would shift the rows below.
        ignore_empty_lines=delimiter in lines[0],
        invalid_row_handler=lambda row: "skip" if _is_filler(row.text) else "error",
    )
    text = "\n".join([*lines, ""])
    if delimiter in lines[0] and (f"{delimiter} " in text or f" {delimiter}" in text):
        # Spaces around a cell are layout, unless they are inside its quotes.
        end = re.escape(delimiter) + "\n"
        text = re.sub(rf'(?<![^{end}]) *("(?:[^"]|"")*"|[^{end}]*?) *(?=[{end}])', r"\1", text)
    data = io.BytesIO(text.encode())
    try:
        return pyarrow.csv.read_csv(
            data, pyarrow.csv.ReadOptions(use_threads=False), options, pyarrow.csv.ConvertOptions(decimal_point=point)
        )
    except pa.ArrowInvalid as error:
        raise _refusal(info, _UNEVEN, f"the first line is `{lines[0][:80]}`, and {describe(error)}") from None


def _with_decimal_commas(with_points: pa.Table, with_commas: pa.Table, info: FileInfo) -> pa.Table:
    """Choose between the two readings of a file. Spreadsheets in much of Europe write 1,5 for 1.5."""
    pairs = zip(with_points.columns, with_commas.columns, strict=True)
    converted = (text for text, numbers in pairs if (text.type, numbers.type) == (pa.string(), pa.float64()))
    cells = [cell.strip() for column in converted for cell in column.to_pylist() if "," in (cell or "")]
    if not cells:
        return with_points
    if pa.float64() in with_points.schema.types or all(map(_MAYBE_THOUSANDS.fullmatch, cells)):
        advice = "Save the numbers with a decimal point and no thousands separator."
        raise _refusal(info, "has numbers whose commas or points could mark decimals or thousands", cells[0], advice)
    return with_commas


def _check_header(table: pa.Table, named: Collection[str], info: FileInfo) -> None:
    names = table.column_names
    numeric = [column.name for column in table.schema if column.name and column.type in (pa.int64(), pa.float64())]
    if numeric and all(_NUMBER.fullmatch(name) and name not in named for name in numeric):
        raise _refusal(info, "has no header", f"its first row holds the numbers {some(numeric, 3)}")
    # Only the first column may have no name, as the index that pandas writes.
    if "" in names[1:]:
        raise _refusal(info, "has a header that leaves a column without a name", f"`{some(names)}`")
    if twice := [name for name, times in Counter(names).items() if times > 1]:
        raise _refusal(info, "has a header that repeats a name", f"`{twice[0]}`")


def _refusal(info: FileInfo, problem: str, detail: str = "", advice: str = _ADVICE) -> ColumnError:
    return ColumnError(f"{info.uri} {problem}{detail and ': '}{detail}. {advice}", f"It {problem}. {advice}")
