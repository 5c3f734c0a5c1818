"""Arrays in .npy, .npz and .pt files, read a few rows at a time and with nothing unpickled."""

import io
import math
import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

import numpy as np

from latentmill.core.episode import Frames
from latentmill.core.errors import EpisodeError
from latentmill.core.uris import FileInfo, is_remote
from latentmill.sources.damage import explained
from latentmill.sources.limits import CHUNK_BYTES, check_frame_shape, check_size
from latentmill.storage import storage_of

SUFFIXES = (".npy", ".npz", ".pt")


@dataclass(frozen=True)
class Stored:
    """An array that is still in its file, in row-major order."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    open: Callable[[], AbstractContextManager[IO[bytes]]]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice) -> "Stored":
        if isinstance(rows, int):
            return replace(self, shape=self.shape[1:], offset=self.offset + rows * self.row_bytes)
        start, stop, _ = rows.indices(len(self))
        return replace(self, shape=(stop - start, *self.shape[1:]), offset=self.offset + start * self.row_bytes)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def chunks(self) -> Iterator[np.ndarray]:
        rows = max(1, CHUNK_BYTES // max(1, self.row_bytes))
        with self.open() as file:
            file.seek(self.offset)
            for start in range(0, len(self), rows):
                yield self._read(file, (min(rows, len(self) - start), *self.shape[1:]))

    def load(self) -> np.ndarray:
        with self.open() as file:
            file.seek(self.offset)
            return self._read(file, self.shape)

    def _read(self, file: IO[bytes], shape: tuple[int, ...]) -> np.ndarray:
        check_size(size := math.prod(shape) * self.dtype.itemsize, self.name)
        return np.frombuffer(file.read(size), self.dtype).reshape(shape)


Array = Stored | np.ndarray


def load(array: Array) -> np.ndarray:
    return array.load() if isinstance(array, Stored) else array


def frames_of(array: Array, where: str) -> Frames:
    if not array.shape:
        raise EpisodeError(f"{where} has a single value for its frames. Check `source.cameras`.")
    check_frame_shape(array.shape[1:], where)
    if isinstance(array, Stored):
        return Frames(len(array), array.chunks)
    rows = max(1, CHUNK_BYTES // max(1, array[:1].nbytes))
    return Frames(len(array), lambda: (array[start : start + rows] for start in range(0, len(array), rows)))


def read_arrays(info: FileInfo, name: str, trust_pickle: bool) -> dict[str, Array]:
    """A file's one array as `name`, or its several as `<name>.<key>`."""
    if info.uri.lower().endswith(".pt"):
        return flatten(read_torch(info, trust_pickle), name)
    with explained(info):
        if info.uri.lower().endswith(".npy"):
            return _npy(partial(storage_of(info.uri).open, info.uri), info.size, info.uri, name, trust_pickle)
        with _archive(info) as archive:
            sizes = {item.filename: item.file_size for item in archive.infolist() if item.filename.endswith(".npy")}
        arrays: dict[str, Array] = {}
        for member, size in sizes.items():
            key = member.removesuffix(".npy")
            # `np.savez(path, array)` names its one array arr_0.
            full_name = name if name and len(sizes) == 1 and key in ("arr_0", name) else f"{name}.{key}".lstrip(".")
            arrays |= _npy(partial(_member, info, member), size, f"{info.uri}: `{key}`", full_name, trust_pickle)
        return arrays


