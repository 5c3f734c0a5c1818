"""Internal. One module for each model family. A new family is one module and one row of FAMILIES.

This table, `options`, `factory` and `weights` import no torch, so that planning does not.
"""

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

_CHECKPOINTS = ("*.safetensors", "*.pt", "*.pth", "*.ckpt")
_CONFIGS = ("config.json", "preprocessor_config.json")
_DIFFUSERS = "diffusion_pytorch_model"


@dataclass(frozen=True)
class Family:
    module: str  # its `load` makes an Encoder from a Model
    options: type[Options] = Options
    tensors: tuple[str, ...] = _CHECKPOINTS  # the first that a folder has; with none, weights are optional and whole
    beside: tuple[str, ...] = ()  # files next to the tensors that also shape the latents
    dtype: Literal["float16", "float32"] = "float16"
    revision: int = 1  # raise it when a correction changes the latents


FAMILIES = {
    "lewm": Family("lewm", beside=("config.json",)),
    "vit": Family("vit", VitOptions, ("model.safetensors", "pytorch_model.bin"), _CONFIGS),
    "cosmos": Family(
        "cosmos",
        CosmosOptions,
        ("encoder.jit", f"{_DIFFUSERS}.safetensors", f"vae/{_DIFFUSERS}.safetensors", *_CHECKPOINTS),
        ("config.json",),
    ),
    "navdreams": Family("navdreams", NavDreamsOptions, ("*",), dtype="float32"),
    "gaussian": Family("gaussian", dtype="float32"),
    "vq": Family("vq"),
    "transformers": Family(
        "hub_backbone",
        TransformersOptions,
        ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"),
        (*_CONFIGS, "processor_config.json", "model-*-of-*.safetensors"),
    ),
    "diffusers": Family(
        "hub_vae",
        DiffusersOptions,
        (f"{_DIFFUSERS}.safetensors", f"{_DIFFUSERS}.safetensors.index.json", f"{_DIFFUSERS}.bin"),
        ("config.json", f"{_DIFFUSERS}-*-of-*.safetensors"),
    ),
    "python": Family("python", PythonOptions, tensors=()),
}
