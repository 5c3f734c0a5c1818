"""What differs between NumPy and PyTorch batches. Every other module here computes with NumPy."""

import mmap
import os
import sys
from typing import Any, Protocol

import numpy as np
import pyarrow as pa


class Shared(Protocol):
    """An array that a process shares with its loader's workers."""

    def numpy(self) -> np.ndarray: ...


class NumPy:
    """The plain way to do each thing. `Torch` overrides what torch does faster, or its DataLoader needs."""

    def convert(self, values: np.ndarray) -> Any:
        """Return what the user gets for an array."""
        return values

    def zeros(self, shape: tuple[int, ...], like: Any) -> Any:
        return np.zeros(shape, like.dtype)

    def copy(self, target: np.ndarray, source: np.ndarray) -> None:
        np.copyto(target, source, casting="unsafe")

    def normal(self, generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        return generator.standard_normal(shape, np.float32)

    def shared_zeros(self, size: int, dtype: str) -> Shared:
        return _SharedAcrossForks(np.zeros(size, dtype))

    def map_file(self, path: str) -> memoryview:
        with pa.memory_map(path) as file:  # Python's own mmap would keep a file descriptor open for each map
            return memoryview(file.read_buffer()).cast("B")

    def add_base_class(self, instance: object, name: str) -> None:
        """Make an object an instance of the framework's `Dataset` or `DistributedSampler`, if it has such classes."""


class _SharedAcrossForks:
    def __init__(self, values: np.ndarray) -> None:
        self._values = np.frombuffer(mmap.mmap(-1, max(1, values.nbytes)), values.dtype, len(values))
        self._values[:] = values

    def numpy(self) -> np.ndarray:
        return self._values

    def __reduce__(self) -> tuple[Any, ...]:
        return _SharedAcrossForks, (self._values,)


def process_group() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, once torch.distributed is set up."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def rank_and_world() -> tuple[int, int]:
    return process_group() or (int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1")))


def worker_id() -> int | None:
    """The number of this DataLoader worker, or None in any other process."""
    data = sys.modules.get("torch.utils.data")
    return worker.id if data and (worker := data.get_worker_info()) else None
