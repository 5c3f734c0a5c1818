"""Random streams that follow from one seed, and differ between ranks, DataLoader workers and epochs."""

import os
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.utils.data import get_worker_info

_MOST_WORKERS = 1024


def rank_and_world() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


@cache
def _normal_quantiles() -> Tensor:
    """65,536 equally likely values with mean 0 and variance 1. They reach 4.3 deviations."""
    values = torch.special.ndtri((torch.arange(2**16, dtype=torch.float64, device="cpu") + 0.5) / 2**16)
    return (values / values.std(correction=0)).float()


class Noise:
    def __init__(self, seed: int | None) -> None:
        self.seed = seed
        self._entropy = np.random.SeedSequence(seed).entropy
        # Shared with the workers. They are copied anew for each epoch, so only here can they learn that they are new.
        self._epoch = torch.zeros(2, dtype=torch.int64).share_memory_()  # and how often it was set
        self._lives = torch.zeros(_MOST_WORKERS, dtype=torch.int64).share_memory_()
        self._rank: int | None = None
        self._stream: tuple[tuple[int, int], np.random.Generator] | None = None

    @property
    def epoch(self) -> tuple[int, int]:
        number, times_set = self._epoch.tolist()
        return number, times_set

    def set_epoch(self, epoch: int) -> None:
        self._lives.zero_()
        self._epoch[0] = epoch
        self._epoch[1] += 1

    def generator(self) -> np.random.Generator:
        """Until an epoch is set, the first rank's main process has NumPy's own stream for the seed."""
        epoch, times_set = self.epoch
        if self._stream is None or self._stream[0] != (os.getpid(), times_set):
            worker, life = get_worker_info(), 0
            if worker:
                life = int(self._lives[worker.id % _MOST_WORKERS].add_(1))
            rank = self._rank if worker and self._rank is not None else rank_and_world()[0]
            key = (rank, epoch, worker.id if worker else 0, life)
            sequence = np.random.SeedSequence(self._entropy, spawn_key=key if any(key) else ())
            self._stream = (os.getpid(), times_set), np.random.default_rng(sequence)
        return self._stream[1]

    def normal(self, shape: torch.Size) -> Tensor:
        """Standard normal float32, each looked up by 16 random bits. `torch.randn` would be a third of a batch."""
        bits = self.generator().bit_generator.random_raw(-(-shape.numel() // 4)).view(np.uint16)[: shape.numel()]
        return _normal_quantiles().index_select(0, torch.from_numpy(bits.astype(np.int32))).view(shape)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rank": rank_and_world()[0]}  # a spawned worker is in no process group

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for tensor in (self._epoch, self._lives):  # a plain copy has left the shared memory
            tensor.share_memory_()
