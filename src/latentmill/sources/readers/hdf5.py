"""Reading HDF5 files from a disk or a bucket, whatever their layout."""

import weakref
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from typing import BinaryIO, Literal

import h5py
import numpy as np

from latentmill.core.episode import Camera
from latentmill.core.errors import EpisodeError, SourceError, describe, raise_if_machine_fault
from latentmill.core.uris import FileInfo
from latentmill.sources.columns import is_image
from latentmill.sources.damage import explained
from latentmill.sources.readers import images
from latentmill.sources.readers.chunked import ChunkedRows
from latentmill.sources.readers.hdf5_chunks import DirectReader, Loader
from latentmill.sources.tree import Tree
from latentmill.storage import storage_of

SUFFIXES = (".h5", ".hdf5", ".hdf")
Layout = Literal["flat", "robomimic", "libero", "aloha", "unknown"]


class Hdf5File:
    """Frames may be read after a source has moved on to another file, so it closes itself once nothing needs it."""

    def __init__(self, info: FileInfo) -> None:
        self.info = info
        self._rows: dict[str, ChunkedRows] = {}
        self._direct = DirectReader(info)
        # Through a file object HDF5 takes no lock, which would stop a collector from appending.
        stream = storage_of(info.uri).open(info.uri)
        try:
            with explained(info):
                self.root = h5py.File(stream, "r")
        except BaseException:
            stream.close()
            raise
        self.close = weakref.finalize(self, _close, self.root, stream)

    def datasets(self, group: str = "/", depth: int = 0) -> dict[str, h5py.Dataset]:
        """The arrays in a group, and in `depth` levels below it, by their path from there."""
        found, members = {}, self.root[group]
        for name in members:
            if isinstance(members.get(name, getlink=True), h5py.ExternalLink) or (
                getattr(member := members[name], "is_virtual", False)
            ):
                raise SourceError(
                    f"{self.info.uri}: `{name}` lies in other files, where a change would go unnoticed. "
                    "Name the folder of those files as the source."
                )
            if isinstance(member, h5py.Dataset):
                found[name] = member
            elif depth and isinstance(member, h5py.Group):
                found |= {f"{name}/{key}": array for key, array in self.datasets(member.name, depth - 1).items()}
        return found

    def frames(self, key: str, rows: range | None = None) -> Camera:
        """Of pixels, or of one encoded picture in each row."""
        reader = self._reader(key)
        rows = range(reader.shape[0]) if rows is None else rows

        def pictures() -> Iterator[tuple[FileInfo, bytes]]:
            return ((self.info, bytes(row)) for chunk in reader.read(rows) for row in chunk)

        if len(reader.shape) < 3 and _holds_pictures(self.root[key]):
            return images.Pictures(len(rows), pictures)
        frames = reader.frames(rows)
        return replace(frames, chunks=lambda: self._while_open(frames.chunks()))

    def array(self, key: str, rows: range | None = None) -> np.ndarray:
        if rows is None and not self.root[key].shape:
            return np.asarray(self.root[key])
        values = self._reader(key).array(range(len(self.root[key])) if rows is None else rows)
        if values.dtype.kind == "O" and h5py.check_string_dtype(self.root[key].dtype):
            return np.char.decode(values.astype(bytes), "utf-8", "backslashreplace")
        return values

    def forget_rows(self) -> None:
        """For a layout in which no two episodes share an array."""
        self._rows = {}

    def _while_open(self, chunks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """The generator holds on to `self`."""
        yield from chunks

    def _reader(self, key: str) -> ChunkedRows:
        if key not in self._rows:
            dataset, name = self.root[key], f"{self.info.uri}: `{key}`"
            if dataset.size and not dataset.chunks and not dataset.id.get_storage_size():
                raise EpisodeError(f"{name} was never written. Record it again.")
            _load_filters(dataset, name)
            direct = self._direct.loader(dataset) if is_image(dataset.shape) else None
            load = partial(_load, dataset, name, direct)
            chunk_rows = dataset.chunks[0] if dataset.chunks else 1
            self._rows[key] = ChunkedRows(name, dataset.shape, dataset.dtype, chunk_rows, load)
        return self._rows[key]


def _load_filters(dataset: h5py.Dataset, name: str) -> None:
    """Import hdf5plugin if the dataset needs a filter that h5py lacks."""
    settings = dataset.id.get_create_plist()
    for number, *_ in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            import hdf5plugin  # noqa: F401  (registers Blosc, Zstandard and the other filters)
        if not h5py.h5z.filter_avail(number):
            raise EpisodeError(f"{name} uses HDF5 filter {number}, which is not supported. Save it with gzip or Blosc.")


def _holds_pictures(dataset: h5py.Dataset) -> bool:
    """JPEG or PNG in rows that are padded with zeros, or are of any length."""
    is_bytes = (dataset.ndim, dataset.dtype) == (2, np.uint8) or (dataset.ndim == 1 and dataset.dtype.kind in "OSV")
    return is_bytes and dataset.size > 0 and bytes(dataset[0]).startswith((b"\xff\xd8\xff", b"\x89PNG"))


def layout_of(tree: Tree) -> Layout | None:
    """That of the first HDF5 file that tells; None if there is no such file."""
    files = [tree.files[name] for name in sorted(tree.ending(*SUFFIXES))]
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


def _close(root: h5py.File, stream: BinaryIO) -> None:
    root.close()
    stream.close()


def _load(dataset: h5py.Dataset, name: str, direct: Loader | None, start: int, stop: int) -> np.ndarray:
    if direct and (values := direct(start, stop)) is not None:
        return values
    try:
        values = dataset[start:stop]
    except OSError as error:
        raise_if_machine_fault(error, f"Reading {name}")
        raise EpisodeError(
            f"{name} has a corrupt chunk in rows {start} to {stop - 1}: {describe(error)}. "
            "Copy the file again, or list the episode under `source.exclude`."
        ) from None
    if dataset.chunks and values.dtype.kind in "iuf" and is_image(values.shape):
        _check_written(dataset, name, values, start)
    return values


def _check_written(dataset: h5py.Dataset, name: str, frames: np.ndarray, start: int) -> None:
    """A chunk that was never written reads as blank frames, without an error."""
    for row in range(0, len(frames), dataset.chunks[0]):
        corner = (start + row,) + (0,) * (frames.ndim - 1)
        is_blank = frames[row].flat[0] == dataset.fillvalue and (frames[row] == frames[row].flat[0]).all()
        if is_blank and dataset.id.get_chunk_info_by_coord(corner).byte_offset is None:
            raise EpisodeError(
                f"{name} was never written from row {start + row}. "
                "Record the episode again, or list it under `source.exclude`."
            )
