"""What a script may do differently: small edits to a list of transforms, to the model's keys, or to the frames."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latentmill.checking.compare.geometries import GEOMETRIC, geometries, is_halving, size_after
from latentmill.core.recipe import Recipe
from latentmill.encoders.families import FAMILIES
from latentmill.transforms.model_input import CENTRED, IMAGENET
from latentmill.transforms.pixel_steps import MODES, Clamp, Normalize, PixelSteps, Resize, Round, Sides

OPTIONS = [("like", "torch_hub"), ("like", None)]  # dataset keys to try, where the family has them

_CLIP = Normalize((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
_NORMALIZATIONS = (CENTRED, IMAGENET, _CLIP, Normalize((0.5,), (1,)), Normalize((0,), (1 / 255,)))

_KERNELS = [
    *(
        Resize(1, "torch", mode, antialias, align_corners)
        for antialias, align_corners in ((None, None), (True, None), (None, True))
        for mode in ("bilinear", "bicubic")
    ),
    Resize(1, "torch", "nearest"),
    Resize(1, "torch", "area"),
    *(Resize((1, 1), like, mode) for like in MODES if like not in ("torch", "torchvision") for mode in MODES[like]),
]
# These differ from torch's in the last bit, which only rounding down turns into a level.
_TORCHVISION_KERNELS = [
    Resize(1, "torchvision", mode, antialias) for antialias in (None, False) for mode in ("bilinear", "bicubic")
]


@dataclass(frozen=True)
class FrameChange:
    """A difference in the frames themselves, which no dataset key mends."""

    finding: str = ""
    stage: str = "pixels"
    shift: int = 0
    reversed_axes: tuple[int, ...] = ()
    is_transposed: bool = False

    def take(self, frames: np.ndarray, numbers: Sequence[int] | np.ndarray) -> np.ndarray:
        taken = np.flip(frames[np.add(numbers, self.shift).clip(0, len(frames) - 1)], self.reversed_axes)
        return np.ascontiguousarray(taken.swapaxes(1, 2) if self.is_transposed else taken)


UNCHANGED = FrameChange()
_CHANGES = [
    UNCHANGED,
    FrameChange(
        "The colours are swapped: one side has RGB, the other BGR. See `source.pixels.order`.", reversed_axes=(3,)
    ),
    FrameChange("The frames are shifted by one frame: theirs are one later than the dataset's.", "frames", shift=1),
    FrameChange("The frames are shifted by one frame: theirs are one earlier than the dataset's.", "frames", shift=-1),
    FrameChange("The picture is flipped from top to bottom. See `source.pixels.flip`.", reversed_axes=(1,)),
    FrameChange("The picture is flipped from left to right. See `source.pixels.flip`.", reversed_axes=(2,)),
    FrameChange("The picture is flipped both ways. See `source.pixels.flip`.", reversed_axes=(1, 2)),
    FrameChange("The picture is transposed: height and width are swapped.", is_transposed=True),
]


@dataclass(frozen=True)
class Candidate:
    lists: tuple[PixelSteps, ...]  # one for each source camera of a stored camera
    options: tuple[tuple[str, Any], ...] = ()
    change: FrameChange = UNCHANGED


@dataclass(frozen=True)
class Sizing:
    """What the edits know of a source camera."""

    source: Sides
    own: PixelSteps  # the dataset's list
    targets: Sequence[Sides]  # the sizes that the model's input may have


Edit = Callable[[PixelSteps, Sizing], Iterable[PixelSteps]]
Move = Callable[[Candidate], Iterable[Candidate]]


def of_lists(edit: Edit, sizings: Sequence[Sizing]) -> Move:
    """Edit all tiled cameras alike, and then each alone."""

    def move(candidate: Candidate) -> Iterator[Candidate]:
        lists = candidate.lists
        edited = [list(edit(steps, sizing)) for steps, sizing in zip(lists, sizings, strict=True)]
        yield from (replace(candidate, lists=alike) for alike in zip(*edited, strict=False))
        for index, own in enumerate(edited):
            yield from (replace(candidate, lists=(*lists[:index], steps, *lists[index + 1 :])) for steps in own)

    return move


def of_frames(candidate: Candidate) -> Iterator[Candidate]:
    return (replace(candidate, change=change) for change in _CHANGES)


def of_options(recipe: Recipe) -> Move:
    known = FAMILIES[recipe.encoder].options.model_fields
    others = [((key, value),) for key, value in OPTIONS if key in known and recipe.options.get(key) != value]
    return lambda candidate: (replace(candidate, options=options) for options in [(), *others])


def normalizations(steps: PixelSteps, _: Sizing) -> Iterator[PixelSteps]:
    at = next((index for index, step in enumerate(steps) if isinstance(step, Normalize)), len(steps))
    yield (*steps[:at], *steps[at + 1 :])
    yield from ((*steps[:at], normalize, *steps[at + 1 :]) for normalize in _NORMALIZATIONS)


def roundings(steps: PixelSteps, _: Sizing) -> Iterator[PixelSteps]:
    """Neither, or a clamp or rounding after the last resize or after each."""
    bare = tuple(step for step in steps if not isinstance(step, Clamp | Round))
    yield bare
    resizes = _resizes(bare)
    for after in (resizes[-1:], resizes):
        for added in (Clamp(), Round(), Round("down")):
            yield tuple(own for at, step in enumerate(bare) for own in ((step, added) if at in after else (step,)))


def kernels(steps: PixelSteps, _: Sizing) -> Iterator[PixelSteps]:
    """One library and mode for every resize."""
    resizes = _resizes(steps)
    places = [at for at in resizes if at == resizes[-1] or not is_halving(steps[at])]
    others = _TORCHVISION_KERNELS if Round("down") in steps else []
    return (_with_kernel(steps, places, kernel) for kernel in (*others, *_KERNELS))


def single_kernels(steps: PixelSteps, _: Sizing) -> Iterator[PixelSteps]:
    return (_with_kernel(steps, [at], kernel) for at in _resizes(steps) for kernel in _KERNELS)


def shapes(steps: PixelSteps, sizing: Sizing, are_usual: bool) -> Iterator[PixelSteps]:
    """Other crops and resizes, with the same kernel."""
    kernel = next((step for step in reversed(steps) if isinstance(step, Resize)), _KERNELS[2])
    rest = tuple(dict.fromkeys(step for step in steps if not isinstance(step, GEOMETRIC)))
    for target in sizing.targets:
        for shape in geometries(sizing.source, target, sizing.own, kernel, are_usual):
            if size_after(shape, sizing.source) == target:
                yield (*shape, *rest)


def _resizes(steps: PixelSteps) -> list[int]:
    return [at for at, step in enumerate(steps) if isinstance(step, Resize)]


def _with_kernel(steps: PixelSteps, places: Sequence[int], kernel: Resize) -> PixelSteps:
    def swapped(step: Any) -> Resize:
        if isinstance(side := step.size, int):  # libraries differ in what one number means
            return replace(kernel, size=(side, side), fit=step.fit or (None if step.like == "torch" else "cover"))
        return replace(kernel, size=step.size, fit=step.fit)

    gives_bytes, overshoots = kernel.like in ("pillow", "opencv"), kernel.mode in ("bicubic", "lanczos")
    needless = (Clamp, Round) if gives_bytes else () if overshoots else (Clamp,)
    kept = ((at, step) for at, step in enumerate(steps) if not (at - 1 in places and isinstance(step, needless)))
    return tuple(swapped(step) if at in places else step for at, step in kept)
