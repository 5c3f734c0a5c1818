"""Tables of text as spreadsheets save them. Python's csv module writes them, and so is the oracle."""

import csv
import io

import pytest

import latentmill
from latentmill.filesystems.disk import Disk
from latentmill.sources.filetypes.csv_files import read_cells, read_csv

ROWS = [["id", "task", "score"], ["007", 'say "hi", then; wait', "1,5"], ["1e3", "two\nlines é", ""], ["NA", "no", "2"]]


def saved(tmp_path, data):
    (tmp_path / "a.csv").write_bytes(data)
    return Disk().stat(str(tmp_path / "a.csv"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_every_cell_stays_text(tmp_path, encoding, delimiter, quoting):
    csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows([[*row, ""] for row in ROWS])
    table = read_cells(saved(tmp_path, text.getvalue().encode(encoding)))
    assert table.to_pylist() == [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("id\ncafé\n".encode("cp1252"), "Save it as UTF-8"),
        (b"id,id\n1,2\n", "repeats a name"),
        (b"id,task\n1\n", "another number of columns"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, data, message):
    with pytest.raises(latentmill.Error, match=message):
        read_cells(saved(tmp_path, data))


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("x (m, world);y\n1,5;2\n", {"x (m, world)": [1.5], "y": [2]}),
        ('"x;y",z\n1,2\n', {"x;y": [1], "z": [2]}),
        ("x,\ty\n1,\t2\n", {"x": [1], "y": [2]}),
        ('"x,y"\n1\n\n3\n', {"x,y": [1, None, 3]}),
    ],
)
def test_the_header_decides_the_delimiter(tmp_path, text, columns):
    assert read_csv(saved(tmp_path, text.encode())).to_pydict() == columns