def read_torch(info: FileInfo, trust_pickle: bool) -> Any:
    import torch

    # NumPy arrays of numbers are plain data, which torch's safe loader takes once it is told so.
    numbers = [type(np.dtype(code)) for code in "?bBhHiIlLqQefdUS"]
    builders = [np.zeros(1).__reduce__()[0], np.float32(0).__reduce__()[0]]
    older = [(builder, f"numpy.core.multiarray.{builder.__name__}") for builder in builders]  # type: ignore[union-attr]
    allowed: list[Any] = [np.ndarray, np.dtype, *numbers, *builders, *older]
    with explained(info), torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
        can_map = not is_remote(info.uri) and zipfile.is_zipfile(info.uri)
        if not can_map:
            check_size(info.size, info.uri)
        source = info.uri if can_map else io.BytesIO(storage_of(info.uri).read(info.uri))
        try:
            return torch.load(source, map_location="cpu", weights_only=not trust_pickle, mmap=can_map)
        except pickle.UnpicklingError as error:
            if "GLOBAL" not in str(error) and "got <class" not in str(error):
                raise ValueError("it is not a PyTorch file") from None
            raise _needs_pickle(info.uri) from None


def flatten(value: Any, name: str = "") -> dict[str, Array]:
    """The arrays in tensors, dicts and lists of steps, under dotted names. A list of dicts gives a dict of arrays."""
    if isinstance(value, Mapping):
        parts = (flatten(item, f"{name}.{key}" if name else str(key)) for key, item in value.items())
        return {key: array for part in parts for key, array in part.items()}
    if isinstance(value, list | tuple) and value:
        with suppress(ValueError):  # plain numbers, as in JSON, need no walking through
            if _is_number(value) and (numbers := np.array(value)).dtype.kind in "biuf":
                return {name: numbers}
        steps = [flatten(step, name) for step in value]
        return {key: _stack(key, steps) for key in dict.fromkeys(key for step in steps for key in step)}
    if hasattr(value, "detach"):
        value = (value.float() if "bfloat16" in str(value.dtype) else value).detach().numpy()
    is_data = isinstance(value, np.ndarray | np.generic | bool | int | float | str)
    return {name: np.asarray(value)} if is_data else {}


def _is_number(value: Any) -> bool:
    return _is_number(value[0]) if isinstance(value, list) and value else isinstance(value, int | float)


def _stack(key: str, steps: list[dict[str, Array]]) -> np.ndarray:
    """Only the last step may lack a value. Otherwise the result is the complaint, raised if the job reads it."""
    present = [index for index, step in enumerate(steps) if key in step]
    rows = [load(steps[index][key]) for index in present]
    if present != list(range(len(present))) or len(present) < len(steps) - 1 or len({r.shape for r in rows}) > 1:
        return np.array(f"`{key}` is missing from some of the {len(steps)} steps, or changes its shape", object)
    return np.stack(rows)


def _npy(
    open_file: Callable[[], AbstractContextManager[IO[bytes]]], size: int, where: str, name: str, trust_pickle: bool
) -> dict[str, Array]:
    with open_file() as file:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_column_major, dtype = read_header(file)
        offset = file.tell()
        if dtype.hasobject:
            if not trust_pickle:
                raise _needs_pickle(where)
            return flatten(pickle.load(file).tolist(), name)
    if (claimed := math.prod(shape) * dtype.itemsize) > size - offset or min(shape, default=0) < 0:
        raise EpisodeError(
            f"{where} is truncated: it claims {dtype} {shape}, or {claimed:,} bytes, and holds {size - offset:,}. "
            "Copy it again."
        )
    if is_column_major:
        return {name: Stored(where, shape[::-1], dtype, offset, open_file).load().T}
    return {name: Stored(where, shape, dtype, offset, open_file)}


@contextmanager
def _archive(info: FileInfo) -> Iterator[zipfile.ZipFile]:
    with storage_of(info.uri).open(info.uri) as file, zipfile.ZipFile(file) as archive:
        yield archive


@contextmanager
def _member(info: FileInfo, member: str) -> Iterator[IO[bytes]]:
    with explained(info), _archive(info) as archive, archive.open(member) as file:
        yield file


def _needs_pickle(where: str) -> EpisodeError:
    return EpisodeError(
        f"{where} holds Python objects, and unpickling them can run any code. Save plain arrays, or set "
        "`source.trust_pickle: true` if you trust the source."
    )
