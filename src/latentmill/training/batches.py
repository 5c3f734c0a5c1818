"""Batches that are gathered at once, and that an ordinary DataLoader passes on without taking them apart."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

Tensors = dict[str, Tensor]


class WindowIndex:
    """Numbers the windows of all episodes in turn. It costs memory for each episode, and none for each window."""

    def __init__(self, transitions: np.ndarray, span: int, hop: int) -> None:
        self.counts = np.maximum(0, (transitions - span) // hop + 1)
        self.firsts = np.concatenate([[0], np.cumsum(self.counts)])
        self._hop = hop

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def locate(self, indices: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each window's episode, and the latent step at which it starts."""
        wanted = np.asarray(indices, np.int64)
        if ((wanted < -len(self)) | (wanted >= len(self))).any():
            raise IndexError(f"There are {len(self):,} windows, and so none at {wanted[np.abs(wanted).argmax()]}.")
        wanted = wanted % max(1, len(self))
        episodes = np.searchsorted(self.firsts, wanted, side="right") - 1
        return episodes, (wanted - self.firsts[episodes]) * self._hop


class Gathering(Dataset[Tensors], ABC):
    _index: WindowIndex

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Tensors:
        return {name: values[0] for name, values in self._gather(*self._index.locate([operator.index(index)])).items()}

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Tensors]:
        return _Batch(self._gather(*self._index.locate(indices)), len(indices))

    @abstractmethod
    def _gather(self, episodes: np.ndarray, starts: np.ndarray) -> Tensors:
        """The windows that start at these steps of these episodes, stacked."""


class _Item(Tensors):
    pass


class _Batch(Sequence[Tensors]):
    """To a `collate_fn` of the user's own it is a list of dicts."""

    def __init__(self, tensors: Tensors, size: int) -> None:
        self.tensors, self._size = tensors, size
        self.items: dict[int, _Item] = {}

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        if isinstance(rows := range(self._size)[index], range):
            return [self[row] for row in rows]
        if rows not in self.items:
            self.items[rows] = _Item({name: values[rows] for name, values in self.tensors.items()})
        return self.items[rows]


def _collate(batch: Sequence[Tensors], **_: Any) -> Tensors:
    is_untouched = isinstance(batch, _Batch) and len(batch.items) == 1 < len(batch)  # torch has looked at the first
    return batch.tensors if is_untouched else default_collate([dict(item) for item in batch])  # type: ignore[attr-defined]


default_collate_fn_map[_Item] = _collate
