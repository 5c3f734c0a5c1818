"""The `diffusers` encoder: the unscaled latents of an image or video autoencoder."""

from typing import Any

import diffusers
from diffusers.utils import logging
from torch import Tensor, nn

from latentmill.core.errors import JobError
from latentmill.encoders.encoder import Encoder, Model
from latentmill.encoders.models.pretrained import from_pretrained, quiet
from latentmill.encoders.models.wan import loading as wan
from latentmill.encoders.weights.vae_facts import (
    BATCH_PIXELS,
    DC_AE,
    LTX,
    QWEN_IMAGE,
    TAESD,
    WAN,
    class_name,
    config_of,
    is_image_qwen,
)
from latentmill.transforms.model_input import VAE_INPUT


class Vae(nn.Module):
    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, pixels: Tensor, state: Any = None) -> dict[str, Tensor]:
        """Map [N, 3, H, W] to outputs [N, h, w, C], or whole clips [N, T, 3, H, W] to [N, steps, h, w, C].

        Pixels are from -1 to 1.
        """
        result = self.vae.encode(pixels.movedim(-3, 1).contiguous())[0]
        return {name: x.movedim(1, -1) for name, x in self.outputs_of(result).items()}

    def outputs_of(self, result: Any) -> dict[str, Tensor]:
        if isinstance(result, Tensor):  # DC-AE and TAESD have no posterior
            return {"latents": result}
        if not hasattr(result, "logvar"):
            raise JobError(
                f"{type(self.vae).__name__} has no Gaussian posterior. Use the `cosmos` or `python` encoder."
            )
        return {"mu": result.mean, "logvar": result.logvar}


def load(model: Model) -> Encoder:
    if class_name(config := config_of(model.weights)) in (WAN, QWEN_IMAGE):
        return wan.load(model, config)
    vae = load_vae(model, optional=("decoder.", "post_quant"))
    vae.decoder = nn.Identity()  # the larger half, which need not go to the device
    stride = time_stride(vae, model)
    multiple, cell = _sides(vae)
    return Encoder(
        Vae(vae),
        VAE_INPUT,
        grids=True,
        batch_pixels=BATCH_PIXELS,
        reentrant=not stride,
        suits_float16=not vae.config.get("force_upcast"),
        time_stride=stride,
        multiple=multiple,
        stride=cell,
    )


def load_vae(model: Model, optional: tuple[str, ...]) -> Any:
    """The checkpoint may lack the tensors whose names contain one of `optional`."""
    name = class_name(model.weights.config("config.json"))
    with quiet(logging):
        if not ("AutoencoderKL" in name or name in (DC_AE, TAESD)) or not hasattr(diffusers, name):
            raise JobError(f"{model.weights.origin} is a {name}, which is not a supported VAE. Check `subfolder`.")
        return from_pretrained(getattr(diffusers, name), model, optional, low_cpu_mem_usage=False)[0]


def time_stride(vae: Any, model: Model) -> int | None:
    """None for a VAE that encodes each frame alone."""
    encoding = (part for name, part in vae.named_children() if name != "decoder")
    sees_time = any(isinstance(layer, nn.Conv3d) for part in encoding for layer in part.modules())
    if not sees_time or is_image_qwen(model.weights.config("config.json"), model.recipe):
        return None
    if halvings := vae.config.get("temperal_downsample"):  # Wan's spelling
        return 2 ** sum(halvings)
    if ratio := vae.config.get("temporal_compression_ratio") or vars(vae).get("temporal_compression_ratio"):
        return int(ratio)
    raise JobError(f"The time stride of {type(vae).__name__} is unknown. Wrap it as a `python` encoder.")


def _sides(vae: Any) -> tuple[int, int]:
    """`multiple` and `stride` of the Encoder.

    Layers that fold pixels into channels need whole cells. Strided convolutions take any size.
    """
    name, config = type(vae).__name__, vae.config
    if name == LTX:
        stride, folds = vae.spatial_compression_ratio, set(config.downsample_type) != {"conv"}
        return stride if folds else config.patch_size, stride
    return vae.spatial_compression_ratio if name == DC_AE else 1, 1
