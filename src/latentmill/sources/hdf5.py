"""Reading HDF5 files from a disk or a bucket, whatever their layout."""

import math
from collections.abc import Iterator

import h5py
import hdf5plugin  # noqa: F401  (registers Blosc, Zstandard and the other filters)
import numpy as np

from latentmill.core.episode import Frames
from latentmill.core.errors import EpisodeError, SourceError, describe, raise_if_machine_fault
from latentmill.core.storage import FileInfo, storage_of
from latentmill.sources.columns import is_image
from latentmill.sources.damage import explained
from latentmill.sources.limits import CHUNK_BYTES, check_frame_shape, check_size

SUFFIXES = (".h5", ".hdf5", ".hdf")


class Hdf5File:
    def __init__(self, info: FileInfo) -> None:
        self.info = info
        self._readers: dict[str, _RowReader] = {}
        # Through a file object HDF5 takes no lock, which would stop a collector from appending.
        self._stream = storage_of(info.uri).open(info.uri)
        try:
            with explained(info):
                self.root = h5py.File(self._stream, "r")
        except BaseException:
            self._stream.close()
            raise

    def datasets(self) -> dict[str, h5py.Dataset]:
        """The top-level arrays."""
        found = {}
        for name in self.root:
            if isinstance(self.root.get(name, getlink=True), h5py.ExternalLink) or (
                getattr(self.root[name], "is_virtual", False)
            ):
                raise SourceError(
                    f"{self.info.uri}: `{name}` lies in other files, where a change would go unnoticed. "
                    "Name the folder of those files as the source."
                )
            if isinstance(self.root[name], h5py.Dataset):
                found[name] = self.root[name]
        return found

    def frames(self, key: str, rows: range) -> Frames:
        """Read in runs that follow the array's storage chunks."""
        reader = self._reader(key)
        check_frame_shape(reader.row_shape, reader.name)
        return Frames(len(rows), lambda: reader.read(rows))

    def array(self, key: str, rows: range) -> np.ndarray:
        reader = self._reader(key)
        check_size(len(rows) * reader.row_bytes, reader.name)
        values = np.concatenate(list(reader.read(rows)))
        if values.dtype.kind == "O" and h5py.check_string_dtype(self.root[key].dtype):
            return np.char.decode(values.astype(bytes), "utf-8", "backslashreplace")
        return values

    def close(self) -> None:
        self.root.close()
        self._stream.close()

    def _reader(self, key: str) -> "_RowReader":
        if key not in self._readers:
            self._readers[key] = _RowReader(self.root[key], f"{self.info.uri}: `{key}`")
        return self._readers[key]


class _RowReader:
    """Keeps the last chunk, which the next episode often starts in, so that each is decompressed once."""

    def __init__(self, dataset: h5py.Dataset, name: str) -> None:
        self._dataset = dataset
        self.name = name
        self.row_shape: tuple[int, ...] = dataset.shape[1:]
        self.row_bytes = max(1, math.prod(self.row_shape) * dataset.dtype.itemsize)
        self._chunk_rows = dataset.chunks[0] if dataset.chunks else 1
        check_size(self._chunk_rows * self.row_bytes, f"{name}: one chunk")
        if dataset.size and not dataset.chunks and not dataset.id.get_storage_size():
            raise EpisodeError(f"{name} was never written. Record it again.")
        self._kept: tuple[int, np.ndarray] | None = None

    def read(self, rows: range) -> Iterator[np.ndarray]:
        size = self._chunk_rows
        start = rows.start
        while start < rows.stop:
            whole_chunks = min(rows.stop - start, max(size, CHUNK_BYTES // self.row_bytes)) // size
            if start % size == 0 and whole_chunks:
                run = self._load(start, start + whole_chunks * size)
            else:
                first = start - start % size
                if self._kept is None or self._kept[0] != first:
                    self._kept = first, self._load(first, min(first + size, len(self._dataset)))
                run = self._kept[1][start - first : rows.stop - first]
            start += len(run)
            yield run

    def _load(self, start: int, stop: int) -> np.ndarray:
        try:
            values = self._dataset[start:stop]
        except OSError as error:
            raise_if_machine_fault(error, f"Reading {self.name}")
            raise EpisodeError(
                f"{self.name} has a corrupt chunk in rows {start} to {stop - 1}: {describe(error)}. "
                "Copy the file again, or list the episode under `source.exclude`."
            ) from None
        if self._dataset.chunks and values.dtype.kind in "iuf" and is_image(values.shape):
            self._check_written(values, start)
        return values

    def _check_written(self, frames: np.ndarray, start: int) -> None:
        """A chunk that was never written reads as blank frames, without an error."""
        for row in range(0, len(frames), self._chunk_rows):
            corner = (start + row,) + (0,) * (frames.ndim - 1)
            is_blank = frames[row].flat[0] == self._dataset.fillvalue and (frames[row] == frames[row].flat[0]).all()
            if is_blank and self._dataset.id.get_chunk_info_by_coord(corner).byte_offset is None:
                raise EpisodeError(
                    f"{self.name} was never written from row {start + row}. "
                    "Record the episode again, or list it under `source.exclude`."
                )
