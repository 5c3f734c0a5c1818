"""`Model` says what to load, and `Encoder` is the loaded network with the facts needed to run it."""

from dataclasses import dataclass, field, replace
from importlib import import_module
from types import ModuleType

import numpy as np
from torch import nn

from latentmill.core.alignment import latent_steps
from latentmill.core.errors import JobError
from latentmill.core.recipe import Recipe
from latentmill.encoders.each_frame import EachFrame
from latentmill.encoders.families import FAMILIES
from latentmill.encoders.sides import Sides
from latentmill.encoders.weights.files import Weights
from latentmill.transforms.preprocessing import UNIT_RANGE, Preprocessing
from latentmill.transforms.resize import Normalise, Resize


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
    step for the first frame alone, and takes `first_step_frames` + ks frames. A model replaces the entries of the dict
    and never writes into them, so that a chunk can be computed again from a shallow copy.

    A model normalises its input in its one `Normalise` submodule, unless a factory or an image processor does that.
    """

    model: nn.Module
    resize: Resize
    grids: bool = False  # whether the outputs are [B, height, width, ...], to be flattened row by row
    batch_pixels: int = 32 * 64 * 64  # how many input pixels one CPU core should take at a time
    reentrant: bool = True  # whether several threads may call the model at once
    suits_onnx: bool = False  # whether ONNX Runtime was measured to run it faster on a CPU
    suits_float16: bool = True  # False if its makers say that it overflows there, so `precision: auto` avoids that
    time_stride: int | None = None
    chunk_frames: int | None = None
    context: Context | None = None
    vocabulary: int | None = None  # for tokens
    first_step_frames: int = 1  # also the shortest clip that a video model takes
    sides: Sides = field(default_factory=Sides)

    def preprocessing(self, recipe: Recipe) -> Preprocessing:
        if recipe.encoder == "python":
            return Preprocessing(recipe, self.resize, None if recipe.options.get("input") == "uint8" else UNIT_RANGE)
        own = next((module.spec for module in self.model.modules() if isinstance(module, Normalise)), None)
        return Preprocessing(recipe, self.resize, own)

    def size_problem(self, height: int, width: int) -> str | None:
        """Why the model cannot take an input of this size, with a size that it can take."""
        if (only := self.resize.only_size) and only != (height, width):
            return f"The model takes only its own size, and the frames are {height} x {width}. Set `resize: {[*only]}`."
        return self.sides.problem(height, width)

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
        size = None if self.recipe.named_cameras else encoder.resize.fixed_size  # cameras may have sizes of their own
        if size and (problem := encoder.size_problem(*size)):
            raise JobError(problem)
        if self.recipe.each_frame:
            if not encoder.time_stride:
                raise JobError("`each_frame` is for video models, and this one is not. Leave `each_frame` out.")
            model = EachFrame(encoder.model, encoder.first_step_frames)
            encoder = replace(
                encoder, model=model, time_stride=None, chunk_frames=None, first_step_frames=1, reentrant=False
            )
        if self.recipe.condition == "first_frame" and not encoder.time_stride:
            raise JobError("`condition: first_frame` needs a model that encodes whole clips. Set `condition: frame`.")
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
