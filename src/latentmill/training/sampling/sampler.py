"""A sampler that can be stopped and resumed in the middle of an epoch, also under accelerate and Lightning."""

import sys
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

from latentmill.core.errors import JobError
from latentmill.training.frameworks import rank_and_world
from latentmill.training.noise import Noise, SampledIndex
from latentmill.training.sampling.orders import SampleOrder

_WRAPPER_MODULES = ("accelerate.data_loader", "fabric.utilities.distributed")


class _Dealer(NamedTuple):
    """A trainer's wrapper of a sampler. It expects the indices of all ranks, and gives each `run` of them in turn."""

    ranks: int
    run: int


class ResumableSampler:
    """Each rank gets the same number of windows, which distributed training needs.

    Each pass has a new order, even if `set_epoch` is never called. Under accelerate or Lightning, which cut a
    sampler's indices by rank themselves, it yields those of all ranks.
    """

    def __init__(self, order: SampleOrder, windows: int, noise: Noise) -> None:
        self._order, self._windows, self._noise = order, windows, noise
        self._rank, self._world = rank_and_world()
        self._seed, self._entropy = noise.seed or 0, noise.entropy
        self._epoch = self._pass = self._position = 0
        self._times_set = 0  # the calls of `set_epoch` that it has taken into account
        self._is_resuming = self._is_started = False

    def __len__(self) -> int:
        dealer = _calling_dealer(self._world)
        return -(-self._windows // dealer.ranks) * dealer.ranks if dealer else self._share

    @property
    def _share(self) -> int:
        return -(-self._windows // self._world)

    def set_epoch(self, epoch: int) -> None:
        self._noise.set_epoch(epoch)

    def state_dict(self, seen: int | None = None) -> dict[str, Any]:
        """Where this pass stands. All ranks have the same state.

        A plain DataLoader with workers takes indices ahead, so pass the number of windows `seen` in this epoch.
        """
        if seen is not None and not 0 <= seen <= self._share:
            raise JobError(f"`seen` cannot be {seen}. Count this rank's windows in this epoch: 0 to {self._share:,}.")
        return {
            "size": [self._windows, self._world],
            "seed": int(self._seed),
            "entropy": str(self._entropy),  # it has 128 bits, more than some checkpoint formats take
            "block_bytes": self._order.block_bytes,
            "weights": self._order.weights_hash,
            "place": [self._epoch, self._pass, self._position if seen is None else int(seen)],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass goes on from there, unless `set_epoch` is then called with another epoch."""
        windows, world = state["size"]
        if (windows, world) != (self._windows, self._world):
            raise JobError(
                f"The sampler's state is for {windows:,} windows on {world} ranks, and there are now {self._windows:,} "
                f"on {self._world}. Open the same version with the same arguments, or start a new epoch."
            )
        if state.get("weights") != self._order.weights_hash:
            raise JobError("The sampler's state is for other `weights`. Use the same ones, or start a new epoch.")
        self._seed, self._entropy, self._order.block_bytes = state["seed"], int(state["entropy"]), state["block_bytes"]
        self._epoch, self._pass, self._position = state["place"]
        self._times_set, self._is_resuming, self._is_started = self._noise.epoch[1], True, False

    def __iter__(self) -> Iterator[int]:
        if dealer := _calling_dealer(self._world):
            self._world = dealer.ranks  # fewer than the processes, where several of them share each batch
        # Loaders ask for iterators that they never use, so a pass only counts once it has started.
        epoch, times_set = self._noise.epoch
        was_set, self._times_set = times_set != self._times_set, times_set
        is_other_epoch = times_set > 0 and epoch != self._epoch
        if (was_set and is_other_epoch) if self._is_resuming else (was_set or is_other_epoch):
            self._epoch, self._pass, self._position = epoch, 0, 0
        elif self._is_started:
            self._pass, self._position = self._pass + 1, 0
        self._is_started = self._position == self._share
        self._is_resuming &= not self._is_started
        place = self._epoch, self._pass, self._position
        if dealer is None:
            return self._indices(self._rank, *place)
        return _in_turns([self._indices(rank, *place) for rank in range(dealer.ranks)], dealer.run)

    def _indices(self, rank: int, epoch: int, passes: int, skipped: int) -> Iterator[int]:
        self._is_resuming, self._is_started = False, True
        first, passed = rank * self._windows // self._world, 0
        for block in self._order.blocks([self._seed, epoch, passes], rank, range(first, first + self._share)):
            for position in range(max(passed, skipped), passed + len(block)):
                index = SampledIndex(block[position - passed])
                index.place = self._entropy, rank, epoch, passes, position
                self._position = position + 1
                yield index
            passed += len(block)


def _in_turns(ranks: list[Iterator[int]], run: int) -> Iterator[int]:
    """Interleave the ranks' indices, so that a dealer hands each rank its own windows, and thus its own shard files."""
    while turn := [index for own in ranks for index in islice(own, run)]:
        yield from turn


def _calling_dealer(ranks: int) -> _Dealer | None:
    """The wrapper that is calling the sampler, if any. Wrappers have no hook, so this searches the call stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__", "").endswith(_WRAPPER_MODULES):
            wrapper: Any = frame.f_locals.get("self")
            match type(wrapper).__name__:
                case "BatchSamplerShard":
                    parts = wrapper.num_processes if wrapper.split_batches else 1
                    return _Dealer(wrapper.num_processes, (wrapper.batch_size or parts) // parts)
                case "DataLoaderDispatcher" | "_DatasetSamplerWrapper":
                    return _Dealer(ranks, 1)
        frame = frame.f_back
    return None
