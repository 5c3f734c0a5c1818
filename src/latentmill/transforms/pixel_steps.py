"""The steps that pixels go through on their way to a model.

Pixels are RGB [B, 3, H, W]: uint8 from 0 to 255, or floats with black at 0 and white at 1. A step takes either, and
never writes into its input.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol

import numpy as np
from pydantic import AfterValidator, BeforeValidator

from latentmill.core.errors import JobError, MisfitError
from latentmill.core.specs import Box, Deviations, Means, as_sides

if TYPE_CHECKING:  # planning reads the steps, and imports no torch
    from torch import Tensor

Sides = Annotated[tuple[int, int], BeforeValidator(as_sides)]  # height and width

# The modes of each library. The last three are what the short keys use.
MODES = {
    "torch": ("nearest", "bilinear", "bicubic", "area"),
    "torchvision": ("nearest", "bilinear", "bicubic"),
    "pillow": ("nearest", "bilinear", "bicubic", "lanczos", "box"),
    "opencv": ("nearest", "bilinear", "bicubic", "area"),
    "torch_uint8": ("bilinear", "bicubic"),
    "pillow_float": ("lanczos",),
    "opencv_float": ("area",),
}


class PixelStep(Protocol):
    def __call__(self, pixels: "Tensor", /) -> "Tensor": ...


PixelSteps = tuple[PixelStep, ...]


def run(steps: Iterable[PixelStep], pixels: "Tensor") -> "Tensor":
    for step in steps:
        pixels = step(pixels)
    return pixels


def run_on_host(steps: PixelSteps, frames: np.ndarray) -> np.ndarray:
    """Map RGB uint8 [B, H, W, 3] to [B, h, w, 3]. The result is float32 unless the steps keep bytes."""
    if not steps:
        return frames
    import torch

    pixels = torch.from_numpy(np.require(frames, requirements="W")).permute(0, 3, 1, 2)
    return run(steps, pixels).permute(0, 2, 3, 1).numpy()


def as_floats(pixels: "Tensor") -> "Tensor":
    return pixels if pixels.is_floating_point() else pixels / 255


def as_bytes(pixels: "Tensor") -> "Tensor":
    return (pixels * 255).round_().clamp_(0, 255).byte() if pixels.is_floating_point() else pixels


@dataclass(frozen=True)
class Crop:
    box: Box  # top, left, height and width

    def __call__(self, pixels: "Tensor") -> "Tensor":
        (top, left, height, width), (rows, columns) = self.box, pixels.shape[2:]
        if top + height > rows or left + width > columns:
            height, width = min(height, rows), min(width, columns)
            inside = [min(top, rows - height), min(left, columns - width), height, width]
            raise MisfitError(
                f"`crop: {list(self.box)}` (top, left, height, width) reaches outside frames of {rows} x {columns}. "
                f"`crop: {inside}` would fit."
            )
        return pixels[:, :, top : top + height, left : left + width]


@dataclass(frozen=True)
class Pad:
    """Centres the picture on black. A side that is long enough stays as it is."""

    size: Sides

    def __call__(self, pixels: "Tensor") -> "Tensor":
        rows, columns = pixels.shape[2:]
        height, width = max(rows, self.size[0]), max(columns, self.size[1])
        if (height, width) == (rows, columns):
            return pixels
        top, left = (height - rows) // 2, (width - columns) // 2
        padded = pixels.new_zeros((len(pixels), 3, height, width))
        padded[:, :, top : top + rows, left : left + columns] = pixels
        return padded


def _as_share_or_sides(value: Any) -> Any:
    with suppress(TypeError, ValueError):
        if 0 < float(value) <= 1:
            return float(value)
    return as_sides(value, ", or a share of each side")


@dataclass(frozen=True)
class CenterCrop:
    size: Annotated[float | tuple[int, int], BeforeValidator(_as_share_or_sides)]  # a float is a share of each side
    # Of an odd margin, torchvision cuts the even half first, and the processors of transformers the smaller half.
    like: Literal["torchvision", "transformers"] = "torchvision"

    def __call__(self, pixels: "Tensor") -> "Tensor":
        size = self.size
        height, width = size if isinstance(size, tuple) else (max(1, int(side * size)) for side in pixels.shape[2:])
        pixels, half = Pad((height, width))(pixels), round if self.like == "torchvision" else int
        top, left = half((pixels.shape[2] - height) / 2), half((pixels.shape[3] - width) / 2)
        return Crop((top, left, height, width))(pixels)


def _as_side_or_sides(value: Any) -> Any:
    return as_sides(value) if isinstance(value, list | tuple) and len(value) > 1 else as_sides(value)[0]


@dataclass(frozen=True)
class Resize:
    """Equals the library that `like` names. What is None has that library's default."""

    size: Annotated[int | tuple[int, int], BeforeValidator(_as_side_or_sides)]
    like: str
    mode: str
    antialias: bool | None = None
    align_corners: bool | None = None
    fit: Literal["stretch", "cover", "inside"] | None = None  # the last two keep the aspect ratio
    other_side: Literal["down", "nearest"] = "down"  # how the side that follows from the aspect ratio is rounded

    def __post_init__(self) -> None:
        if self.like not in MODES:
            raise ValueError(f"`like` cannot be {self.like!r}. Choose from: {', '.join(list(MODES)[:4])}")
        if self.mode not in MODES[self.like]:
            raise ValueError(f"{self.like} has no mode {self.mode!r}. Choose from: {', '.join(MODES[self.like])}")
        for key, libraries in (("antialias", ("torch", "torchvision")), ("align_corners", ("torch",))):
            if getattr(self, key) is not None and self.like not in libraries:
                raise ValueError(f"{self.like} has no `{key}`. Leave it out")
            if getattr(self, key) and self.like == "torch" and self.mode in ("nearest", "area"):
                raise ValueError(f"torch has no `{key}` for {self.mode}. Leave it out")
        if isinstance(self.size, int) and self.like.startswith("opencv") and not self.fit:
            raise ValueError("OpenCV takes no single number. Write [height, width], or add `fit: cover`")

    def __call__(self, pixels: "Tensor") -> "Tensor":
        from latentmill.transforms import kernels

        size = self._size_for(*pixels.shape[2:])
        if not len(pixels):  # only the shape is asked for
            return pixels.new_empty((0, 3, *size))
        if self.like in ("pillow", "opencv"):
            pixels = as_bytes(pixels)
        if size == pixels.shape[2:]:
            return pixels
        if self.like not in ("torch", "torchvision"):
            return kernels.OTHERS[self.like](pixels, size, self.mode)
        if self.like == "torchvision":  # in a script's order, since `round: down` can turn the last bit into a level
            pixels = as_floats(pixels)
        antialias = self.like == "torchvision" if self.antialias is None else self.antialias
        return kernels.torch_float(pixels, size, self.mode, antialias and self.mode != "nearest", self.align_corners)

    def _size_for(self, rows: int, columns: int) -> tuple[int, int]:
        height, width = (self.size, self.size) if isinstance(self.size, int) else self.size
        # One number is a square for torch. For torchvision, which also hands it on to Pillow, it is the short side.
        fit = self.fit or ("cover" if isinstance(self.size, int) and self.like != "torch" else "stretch")
        if fit == "stretch":
            return height, width
        if (rows * width <= columns * height) == (fit == "cover"):
            return height, self._scaled(columns, height, rows)
        return self._scaled(rows, width, columns), width

    def _scaled(self, side: int, new: int, old: int) -> int:
        return max(1, side * new // old if self.other_side == "down" else round(side * (new / old)))


@dataclass(frozen=True)
class Clamp:
    def __call__(self, pixels: "Tensor") -> "Tensor":
        return pixels.clamp(0, 1) if pixels.is_floating_point() else pixels


@dataclass(frozen=True)
class Round:
    direction: Literal["nearest", "down"] = "nearest"  # a cast to uint8 rounds down

    def __call__(self, pixels: "Tensor") -> "Tensor":
        if self.direction == "down" and pixels.is_floating_point():
            return (pixels * 255).clamp_(0, 255).byte()
        return as_bytes(pixels)


@dataclass(frozen=True)
class Normalize:
    mean: Means  # one value, or one for each channel
    std: Deviations

    def __call__(self, pixels: "Tensor") -> "Tensor":
        from latentmill.transforms.kernels import per_channel

        white = 1 if pixels.is_floating_point() else 255
        mean, std = (per_channel(values, white, pixels.device) for values in (self.mean, self.std))
        return (pixels - mean).div_(std)

    def undo(self, pixels: "Tensor") -> "Tensor":
        return pixels * pixels.new_tensor(self.std).view(-1, 1, 1) + pixels.new_tensor(self.mean).view(-1, 1, 1)


def _check_reference(reference: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", reference) or ".py:" in reference:
        raise ValueError("write module:name, such as my_model:load for `load` in my_model.py")
    return reference


Reference = Annotated[str, AfterValidator(_check_reference)]


@dataclass(frozen=True)
class Call:
    """A user's function, by its name alone, so that reading a list runs no code. `Model.load` imports it."""

    function: Reference

    def __call__(self, pixels: "Tensor") -> "Tensor":
        raise JobError(f"The transform {self.function} is Python code. To run it, give --job or `trust=True`.")


@dataclass(frozen=True)
class ImportedCall(Call):
    imported: Callable[["Tensor"], Any]

    def __call__(self, pixels: "Tensor") -> "Tensor":
        import torch

        # A plain copy, since the function may write into it, or call `view`.
        result = self.imported(as_floats(pixels).clone(memory_format=torch.contiguous_format))
        if not isinstance(result, torch.Tensor):
            found = f"a {type(result).__name__}"
        elif result.ndim != 4 or result.shape[:2] != pixels.shape[:2] or not result.is_floating_point():
            found = f"{result.dtype} {tuple(result.shape)}"
        else:
            return result.float()
        raise JobError(
            f"The transform {self.function} returned {found} for {tuple(pixels.shape)}. Return floats (B, 3, H, W)."
        )
