"""Measure how far two arrays are apart, under the orders of axes and the scalings that leave their meaning alone."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, permutations
from operator import mul

import numpy as np

from latentmill.checking.compare.theirs import Given
from latentmill.core.errors import JobError
from latentmill.core.precision import Precision
from latentmill.core.recipe import Recipe
from latentmill.core.scaling import Scaling

# What arithmetic may add to the rounding of both dtypes. Two float32 implementations differ by far less than 0.1%, and
# `precision: auto` accepts 1%. All lie below the 2.5% by which rounding a VAE's pixels to bytes moves its latents.
TOLERANCES: dict[Precision, float] = {"float32": 0.001, "tf32": 0.01, "float16": 0.01, "bfloat16": 0.02}
_BFLOAT16_EPSILON = 2**-7

WITHOUT_SHIFT = "the VAE's factor without subtracting its mean or `shift_factor`, which `scale=True` does subtract"

Blocks = dict[str, tuple[int, ...]]  # named runs of axes that stay together, with their sizes


@dataclass(frozen=True)
class OurRows:
    """Our side, as it is stored."""

    values: np.ndarray  # [steps, ...]
    grid: tuple[int, int] | None = None
    clips: int = 1  # of equal length, one after another
    scalings: Mapping[str, Scaling] | None = None


@dataclass(frozen=True)
class Match:
    error: float  # RMS over their deviation, or the share of integers that differ
    excess: float  # the same, of what the rounding of both dtypes cannot explain
    axes: str  # the order in which theirs were read
    scaling: str | None  # what ours were scaled by
    ours: np.ndarray
    theirs: np.ndarray  # in our order


def scalings_of(recipe: Recipe, grid: tuple[int, int] | None) -> dict[str, Scaling]:
    """Only the VAE's own constants. Fitted ones could hide a real difference."""
    with suppress(JobError):
        own = Scaling.of(recipe, grid)
        unshifted = {WITHOUT_SHIFT: replace(own, mean=np.zeros_like(own.mean))} if own.mean.any() else {}
        return {"the VAE's own constants, as `scale=True` does": own} | unshifted
    return {}


def best_match(
    ours: OurRows, given: Given, steps: int | None = None, picks: Sequence[int] | None = None
) -> Match | None:
    """None if the shapes do not fit. With `picks`, ours stand for only those of their `steps`."""
    steps = steps or len(ours.values)
    if given.values.dtype.kind not in "biuf" or given.values.size != steps * ours.values[0].size:
        return None
    clip, step = np.divmod(np.arange(steps) if picks is None else np.array(picks), steps // ours.clips)
    scalings: list[tuple[str | None, Scaling | None]] = [(None, None), *(ours.scalings or {}).items()]
    matches = (
        _measure(ours.values, arranged[clip, step].reshape(ours.values.shape), given.is_bfloat16, axes, name, scaling)
        for axes, arranged in _arrangements(ours, given.values, steps)
        for name, scaling in scalings
    )
    return min(matches, key=_implausibility, default=None)


def _implausibility(match: Match) -> float:
    """Between unrelated arrays, the error alone would favour any scaling that shrinks ours."""
    if match.ours.dtype.kind != "f" or not math.isfinite(match.error):
        return match.error
    ours, theirs = float(match.ours.std()), float(match.theirs.std())
    return match.error + (abs(math.log(ours / theirs)) if ours and theirs else 0)


def their_steps(ours: OurRows, given: Given) -> int:
    """How many steps theirs have, if their rows are like ours."""
    return given.values.size // ours.values[0].size


def _arrangements(ours: OurRows, theirs: np.ndarray, steps: int) -> Iterator[tuple[str, np.ndarray]]:
    """Theirs as views [clip, step, ...], for each order of axes that their shape allows."""
    seen, their_edges = set(), _edges(theirs.shape)
    for row in _row_blocks(ours):
        blocks = {"clip": (ours.clips,), "time": (steps // ours.clips,), **row}
        sizes = {name: math.prod(sides) for name, sides in blocks.items()}
        for order in permutations(blocks):
            edges = _edges([side for name in order for side in blocks[name]])
            # They may join neighbouring axes. Where we know of no grid, they may also split one.
            fits = their_edges <= edges or (not ours.grid and edges <= their_edges)
            if fits and (axes := ", ".join(name for name in order if sizes[name] > 1)) not in seen:
                seen.add(axes)
                yield axes, theirs.reshape([sizes[name] for name in order]).transpose([*map(order.index, blocks)])


def _row_blocks(ours: OurRows) -> list[Blocks]:
    """The ways to divide a row. Height and width are never parted, so a transposed picture stays a difference."""
    shape = ours.values.shape[1:]
    if ours.grid:
        return [{"height, width": ours.grid, "channel": shape[1:]}]
    if len(shape) < 2 or (len(shape) == 2 and ours.values.dtype.kind != "f"):
        return [{"channel": shape}]
    if len(shape) == 2:
        return [{"position": shape[:1], "channel": shape[1:]}]
    last: Blocks = {"our first axes": shape[:-1], "our last axis": shape[-1:]}
    first: Blocks = {"our first axis": shape[:1], "our later axes": shape[1:]}
    return [{"channel": shape}] if 1 in shape else [last, first]


def _edges(shape: Sequence[int]) -> set[int]:
    return {1, *accumulate(shape, mul)}


def _measure(
    ours: np.ndarray, theirs: np.ndarray, is_bfloat16: bool, axes: str, name: str | None, scaling: Scaling | None
) -> Match:
    if ours.dtype.kind != "f":
        share = float(np.mean(ours != theirs))
        return Match(share, share, axes, None, ours, theirs)
    their_epsilon = _BFLOAT16_EPSILON if is_bfloat16 else np.finfo(theirs.dtype).eps if theirs.dtype.kind == "f" else 0
    our_epsilon, ours, theirs = float(np.finfo(ours.dtype).eps), ours.astype(np.float32), theirs.astype(np.float32)
    if not np.isfinite(theirs).all() or not np.isfinite(ours).all():
        return Match(math.inf, math.inf, axes, name, ours, theirs)
    rounding = np.abs(ours * scaling.factor if scaling else ours) * our_epsilon + np.abs(theirs) * float(their_epsilon)
    ours = scaling.apply(ours) if scaling else ours
    gaps, deviation = np.abs(ours - theirs), float(theirs.std(dtype=float)) or rms(theirs) or 1
    return Match(rms(gaps) / deviation, rms((gaps - rounding / 2).clip(0)) / deviation, axes, name, ours, theirs)


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=float))))


def percent(error: float) -> str:
    return f"{100 * error:.0f}%" if error >= 0.1 else f"{100 * error:.2g}%" if error >= 1e-5 else "under 0.001%"
