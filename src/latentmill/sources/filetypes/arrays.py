"""Read .npy, .npz and .pt files a few rows at a time. Nothing is unpickled unless the job allows it."""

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
from latentmill.sources.embedded import open_file, read_file
from latentmill.sources.limits import CHUNK_BYTES, check_expansion, check_frame_shape, check_size


@dataclass(frozen=True)
class Stored:
    """A row-major array in a file, which is read on demand."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    file_size: int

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
        check_size(size := math.prod(shape) * self.dtype.itemsize, self.name, self.file_size)
        return np.frombuffer(file.read(size), self.dtype).reshape(shape)


Array = Stored | np.ndarray


def load(array: Array) -> np.ndarray:
    return array.load() if isinstance(array, Stored) else array


def is_ragged(array: Array) -> bool:
    """Whether `flatten` could not stack this array's steps. The array then holds a message instead of values."""
    return array.dtype.hasobject and not array.shape


def frames_of(array: Array, where: str) -> Frames:
    if not array.shape:
        raise EpisodeError(f"{where} has a single value for its frames. Check `source.cameras`.")
    check_frame_shape(array.shape[1:], where)
    if isinstance(array, Stored):
        return Frames(len(array), array.chunks, last=array[-1:].load)
    rows = max(1, CHUNK_BYTES // max(1, array[:1].nbytes))
    starts = range(0, len(array), rows)
    return Frames(len(array), lambda: (array[start : start + rows] for start in starts), last=lambda: array[-1:])


def read_arrays(info: FileInfo, name: str, trust_pickle: bool) -> dict[str, Array]:
    """Open a file's arrays. A single array gets the key `name`, and several get `<name>.<key>`."""
    if info.uri.lower().endswith(".pt"):
        tensors = flatten(read_torch(info, trust_pickle), name)
        for key, tensor in tensors.items():  # an expanded tensor is stored as one value, whatever its shape
            check_expansion(load(tensor).nbytes, f"{info.uri}: `{key}`", info.size)
        return tensors
    with explained(info):
        if info.uri.lower().endswith(".npy"):
            return _npy(info, partial(open_file, info), info.size, info.uri, name, trust_pickle)
        with _archive(info) as archive:
            sizes = {item.filename: item.file_size for item in archive.infolist() if item.filename.endswith(".npy")}
        arrays: dict[str, Array] = {}
        for member, size in sizes.items():
            key = member.removesuffix(".npy")
            # `np.savez(path, array)` names its one array arr_0.
            full_name = name if name and len(sizes) == 1 and key in ("arr_0", name) else f"{name}.{key}".lstrip(".")
            where = f"{info.uri}: `{key}`"
            arrays |= _npy(info, partial(_member, info, member), size, where, full_name, trust_pickle)
        return arrays


def read_torch(info: FileInfo, trust_pickle: bool) -> Any:
    import torch

    # NumPy arrays of numbers run no code, but torch's safe loader accepts them only if their types are listed.
    numbers = [type(np.dtype(code)) for code in "?bBhHiIlLqQefdUS"]
    builders = [np.zeros(1).__reduce__()[0], np.float32(0).__reduce__()[0]]
    # NumPy 1 pickles the same functions under other names.
    renamed = [(own, f"numpy.core.multiarray.{own.__name__}") for own in builders]  # type: ignore[union-attr]
    allowed: list[Any] = [np.ndarray, np.dtype, *numbers, *builders, *renamed]
    with explained(info), torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
        can_map = not is_remote(info.uri) and zipfile.is_zipfile(info.uri)
        source = info.uri if can_map else io.BytesIO(read_file(info))
        try:
            return torch.load(source, map_location="cpu", weights_only=not trust_pickle, mmap=can_map)
        except pickle.UnpicklingError as error:
            if "GLOBAL" not in str(error) and "got <class" not in str(error):
                raise ValueError("it is not a PyTorch file") from None
            raise _needs_pickle(info.uri) from None


def read_pickle(info: FileInfo, name: str, trust_pickle: bool) -> dict[str, Array]:
    if not trust_pickle:
        raise _needs_pickle(info.uri)
    with explained(info), open_file(info) as file:
        return flatten(_without_object_arrays(pickle.load(file)), name)


def _without_object_arrays(value: Any) -> Any:
    """Recorders often collect numbers in arrays of Python objects."""
    if isinstance(value, Mapping):
        return {key: _without_object_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype.hasobject else value


def flatten(value: Any, name: str = "") -> dict[str, Array]:
    """Convert nested tensors, dicts and lists to arrays with dotted names. A list of dicts gives a dict of arrays."""
    if isinstance(value, Mapping):
        parts = (flatten(item, f"{name}.{key}" if name else str(key)) for key, item in value.items())
        return {key: array for part in parts for key, array in part.items()}
    if isinstance(value, list | tuple) and value:
        with suppress(ValueError):  # NumPy converts nested lists of numbers much faster
            if _is_number(value) and (numbers := np.array(value)).dtype.kind in "biuf":
                return {name: numbers}
        steps = [flatten(_nan_for_null(step), name) for step in value]
        return {key: _stack(key, steps) for key in dict.fromkeys(key for step in steps for key in step)}
    if hasattr(value, "detach"):
        value = (value.float() if "bfloat16" in str(value.dtype) else value).detach().numpy()
    is_data = isinstance(value, np.ndarray | np.generic | bool | int | float | str)
    return {name: np.asarray(value)} if is_data else {}


def _nan_for_null(step: Any) -> Any:
    """Keep the place of a null in a step's vector, so that the vector is not read as a shorter one."""
    if isinstance(step, Mapping):
        return {key: _nan_for_null(item) for key, item in step.items()}
    if isinstance(step, list) and any(item is None for item in step) and any(map(_is_number, step)):
        return [math.nan if item is None else item for item in step]
    return step


def _is_number(value: Any) -> bool:
    return _is_number(value[0]) if isinstance(value, list) and value else isinstance(value, int | float)


def _stack(key: str, steps: list[dict[str, Array]]) -> np.ndarray:
    """Stack one key of all steps. Only the last step may lack it; see `is_ragged` for the result otherwise."""
    present = [index for index, step in enumerate(steps) if key in step]
    rows = [load(steps[index][key]) for index in present]
    if present != list(range(len(present))) or len(present) < len(steps) - 1 or len({r.shape for r in rows}) > 1:
        return np.array(f"`{key}` is missing from some of the {len(steps)} steps, or changes its shape", object)
    return np.stack(rows)


def _npy(
    info: FileInfo,
    open_file: Callable[[], AbstractContextManager[IO[bytes]]],
    size: int,
    where: str,
    name: str,
    trust_pickle: bool,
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
        return {name: Stored(where, shape[::-1], dtype, offset, open_file, info.size).load().T}
    return {name: Stored(where, shape, dtype, offset, open_file, info.size)}


@contextmanager
def _archive(info: FileInfo) -> Iterator[zipfile.ZipFile]:
    with open_file(info) as file, zipfile.ZipFile(file) as archive:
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


def read_tensor(info: FileInfo, trust_pickle: bool) -> Array:
    """Open a PyTorch file that holds one tensor, so that its rows are read on demand."""
    with explained(info):
        if (stored := _in_place(info)) is not None:
            return stored
    content = flatten(read_torch(info, trust_pickle))
    if list(content) != [""] or is_ragged(content[""]):
        raise EpisodeError(f"{info.uri} does not hold a single tensor. Save one tensor in it.")
    check_expansion(load(content[""]).nbytes, info.uri, info.size)
    return content[""]


def _in_place(info: FileInfo) -> Stored | None:
    """None unless the file is a zip whose one storage holds a row-major tensor, as `torch.save` usually writes it."""
    import torch

    opener = partial(open_file, info)
    # TypeError is for a dtype that NumPy lacks.
    with suppress(zipfile.BadZipFile, pickle.UnpicklingError, TypeError), opener() as file:
        archive = zipfile.ZipFile(file)
        storages = [member for member in archive.infolist() if member.filename.split("/")[1:-1] == ["data"]]
        if len(storages) != 1 or storages[0].compress_type != zipfile.ZIP_STORED:
            return None
        with archive.open(storages[0]):
            start = file.tell()
        file.seek(0)
        tensor = torch.load(file, map_location="meta", weights_only=True)  # its shape and strides, without its values
        if isinstance(tensor, torch.Tensor) and tensor.is_contiguous():
            dtype = torch.empty(0, dtype=tensor.dtype).numpy().dtype
            offset = int(tensor.storage_offset()) * dtype.itemsize
            if offset + tensor.numel() * dtype.itemsize <= storages[0].file_size:
                return Stored(info.uri, tuple(tensor.shape), dtype, start + offset, opener, info.size)
    return None
