"""The common ways in which scripts crop and resize a picture to a size."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from latentmill.core.errors import MisfitError
from latentmill.transforms.pixel_steps import CenterCrop, Crop, Pad, PixelStep, PixelSteps, Resize, Sides, run

GEOMETRIC = (Crop, CenterCrop, Pad, Resize)
USUAL_SIZES = ((224, 224), (256, 256))
_ZOOMS = (256 / 224, 1.125, 1.25)  # of a resize before a centre crop
_SHARES = (0.95, 0.9, 0.875, 0.8)  # of a centre crop before a resize


def size_after(steps: PixelSteps, source: Sides) -> Sides | None:
    """None if the steps do not fit."""
    try:
        shape = run((step for step in steps if isinstance(step, GEOMETRIC)), torch.empty(0, 3, *source)).shape
    except MisfitError:
        return None
    return shape[2], shape[3]


def is_halving(step: PixelStep) -> bool:
    return isinstance(step, Resize) and (step.like, step.mode) == ("pillow", "box")


def geometries(source: Sides, target: Sides, own: PixelSteps, kernel: Resize, are_usual: bool) -> Iterator[PixelSteps]:
    """Each is a start, and then a way to fit. The usual starts are the dataset's `own`, none, and halving."""
    starts = _usual_starts(source, target, own, kernel) if are_usual else _other_starts(target, kernel)
    for start in starts:
        if size := size_after(start, source):
            yield from ((*start, *fit) for fit in islice(_fits(size, target, kernel), None if are_usual else 3))


def _usual_starts(source: Sides, target: Sides, own: PixelSteps, kernel: Resize) -> Iterator[PixelSteps]:
    geometric = tuple(step for step in own if isinstance(step, GEOMETRIC))
    crops = geometric[:1] if geometric and isinstance(geometric[0], Crop | CenterCrop) else ()
    for first in dict.fromkeys([crops, ()]):
        yield first
        yield (*first, *_halvings(size_after(first, source) or source, target))
    for step in geometric[:-1]:
        if isinstance(step, Resize) and (size := _sides(step.size)) != target:
            yield from ((*crops, *fit) for fit in _scalings(size, kernel))


def _other_starts(target: Sides, kernel: Resize) -> Iterator[PixelSteps]:
    yield from ((CenterCrop(share),) for share in _SHARES)
    zoomed = [(int(target[0] * zoom), int(target[1] * zoom)) for zoom in _ZOOMS]
    for size in dict.fromkeys([*zoomed, *(size for size in USUAL_SIZES if target < size and size[0] < 2 * target[0])]):
        yield from _scalings(size, kernel)


def _scalings(size: Sides, kernel: Resize) -> list[PixelSteps]:
    cover = _resize(kernel, size, "cover")
    return [(_resize(kernel, size),), (cover,), (cover, CenterCrop(size))]


def _halvings(source: Sides, target: Sides) -> Iterator[Resize]:
    while source[0] >= 2 * target[0] and source[1] >= 2 * target[1]:
        source = source[0] // 2, source[1] // 2
        yield Resize(source, "pillow", "box")


def _fits(source: Sides, target: Sides, kernel: Resize) -> Iterator[PixelSteps]:
    """From `source` to `target`, the most common first. Many are the same for a given size."""
    (rows, columns), (height, width), stretch = source, target, _resize(kernel, target)
    if source == target:
        yield ()
        return
    yield (stretch,)
    yield _resize(kernel, target, "cover"), CenterCrop(target)
    yield (CenterCrop(target),)
    large, small = max(height / rows, width / columns), min(height / rows, width / columns)
    covers = [_resize(kernel, _scaled(source, large, whole)) for whole in (round, math.ceil)]
    window = _scaled(target, 1 / large, math.floor)
    for like in ("torchvision", "transformers"):
        yield from ((cover, CenterCrop(target, like)) for cover in [_resize(kernel, target, "cover"), *covers])
        yield CenterCrop(window, like), stretch
        yield (CenterCrop(target, like),)
    yield _resize(kernel, target, "inside"), Pad(target)
    yield _resize(kernel, _scaled(source, small, round)), Pad(target)
    yield Pad(_scaled(target, 1 / small, math.floor)), stretch
    yield _resize(kernel, target, "cover"), Crop((0, 0, height, width))


def _scaled(size: Sides, factor: float, whole: Callable[[float], int]) -> Sides:
    height, width = (max(1, whole(round(side * factor, 6))) for side in size)
    return height, width


def _resize(kernel: Resize, size: Sides, fit: Any = None) -> Resize:
    return replace(kernel, size=size, fit=fit)


def _sides(size: int | Sides) -> Sides:
    return (size, size) if isinstance(size, int) else size
