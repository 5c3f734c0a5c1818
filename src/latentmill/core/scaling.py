"""The scaling that a diffusion pipeline applies to a VAE's latents before its denoiser sees them."""

from dataclasses import dataclass

import numpy as np

from latentmill.core.errors import JobError
from latentmill.core.recipe import Recipe

# All that the config of Flux2 or LTX says. Their statistics are among the weights, and so only in `full_scaling`.
_INCOMPLETE: tuple[dict[str, float], ...] = ({}, {"scaling_factor": 1.0})


@dataclass(frozen=True)
class Scaling:
    """Maps latents [..., positions, C] to (latents - mean) * factor, as float32 of the same shape."""

    mean: np.ndarray  # float32 [1], [C] or [positions, C]
    factor: np.ndarray

    @classmethod
    def of(cls, recipe: Recipe, grid: tuple[int, int] | None) -> "Scaling":
        """`grid` is the height and width of the field that is to be scaled."""
        if recipe.scaling is None:
            raise JobError(
                f"The `{recipe.encoder}` encoder has no scaling for a diffusion model. Use its latents as is."
            )
        if recipe.full_scaling is None and recipe.scaling in _INCOMPLETE:
            raise JobError(
                "This version does not record all of its VAE's scaling constants. Run its job again, which records "
                "them and encodes nothing. They can only be read from weights in the safetensors format."
            )
        constants = recipe.full_scaling or recipe.scaling
        mean = np.array(constants.get("latents_mean", constants.get("shift_factor", 0)), np.float64).ravel()
        factor = constants.get("scaling_factor", 1) / np.array(constants.get("latents_std", 1), np.float64).ravel()
        if cell := constants.get("fold"):
            mean, factor = _unfold(mean, cell, grid), _unfold(factor, cell, grid)
        return cls(mean.astype(np.float32), factor.astype(np.float32))

    def apply(self, latents: np.ndarray) -> np.ndarray:
        return (latents.astype(np.float32, copy=False) - self.mean) * self.factor

    def invert(self, scaled: np.ndarray) -> np.ndarray:
        return scaled.astype(np.float32, copy=False) / self.factor + self.mean


def _unfold(values: np.ndarray, cell: int, grid: tuple[int, int] | None) -> np.ndarray:
    """Flux2 has a value for each channel, row and column of a cell. Repeat the cell over the grid: [positions, C]."""
    if grid is None or grid[0] % cell or grid[1] % cell:
        raise JobError(
            f"This VAE scales its latents in cells of {cell} x {cell}, which do not fill their grid of {grid}. "
            f"Encode with a `resize` that makes both sides of the grid multiples of {cell}."
        )
    one_cell = values.reshape(-1, cell, cell).transpose(1, 2, 0)
    return np.tile(one_cell, (grid[0] // cell, grid[1] // cell, 1)).reshape(grid[0] * grid[1], -1)
