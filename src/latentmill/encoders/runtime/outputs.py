"""What comes back from the device: an encoder's outputs, each with its per-channel statistics."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from latentmill.core.errors import EpisodeError
from latentmill.encoders.runtime.devices import wait_for

A = TypeVar("A", Tensor, np.ndarray)
B = TypeVar("B", Tensor, np.ndarray)
Tensors = dict[str, Tensor]

_CPU_BLOCK_VALUES = 2**18  # keeps the float64 copy in the processor's cache
_GPU_BLOCK_VALUES = 2**22  # 32 MiB in float64
SMALL_BYTES = 2**20


@dataclass(frozen=True)
class Output(Generic[A]):
    values: A  # [steps, ...], in the stored dtype if they are floats
    # float64 [4, C]: mean, variance, minimum and maximum. The last two show any NaN or infinity.
    moments: A | None  # None for a small output on a CPU, which costs less to reduce together with the next ones


# One entry for each camera stream in a batch: its outputs by name, or why the model failed on it.
Results = list[dict[str, Output[A]] | EpisodeError]


# The same before the statistics are taken.
Computed = list[Tensors | EpisodeError]


def with_moments(computed: Computed, grids: bool) -> Results[Tensor]:
    """With `grids`, outputs are [steps, height, width, ...], and are stored with those two axes as one."""

    def reduced(x: Tensor) -> Output[Tensor]:
        return Output(x, where_it_fits(moments_of, x.flatten(1, 2) if grids else x) if _is_large(x) else None)

    return [own if isinstance(own, EpisodeError) else {name: reduced(x) for name, x in own.items()} for own in computed]


def has_large_output(computed: Computed) -> bool:
    return any(_is_large(x) for own in computed if isinstance(own, dict) for x in own.values())


def _is_large(output: Tensor) -> bool:
    return output.is_cuda or output.nbytes >= SMALL_BYTES


def rows_not_finite(outputs: Tensors, device: torch.device) -> list[int]:
    """The frames or clips that hold a NaN or an infinity. Their sums show that, and need no copy of the outputs."""
    floats = [torch.atleast_1d(x)[..., None] for x in outputs.values() if x.is_floating_point()]
    sums = [x.sum(tuple(range(1, x.ndim)), dtype=torch.float32) for x in floats]
    wait_for(device)
    return sorted({int(row) for own in sums for row in np.flatnonzero(~np.isfinite(own.cpu().numpy()))})


def where_it_fits(function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Apply the function on the values' device, or on the host if the device has no room for that."""
    with suppress(torch.OutOfMemoryError):
        return function(values)
    return function(values.cpu())


def map_results(function: Callable[[A], B], results: Results[A]) -> Results[B]:
    def mapped(output: Output[A]) -> Output[B]:
        return Output(function(output.values), None if output.moments is None else function(output.moments))

    return [own if isinstance(own, EpisodeError) else {name: mapped(x) for name, x in own.items()} for own in results]


def moments_of(values: Tensor) -> Tensor:
    """Reduce [steps, ..., C] or [steps] to float64 [4, C], in one pass and without waiting for the device."""
    if not values.numel() or values.is_complex():  # the schemas refuse these
        return values.new_zeros((4, 0), dtype=torch.float64)
    table = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
    # Measured from the first row, the variance loses no digits to a large mean.
    origin = table[0].double()
    sums = []
    for block in table.split(max(1, (_GPU_BLOCK_VALUES if table.is_cuda else _CPU_BLOCK_VALUES) // table.shape[1])):
        exact = block.float() if block.itemsize <= 2 else block.double()  # from float16, two steps are faster than one
        low, high = exact.amin(0), exact.amax(0)
        gaps = exact.to(torch.float64, copy=exact is block).sub_(origin)
        sums.append(torch.stack([gaps.sum(0), gaps.square_().sum(0), low, high]))
    total, squares, low, high = torch.stack(sums, 1)
    mean_gap = total.sum(0) / len(table)
    variance = (squares.sum(0) / len(table) - mean_gap.square()).clamp_(min=0)
    return torch.stack([origin + mean_gap, variance, low.amin(0), high.amax(0)])
