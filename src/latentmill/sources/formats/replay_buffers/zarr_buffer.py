"""Zarr replay buffers, as Diffusion Policy writes them: `data/<key>` with all episodes end to end."""

import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Camera, Episode, EpisodeRef, role_of
from latentmill.core.errors import EpisodeError, SourceError
from latentmill.core.messages import count, some
from latentmill.core.metadata import storable
from latentmill.core.uris import FileInfo
from latentmill.filesystems import storage_of
from latentmill.sources import suffixes
from latentmill.sources.columns import REWARDS, ChosenArrays, Defaults, first_of, is_image, usual_actions
from latentmill.sources.damage import ColumnError
from latentmill.sources.file_groups import FileGroup
from latentmill.sources.filetypes import video
from latentmill.sources.filetypes.timing import Timing
from latentmill.sources.instructions import instruction_keys
from latentmill.sources.limits import MAX_EPISODES, check_size
from latentmill.sources.read_errors import failing_the_source
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree, stem

if TYPE_CHECKING:
    from latentmill.sources.filetypes.zarr_arrays import ChunkFiles, ZarrArray

_METADATA = (".zarray", "zarr.json")
_ENDS = re.compile(r"((?:.*/)?)meta/episode_ends/")
_MAX_ABSENT_CHUNKS = 1_000_000  # an array that lacks more than this has a wrong shape
_ABSENT = "Some of its chunks are absent. They may never have been written, or hold only the fill value."


class ReplayBuffer(Source):
    looks_for = "a Zarr group with meta/episode_ends"

    def __init__(self, spec: SourceSpec) -> None:
        super().__init__(spec)
        self._arrays: dict[tuple[FileInfo, bool], ZarrArray] = {}

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return any("meta/episode_ends/" in name for name in tree.files)

    def episodes(self, tree: Tree) -> Iterator[FileGroup]:
        for root in sorted({match[1] for name in tree.files if (match := _ENDS.match(name))}):
            own = tree.starting(f"{root}data/", f"{root}meta/", f"{root}zarr.json")
            self.known_files.update(own)
            files = (*own.values(), *tree.starting(_videos_beside(root)).values())
            yield FileGroup(files, partial(self._refs, tree, root), root)

    def _refs(self, tree: Tree, root: str) -> list[EpisodeRef]:
        with failing_the_source():
            return list(_Buffer(self, tree, root).refs(prefix=stem(root.rstrip("/"))))

    def read(self, ref: EpisodeRef) -> Episode:
        notes, rows = json.loads(ref.notes), range(ref.at[0], sum(ref.at))
        files = dict(zip(notes["keys"], ref.files, strict=False))

        def frames(key: str) -> Camera:
            if files[key].uri.endswith(_METADATA):
                return self.array(files[key]).rows.frames(rows)
            # A real robot's video has more frames than rows, so take one for each step of `timestamp`.
            steps = np.diff(self.array(files["timestamp"]).rows.array(rows))
            step = float(np.median(steps)) if len(steps) else 1
            return video.frames_at(files[key], Timing(np.arange(len(rows)) * step, step))[0]

        def column(key: str) -> np.ndarray:
            return self.array(files[key], key in notes["sparse"]).rows.array(rows)

        return ChosenArrays(self.spec, **notes["selection"]).episode(frames, column, metadata=notes["metadata"])

    def array(self, metadata: FileInfo, may_be_sparse: bool = False) -> "ZarrArray":
        from latentmill.sources.filetypes.zarr_arrays import ZarrArray

        if (key := (metadata, may_be_sparse)) not in self._arrays:
            self._arrays = dict(list(self._arrays.items())[-64:]) | {key: ZarrArray(*key, self._files(metadata))}
        return self._arrays[key]

    def _files(self, metadata: FileInfo) -> "ChunkFiles":
        return storage_of(metadata.uri)


def _videos_beside(root: str) -> str:
    return posixpath.join(posixpath.dirname(root.rstrip("/")), "videos/")


