"""PyTorch batches. An ordinary DataLoader passes them on without splitting and restacking them."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data._utils.collate import default_collate_fn_map

from latentmill.training.batches import Batch, Item, Items
from latentmill.training.frameworks import NumPy, Shared


class Torch(NumPy):
    def convert(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values)

    def zeros(self, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
        return like.new_zeros(shape)

    def copy(self, target: np.ndarray, source: np.ndarray) -> None:
        """torch converts float16 with vector instructions, which NumPy does not."""
        if source.dtype == np.float16:
            torch.from_numpy(target).copy_(torch.from_numpy(source))
        else:
            super().copy(target, source)

    def normal(self, generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """torch draws two to three times as fast as NumPy."""
        seeded = torch.Generator().manual_seed(int(generator.integers(2**63)))
        return torch.randn(shape, generator=seeded, dtype=torch.float32, device="cpu").numpy()

    def shared_zeros(self, size: int, dtype: str) -> Shared:
        return _SharedTensor(torch.zeros(size, dtype=getattr(torch, dtype), device="cpu"))

    def map_file(self, path: str) -> memoryview:
        """A private map, since torch warns of read-only arrays."""
        size = Path(path).stat().st_size
        return torch.from_file(path, shared=False, size=size, dtype=torch.uint8).numpy().data

    def add_base_class(self, instance: object, name: str) -> None:
        """Trainers test for these classes. Inheriting from them in the usual way would make NumPy users need torch."""
        if not isinstance(instance, getattr(data, name)):
            own: type = type(instance)
            instance.__class__ = _subclass(own, name)


class _SharedTensor:
    """Also shared with workers that are spawned."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor.share_memory_()
        self._values = tensor.numpy()

    def numpy(self) -> np.ndarray:
        return self._values

    def __reduce__(self) -> tuple[Any, ...]:
        return _SharedTensor, (self._tensor,)


@cache
def _subclass(own: type, name: str) -> type:
    def reduce(self: object) -> tuple[Any, ...]:
        return _blank, (own, name), self.__getstate__()

    return type(own.__name__, (own, getattr(data, name)), {"__reduce__": reduce, "__doc__": own.__doc__})


def _blank(own: type, name: str) -> object:
    return object.__new__(_subclass(own, name))


def _collate(items: Sequence[Batch], **_: Any) -> Batch:
    """Return the batch as it is already stacked, unless a `collate_fn` took items out and may have changed them."""
    # torch itself takes out the first item, to see its type.
    if isinstance(items, Items) and len(items.taken) == 1 < len(items):
        return {
            name: torch.from_numpy(own) if isinstance(own, np.ndarray) else own for name, own in items.batch.items()
        }
    return data.default_collate([dict(item) for item in items])


default_collate_fn_map[Item] = _collate
