"""List a Lance table's rows by their keys, for both layouts that use Lance."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.hashing import hash_bytes
from latentmill.core.uris import FileInfo
from latentmill.sources.filetypes.lance_tables import Files, Span, Table, manifests

VIDEO_BYTES = "video_bytes"


class RowIndex:
    """Where the rows with each value of the `keys` lie. The rows of a fragment that cannot be read are not known."""

    def __init__(self, table: Table, files: Files, keys: Sequence[str]) -> None:
        self.uri, self._files = table.uri, files
        self.schema_hash = hash_bytes(str(table.schema).encode())  # dropping a column changes no data file
        self.fragments = table.scan(files, keys)
        self.damage = next((fragment.problem for fragment in self.fragments if fragment.problem), None)
        # What is wrong with the next fragment, by the number and the length of the one before it.
        self.damage_after = {(a.span.fragment, a.span.stop): b.problem for a, b in pairwise(self.fragments)}
        self.spans: dict[tuple[object, ...], list[Span]] = defaultdict(list)
        for fragment in (fragment for fragment in self.fragments if len(fragment.rows)):
            columns = [column.to_numpy() for column in fragment.rows.columns]
            changes = np.flatnonzero(np.any([values[1:] != values[:-1] for values in columns], axis=0)) + 1
            for start, stop in pairwise([0, *changes.tolist(), len(fragment.rows)]):
                key = tuple(values[start : start + 1].tolist()[0] for values in columns)
                self.spans[key].append(fragment.span._replace(start=start, stop=stop))

    def files_of(self, spans: Iterable[Span]) -> tuple[FileInfo, ...]:
        paths = dict.fromkeys(path for span in spans for path in span.paths)
        return tuple(self._files[path] for path in paths if path in self._files)

    def find(self, what: str, *key: object) -> list[Span]:
        """The rows with this key. If there are none, the error names a damaged file that may hold them."""
        if key not in self.spans:
            advice = "Add it, or list the episode under `source.exclude`."
            raise EpisodeError(self.damage or f"{self.uri} lacks {what}. {advice}")
        return self.spans[key]

    def find_one(self, what: str, *key: object) -> Span:
        if sum(span.stop - span.start for span in self.find(what, *key)) > 1:
            raise EpisodeError(f"{self.uri} has {what} more than once. Delete all but one.")
        return self.spans[key][0]

    def failures(self, prefix: str) -> list[EpisodeRef]:
        """A failed episode for each fragment that cannot be read, named after its file."""
        return [
            EpisodeRef(
                posixpath.join(prefix, fragment.span.paths[0].removesuffix(".lance")),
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
