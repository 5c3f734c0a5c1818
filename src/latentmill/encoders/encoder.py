"""`Model` says what to load, and `Encoder` is the loaded network with the facts needed to run it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from latentmill.core.alignment import latent_steps
from latentmill.core.errors import JobError, MachineError, describe
from latentmill.core.recipe import Recipe
from latentmill.encoders.families import FAMILIES
from latentmill.encoders.weights.dependencies import code_path
from latentmill.encoders.weights.factory import import_callable
from latentmill.encoders.weights.files import Weights
from latentmill.transforms.model_input import ModelInput
from latentmill.transforms.preprocessing import Preprocessing
from latentmill.transforms.short_keys import calls_in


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
    """`model` maps preprocessed pixels [B, 3, H, W] to a dict of tensors [B, ...].

    A video model has a `time_stride` s. It maps clips [N, T, 3, H, W] of 1 + ks frames to tensors [N, steps, ...], and
    also takes a dict in which it may keep tensors [N, ...]. If it has `chunk_frames`, further calls bring multiples of
    s frames with the same dict. A video backbone has no step for the first frame alone, and takes `first_step_frames`
    + ks frames. A model replaces the entries of the dict and never writes into them, so that a chunk can be computed
    again from a shallow copy.
    """

    model: nn.Module
    input: ModelInput
    grids: bool = False  # whether the outputs are [B, height, width, ...], to be flattened row by row
    batch_pixels: int = 32 * 64 * 64  # how many input pixels one CPU core should take at a time
    reentrant: bool = True  # whether several threads may call the model at once
    suits_onnx: bool = False  # whether ONNX Runtime was measured to run it faster on a CPU
    suits_float16: bool = True  # False if its makers say that it overflows there, so `precision: auto` avoids that
    time_stride: int | None = None
    chunk_frames: int | None = None
    joins_clips: bool = True  # if not, N is always 1
    peak_bytes: Callable[[int, int, int], int] | None = None  # of a call with so many clips, frames and pixels a frame
    context: Context | None = None
    vocabulary: int | None = None  # for tokens
    first_step_frames: int = 1  # also the shortest clip that a video model takes
    multiple: int = 1  # the model fails unless height and width are multiples of this
    stride: int = 1  # pixels for each latent position, where that is more. Suggested sizes are multiples of it

    def size_problem(self, height: int, width: int) -> str | None:
        """Why the model cannot take an input of this size, with a size that it can take."""
        if self.input.is_only_size and (only := self.input.size) and only != (height, width):
            return f"The model takes only its own size, and the frames are {height} x {width}. Set `resize: {[*only]}`."
        if not (height % self.multiple or width % self.multiple):
            return None
        step = max(self.multiple, self.stride)
        nearest = [max(1, round(side / step)) * step for side in (height, width)]
        return (
            f"The model takes sides that are multiples of {self.multiple}, and the frames are {height} x {width}. "
            f"Set `resize: {nearest}`."
        )

    def steps_of(self, frames: int) -> int:
        return latent_steps(frames, self.time_stride or 1, self.first_step_frames)

    def as_stored(self, values: np.ndarray) -> np.ndarray:
        if self.grids:
            values = values.reshape(len(values), -1, *values.shape[3:])
        if size := self.vocabulary:
            # Prefer int16 to uint16, for which torch has few operations.
            values = values.astype(next(kind for kind in ("u1", "i2", "u2", "i4") if size - 1 <= np.iinfo(kind).max))
        return values


class EachFrame(nn.Module):
    """Runs a video model on every frame alone."""

    def __init__(self, video_model: nn.Module, shortest_clip: int = 1, joins_clips: bool = True) -> None:
        super().__init__()
        self.video_model, self.shortest_clip, self.joins_clips = video_model, shortest_clip, joins_clips

    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        """Map [B, 3, H, W] to outputs [B, ...]. Each frame is repeated to make a clip of one latent step."""
        clips = frames[:, None].expand(-1, self.shortest_clip, -1, -1, -1)
        parts = [self.video_model(part, {}) for part in clips.split(len(clips) if self.joins_clips else 1)]
        return {name: torch.cat([part[name] for part in parts]).flatten(0, 1) for name in parts[0]}


@contextmanager
def running_own_code(what: str, fix: str) -> Iterator[None]:
    """Turn whatever a user's code raises while it loads into an error that names it."""
    try:
        yield
    except JobError:
        raise
    except torch.OutOfMemoryError as error:
        raise MachineError(
            f"{what} ran out of memory: {describe(error)}. Stop the other processes that use the GPU, and run again."
        ) from error
    except SystemExit as error:
        raise JobError(f"{what} called sys.exit({error.code!r}). {fix}.") from error
    except ModuleNotFoundError as error:
        raise JobError(
            f"{what} raised ModuleNotFoundError: {error}. Install it, or set `code` to its folder."
        ) from error
    except Exception as error:
        raise JobError(f"{what} raised {type(error).__name__}: {describe(error)}. {fix}.") from error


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
        """Runs any code of the user's that the recipe names."""
        functions = {}
        for call in calls_in(self.recipe):
            with running_own_code(f"Importing {call}", "Mend it"):
                functions[call] = self.import_own(call)
        encoder = self.load_network()
        if functions:  # like a user's model, they may keep state
            encoder = replace(encoder, input=replace(encoder.input, functions=functions), reentrant=False)
        if not self.recipe.named_cameras:  # those may have sizes of their own
            size, own = Preprocessing.of(self.recipe, encoder.input).fixed_size(), encoder.input
            if own.is_only_size and size != own.size and (size or not functions):
                raise JobError(
                    f"The `{self.recipe.encoder}` encoder takes only frames of {own.size}. Leave `resize` out."
                )
            if size and (problem := encoder.size_problem(*size)):
                raise JobError(problem)
        if self.recipe.each_frame:
            if not encoder.time_stride:
                raise JobError("`each_frame` is for video models, and this one is not. Leave `each_frame` out.")
            model = EachFrame(encoder.model, encoder.first_step_frames, encoder.joins_clips)
            encoder = replace(
                encoder, model=model, time_stride=None, chunk_frames=None, first_step_frames=1, reentrant=False
            )
        if self.recipe.condition == "first_frame" and not encoder.time_stride:
            raise JobError("`condition: first_frame` needs a model that encodes whole clips. Set `condition: frame`.")
        return encoder

    def load_network(self) -> Encoder:
        """The family's model alone. No `call` among the transforms is imported."""
        return self._import(FAMILIES[self.recipe.encoder].module).load(self)

    def import_own(self, reference: str) -> Callable[..., Any]:
        return import_callable(reference, self.folder, code_path(self.recipe.code_folder, self.folder))

    def load_decoder(self) -> nn.Module:
        """For weights in diffusers' format: a module from latents [steps, C, h, w] to its input, [T, 3, H, W]."""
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
