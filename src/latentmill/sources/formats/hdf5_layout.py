"""Detect which of the HDF5 formats a source has."""

import re
from contextlib import closing, suppress
from functools import lru_cache
from itertools import islice
from typing import Literal

import h5py

from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.sources import suffixes
from latentmill.sources.damage import explained
from latentmill.sources.filetypes.hdf5 import Hdf5File
from latentmill.sources.tree import Tree

Layout = Literal["flat", "robomimic", "libero", "aloha", "unknown"]


def layout_of(tree: Tree) -> Layout | None:
    """The first known layout among the first eight HDF5 files. None if the source has no HDF5 file."""
    files = _first_files(tree)
    layouts = (layout for file in files if (layout := _layout(file)) != "unknown")
    return next(layouts, "unknown") if files else None


def has_top_level(tree: Tree, *patterns: str) -> bool:
    """Whether one of the first eight HDF5 files has, for each pattern, a top-level group or array of that name."""
    return layout_of(tree) == "unknown" and any(
        all(any(re.fullmatch(pattern, name) for name in _top_level(file)) for pattern in patterns)
        for file in _first_files(tree)
    )


def _first_files(tree: Tree) -> list[FileInfo]:
    return [tree.files[name] for name in sorted(tree.ending(*suffixes.HDF5))[:8]]


@lru_cache(16)
def _top_level(info: FileInfo) -> list[str]:
    with suppress(EpisodeError), explained(info), closing(Hdf5File(info)) as file:
        return list(islice(file.root, 32))
    return []


@lru_cache(16)
def _layout(info: FileInfo) -> Layout:
    with suppress(EpisodeError), explained(info), closing(Hdf5File(info)) as file:
        if "ep_len" in file.root or "ep_offset" in file.root:
            return "flat"
        if "observations/images" in file.root or "observations/qpos" in file.root:
            return "aloha"
        if isinstance(data := file.root.get("data"), h5py.Group) and any(name.startswith("demo") for name in data):
            return "libero" if "problem_info" in data.attrs else "robomimic"
    return "unknown"
