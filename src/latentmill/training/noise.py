"""Random numbers that follow from one seed, and differ between batches, ranks, DataLoader workers and epochs."""

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from latentmill.training.frameworks import NumPy, rank_and_world, worker_id

if TYPE_CHECKING:
    from latentmill.training.windows.copies import Upcoming

_MAX_WORKERS = 1024


class Draws:
    """The random numbers of one batch. They follow from `key` alone, and cost nothing until one is needed."""

    def __init__(self, framework: NumPy, entropy: int, key: tuple[int, ...], epoch: int) -> None:
        self._framework, self._entropy, self._key, self.epoch = framework, entropy, key, epoch

    @cached_property
    def generator(self) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._entropy, spawn_key=self._key))

    def normal(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._framework.normal(self.generator, shape)


class SampledIndex(int):
    """An index that tells a worker its place in the sampler's order, so that a resumed run repeats its draws."""

    place: tuple[int, int, int, int, int]  # the entropy, rank, epoch, pass and position
    upcoming: "Upcoming"  # the files that the worker is to keep, and to fetch ahead
    window: int  # only from a mixture that is read file by file: the window itself, counted through all its datasets


class Noise:
    """Each process has a stream, named by its rank, epoch and worker, and counts the batches that it has drawn."""

    def __init__(self, seed: int | None, framework: NumPy) -> None:
        self.seed, self._framework = seed, framework
        self.entropy: Any = np.random.SeedSequence(seed).entropy
        # A DataLoader starts new workers from the same copy of the dataset for each epoch. Counting their starts in
        # shared memory keeps them from repeating the last epoch's noise.
        self._worker_starts = framework.shared_zeros(_MAX_WORKERS, "int64")
        self._epoch = framework.shared_zeros(2, "int64")
        self._rank: int | None = None
        self._owner: tuple[int, int] | None = None  # the process, and the count of `set_epoch` calls, of the stream
        self._stream: tuple[int, ...] = ()
        self._batches = 0
        self._generator: np.random.Generator | None = None

    @property
    def epoch(self) -> tuple[int, int]:
        """The epoch's number, and how often `set_epoch` has been called."""
        number, times_set = self._epoch.numpy().tolist()
        return number, times_set

    def set_epoch(self, epoch: int) -> None:
        self._worker_starts.numpy()[:] = 0
        self._epoch.numpy()[:] = epoch, self.epoch[1] + 1

    def draws(self, first_index: int) -> Draws:
        """The draws of the next batch."""
        if isinstance(first_index, SampledIndex):
            entropy, _, epoch, passes, _ = first_index.place
            return Draws(self._framework, entropy, first_index.place[1:], epoch + passes)
        stream = self._own_stream()
        self._batches += 1
        # The index tells apart the workers of loaders other than torch's.
        return Draws(self._framework, self.entropy, (*stream, self._batches, abs(int(first_index))), stream[1])

    def generator(self) -> np.random.Generator:
        """One generator for the whole stream. For rank 0's main process in epoch 0, it is `default_rng(seed)`."""
        stream = self._own_stream()
        if self._generator is None:
            sequence = np.random.SeedSequence(self.entropy, spawn_key=stream if any(stream) else ())
            self._generator = np.random.default_rng(sequence)
        return self._generator

    def state_dict(self) -> dict[str, Any]:
        return {"entropy": str(self.entropy), "stream": list(self._own_stream()), "batches": self._batches}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _, saved_epoch, worker, starts = stream = tuple(state["stream"])
        epoch, times_set = self.epoch
        self.entropy = int(state["entropy"])
        if not times_set or epoch == saved_epoch:  # otherwise the run has gone on to the next epoch
            self._owner, self._stream, self._batches = (os.getpid(), times_set), stream, state["batches"]
            self._worker_starts.numpy()[worker % _MAX_WORKERS] = starts

    def _own_stream(self) -> tuple[int, ...]:
        epoch, times_set = self.epoch
        if self._owner != (owner := (os.getpid(), times_set)):
            rank, starts = rank_and_world()[0], 0
            if (worker := worker_id()) is not None:
                self._worker_starts.numpy()[worker % _MAX_WORKERS] += 1
                starts = int(self._worker_starts.numpy()[worker % _MAX_WORKERS])
                rank = rank if self._rank is None else self._rank
            self._owner, self._stream = owner, (rank, epoch, worker or 0, starts)
            self._batches, self._generator = 0, None
        return self._stream

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is in no process group, so it cannot look its rank up.
        return vars(self) | {"_rank": rank_and_world()[0], "_owner": None}
