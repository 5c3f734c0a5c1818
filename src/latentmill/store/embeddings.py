"""The text table of a version: where the embedding of each distinct task lies."""

from collections.abc import Mapping

import pyarrow as pa

from latentmill.store.folder import Folder
from latentmill.store.records import FileRef, Slice, StoredText
from latentmill.store.table import read_table, write_parquet

_PLACE = ("file", "offset", "size", "start", "rows", "checksum")


def write_text_table(folder: Folder, embeddings: Mapping[str, Slice]) -> FileRef:
    places = {key: [getattr(stored, key) for stored in embeddings.values()] for key in _PLACE}
    return write_parquet(folder, "text", pa.table({"task": pa.array(list(embeddings), pa.string()), **places}))


def read_text_table(folder: Folder, text: StoredText) -> dict[str, Slice]:
    return {
        row["task"]: Slice(text.field, first_row=0, follows=None, **{key: row[key] for key in _PLACE})
        for row in read_table(folder, text.table).to_pylist()
    }
