"""What `Windows` and `Mixture` have in common: epochs, draws, and a sampler that resumes."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from latentmill.core.errors import JobError
from latentmill.training.arguments import check_positive
from latentmill.training.batches import Batch, BatchedDataset
from latentmill.training.frameworks import NumPy
from latentmill.training.noise import Draws, Noise, SampledIndex
from latentmill.training.sampling.orders import SampleOrder
from latentmill.training.sampling.sampler import ResumableSampler
from latentmill.training.windows.copies import Fetcher


class TrainingDataset(BatchedDataset):
    def __init__(self, framework: NumPy, seed: int | None) -> None:
        if not (seed is None or (isinstance(seed, int | np.integer) and seed >= 0)):
            raise JobError(f"`seed` cannot be {seed!r}. Give a whole number from 0 up.")
        framework.add_base_class(self, "Dataset")
        self._framework, self._noise = framework, Noise(seed, framework)
        self._own_sampler: ResumableSampler | None = None

    def set_epoch(self, epoch: int) -> None:
        """Seed the draws and the order of `sampler()` for this epoch, so that a resumed run repeats them."""
        self._noise.set_epoch(epoch)

    def sampler(self, rank: int | None = None, world_size: int | None = None) -> ResumableSampler:
        """Return a sampler of this rank's windows. Its `state_dict` resumes on any number of ranks.

        By default each process is a rank. Processes that pass the same `rank` get the same windows and draws.
        """
        sampler = ResumableSampler(self._sample_order, len(self), self._noise, rank, world_size)
        # Lightning leaves such a sampler alone. It would shuffle the indices of any other, and cut them by rank.
        self._framework.add_base_class(sampler, "DistributedSampler")
        return sampler

    def batches(self, size: int, sampler: Iterable[int] | None = None) -> Iterator[Batch]:
        """Yield one epoch's batches without a DataLoader. By default they are shuffled, anew at each call."""
        check_positive(size=size)
        if sampler is None:
            sampler = self._own_sampler = self._own_sampler or self.sampler()
        indices = iter(sampler)
        while chosen := list(islice(indices, size)):
            yield self._batch(chosen)

    def state_dict(self) -> dict[str, Any]:
        """The state of this process's draws. torchdata's StatefulDataLoader saves it for each worker."""
        return self._noise.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._noise.load_state_dict(state)

    def _batch(self, indices: Sequence[int]) -> Batch:
        first = indices[0]
        draws = self._noise.draws(first)
        windows = self._windows_at(indices, draws)
        if self._sample_order.copies:
            upcoming = first.upcoming if isinstance(first, SampledIndex) else None
            self._fetcher.prepare(self._sample_order.files_of(windows), upcoming)
        return self._load(windows, draws)

    def _windows_at(self, indices: Sequence[int], draws: Draws) -> np.ndarray:
        return np.asarray(indices, np.int64)

    @cached_property
    def _sample_order(self) -> SampleOrder:
        return self._order()

    @cached_property
    def _fetcher(self) -> Fetcher:
        return Fetcher(self._sample_order.copies)

    @abstractmethod
    def _load(self, windows: np.ndarray, draws: Draws) -> Batch: ...

    @abstractmethod
    def _order(self) -> SampleOrder: ...
