"""The numbering of windows, and the base of the datasets that read a whole batch at once."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

Batch = dict[str, Any]  # arrays or tensors, with the windows on the first axis


class WindowIndex:
    """Numbers the windows of all episodes in order. Its memory grows with the episodes, and not with the windows."""

    def __init__(self, transitions: np.ndarray, span: int, hop: int, first_start: int | np.ndarray = 0) -> None:
        self.counts = np.maximum(0, (transitions - span) // hop + 1)
        self.firsts = np.concatenate([[0], np.cumsum(self.counts)])
        self._hop, self._first_start = hop, np.broadcast_to(first_start, len(transitions))

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def locate(self, indices: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each window's episode, and the latent step at which it starts."""
        wanted = checked_indices(indices, len(self))
        episodes = np.searchsorted(self.firsts, wanted, side="right") - 1
        return episodes, self._first_start[episodes] + (wanted - self.firsts[episodes]) * self._hop


def checked_indices(indices: Sequence[int] | np.ndarray, length: int) -> np.ndarray:
    wanted = np.asarray(indices, np.int64)
    if ((wanted < -length) | (wanted >= length)).any():
        raise IndexError(f"Index {wanted[np.abs(wanted).argmax()]} is out of range for {length:,} windows.")
    return wanted % max(1, length)


class BatchedDataset(ABC):
    """A map-style dataset that reads all the items of a batch in one call."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _batch(self, indices: Sequence[int]) -> Batch: ...

    def __getitem__(self, index: int) -> Batch:
        index = index if isinstance(index, int) else operator.index(index)
        return {name: values[0] for name, values in self._batch([index]).items()}

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Batch]:
        return Items(self._batch(indices), len(indices))


class Item(Batch):
    """One window of `Items`. torch's `default_collate` sees this type, and takes the whole batch."""


class Items(Sequence[Batch]):
    """A batch that looks like a list of dicts to a user's own `collate_fn`."""

    def __init__(self, batch: Batch, size: int) -> None:
        self.batch, self._size = batch, size
        self.taken: dict[int, Item] = {}

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        if isinstance(position := range(self._size)[index], range):
            return [self[each] for each in position]
        if position not in self.taken:
            self.taken[position] = Item({name: values[position] for name, values in self.batch.items()})
        return self.taken[position]
