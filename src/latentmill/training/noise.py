"""Random numbers that follow from one seed, and differ between ranks, DataLoader workers and epochs."""

import os
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed
from torch.utils.data import get_worker_info

_MAX_WORKERS = 1024


def rank_and_world() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


class _Generators(NamedTuple):
    owner: tuple[int, int]  # the process id, and the number of `set_epoch` calls, that they were seeded for
    numpy: np.random.Generator
    torch: torch.Generator


class Noise:
    def __init__(self, seed: int | None) -> None:
        self.seed = seed
        self._entropy = np.random.SeedSequence(seed).entropy
        # A DataLoader starts new workers from the same copy of the dataset for each epoch. Counting their starts in
        # shared memory keeps them from repeating the last epoch's noise.
        self._worker_starts = torch.zeros(_MAX_WORKERS, dtype=torch.int64).share_memory_()
        self._epoch = torch.zeros(2, dtype=torch.int64).share_memory_()
        self._rank: int | None = None
        self._generators: _Generators | None = None

    @property
    def epoch(self) -> tuple[int, int]:
        """The epoch's number, and how often `set_epoch` has been called."""
        number, times_set = self._epoch.tolist()
        return number, times_set

    def set_epoch(self, epoch: int) -> None:
        self._worker_starts.zero_()
        self._epoch[0] = epoch
        self._epoch[1] += 1

    def generator(self) -> np.random.Generator:
        """Return this process's NumPy generator. For rank 0's main process in epoch 0, it is `default_rng(seed)`."""
        return self._seeded().numpy

    def normal(self, shape: torch.Size) -> Tensor:
        """Draw standard normal float32 values. torch does this two to three times as fast as NumPy."""
        return torch.randn(shape, generator=self._seeded().torch, dtype=torch.float32, device="cpu")

    def _seeded(self) -> _Generators:
        epoch, times_set = self.epoch
        owner = os.getpid(), times_set
        if self._generators is None or self._generators.owner != owner:
            worker = get_worker_info()
            starts = int(self._worker_starts[worker.id % _MAX_WORKERS].add_(1)) if worker else 0
            rank = self._rank if worker and self._rank is not None else rank_and_world()[0]
            key = (rank, epoch, worker.id if worker else 0, starts)
            sequence = np.random.SeedSequence(self._entropy, spawn_key=key if any(key) else ())
            for_torch = torch.Generator().manual_seed(int(sequence.generate_state(1)[0]))
            self._generators = _Generators(owner, np.random.default_rng(sequence), for_torch)
        return self._generators

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is in no process group, so it cannot look its rank up.
        return vars(self) | {"_rank": rank_and_world()[0], "_generators": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for tensor in (self._epoch, self._worker_starts):  # plain pickling copies them out of shared memory
            tensor.share_memory_()
