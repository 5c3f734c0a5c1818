"""What the HDF5 formats share: telling them apart, and reading a group as an episode."""

import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any, ClassVar

import h5py
import numpy as np

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Camera
from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo
from latentmill.sources import suffixes
from latentmill.sources.columns import ChosenArrays, Defaults, is_image
from latentmill.sources.damage import explained
from latentmill.sources.filetypes.hdf5 import Hdf5File
from latentmill.sources.source import Evidence, Source
from latentmill.sources.tree import Tree


class Hdf5Source(Source):
    layout: ClassVar[str]  # what `_layout` returns for this format's files

    @classmethod
    def recognises(cls, tree: Tree) -> bool:
        return cls.layout in known_layouts(tree)

    @classmethod
    def evidence_in(cls, tree: Tree) -> Evidence:
        """In a folder with several layouts, the first file with a known one decides."""
        return Evidence.LAYOUT if next(known_layouts(tree), None) == cls.layout else Evidence.NONE


class Hdf5Group:
    """The arrays of one episode, by their path from its group. A format may correct `pictures` and `skipped`."""

    def __init__(self, file: Hdf5File, path: str = "", *, depth: int) -> None:
        file.drop_readers()  # those of the previous episode in this file
        self._file, self._path = file, path
        self.arrays, self.skipped = file.contents(path or "/", depth)
        self.pictures = [key for key, array in self.arrays.items() if array.shape and is_image(array.shape)]

    def add_compressed_pictures(self) -> None:
        """Also count the arrays that have a JPEG or PNG in each row as pictures."""
        paths = {key: posixpath.join(self._path, key) for key in self.arrays}
        self.pictures = [key for key in paths if key in self.pictures or self._file.holds_pictures(paths[key])]

    def metadata(self) -> dict[str, Any]:
        return self._file.metadata(self._path or "/")

    def frames(self, key: str) -> Camera:
        return self._file.frames(posixpath.join(self._path, key))

    def column(self, key: str) -> np.ndarray:
        return self._file.array(posixpath.join(self._path, key))

    def choose(self, spec: SourceSpec, defaults: Defaults, left_out: Collection[str] = ()) -> ChosenArrays:
        """By default, every array with rows is a column, unless it holds pictures or is `left_out`."""
        columns = [key for key, array in self.arrays.items() if array.shape and key not in (*self.pictures, *left_out)]
        where = f"{self._file.info.uri}: `{self._path}`" if self._path else self._file.info.uri
        defaults = replace(defaults, columns=columns, pictures=self.pictures, skipped=self.skipped)
        return defaults.choose(spec, self.arrays, where)


@contextmanager
def open_hdf5(info: FileInfo) -> Iterator[Hdf5File]:
    with explained(info), closing(Hdf5File(info)) as file:
        yield file


def known_layouts(tree: Tree) -> Iterator[str]:
    """The layouts of the first eight HDF5 files. Each file is opened only when its layout is asked for."""
    return filter(None, (_layout(tree.files[name]) for name in sorted(tree.ending(*suffixes.HDF5))[:8]))


@lru_cache(16)
def _layout(info: FileInfo) -> str | None:
    with suppress(EpisodeError), open_hdf5(info) as file:
        if "ep_len" in file.root or "ep_offset" in file.root:
            return "flat"
        if "observations/images" in file.root or "observations/qpos" in file.root:
            return "aloha"
        if isinstance(data := file.root.get("data"), h5py.Group) and any(name.startswith("demo") for name in data):
            return "libero" if "problem_info" in data.attrs else "robomimic"
        names = set(islice(file.root, 32))
        if any(re.fullmatch("traj_[0-9]+", name) for name in names):
            return "maniskill"
        if names >= {"joint_action", "observation"}:
            return "robotwin"
        if names >= {"data_format_version", "vision"}:
            return "xpolicylab"
        if isinstance(frames := file.root.get("frames"), h5py.Dataset) and frames.shape and is_image(frames.shape):
            return "plain"
    return None
