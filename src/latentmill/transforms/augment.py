"""A random crop and a random change of colour, the same for all frames of an episode."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from latentmill.core.specs import AugmentSpec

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

    def __call__(self, frames: "Tensor") -> "Tensor":
        """Map RGB [B, 3, H, W] to a window of it. Both run from 0 to 255."""
        rows, columns = frames.shape[2:]
        height, width = max(1, round(rows * self.side)), max(1, round(columns * self.side))
        top, left = int(self.top * (rows - height + 1)), int(self.left * (columns - width + 1))
        frames = frames[:, :, top : top + height, left : left + width]
        if self.brightness == self.contrast == self.saturation == 1:
            return frames
        frames = (frames * self.brightness).clamp_(0, 255)
        frames = _grey(frames).mean((2, 3), keepdim=True).lerp(frames, self.contrast).clamp_(0, 255)
        return _grey(frames).lerp(frames, self.saturation).clamp_(0, 255)


def _grey(frames: "Tensor") -> "Tensor":
    red, green, blue = frames.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue
