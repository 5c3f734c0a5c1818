"""The steps that pixels go through on their way to a model.

Pixels are RGB [B, 3, H, W]: uint8 from 0 to 255, or floats with black at 0 and white at 1. A step takes either, and
never writes into its input.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from latentmill.core.errors import MisfitError
from latentmill.core.specs import Kernel

if TYPE_CHECKING:  # planning reads the steps, and imports no torch
    from torch import Tensor

Sides = tuple[int, int]  # height and width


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
    top: int
    left: int
    height: int
    width: int

    def __call__(self, pixels: "Tensor") -> "Tensor":
        rows, columns = pixels.shape[2:]
        if self.top + self.height > rows or self.left + self.width > columns:
            height, width = min(self.height, rows), min(self.width, columns)
            inside = [min(self.top, rows - height), min(self.left, columns - width), height, width]
            raise MisfitError(
                f"`crop: {[self.top, self.left, self.height, self.width]}` (top, left, height, width) reaches outside "
                f"frames of {rows} x {columns}. `crop: {inside}` would fit."
            )
        return pixels[:, :, self.top : self.top + self.height, self.left : self.left + self.width]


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


@dataclass(frozen=True)
class CenterCrop:
    size: Sides
    # Of an odd margin, torchvision cuts the even half first, and the processors of transformers the smaller half.
    like: Literal["torchvision", "transformers"] = "torchvision"

    def __call__(self, pixels: "Tensor") -> "Tensor":
        pixels, half = Pad(self.size)(pixels), round if self.like == "torchvision" else int
        top, left = (half((old - new) / 2) for old, new in zip(pixels.shape[2:], self.size, strict=True))
        return Crop(top, left, *self.size)(pixels)


@dataclass(frozen=True)
class Resize:
    size: Sides
    like: Literal["torch", "torch_uint8", "pillow", "opencv"]
    mode: Kernel
    antialias: bool = False
    fit: Literal["stretch", "cover", "inside"] = "stretch"  # the last two keep the aspect ratio

    def __call__(self, pixels: "Tensor") -> "Tensor":
        from latentmill.transforms.kernels import resize

        size = self._size_for(*pixels.shape[2:])
        if not len(pixels):  # `fixed_size` asks only for the shape
            return pixels.new_empty((0, 3, *size))
        return pixels if size == pixels.shape[2:] else resize(pixels, size, self.like, self.mode, self.antialias)

    def _size_for(self, rows: int, columns: int) -> Sides:
        height, width = self.size
        if self.fit == "stretch":
            return self.size
        if (rows * width <= columns * height) == (self.fit == "cover"):
            return height, max(1, columns * height // rows)
        return max(1, rows * width // columns), width


@dataclass(frozen=True)
class Clamp:
    def __call__(self, pixels: "Tensor") -> "Tensor":
        return pixels.clamp(0, 1) if pixels.is_floating_point() else pixels


@dataclass(frozen=True)
class Normalize:
    mean: tuple[float, ...]  # one value, or one for each channel
    std: tuple[float, ...]

    def __call__(self, pixels: "Tensor") -> "Tensor":
        from latentmill.transforms.kernels import per_channel

        white = 1 if pixels.is_floating_point() else 255
        mean, std = (per_channel(values, white, pixels.device) for values in (self.mean, self.std))
        return (pixels - mean).div_(std)

    def undo(self, pixels: "Tensor") -> "Tensor":
        return pixels * pixels.new_tensor(self.std).view(-1, 1, 1) + pixels.new_tensor(self.mean).view(-1, 1, 1)
