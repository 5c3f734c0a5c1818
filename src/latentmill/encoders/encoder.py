"""What a model family's `load` returns."""

from dataclasses import dataclass
from pkgutil import resolve_name

from torch import nn

from latentmill.core.recipe import Recipe
from latentmill.encoders import FAMILIES
from latentmill.encoders.resize import Resize
from latentmill.encoders.weights import Weights


@dataclass(frozen=True)
class Encoder:
    model: nn.Module  # from resized RGB uint8 [B, 3, H, W] to a dict of tensors [B, ...]
    resize: Resize
    grids: bool = False  # whether the outputs are [B, height, width, ...], to be flattened row by row
    batch_pixels: int = 400_000  # how many input pixels one CPU core should take at a time
    reentrant: bool = True  # whether several threads may call the model at once


def load_encoder(weights: Weights | None, recipe: Recipe) -> Encoder:
    return resolve_name(FAMILIES[recipe.encoder].load)(weights, recipe)
