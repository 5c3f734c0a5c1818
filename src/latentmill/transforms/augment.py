"""A random crop and a random change of colour, the same for all frames of an episode."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from latentmill.core.specs import AugmentSpec
from latentmill.transforms.pixel_steps import PixelSteps, Resize, as_floats, run

if TYPE_CHECKING:  # a run that only reuses latents imports no torch
    from torch import Tensor


@dataclass(frozen=True)
class Augment:
    side: float  # the share of the height and of the width that is kept
    top: float  # where the window lies, from 0 to 1 of the room that it has
    left: float
    brightness: float  # 1 changes nothing, here and below
    contrast: float
    saturation: float

    @classmethod
    def draw(cls, spec: AugmentSpec, content: str, view: int) -> "Augment":
        """`content` is the episode's hash, so every worker and every retry draws the same."""
        # The legacy generator, because NumPy promises never to change its numbers.
        numbers = np.random.RandomState([view, *bytes.fromhex(content)]).random_sample(5)
        return cls(spec.crop, *numbers[:2].tolist(), *(1 + spec.color * (2 * numbers[2:] - 1)).tolist())

    def __call__(self, pixels: "Tensor") -> "Tensor":
        rows, columns = pixels.shape[2:]
        height, width = max(1, round(rows * self.side)), max(1, round(columns * self.side))
        top, left = int(self.top * (rows - height + 1)), int(self.left * (columns - width + 1))
        pixels = pixels[:, :, top : top + height, left : left + width]
        if self.brightness == self.contrast == self.saturation == 1:
            return pixels
        pixels = (as_floats(pixels) * self.brightness).clamp_(0, 1)
        pixels = _grey(pixels).mean((2, 3), keepdim=True).lerp(pixels, self.contrast).clamp_(0, 1)
        return _grey(pixels).lerp(pixels, self.saturation).clamp_(0, 1)


@dataclass(frozen=True)
class View:
    """Augments, runs `steps`, and scales the result to the size that they give the whole picture."""

    augment: Augment
    steps: PixelSteps

    def __call__(self, pixels: "Tensor") -> "Tensor":
        height, width = run(self.steps, pixels[:0]).shape[2:]
        return run((self.augment, *self.steps, Resize((height, width), "torch", "bilinear", antialias=True)), pixels)


def _grey(pixels: "Tensor") -> "Tensor":
    red, green, blue = pixels.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue
