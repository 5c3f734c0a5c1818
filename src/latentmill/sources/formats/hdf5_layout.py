"""Detect which of the HDF5 formats a source has."""

from contextlib import closing, suppress
from functools import lru_cache
from itertools import islice
from typing import Literal

import h5py

from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.sources import suffixes
from latentmill.sources.damage import explained
from latentmill.sources.readers.hdf5 import Hdf5File
from latentmill.sources.tree import Tree

Layout = Literal["flat", "robomimic", "libero", "aloha", "unknown"]


def layout_of(tree: Tree) -> Layout | None:
    """The first known layout among the first eight HDF5 files. None if the source has no HDF5 file."""
    files = [tree.files[name] for name in sorted(tree.ending(*suffixes.HDF5))]
    layouts = (layout for file in islice(files, 8) if (layout := _layout(file)) != "unknown")
    return next(layouts, "unknown") if files else None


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
