"""What a diffusers VAE's files tell about its latents. Planning reads this, so it imports no torch."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from latentmill.encoders.weights.files import Weights

WAN, QWEN_IMAGE = "AutoencoderKLWan", "AutoencoderKLQwenImage"
LTX, COGVIDEOX = "AutoencoderKLLTXVideo", "AutoencoderKLCogVideoX"
HUNYUAN_VIDEO, SVD = "AutoencoderKLHunyuanVideo", "AutoencoderKLTemporalDecoder"
DC_AE, TAESD = "AutoencoderDC", "AutoencoderTiny"
IMAGE_VAES = ("AutoencoderKL", "AutoencoderKLFlux2", SVD, QWEN_IMAGE, DC_AE, TAESD)

_SCALING_KEYS = ("scaling_factor", "shift_factor", "latents_mean", "latents_std")
# Older config files have no `scaling_factor`, and diffusers then takes these.
_DEFAULT_FACTORS = {"AutoencoderKL": 0.18215, SVD: 0.18215, COGVIDEOX: 1.15258426, HUNYUAN_VIDEO: 0.476986}
_STATISTICS = ("latents_mean", "latents_std", "bn.running_mean", "bn.running_var")
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def class_name(config: dict[str, Any]) -> str:
    return str(config.get("_class_name"))


def config_scaling(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in _SCALING_KEYS if config.get(key) is not None}


def full_scaling(weights: Weights, config: dict[str, Any]) -> dict[str, Any] | None:
    """The config's constants and the statistics among the weights, or None if those cannot be read."""
    found: dict[str, np.ndarray] = {}
    name = class_name(config)
    if name in (LTX, "AutoencoderKLLTX2Video", "AutoencoderKLFlux2"):
        for path in _safetensors_files(weights):
            found |= _read_statistics(path)
        if len(found) != 2:
            return None
    if "bn.running_var" in found:
        std = np.sqrt(found["bn.running_var"] + config.get("batch_norm_eps", 1e-4))
        return {"latents_mean": found["bn.running_mean"].tolist(), "latents_std": std.tolist(), "fold": 2}
    default = {"scaling_factor": _DEFAULT_FACTORS[name]} if name in _DEFAULT_FACTORS else {}
    return default | config_scaling(config) | {key: values.tolist() for key, values in found.items()}


def known_causal(config: dict[str, Any]) -> bool | None:
    """What the probe finds for the video VAEs that we know, so that an existing dataset can record it unprobed."""
    known = {WAN: True, LTX: config.get("encoder_causal", True), COGVIDEOX: False, HUNYUAN_VIDEO: False}
    return known.get(class_name(config))


def _safetensors_files(weights: Weights) -> list[Path]:
    if weights.path.suffix == ".json":
        return sorted(weights.path.parent.glob("diffusion_pytorch_model-*-of-*.safetensors"))
    return [weights.path] if weights.path.suffix == ".safetensors" else []


def _read_statistics(path: Path) -> dict[str, np.ndarray]:
    """Without torch, the safetensors library cannot read bfloat16, which these weights often are."""
    found = {}
    try:
        with path.open("rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
            header = json.loads(file.read(length))
            for name in filter(header.__contains__, _STATISTICS):
                (start, stop), dtype = header[name]["data_offsets"], header[name]["dtype"]
                file.seek(8 + length + start)
                values = np.frombuffer(file.read(stop - start), _DTYPES[dtype])
                found[name] = ((values.astype("u4") << 16).view("f4") if dtype == "BF16" else values).astype(np.float64)
    except (ValueError, KeyError):
        return {}  # loading the model reports the damage
    return found
