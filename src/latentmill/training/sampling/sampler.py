"""A sampler that can be stopped and resumed in the middle of an epoch, on any number of ranks."""

import sys
from collections.abc import Iterator
from itertools import islice, repeat
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from latentmill.core.errors import JobError
from latentmill.training.frameworks import process_group, rank_and_world
from latentmill.training.noise import Noise, SampledIndex
from latentmill.training.sampling.lines import Line
from latentmill.training.sampling.orders import SampleOrder, block_bytes_of, upcoming_files
from latentmill.training.windows.copies import Upcoming

_INDICES_AT_ONCE = 4096
_SPARE_ROOM = 1.5  # blocks that are so much too large still fit two at a time


class _Dealer(NamedTuple):
    """accelerate's wrapper of a sampler. It expects the indices of all ranks, and gives each `run` of them in turn."""

    ranks: int
    run: int


class _Stint(NamedTuple):
    """A part of a pass that ran on one number of ranks."""

    world: int
    block_bytes: int | None
    seen: int  # by each rank


class ResumableSampler:
    """Each rank gets the same number of windows, which distributed training needs.

    Each pass has a new order, even if `set_epoch` is never called. Under accelerate, which cuts a sampler's indices
    by rank itself, it yields those of all ranks.
    """

    def __init__(self, order: SampleOrder, windows: int, noise: Noise, rank: int | None, world: int | None) -> None:
        self._order, self._windows, self._noise = order, windows, noise
        self._has_given_rank = rank is not None or world is not None
        self._ranks = _checked_ranks(rank, world) if self._has_given_rank else rank_and_world()
        self._seed = noise.seed or 0
        # With no seed each process has its own entropy, but those that share a rank must draw alike.
        self._entropy = int(self._seed) if self._has_given_rank else noise.entropy
        self._world = self._rank_and_world()[1]
        self._block_bytes = block_bytes_of(order, self._world)
        self._epoch = self._pass = 0
        self._position = 0  # the windows that this rank has taken in this pass, also in `_earlier`
        self._earlier: list[_Stint] = []
        self._times_set = 0  # the calls of `set_epoch` that it has taken into account
        self._is_resuming = self._is_started = False

    def __len__(self) -> int:
        """That of a whole epoch, also while the rest of one is resumed."""
        world = self._rank_and_world()[1]
        dealer = _calling_dealer(world)
        return -(-self._windows // dealer.ranks) * dealer.ranks if dealer else -(-self._windows // world)

    def set_epoch(self, epoch: int) -> None:
        self._noise.set_epoch(epoch)

    def state_dict(self, seen: int | None = None) -> dict[str, Any]:
        """Where this pass stands. All ranks have the same state.

        A plain DataLoader with workers takes indices ahead, so pass the number of windows `seen` in this epoch.
        After resuming, count on from the number that was saved, also on other ranks.
        """
        if seen is not None and not self._first_position <= seen <= max(self._position, self._most_positions):
            raise JobError(
                f"`seen` cannot be {seen}. Count this rank's windows in this epoch, with those before it was resumed: "
                f"{self._first_position:,} to {self._most_positions:,}."
            )
        return {
            "size": [self._windows, self._world],
            "seed": int(self._seed),
            "entropy": str(self._entropy),  # it has 128 bits, more than some checkpoint formats take
            "block_bytes": self._block_bytes,
            "weights": self._order.weights_hash,
            "place": [self._epoch, self._pass, self._position if seen is None else int(seen)],
            "earlier": [list(stint) for stint in self._earlier],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass goes on from there, unless `set_epoch` is then called with another epoch."""
        if (windows := state["size"][0]) != self._windows:
            raise JobError(
                f"The sampler's state is for {windows:,} windows, and there are now {self._windows:,}. Open the same "
                "version with the same arguments, or start a new epoch."
            )
        if state.get("weights", self._order.weights_hash) != self._order.weights_hash:
            raise JobError("The sampler's state is for other `weights`. Use the same ones, or start a new epoch.")
        self._seed, self._entropy = state["seed"], int(state["entropy"])
        self._world, self._block_bytes = state["size"][1], state["block_bytes"]
        self._epoch, self._pass, self._position = state["place"]
        self._earlier = [_Stint(*stint) for stint in state.get("earlier", ())]
        self._times_set, self._is_resuming, self._is_started = self._noise.epoch[1], True, False

    def __iter__(self) -> Iterator[int]:
        rank, world = self._rank_and_world()
        dealer = _calling_dealer(world)
        # Loaders ask for iterators that they never use, so a pass only counts once it has started.
        epoch, times_set = self._noise.epoch
        was_set, self._times_set = times_set != self._times_set, times_set
        is_other_epoch = times_set > 0 and epoch != self._epoch
        if (was_set and is_other_epoch) if self._is_resuming else (was_set or is_other_epoch):
            self._epoch, self._pass, self._position, self._earlier = epoch, 0, 0, []
        elif self._is_started:
            self._pass, self._position, self._earlier = self._pass + 1, 0, []
        self._change_world(dealer.ranks if dealer else world)
        line, seed = self._line(), [self._seed, self._epoch, self._pass]
        self._is_started = self._position - self._first_position >= len(line.share(0, self._world))
        self._is_resuming &= not self._is_started
        if dealer is None:
            return self._indices(line, seed, rank, self._position)
        return _in_turns([self._indices(line, seed, n, self._position) for n in range(dealer.ranks)], dealer.run)

    def _rank_and_world(self) -> tuple[int, int]:
        """Lightning sets up torch.distributed only after the sampler may have been made."""
        return self._ranks if self._has_given_rank else process_group() or self._ranks

    @property
    def _first_position(self) -> int:
        return sum(stint.seen for stint in self._earlier)

    @property
    def _most_positions(self) -> int:
        """Two ranks may have taken the same window, so up to one more is left for each of them."""
        left = self._windows - sum(stint.world * stint.seen - (stint.world - 1) for stint in self._earlier)
        return self._first_position - (-left // self._world)

    def _change_world(self, world: int) -> None:
        """A resumed run keeps the saved blocks, and so its batches, unless it has other ranks or far less room."""
        own, saved = block_bytes_of(self._order, world), self._block_bytes
        if world == self._world and (own is None or (saved is not None and saved <= own * _SPARE_ROOM)):
            return
        if seen := self._position - self._first_position:
            self._earlier.append(_Stint(self._world, saved, seen))
        self._world, self._block_bytes = world, own

    def _line(self) -> Line:
        """The windows that were left when this stint began."""
        seed = [self._seed, self._epoch, self._pass]
        line = self._order.line(seed, self._earlier[0].block_bytes if self._earlier else self._block_bytes)
        for stint in self._earlier:
            line = line.left_after(seed, *stint)
        return line

    def _indices(self, line: Line, seed: list[int], rank: int, position: int) -> Iterator[int]:
        self._is_resuming, self._is_started = False, True
        passed, stream = self._first_position, (self._entropy, rank, seed[1], seed[2])
        blocks = line.shuffled(seed, rank, self._world, self._block_bytes)
        for (_, positions), upcoming in zip(blocks, self._upcoming(line, seed, rank), strict=False):
            for first in range(max(0, position - passed), len(positions), _INDICES_AT_ONCE):
                for window in line.windows_at(positions[first : first + _INDICES_AT_ONCE]).tolist():
                    index = SampledIndex(window % self._windows)
                    index.place, index.upcoming = (*stream, position), upcoming
                    if line.names_windows:
                        index.window = window
                    self._position = position = position + 1
                    yield index
            passed += len(positions)

    def _upcoming(self, line: Line, seed: list[int], rank: int) -> Iterator[Upcoming]:
        following = [seed[0], seed[1] + 1, 0] if self._times_set else [seed[0], seed[1], seed[2] + 1]
        copies, block_bytes = self._order.copies, self._block_bytes

        def files(line: Line) -> Iterator[list[int]]:
            for block in line.blocks(line.share(rank, self._world), block_bytes):
                yield [file for file in line.groups.files_of(block.groups) if file in copies]

        def with_next_pass() -> Iterator[list[int]]:
            yield from files(line)
            yield from files(self._order.line(following, block_bytes))

        return upcoming_files(with_next_pass(), copies, block_bytes) if copies else repeat(())


def _checked_ranks(rank: Any, world: Any) -> tuple[int, int]:
    if not (isinstance(rank, int | np.integer) and isinstance(world, int | np.integer) and 0 <= rank < world):
        raise JobError(
            f"`rank` and `world_size` cannot be {rank!r} and {world!r}. Give both or neither, with `rank` from 0 to "
            "`world_size` - 1."
        )
    return int(rank), int(world)


def _in_turns(ranks: list[Iterator[int]], run: int) -> Iterator[int]:
    """Interleave the ranks' indices, so that a dealer hands each rank its own windows, and thus its own shard files."""
    while turn := [index for own in ranks for index in islice(own, run)]:
        yield from turn


def _calling_dealer(ranks: int) -> _Dealer | None:
    """The wrapper that is calling the sampler, if any. Wrappers have no hook, so this searches the call stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__") == "accelerate.data_loader":
            wrapper: Any = frame.f_locals.get("self")
            match type(wrapper).__name__:
                case "BatchSamplerShard":
                    parts = wrapper.num_processes if wrapper.split_batches else 1
                    return _Dealer(wrapper.num_processes, (wrapper.batch_size or parts) // parts)
                case "DataLoaderDispatcher":
                    return _Dealer(ranks, 1)
        frame = frame.f_back
    return None
