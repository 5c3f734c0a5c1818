"""`Model` says what to load, and `Encoder` is the loaded network with the facts needed to run it."""

from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType

import numpy as np
from torch import nn

from latentmill.core.alignment import latent_steps
from latentmill.core.errors import JobError
from latentmill.core.recipe import Recipe
from latentmill.encoders.families import FAMILIES
from latentmill.encoders.sides import Sides
from latentmill.encoders.weights.files import Weights
from latentmill.transforms.resize import Resize


@dataclass(frozen=True)
class Context:
    """A second network that combines each step's latent with earlier latents and with columns such as actions."""

    # Called as model(rows, h). `rows` is float32 [T, latents and columns side by side], and its first h rows are
    # only history. Returns [T - h, D].
    model: nn.Module
    steps: int  # how many steps one output sees
    widths: dict[str, int]  # how many leading values of each column it reads


@dataclass(frozen=True)
class Encoder:
    """`model` maps resized RGB [B, 3, H, W], from 0 to 255, to a dict of tensors [B, ...].

    A video model has a `time_stride` s. It takes 1 + ks frames of one episode, and a dict in which it may keep state.
    If it has `chunk_frames`, further calls bring multiples of s frames with the same dict. A video backbone has no
    step for the first frame alone, and takes `first_step_frames` + ks frames.

    A model normalises its input in its one `Normalise` submodule, unless a factory or an image processor does that.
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
    first_step_frames: int = 1  # also the shortest clip that a video model takes
    sides: Sides = field(default_factory=Sides)

    def steps_of(self, frames: int) -> int:
        return latent_steps(frames, self.time_stride or 1, self.first_step_frames)

    def as_stored(self, values: np.ndarray) -> np.ndarray:
        if self.grids:
            values = values.reshape(len(values), -1, *values.shape[3:])
        if size := self.vocabulary:
            # Prefer int16 to uint16, for which torch has few operations.
            values = values.astype(next(kind for kind in ("u1", "i2", "u2", "i4") if size - 1 <= np.iinfo(kind).max))
        return values


@dataclass(frozen=True)
class Model:
    """Which model to load."""

    recipe: Recipe
    found: Weights | None
    folder: str = ""  # the job file's folder

    @property
    def weights(self) -> Weights:
        if self.found is None:
            raise JobError(f"The `{self.recipe.encoder}` encoder needs `weights`.")
        return self.found

    def load(self) -> Encoder:
        encoder = self._import(FAMILIES[self.recipe.encoder].module).load(self)
        if encoder.resize.size and (problem := encoder.sides.problem(*encoder.resize.size)):
            raise JobError(problem)
        return encoder

    def load_decoder(self) -> nn.Module:
        """For weights in diffusers' format: a module from latents [steps, C, h, w] to RGB uint8 [T, H, W, 3]."""
        if not self.weights.path.name.startswith("diffusion_pytorch_model"):
            raise JobError(
                f"{self.weights.origin} is not in diffusers' format, which decoding needs. Encode the dataset with the "
                "diffusers version of these weights."
            )
        return self._import("hub_decoder").VaeDecoder(self)

    def _import(self, module: str) -> ModuleType:
        try:
            return import_module(f"latentmill.encoders.models.{module}")
        except ModuleNotFoundError as error:
            name = self.recipe.encoder
            raise JobError(f"The `{name}` encoder needs {error.name}. Install it: pip install {error.name}") from None
