"""Trainers that wrap a sampler and deal its indices out among the ranks: accelerate and Lightning."""

import sys
from types import FrameType
from typing import Any, NamedTuple

_MODULES = ("accelerate.data_loader", "fabric.utilities.distributed")


class Dealer(NamedTuple):
    """It expects the indices of all ranks, and gives each rank `run` of them in turn."""

    ranks: int
    run: int


def calling_dealer(ranks: int) -> Dealer | None:
    """The wrapper from which the sampler is being called, if any. They have no hook, so only the stack tells."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__", "").endswith(_MODULES):
            wrapper: Any = frame.f_locals.get("self")
            match type(wrapper).__name__:
                case "BatchSamplerShard":
                    parts = wrapper.num_processes if wrapper.split_batches else 1
                    return Dealer(wrapper.num_processes, (wrapper.batch_size or parts) // parts)
                case "DataLoaderDispatcher" | "_DatasetSamplerWrapper":
                    return Dealer(ranks, 1)
        frame = frame.f_back
    return None
