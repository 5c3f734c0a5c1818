"""Read a whole batch at once, and let an ordinary DataLoader pass it on without splitting and restacking it."""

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
    """Numbers the windows of all episodes in order. Its memory grows with the episodes, and not with the windows."""

    def __init__(self, transitions: np.ndarray, span: int, hop: int) -> None:
        self.counts = np.maximum(0, (transitions - span) // hop + 1)
        self.firsts = np.concatenate([[0], np.cumsum(self.counts)])
        self._hop = hop

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def locate(self, indices: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each window's episode, and the latent step at which it starts."""
        wanted = np.asarray(indices, np.int64)
        if ((wanted < -len(self)) | (wanted >= len(self))).any():
            raise IndexError(f"Index {wanted[np.abs(wanted).argmax()]} is out of range for {len(self):,} windows.")
        wanted = wanted % max(1, len(self))
        episodes = np.searchsorted(self.firsts, wanted, side="right") - 1
        return episodes, (wanted - self.firsts[episodes]) * self._hop


class BatchedDataset(Dataset[Tensors], ABC):
    """A dataset of windows that reads all the items of a batch in one call."""

    _index: WindowIndex

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Tensors:
        return {name: values[0] for name, values in self._gather(*self._index.locate([operator.index(index)])).items()}

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Tensors]:
        return _Batch(self._gather(*self._index.locate(indices)), len(indices))

    @abstractmethod
    def _gather(self, episodes: np.ndarray, starts: np.ndarray) -> Tensors:
        """Return the windows that start at these steps of these episodes, stacked."""


class _Item(Tensors):
    """One window of a `_Batch`. `default_collate` sees this type and calls `_collate`."""


class _Batch(Sequence[Tensors]):
    """Stacked windows that look like a list of dicts to a user's own `collate_fn`."""

    def __init__(self, tensors: Tensors, size: int) -> None:
        self.tensors, self._size = tensors, size
        self.items: dict[int, _Item] = {}

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        if isinstance(position := range(self._size)[index], range):
            return [self[each] for each in position]
        if position not in self.items:
            self.items[position] = _Item({name: values[position] for name, values in self.tensors.items()})
        return self.items[position]


def _collate(batch: Sequence[Tensors], **_: Any) -> Tensors:
    """Return the tensors that are already stacked, unless a `collate_fn` took items out and may have changed them."""
    # torch itself takes out the first item, to see its type.
    is_untouched = isinstance(batch, _Batch) and len(batch.items) == 1 < len(batch)
    return batch.tensors if is_untouched else default_collate([dict(item) for item in batch])  # type: ignore[attr-defined]


default_collate_fn_map[_Item] = _collate
