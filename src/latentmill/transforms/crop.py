"""Cutting a fixed window out of each frame."""

from dataclasses import dataclass

from torch import Tensor

from latentmill.core.errors import MisfitError


@dataclass(frozen=True)
class Crop:
    top: int
    left: int
    height: int
    width: int

    def __call__(self, frames: Tensor) -> Tensor:
        """Map [B, 3, H, W] to [B, 3, height, width]."""
        rows, columns = frames.shape[2:]
        if self.top + self.height > rows or self.left + self.width > columns:
            height, width = min(self.height, rows), min(self.width, columns)
            inside = [min(self.top, rows - height), min(self.left, columns - width), height, width]
            raise MisfitError(
                f"`crop: {[self.top, self.left, self.height, self.width]}` (top, left, height, width) reaches outside "
                f"frames of {rows} x {columns}. `crop: {inside}` would fit."
            )
        return frames[:, :, self.top : self.top + self.height, self.left : self.left + self.width]
