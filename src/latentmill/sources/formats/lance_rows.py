"""What both families that use Lance share: finding a table's rows by their keys, and the videos beside it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from latentmill.config.job import SourceSpec
from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.hashing import hash_bytes
from latentmill.core.uris import FileInfo
from latentmill.sources.filetypes.lance_tables import Files, RowSpan, Table, Tables, manifests
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree


class LanceSource(Source):
    def __init__(self, spec: SourceSpec) -> None:
        super().__init__(spec)
        self._tables = Tables(spec)

    def close(self) -> None:
        self._tables.close()

    def _index(self, found: dict[str, Files], uri: str, *keys: str) -> "RowIndex | None":
        return RowIndex(self._tables[uri], found[uri], keys) if uri in found else None

    def _video(self, table: Table, span: Sequence[Any], camera: str) -> FileInfo:
        return self._tables[beside(table.uri, "videos")].blob(RowSpan(*span), "video_bytes", f"video `{camera}`")

    def _add_known_files(self, tree: Tree, tables: dict[str, Files]) -> None:
        in_tables = {file for files in tables.values() for file in files.values()}
        self.known_files.update(name for name, file in tree.files.items() if file in in_tables)


class RowIndex:
    """Where the rows with each value of the `keys` lie. The rows of a fragment that cannot be read are not known."""

    def __init__(self, table: Table, files: Files, keys: Sequence[str]) -> None:
        self.uri, self._files = table.uri, files
        self.schema_hash = hash_bytes(str(table.schema).encode())  # dropping a column changes no data file
        self.fragments = table.scan(files, keys)
        self.damage = next((fragment.problem for fragment in self.fragments if fragment.problem), None)
        # The problem of the fragment that follows each one. The key is the earlier fragment's number and length.
        self.damage_after = {(a.span.fragment, a.span.stop): b.problem for a, b in pairwise(self.fragments)}
        self.spans: dict[tuple[object, ...], list[RowSpan]] = defaultdict(list)
        for fragment in (fragment for fragment in self.fragments if len(fragment.rows)):
            columns = [column.to_numpy() for column in fragment.rows.columns]
            changes = np.flatnonzero(np.any([values[1:] != values[:-1] for values in columns], axis=0)) + 1
            for start, stop in pairwise([0, *changes.tolist(), len(fragment.rows)]):
                key = tuple(values[start : start + 1].tolist()[0] for values in columns)
                self.spans[key].append(fragment.span._replace(start=start, stop=stop))

    def files_of(self, spans: Iterable[RowSpan]) -> tuple[FileInfo, ...]:
        paths = dict.fromkeys(path for span in spans for path in span.paths)
        return tuple(self._files[path] for path in paths if path in self._files)

    def find(self, what: str, *key: object) -> list[RowSpan]:
        """The rows with this key. If there are none, the error names a damaged file that may hold them."""
        if key not in self.spans:
            advice = "Add it, or list the episode under `source.exclude`."
            raise EpisodeError(self.damage or f"{self.uri} lacks {what}. {advice}")
        return self.spans[key]

    def find_one(self, what: str, *key: object) -> RowSpan:
        if sum(span.stop - span.start for span in self.find(what, *key)) > 1:
            raise EpisodeError(f"{self.uri} has {what} more than once. Delete all but one.")
        return self.spans[key][0]

    def failures(self) -> list[EpisodeRef]:
        """A failed episode for each fragment that cannot be read, named after its file."""
        return [
            EpisodeRef(
                fragment.span.paths[0].removesuffix(".lance"),
                self.files_of([fragment.span]) or manifests(self._files),
                problem=fragment.problem,
            )
            for fragment in self.fragments
            if fragment.problem
        ]


def beside(uri: str, kind: str) -> str:
    """`pusht.lance` has its videos in `pusht_videos.lance`."""
    return f"{uri.removesuffix('.lance')}_{kind}.lance"


def frame_tables(uris: Iterable[str]) -> list[str]:
    """The tables that do not just hold another's videos or metadata."""
    uris = sorted(uris)
    companions = {beside(uri, kind) for uri in uris for kind in ("videos", "episodes")}
    return [uri for uri in uris if uri not in companions]