class _Buffer:
    """Lists one Zarr group. Each episode lists only its own chunks, so a change to other chunks leaves it unchanged."""

    def __init__(self, source: ReplayBuffer, tree: Tree, root: str) -> None:
        self._source, self._tree, self._root = source, tree, root
        self._where = posixpath.join(source.spec.path, root).rstrip("/")
        described = {posixpath.dirname(name): file for name, file in tree.ending(*_METADATA).items()}
        ends = described.get(f"{root}meta/episode_ends")
        if ends is None:
            raise EpisodeError(f"{self._where} lacks its .zarray files. Copy it again, with its hidden files.")
        self._ends = source.array(ends)
        meta = {folder.removeprefix(f"{root}meta/"): file for folder, file in described.items()}
        self._meta = {key: meta[key] for key in instruction_keys(meta) if "/" not in key}
        self._arrays: dict[str, ZarrArray] = {}
        self._unsupported: dict[str, ColumnError] = {}
        for folder, file in described.items():
            if folder.startswith(f"{root}data/") and not any(other.startswith(f"{folder}/") for other in described):
                try:
                    self._arrays[folder.removeprefix(f"{root}data/")] = source.array(file)
                except ColumnError as error:
                    self._unsupported[folder.removeprefix(f"{root}data/")] = error
        beside = _videos_beside(root)
        found = tree.ending(*suffixes.VIDEOS).items() if "timestamp" in self._arrays else ()
        self._videos = {stem(name).removeprefix(beside): file for name, file in found if name.startswith(beside)}

    def refs(self, prefix: str) -> Iterator[EpisodeRef]:
        chosen = self._choose()
        keys = list(dict.fromkeys(chosen.keys + ["timestamp"] * bool(self._videos)))
        sparse, ends = self._sparse_keys(chosen), self._checked_ends(keys)
        self._check_sizes(chosen, ends)
        filled: Counter[str] = Counter()
        instructions = dict(self._instructions())
        for index, (start, stop) in enumerate(pairwise(ends)):
            heads, chunks, absent = self._files(keys, index, range(start, stop))
            filled.update(absent.keys() & sparse)
            dropped = {name: key for name in chosen.optional if (key := chosen.columns[name][0]) in absent}
            dropped = {name: key for name, key in dropped.items() if key not in sparse}
            own = replace(
                chosen,
                columns={name: parts for name, parts in chosen.columns.items() if name not in dropped},
                unread={**chosen.unread, **dict.fromkeys(dropped.values(), _ABSENT)},
            )
            missing = [name for key in absent if key not in (*sparse, *dropped.values()) for name in absent[key]]
            problem = (
                f"{self._where} lacks {len(missing)} of this episode's {len(missing) + len(chunks)} chunks and videos, "
                f"which would read as black frames or zeros: {some(missing, 3)}. Copy it again. If they really hold "
                "only zeros, save the array with `write_empty_chunks`."
            )
            name, rows = posixpath.join(prefix, str(index)), stop - start
            saved = {key: value for key, value in vars(own).items() if key != "spec"}
            metadata, _ = storable({key: values[index] for key, values in instructions.items()})
            notes = json.dumps({"keys": keys, "sparse": sparse, "selection": saved, "metadata": metadata})
            yield EpisodeRef(
                name, (*heads, *chunks), (start, rows), rows, problem if missing else None, notes, bool(missing)
            )
        for key, episodes in sorted(filled.items()):
            self._source.warnings.append(
                f"{self._where}: `{key}` has absent chunks in {count(episodes, 'episode')}, which are read as its fill "
                f"value, {self._arrays[key].fill_value}. That is right unless the copy or the recording is incomplete."
            )

    def _instructions(self) -> Iterator[tuple[str, np.ndarray]]:
        """The arrays in `meta` that have an instruction for each episode."""
        for key, file in self._meta.items():
            with suppress(ColumnError):
                if (array := self._source.array(file, may_be_sparse=True)).shape == self._ends.shape:
                    yield key, array.rows.array(range(array.shape[0]))

    def _files(
        self, keys: list[str], index: int, rows: range
    ) -> tuple[list[FileInfo], list[FileInfo], dict[str, list[str]]]:
        """An episode's metadata file or video for each key, its chunk files, and each key's absent files."""
        heads, chunks, absent = [], [], defaultdict(list)
        for key in keys:
            if key not in self._arrays:
                heads.append(self._videos.get(f"{index}/{key}") or self._ends.metadata)
                if f"{index}/{key}" not in self._videos:
                    absent[key].append(f"videos/{index}/{key}.mp4")
                continue
            heads.append(self._arrays[key].metadata)
            for name in self._arrays[key].file_names(rows):
                if file := self._tree.files.get(f"{self._root}data/{key}/{name}"):
                    chunks.append(file)
                else:
                    absent[key].append(f"data/{key}/{name}")
        return heads, chunks, dict(absent)

    def _sparse_keys(self, chosen: ChosenArrays) -> list[str]:
        """The arrays whose absent chunks are read as the fill value: rewards, and columns of integers or flags.

        By default zarr does not store a chunk that holds only the fill value, and that is common in these arrays.
        """
        return [
            key
            for name, (key, *_) in chosen.columns.items()
            if role_of(name) == "rewards" or (role_of(name) == "column" and self._arrays[key].dtype.kind != "f")
            if self._arrays[key].fill_value is not None
        ]

    def _check_sizes(self, chosen: ChosenArrays, ends: list[int]) -> None:
        stored = sum(file.size for file in self._tree.starting(self._root).values())
        longest = max((stop - start for start, stop in pairwise(ends)), default=0)
        columns = {key for parts in chosen.columns.values() for key in parts}
        for key in self._arrays.keys() & chosen.keys:
            array = self._arrays[key]
            rows_in_memory = max(array.rows.chunk_rows, longest if key in columns else 0)
            check_size(rows_in_memory * array.rows.row_bytes, array.uri, stored)
            if (files := array.file_count(range(ends[-1]))) > len(self._tree.files) + _MAX_ABSENT_CHUNKS:
                raise EpisodeError(f"{array.uri} claims {files:,} chunks, far more than exist. Check its shape.")

    def _choose(self) -> ChosenArrays:
        arrays = {key: array for key, array in self._arrays.items() if array.shape}
        pictures = [key for key, array in arrays.items() if is_image(array.shape)]
        filmed = sorted({posixpath.basename(name) for name in self._videos})
        defaults = Defaults(
            cameras={key: key for key in [*(key for key in sorted(pictures) if "depth" not in key), *filmed]},
            actions=usual_actions(sorted(arrays)),
            rewards=first_of(REWARDS, arrays),
            columns=sorted(arrays.keys() - pictures),
            pictures=sorted(pictures),
            skipped={key: error.summary for key, error in self._unsupported.items()},
        )
        if self._unsupported and not defaults.cameras:
            raise next(iter(self._unsupported.values()))
        chosen = defaults.choose(self._source.spec, [*arrays, *filmed], f"{self._where}/data", SourceError)
        # An array that the job leaves out must not fail its episodes, so only a carried one can give the task.
        return replace(chosen, instructions=[key for key in chosen.instructions if key in chosen.columns])

    def _checked_ends(self, keys: list[str]) -> list[int]:
        if len(self._ends.shape) != 1 or self._ends.dtype.kind not in "iu" or self._ends.shape[0] > MAX_EPISODES:
            raise EpisodeError(
                f"{self._ends.uri} is {self._ends.dtype} {self._ends.shape}. Store one integer for each episode."
            )
        ends = [0, *self._ends.rows.array(range(self._ends.shape[0])).tolist()]
        if any(stop <= start for start, stop in pairwise(ends)):
            raise EpisodeError(
                f"{self._ends.uri} is not increasing, so one of its chunks may be missing. Copy it again."
            )
        for key in self._arrays.keys() & keys:
            if (rows := self._arrays[key].shape[0]) < ends[-1]:
                raise EpisodeError(f"{self._arrays[key].uri} has {rows} rows, but the episodes end at {ends[-1]}.")
        return ends
