"""Zarr replay buffers, as Diffusion Policy writes them: `data/<key>` with all episodes end to end."""

import json
import posixpath
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Camera, Episode, EpisodeRef, role_of
from latentmill.core.errors import EpisodeError, SourceError
from latentmill.core.text import some
from latentmill.core.uris import FileInfo
from latentmill.sources.columns import REWARDS, Defaults, Selection, is_image, usual_actions
from latentmill.sources.limits import MAX_EPISODES
from latentmill.sources.readers import video
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree, stem

if TYPE_CHECKING:
    from latentmill.sources.readers.zarr_arrays import ZarrArray

_METADATA = (".zarray", "zarr.json")
_ENDS = re.compile(r"((?:.*/)?)meta/episode_ends/")


class ReplayBuffer(Source):
    looks_for = "a Zarr group with meta/episode_ends"

    def __init__(self, spec: SourceSpec) -> None:
        super().__init__(spec)
        self._arrays: dict[FileInfo, ZarrArray] = {}

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return any("meta/episode_ends/" in name for name in tree.files)

    def episodes(self, tree: Tree) -> Iterator[EpisodeRef]:
        roots = {match[1] for name in tree.files if (match := _ENDS.match(name))}
        try:
            for root in roots:
                yield from _Buffer(self, tree, root).refs(prefix=stem(root.rstrip("/")) if root else "")
        except EpisodeError as error:
            raise SourceError(str(error)) from None

    def read(self, ref: EpisodeRef) -> Episode:
        notes, rows = json.loads(ref.notes), range(ref.at[0], sum(ref.at))
        files = dict(zip(notes["keys"], ref.files, strict=False))
        selection = Selection(notes["cameras"], notes["columns"])
        cameras: dict[str, Camera] = {}
        for name, key in selection.cameras.items():
            if files[key].uri.endswith(_METADATA):
                cameras[name] = self.array(files[key]).rows.frames(rows)
            else:  # a real robot's video runs faster than its rows, whose even step picks the frames
                steps = np.diff(self.array(files["timestamp"]).rows.array(rows))
                step = float(np.median(steps)) if len(steps) else 1
                cameras[name] = video.frames_at(files[key], video.Timing(np.arange(len(rows)) * step, step))
        return Episode(cameras, selection.load(lambda key: self.array(files[key]).rows.array(rows)))

    def array(self, metadata: FileInfo) -> "ZarrArray":
        from latentmill.sources.readers.zarr_arrays import ZarrArray

        if metadata not in self._arrays:
            self._arrays = dict(list(self._arrays.items())[-64:]) | {metadata: ZarrArray(metadata)}
        return self._arrays[metadata]


class _Buffer:
    """One group's listing. An episode's files are the chunks that it lies in, so others may change without it."""

    def __init__(self, source: ReplayBuffer, tree: Tree, root: str) -> None:
        self._source, self._tree, self._root = source, tree, root
        self._where = posixpath.join(source.spec.path, root).rstrip("/")
        described = {posixpath.dirname(name): file for name, file in tree.ending(*_METADATA).items()}
        ends = described.get(f"{root}meta/episode_ends")
        if ends is None:
            raise EpisodeError(f"{self._where} lacks its .zarray files. Copy it again, with its hidden files.")
        self._ends = source.array(ends)
        self._arrays = {
            folder.removeprefix(f"{root}data/"): source.array(file)
            for folder, file in described.items()
            if folder.startswith(f"{root}data/") and not any(other.startswith(f"{folder}/") for other in described)
        }
        beside = posixpath.join(posixpath.dirname(root.rstrip("/")), "videos/")
        found = tree.ending(*video.VIDEO_SUFFIXES).items() if "timestamp" in self._arrays else ()
        self._videos = {stem(name).removeprefix(beside): file for name, file in found if name.startswith(beside)}

    def refs(self, prefix: str) -> Iterator[EpisodeRef]:
        selection = self._select()
        keys = [*selection.cameras.values(), *(key for keys in selection.columns.values() for key in keys)]
        keys = list(dict.fromkeys(keys + ["timestamp"] * bool(self._videos)))
        notes = json.dumps({"keys": keys, "cameras": selection.cameras, "columns": selection.columns})
        # Zarr does not store a chunk that is all zeros. That is natural for flags and rewards, and for nothing else.
        sparse = {
            key
            for name, parts in selection.columns.items()
            for key in parts
            if role_of(name) == "rewards" or (role_of(name) == "column" and self._arrays[key].dtype.kind != "f")
        }
        for index, (start, stop) in enumerate(pairwise(self._checked_ends(keys))):
            heads, chunks, absent = [], [], []
            for key in keys:
                if key not in self._arrays:
                    heads.append(self._videos.get(f"{index}/{key}") or self._ends.metadata)
                    absent += [] if f"{index}/{key}" in self._videos else [f"videos/{index}/{key}.mp4"]
                    continue
                heads.append(self._arrays[key].metadata)
                for name in self._arrays[key].chunk_names(range(start, stop)):
                    if file := self._tree.files.get(f"{self._root}data/{key}/{name}"):
                        chunks.append(file)
                    elif key not in sparse:
                        absent.append(f"data/{key}/{name}")
            problem = (
                f"{self._where} lacks {len(absent)} of this episode's {len(absent) + len(chunks)} chunks and videos, "
                f"which would read as black frames or zeros: {some(absent, 3)}. Copy it again."
            )
            name, rows = posixpath.join(prefix, str(index)), stop - start
            yield EpisodeRef(name, (*heads, *chunks), (start, rows), rows, problem if absent else None, notes)

    def _select(self) -> Selection:
        arrays = {key: array for key, array in self._arrays.items() if array.shape}
        pictures = [key for key, array in arrays.items() if is_image(array.shape)]
        filmed = sorted({posixpath.basename(name) for name in self._videos})
        defaults = Defaults(
            cameras={key: key for key in [*(key for key in sorted(pictures) if "depth" not in key), *filmed]},
            actions=usual_actions(sorted(arrays)),
            rewards=next((key for key in REWARDS if key in arrays), None),
            columns=sorted(arrays.keys() - pictures),
        )
        return Selection.of(self._source.spec, defaults, [*arrays, *filmed], f"{self._where}/data", SourceError)

    def _checked_ends(self, keys: list[str]) -> list[int]:
        if len(self._ends.shape) != 1 or self._ends.dtype.kind not in "iu" or self._ends.shape[0] > MAX_EPISODES:
            raise EpisodeError(f"{self._ends.uri} is {self._ends.dtype} {self._ends.shape}. Store one integer each.")
        ends = [0, *self._ends.rows.array(range(self._ends.shape[0])).tolist()]
        if any(stop <= start for start, stop in pairwise(ends)):
            raise EpisodeError(f"{self._ends.uri} does not rise, as when one of its chunks is missing. Copy it again.")
        for key in self._arrays.keys() & keys:
            if (rows := self._arrays[key].shape[0]) < ends[-1]:
                raise EpisodeError(f"{self._arrays[key].uri} has {rows} rows, but the episodes end at {ends[-1]}.")
        return ends
