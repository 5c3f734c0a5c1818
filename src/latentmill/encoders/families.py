"""The table of model families. Planning reads it, so it imports no torch."""

from dataclasses import dataclass
from typing import Literal

from latentmill.encoders.options import (
    CosmosOptions,
    DiffusersOptions,
    NavDreamsOptions,
    Options,
    PythonOptions,
    TransformersOptions,
    VitOptions,
)
from latentmill.encoders.weights.files import CHECKPOINTS, WeightFiles

_CONFIGS = ("config.json", "preprocessor_config.json")
_DIFFUSERS = "diffusion_pytorch_model"


@dataclass(frozen=True)
class Family:
    module: str  # the module in `models` whose `load` makes an Encoder from a Model
    files: WeightFiles
    options: type[Options] = Options
    dtype: Literal["float16", "float32"] = "float16"
    revision: int = 1  # raise it when a correction changes the latents


FAMILIES = {
    "lewm": Family("lewm", WeightFiles(CHECKPOINTS, ("config.json",))),
    "vit": Family("vit", WeightFiles(("model.safetensors", "pytorch_model.bin"), _CONFIGS), VitOptions),
    "cosmos": Family(
        "cosmos",
        WeightFiles(
            ("encoder.jit", f"{_DIFFUSERS}.safetensors", f"vae/{_DIFFUSERS}.safetensors", *CHECKPOINTS),
            ("config.json",),
        ),
        CosmosOptions,
    ),
    "navdreams": Family("navdreams", WeightFiles(("*",)), NavDreamsOptions, dtype="float32"),
    "gaussian": Family("gaussian", WeightFiles(CHECKPOINTS), dtype="float32"),
    "vq": Family("vq", WeightFiles(CHECKPOINTS)),
    "transformers": Family(
        "hub_backbone",
        WeightFiles(
            ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"),
            (*_CONFIGS, "processor_config.json", "video_preprocessor_config.json", "model-*-of-*.safetensors"),
        ),
        TransformersOptions,
    ),
    "diffusers": Family(
        "hub_vae",
        WeightFiles(
            (f"{_DIFFUSERS}.safetensors", f"{_DIFFUSERS}.safetensors.index.json", f"{_DIFFUSERS}.bin"),
            ("config.json", f"{_DIFFUSERS}-*-of-*.safetensors"),
            has_subfolder=True,
            alone=(".pth",),
        ),
        DiffusersOptions,
    ),
    "python": Family("python", WeightFiles(tensors=()), PythonOptions),
}
