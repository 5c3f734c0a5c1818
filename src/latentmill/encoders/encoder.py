"""What a model family's `load` takes, and what it returns."""

from dataclasses import dataclass
from importlib import import_module

import numpy as np
from torch import nn

from latentmill.core.errors import JobError
from latentmill.core.recipe import Recipe
from latentmill.encoders.families import FAMILIES
from latentmill.encoders.weights.files import Weights
from latentmill.transforms.resize import Resize


@dataclass(frozen=True)
class Context:
    """A second stage, in which each step's latent depends on those of the steps before and on their columns."""

    # From float32 [T, latents and columns side by side], the first h only history, and h, to [T - h, D].
    model: nn.Module
    steps: int  # how many steps one output sees
    widths: dict[str, int]  # how many leading values of each column it reads


@dataclass(frozen=True)
class Encoder:
    """`model` maps resized RGB [B, 3, H, W], from 0 to 255, to a dict of tensors [B, ...].

    A video model has a `time_stride` s. It takes 1 + ks frames of one episode, and a dict in which it may keep state.
    If it has `chunk_frames`, further calls bring multiples of s frames with the same dict.
    """

    model: nn.Module
    resize: Resize
    grids: bool = False  # whether the outputs are [B, height, width, ...], to be flattened row by row
    batch_pixels: int = 32 * 64 * 64  # how many input pixels one CPU core should take at a time
    reentrant: bool = True  # whether several threads may call the model at once
    suits_onnx: bool = False  # whether ONNX Runtime was measured to run it faster on a CPU
    time_stride: int | None = None
    chunk_frames: int | None = None
    context: Context | None = None
    vocabulary: int | None = None  # for tokens

    def as_stored(self, values: np.ndarray) -> np.ndarray:
        if self.grids:
            values = values.reshape(len(values), -1, *values.shape[3:])
        if size := self.vocabulary:
            # int16 before uint16, which torch can do little with.
            values = values.astype(next(kind for kind in ("u1", "i2", "u2", "i4") if size - 1 <= np.iinfo(kind).max))
        return values


@dataclass(frozen=True)
class Model:
    """Which model to load."""

    recipe: Recipe
    found: Weights | None
    folder: str = ""  # the job file's

    @property
    def weights(self) -> Weights:
        if self.found is None:
            raise JobError(f"The `{self.recipe.encoder}` encoder needs `weights`.")
        return self.found

    def load(self) -> Encoder:
        name = self.recipe.encoder
        try:
            family = import_module(f"latentmill.encoders.models.{FAMILIES[name].module}")
        except ModuleNotFoundError as error:
            raise JobError(f"The `{name}` encoder needs {error.name}. Install it: pip install {error.name}") from None
        return family.load(self)
