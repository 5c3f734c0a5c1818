"""Read Lance tables by fragment. A fragment's files never change, so an append leaves old episodes' stamps alone."""

import io
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from latentmill.config.job import SourceSpec
from latentmill.core.errors import EpisodeError, MachineError, describe
from latentmill.core.hashing import hash_json
from latentmill.core.uris import FileInfo
from latentmill.filesystems.base import CONCURRENT_REQUESTS
from latentmill.filesystems.ranges import RangeReader
from latentmill.sources.embedded import Embedded
from latentmill.sources.filetypes import images
from latentmill.sources.filetypes.lance_access import explained, options_for
from latentmill.sources.limits import CHUNK_BYTES
from latentmill.sources.read_errors import require
from latentmill.sources.tree import Tree

Files = dict[str, FileInfo]  # of one table, by their path in it

_IN_A_TABLE = re.compile(r"(.*)/((?:_versions|_deletions|_transactions|_indices|_refs|data)/.+)")
_FIRST_PICTURES = 32  # later reads take as many as fit in a chunk


class RowSpan(NamedTuple):
    """Consecutive rows of one fragment, counted without its deleted rows."""

    fragment: int
    start: int
    stop: int
    paths: list[str]  # the fragment's files
    blob_files: str = ""  # a hash of the stamps of those that hold its large blobs


@dataclass(frozen=True)
class Fragment:
    span: RowSpan
    rows: pa.Table  # the columns that were asked for. Empty if there is a problem
    problem: str | None = None


def tables_in(tree: Tree) -> dict[str, Files]:
    """The files of each table, by its URI."""
    found: dict[str, Files] = defaultdict(dict)
    for file in (*tree.files.values(), *tree.beside.values()):
        if match := _IN_A_TABLE.fullmatch(file.uri):
            found[match[1]][match[2]] = file
    return {uri: files for uri, files in found.items() if manifests(files)}


def manifests(files: Files) -> tuple[FileInfo, ...]:
    return tuple(files[name] for name in sorted(files) if name.startswith("_versions/") and name.endswith(".manifest"))


class Table:
    """The newest version of a table when it is opened."""

    def __init__(self, uri: str, options: dict[str, str]) -> None:
        lance, self.uri, self.options = require("lance", "lance", "Lance tables"), uri, options
        with explained(uri):
            self._dataset = lance.dataset(uri, storage_options=options or None)
            self.schema: pa.Schema = self._dataset.schema

    def scan(self, files: Files, columns: Sequence[str]) -> list[Fragment]:
        """Read small columns of every fragment."""
        if absent := [name for name in columns if name not in self.schema.names]:
            raise EpisodeError(f"{self.uri} has no column `{absent[0]}`, so its layout is not supported. Move it away.")
        blob_stamps = defaultdict(list)
        for name in sorted(name for name in files if name.endswith(".blob")):
            blob_stamps[posixpath.dirname(name) + ".lance"].append(files[name].stamp)

        def scan_one(fragment: Any) -> Fragment:
            paths = _paths(fragment)
            span = RowSpan(fragment.fragment_id, 0, 0, paths, hash_json([blob_stamps.get(path) for path in paths]))
            try:
                self._check_whole(fragment, files)
                with explained(self._named(span)):
                    rows = fragment.to_table(columns=list(columns))
            except EpisodeError as error:
                return Fragment(span, self.schema.empty_table().select(columns), str(error))
            return Fragment(span._replace(stop=len(rows)), rows)

        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            return list(pool.map(scan_one, self._dataset.get_fragments()))

    def rows(self, spans: Iterable[RowSpan], columns: Sequence[str]) -> pa.Table:
        return pa.concat_tables(self._read(span, columns) for span in spans)

    def pictures(self, spans: Sequence[RowSpan], column: str) -> images.EncodedPictures:
        def read() -> Iterator[tuple[FileInfo, bytes]]:
            for span in spans:
                info, start, step = FileInfo(self._named(span), 0, 0, ""), span.start, _FIRST_PICTURES
                while start < span.stop:
                    cells = self._read(span._replace(start=start, stop=min(start + step, span.stop)), [column])[column]
                    yield from ((info, cell.as_py() or b"") for cell in cells)
                    start, step = start + step, max(1, CHUNK_BYTES // 2 * len(cells) // cells.nbytes)

        return images.EncodedPictures(sum(span.stop - span.start for span in spans), read)

    def blob(self, span: RowSpan, column: str, name: str) -> Embedded:
        """The blob in the first row of `span`, as a file that errors call `name`."""
        where, row = f"{self._named(span)} ({name})", self._read(span, [column], with_row_address=True).to_pylist()[0]
        if not isinstance(blob := row[column], dict) or not blob["size"] or blob.get("blob_uri"):
            raise EpisodeError(f"{where} is no blob that lies in the table. Write it with `lance.blob_array`.")
        return Embedded.of(where, blob["size"], partial(self._open_blob, where, column, row["_rowaddr"], blob["size"]))

    def _open_blob(self, where: str, column: str, address: int, size: int) -> BinaryIO:
        def read(start: int, count: int) -> bytes:
            with explained(where):
                file.seek(start)
                return file.read(count)

        with explained(where):
            file = self._dataset.take_blobs(column, addresses=[address])[0]
        return io.BufferedReader(RangeReader(size, read))

    def _read(self, span: RowSpan, columns: Sequence[str], **options: bool) -> pa.Table:
        with explained(self._named(span)):
            fragment = self._dataset.get_fragment(span.fragment)
            if fragment is None or _paths(fragment) != span.paths:
                raise EpisodeError(f"{self.uri} was rewritten after it was listed. Run the job again.")
            return fragment.to_table(columns=list(columns), offset=span.start, limit=span.stop - span.start, **options)

    def _named(self, span: RowSpan) -> str:
        return f"{self.uri}/{span.paths[0]}"

    def _check_whole(self, fragment: Any, files: Files) -> None:
        if absent := [path for path in _paths(fragment) if path not in files]:
            raise EpisodeError(f"{self.uri}/{absent[0]} is missing. Restore it, or run again if it is being written.")
        for data in fragment.data_files():
            if (file := files[f"data/{data.path}"]).size != (data.file_size_bytes or file.size):
                raise EpisodeError(
                    f"{file.uri} is truncated or damaged: it has {file.size:,} bytes, and the table lists "
                    f"{data.file_size_bytes:,}. Copy it again, or wait until it is complete."
                )


class Tables:
    """Keeps a source's tables open. One is opened again when temporary credentials have been renewed."""

    def __init__(self, spec: SourceSpec) -> None:
        self._options, self._open = options_for(spec.path, spec.storage), dict[str, Table]()

    def __getitem__(self, uri: str) -> Table:
        try:
            options = self._options()
        except Exception as error:  # each cloud's library has its own, and none is an episode's fault
            raise MachineError(f"Cannot get credentials for {uri}: {describe(error)}. Sign in again.") from None
        if (table := self._open.get(uri)) is None or table.options != options:
            table = self._open[uri] = Table(uri, options)
        return table

    def close(self) -> None:
        self._open = {}


def _paths(fragment: Any) -> list[str]:
    return [*(f"data/{file.path}" for file in fragment.data_files()), *filter(None, [fragment.deletion_file()])]
