"""Read a diffusers VAE's scaling and causality from its files. Planning calls this, so it imports no torch."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from latentmill.core.recipe import Recipe
from latentmill.encoders.weights import original_wan
from latentmill.encoders.weights.files import Weights

WAN, QWEN_IMAGE = "AutoencoderKLWan", "AutoencoderKLQwenImage"
LTX, COGVIDEOX = "AutoencoderKLLTXVideo", "AutoencoderKLCogVideoX"
HUNYUAN_VIDEO, SVD = "AutoencoderKLHunyuanVideo", "AutoencoderKLTemporalDecoder"
DC_AE, TAESD = "AutoencoderDC", "AutoencoderTiny"
IMAGE_VAES = ("AutoencoderKL", "AutoencoderKLFlux2", SVD, QWEN_IMAGE, DC_AE, TAESD)
BATCH_PIXELS = 8 * 64 * 64

_SCALING_KEYS = ("scaling_factor", "shift_factor", "latents_mean", "latents_std")
# Older config files have no `scaling_factor`, and diffusers then takes these.
_DEFAULT_FACTORS = {"AutoencoderKL": 0.18215, SVD: 0.18215, COGVIDEOX: 1.15258426, HUNYUAN_VIDEO: 0.476986}
_STATISTICS = ("latents_mean", "latents_std", "bn.running_mean", "bn.running_var")


def config_of(weights: Weights) -> dict[str, Any]:
    """A config.json beside Wan's original `.pth` is that of its transformer."""
    if weights.path.suffix == ".pth":
        return {"_class_name": WAN, **original_wan.scaling_of(weights)}
    return weights.config("config.json")


def is_image_qwen(config: dict[str, Any], recipe: Recipe) -> bool:
    """Qwen-Image has Wan's layers, but its pipelines give it each image as a video of one frame.

    A dataset whose recipe has no `correction` holds video latents, and its live encoder must match them.
    """
    return class_name(config) == QWEN_IMAGE and bool(recipe.correction)


def class_name(config: dict[str, Any]) -> str:
    return str(config.get("_class_name"))


def config_scaling(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in _SCALING_KEYS if config.get(key) is not None}


def full_scaling(weights: Weights, config: dict[str, Any]) -> dict[str, Any] | None:
    """The config's constants and the statistics among the weights, or None if those cannot be read."""
    found: dict[str, np.ndarray] = {}
    name = class_name(config)
    if name in (LTX, "AutoencoderKLLTX2Video", "AutoencoderKLFlux2"):
        for path in safetensors_files(weights):
            found |= _read_statistics(path)
        if len(found) != 2:
            return None
    if "bn.running_var" in found:
        std = np.sqrt(found["bn.running_var"] + config.get("batch_norm_eps", 1e-4))
        return {"latents_mean": found["bn.running_mean"].tolist(), "latents_std": std.tolist(), "fold": 2}
    default = {"scaling_factor": _DEFAULT_FACTORS[name]} if name in _DEFAULT_FACTORS else {}
    return default | config_scaling(config) | {key: values.tolist() for key, values in found.items()}


def known_causal(config: dict[str, Any]) -> bool | None:
    """Whether a known video VAE is causal, so that a dataset can record that without loading and probing the model."""
    known = {WAN: True, LTX: config.get("encoder_causal", True), COGVIDEOX: False, HUNYUAN_VIDEO: False}
    return known.get(class_name(config))


def safetensors_files(weights: Weights) -> list[Path]:
    if weights.path.suffix == ".json":
        return sorted(weights.path.parent.glob("diffusion_pytorch_model-*-of-*.safetensors"))
    return [weights.path] if weights.path.suffix == ".safetensors" else []


def _read_statistics(path: Path) -> dict[str, np.ndarray]:
    import ml_dtypes  # noqa: F401  (gives NumPy the bfloat16 in which these weights often are)

    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            return {name: file.get_tensor(name).astype(np.float64) for name in _STATISTICS if name in names}
    except safetensors.SafetensorError:
        return {}  # loading the model reports the damage
