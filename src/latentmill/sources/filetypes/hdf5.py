"""Read arrays from an HDF5 file on a disk or in a bucket."""

import math
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np

from latentmill.core.episode import Camera
from latentmill.core.errors import EpisodeError, SourceError, describe, raise_if_machine_fault
from latentmill.core.uris import FileInfo
from latentmill.filesystems import open_file
from latentmill.sources.damage import ColumnError, explained
from latentmill.sources.filetypes import images
from latentmill.sources.filetypes.chunked import ChunkedRows, never_written

_PICTURES_AT_ONCE = 64
_BLOSC = 32001  # its number among HDF5's filters


class GroupContents(NamedTuple):
    arrays: dict[str, h5py.Dataset]
    skipped: dict[str, str]  # groups and links that are not followed, and why


class _DatasetReader(NamedTuple):
    rows: ChunkedRows
    written: set[int] | None  # the first rows of the chunks that were written; None if all were


class Hdf5File:
    """The file closes when the last reference goes, since frames may be read after the source opened another."""

    def __init__(self, info: FileInfo) -> None:
        self.info = info
        self._readers: dict[str, _DatasetReader] = {}
        with explained(info):
            # Given a file object, HDF5 takes no file lock. A lock would stop a recorder from appending.
            stream = open_file(info)
            try:
                self.root = h5py.File(stream, "r")
            except BaseException:
                stream.close()
                raise
        self.close = weakref.finalize(self, _close, self.root, stream)

    def contents(self, group: str = "/", depth: int = 0) -> GroupContents:
        """The arrays in a group and in `depth` levels below it, by their path from that group."""
        found, members = GroupContents({}, {}), self.root[group]
        for name in members:
            link = members.get(name, getlink=True)
            if isinstance(link, h5py.SoftLink) and members.get(name) is None:
                found.skipped[name] = "It is a link to nothing. Restore its target."
            elif isinstance(link, h5py.ExternalLink) or getattr(member := members[name], "is_virtual", False):
                raise SourceError(
                    f"{self.info.uri}: `{name}` lies in other files, where a change would go unnoticed. "
                    "Name the folder of those files as the source."
                )
            elif isinstance(member, h5py.Dataset):
                found.arrays[name] = member
            elif isinstance(member, h5py.Group) and depth:
                inner = self.contents(member.name, depth - 1)
                found.arrays.update((f"{name}/{key}", array) for key, array in inner.arrays.items())
                found.skipped.update((f"{name}/{key}", why) for key, why in inner.skipped.items())
            elif isinstance(member, h5py.Group) and len(member):
                found.skipped[name] = "It is a group, nested deeper than this format reads. Move its arrays up."
        return found

    def metadata(self, group: str = "/") -> dict[str, Any]:
        """A group's attributes, and its arrays that hold a single value."""
        singles = {key: array[()] for key, array in self.contents(group).arrays.items() if array.shape == ()}
        found = {**self.root[group].attrs, **singles}
        return {key: None if isinstance(value, h5py.Empty) else value for key, value in found.items()}

    def frames(self, key: str, rows: range | None = None) -> Camera:
        """A camera from an array of pixels, or from an array with one JPEG or PNG in each row."""
        reader = self._reader(key).rows
        rows = range(reader.shape[0]) if rows is None else rows

        def pictures() -> Iterator[tuple[FileInfo, bytes]]:
            chunks = reader.read(rows)
            if (dataset := self.root[key]).dtype.kind == "O":  # the reader cannot know the size of such rows
                spans = (rows[start : start + _PICTURES_AT_ONCE] for start in range(0, len(rows), _PICTURES_AT_ONCE))
                chunks = (_load(dataset, reader.name, span.start, span.stop) for span in spans)
            return ((self.info, bytes(row)) for chunk in chunks for row in chunk)

        if len(reader.shape) <= 2 and self.holds_pictures(key):
            self._check_written(key, rows)
            return images.EncodedPictures(len(rows), pictures)
        frames = reader.frames(rows)
        self._check_written(key, rows)
        return replace(frames, chunks=lambda: self._keeping_open(frames.chunks()))

    def holds_pictures(self, key: str) -> bool:
        """Whether each row is a JPEG or PNG, either padded with zeros or of variable length."""
        dataset = self.root[key]
        is_bytes = (dataset.ndim, dataset.dtype) == (2, np.uint8) or (dataset.ndim == 1 and dataset.dtype.kind in "OSV")
        return is_bytes and dataset.size > 0 and bytes(dataset[0]).startswith((b"\xff\xd8\xff", b"\x89PNG"))

    def array(self, key: str, rows: range | None = None) -> np.ndarray:
        if rows is None and not self.root[key].shape:
            return np.asarray(self.root[key])
        reader = self._reader(key).rows
        rows = range(reader.shape[0]) if rows is None else rows
        self._check_written(key, rows)
        values = reader.array(rows)
        if values.dtype.kind == "O" and h5py.check_string_dtype(self.root[key].dtype):
            return np.char.decode(values.astype(bytes), "utf-8", "backslashreplace")
        return values

    def drop_readers(self) -> None:
        """Free the cached chunks. A format whose episodes share no array calls this between episodes."""
        self._readers = {}

    def _keeping_open(self, chunks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """This generator refers to `self`, which keeps the file open while it runs."""
        yield from chunks

    def _reader(self, key: str) -> _DatasetReader:
        if key not in self._readers:
            dataset, name = self.root[key], f"{self.info.uri}: `{key}`"
            _load_filters(dataset, name)
            load = partial(_unblosc if _is_plain_blosc(dataset) else _load, dataset, name)
            chunk_rows = (dataset.chunks or (1,))[0]
            rows = ChunkedRows(name, dataset.shape, dataset.dtype, chunk_rows, load, self.info.size)
            self._readers[key] = _DatasetReader(rows, _written_chunks(dataset))
        return self._readers[key]

    def _check_written(self, key: str, rows: range) -> None:
        """HDF5 returns the fill value for a chunk that was never written, and raises no error."""
        reader, written = self._reader(key)
        if written is not None and rows:
            for first in range(rows.start - rows.start % reader.chunk_rows, rows.stop, reader.chunk_rows):
                if first not in written:
                    raise never_written(reader.name, max(first, rows.start))


def _written_chunks(dataset: h5py.Dataset) -> set[int] | None:
    if not dataset.size:
        return None
    if not dataset.chunks:
        return None if dataset.id.get_storage_size() else set()
    grid = [-(-size // step) for size, step in zip(dataset.shape, dataset.chunks, strict=True)]
    if dataset.id.get_num_chunks() == math.prod(grid):
        return None
    first_rows: list[int] = []
    dataset.id.chunk_iter(lambda chunk: first_rows.append(chunk.chunk_offset[0]))
    return {row for row, chunks in Counter(first_rows).items() if chunks == math.prod(grid[1:])}


def _load_filters(dataset: h5py.Dataset, name: str) -> None:
    """Import hdf5plugin if the dataset needs a filter that h5py lacks."""
    settings = dataset.id.get_create_plist()
    for number, *_ in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            import hdf5plugin  # noqa: F401  (registers Blosc, Zstandard and the other filters)
        if not h5py.h5z.filter_avail(number):
            problem = f"uses HDF5 filter {number}, which is not supported. Save it with gzip or Blosc."
            raise ColumnError(f"{name} {problem}", f"It {problem}")


def _close(root: h5py.File, stream: BinaryIO) -> None:
    root.close()
    stream.close()


def _is_plain_blosc(dataset: h5py.Dataset) -> bool:
    settings = dataset.id.get_create_plist()
    has_only_blosc = settings.get_nfilters() == 1 and settings.get_filter(0)[0] == _BLOSC
    return has_only_blosc and dataset.dtype == np.uint8 and dataset.chunks[1:] == dataset.shape[1:]


def _unblosc(dataset: h5py.Dataset, name: str, start: int, stop: int) -> np.ndarray:
    """Read whole chunks of frames in less than half the time of HDF5's filter. That reads and reports anything odd."""
    from numcodecs import blosc

    blosc.use_threads = False  # each core has a decode process of its own
    firsts = range(start, stop, dataset.chunks[0])
    chunks = np.empty((len(firsts), *dataset.chunks), np.uint8)
    with suppress(OSError, RuntimeError):
        for first, chunk in zip(firsts, chunks, strict=True):
            is_unfiltered, data = dataset.id.read_direct_chunk((first, *[0] * (dataset.ndim - 1)))
            # Blosc does not check the two sizes in its header against the buffers.
            sizes = [int.from_bytes(data[at : at + 4], "little") for at in (4, 12)]
            if is_unfiltered or sizes != [chunk.nbytes, len(data)]:
                break
            blosc.decompress(data, chunk)
        else:
            return chunks.reshape(-1, *dataset.shape[1:])[: stop - start]
    return _load(dataset, name, start, stop)


def _load(dataset: h5py.Dataset, name: str, start: int, stop: int) -> np.ndarray:
    try:
        return dataset[start:stop]
    except OSError as error:
        raise_if_machine_fault(error, f"Reading {name}")
        raise EpisodeError(
            f"{name} has a corrupt chunk in rows {start} to {stop - 1}: {describe(error)}. "
            "Copy the file again, or list the episode under `source.exclude`."
        ) from None
