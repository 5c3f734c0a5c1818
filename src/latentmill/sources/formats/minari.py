"""Minari: one HDF5 file with a group for each episode, or an Arrow or Parquet file for each episode."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from latentmill.core.episode import Camera, Episode, EpisodeRef
from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.sources.columns import Defaults, below, usual_actions
from latentmill.sources.damage import explained
from latentmill.sources.file_groups import FileGroup
from latentmill.sources.filetypes.arrow_files import ArrowFile
from latentmill.sources.filetypes.hdf5 import Hdf5File
from latentmill.sources.filetypes.tables import read_json
from latentmill.sources.formats.hdf5_layouts.groups import Hdf5Group, open_hdf5
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree

_METADATA = "metadata.json"
_DATA_FILE = re.compile(r"(.*/|)(?:main_data\.hdf5|([0-9]+)/part-0\.(?:arrow|parquet))")
_TRANSITIONS = ("actions", "rewards", "terminations", "truncations")  # Arrow pads these with a row of zeros


class Minari(Source):
    looks_for = "Minari's main_data.hdf5 or N/part-0.arrow"

    @staticmethod
    def recognises(tree: Tree) -> bool:
        return bool(_datasets(tree))

    def episodes(self, tree: Tree) -> Iterator[FileGroup]:
        self.known_files.update(tree.ending("namespace_metadata.json"))
        for folder, files in _datasets(tree).items():
            self.known_files.update([folder + _METADATA, *files])
            own = tree.starting(folder)
            yield FileGroup(tuple(own.values()), partial(_refs, tree, folder, tree.files[files[0]]), folder)

    def read(self, ref: EpisodeRef) -> Episode:
        return self._from_hdf5(ref) if ref.files[0].uri.endswith(".hdf5") else self._from_arrow(ref)

    def _from_hdf5(self, ref: EpisodeRef) -> Episode:
        group = Hdf5Group(self._kept_open(ref.files[0], Hdf5File), f"episode_{ref.at[0]}", depth=6)
        group.add_compressed_pictures()
        paths = {key.replace("/_index_", "/"): key for key, array in group.arrays.items() if array.shape}
        is_picture = {key: path in group.pictures for key, path in paths.items()}
        frames, column = (lambda key: group.frames(paths[key])), (lambda key: group.column(paths[key]))
        return self._episode(ref, is_picture, group.skipped, frames, column, group.metadata())

    def _from_arrow(self, ref: EpisodeRef) -> Episode:
        file = ArrowFile(ref.files[0], shapes=json.loads(ref.notes))

        def column(key: str) -> np.ndarray:
            return file.array(key)[: -1 if key.split("/")[0] in _TRANSITIONS else None]

        with explained(ref.files[-1]):
            metadata = dict(read_json(ref.files[1])) if len(ref.files) > 1 else {}
        is_picture = {key: file.holds_pictures(key) for key in file.keys}
        return self._episode(ref, is_picture, file.skipped, file.frames, column, metadata)

    def _episode(
        self,
        ref: EpisodeRef,
        is_picture: Mapping[str, bool],
        skipped: Mapping[str, str],
        frames: Callable[[str], Camera],
        column: Callable[[str], np.ndarray],
        metadata: Mapping[str, Any],
    ) -> Episode:
        pictures = [key for key in is_picture if is_picture[key]]
        defaults = Defaults(
            cameras={key.partition("/")[2] or "frames": key for key in below(pictures, ["observations"])},
            actions=usual_actions(is_picture),
            rewards="rewards",
            columns=[key for key in is_picture if key not in pictures],
            pictures=pictures,
            skipped=skipped,
        )
        return defaults.choose(self.spec, is_picture, ref.files[0].uri).episode(frames, column, metadata=metadata)


def _datasets(tree: Tree) -> dict[str, list[str]]:
    """The data files in each dataset's folder. The folder's name ends in a slash, unless it is the source."""
    found = defaultdict(list)
    for match in filter(None, map(_DATA_FILE.fullmatch, tree.ending(".hdf5", ".arrow", ".parquet"))):
        if not match[2] or match[1] + _METADATA in tree.files:
            found[match[1]].append(match[0])
    return found


def _refs(tree: Tree, folder: str, first: FileInfo) -> list[EpisodeRef]:
    prefix = re.sub("(^|/)data/$", r"\1", folder)
    try:
        refs = _in_hdf5(first) if first.uri.endswith(".hdf5") else _in_arrow(tree, folder)
        return [replace(ref, id=prefix + ref.id) for ref in refs]
    except EpisodeError as error:
        return [EpisodeRef(folder.rstrip("/") or "data", (first,), problem=str(error))]


def _in_hdf5(info: FileInfo) -> list[EpisodeRef]:
    with open_hdf5(info) as file:
        numbers = [match[1] for name in file.root if (match := re.fullmatch("episode_([0-9]+)", name))]
    if not numbers:
        raise EpisodeError(f"{info.uri} has no group `episode_N`, so it is no Minari file. Copy it again.")
    return [EpisodeRef(number, (info,), (int(number),)) for number in numbers]


def _in_arrow(tree: Tree, folder: str) -> Iterator[EpisodeRef]:
    """The dataset's metadata changes with each new episode, so only the shapes from it go into an episode's stamp."""
    described = tree.files[folder + _METADATA]
    with explained(described):
        document = read_json(described)
        spaces = {"observations": document["observation_space"], "actions": document["action_space"]}
        shapes = json.dumps({key: shape for name in spaces for key, shape in _shapes(name, json.loads(spaces[name]))})
    own_file = re.compile(rf"{re.escape(folder)}([0-9]+)/(part-0\.(arrow|parquet)|{_METADATA})")
    episodes = defaultdict(list)
    for match in filter(None, map(own_file.fullmatch, tree.files)):
        episodes[match[1]].append(tree.files[match[0]])
    for number, files in episodes.items():
        files.sort(reverse=True)  # the metadata comes last
        ref = partial(EpisodeRef, number, tuple(files))
        if files[0].uri.endswith(_METADATA):
            yield ref(problem=f"{posixpath.dirname(files[0].uri)} has no part-0 file. Restore it.", files_missing=True)
        else:
            yield ref(notes=shapes)


def _shapes(key: str, space: dict[str, Any]) -> Iterator[tuple[str, list[int]]]:
    """The shape of each Box in a space. Arrow stores its rows flattened."""
    parts = space.get("subspaces", {})
    for name, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
        yield from _shapes(f"{key}/{name}", part)
    if space["type"] == "Box":
        yield key, space["shape"]
