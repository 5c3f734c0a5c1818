"""The `diffusers` encoder: the unscaled latents of an image or video autoencoder."""

from collections import defaultdict
from copy import copy
from typing import Any

import diffusers
import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify
from diffusers.utils import logging
from torch import Tensor, nn

from latentmill.core.errors import JobError
from latentmill.encoders.encoder import Encoder, Model
from latentmill.encoders.models.pretrained import from_pretrained, quiet
from latentmill.encoders.weights.vae_facts import DC_AE, LTX, QWEN_IMAGE, TAESD, WAN, class_name
from latentmill.transforms.model_input import VAE_INPUT

WAN_CHUNK_FRAMES = 8


class ImageVae(nn.Module):
    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, pixels: Tensor, state: Any = None) -> dict[str, Tensor]:
        """Map [T, 3, H, W], from -1 to 1, to outputs [steps, h, w, C]."""
        return {name: x.permute(0, 2, 3, 1) for name, x in self.encode(pixels, state).items()}

    def encode(self, pixels: Tensor, state: Any) -> dict[str, Tensor]:
        """The same, with outputs [steps, C, h, w]."""
        return self.outputs_of(self.vae.encode(pixels.contiguous())[0])

    def outputs_of(self, result: Any) -> dict[str, Tensor]:
        if isinstance(result, Tensor):  # DC-AE and TAESD have no posterior
            return {"latents": result}
        if not hasattr(result, "logvar"):
            raise JobError(
                f"{type(self.vae).__name__} has no Gaussian posterior. Use the `cosmos` or `python` encoder."
            )
        return {"mu": result.mean, "logvar": result.logvar}


class VideoVae(ImageVae):
    """Takes a whole episode or clip at once."""

    def encode(self, pixels: Tensor, state: Any) -> dict[str, Tensor]:
        outputs = self.outputs_of(self.vae.encode(pixels.transpose(0, 1)[None].contiguous())[0])
        return {name: x[0].transpose(0, 1) for name, x in outputs.items()}


class Wan(ImageVae):
    """Streams a video. `vae.encode` cannot: it clears the convolutions' history at each call."""

    def encode(self, pixels: Tensor, state: Any) -> dict[str, Tensor]:
        video = pixels.transpose(0, 1)[None]
        # The layers that halve time pass on whatever they get first, so the first frame must go alone.
        parts = [video] if state or len(pixels) == 1 else [video[:, :, :1], video[:, :, 1:]]
        history = state["history"] = copy(state.get("history", _empty_history()))
        moments = torch.cat([_wan_moments(self.vae, part, history) for part in parts], dim=2)
        return _posterior(moments[0].transpose(0, 1))


class QwenImage(ImageVae):
    """Has Wan's layers, but its pipelines give it each image as a video of one frame."""

    def encode(self, pixels: Tensor, state: Any) -> dict[str, Tensor]:
        return _posterior(_wan_moments(self.vae, pixels[:, :, None], _empty_history())[:, :, 0])


def load(model: Model) -> Encoder:
    vae = load_vae(model, optional=("decoder.", "post_quant"))
    vae.decoder = nn.Identity()  # the larger half, which need not go to the device
    stride, name = time_stride(vae, model), type(vae).__name__
    kinds = {WAN: Wan, QWEN_IMAGE: VideoVae if stride else QwenImage}
    network = kinds.get(name, VideoVae if stride else ImageVae)(vae)
    multiple, cell = _sides(vae)
    return Encoder(
        network,
        VAE_INPUT,
        grids=True,
        batch_pixels=8 * 64 * 64,
        reentrant=not stride,
        suits_float16=not vae.config.get("force_upcast"),
        time_stride=stride,
        chunk_frames=WAN_CHUNK_FRAMES if name == WAN else None,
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
    # A Qwen-Image dataset whose recipe has no `correction` holds video latents, and its live encoder must match them.
    is_corrected_qwen = type(vae).__name__ == QWEN_IMAGE and model.recipe.correction
    encoding = (part for name, part in vae.named_children() if name != "decoder")
    if is_corrected_qwen or not any(isinstance(layer, nn.Conv3d) for part in encoding for layer in part.modules()):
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
    if name == WAN:
        patch = config.get("patch_size") or 1
        stride = patch * 2 ** (len(config.dim_mult) - 1)
        return stride if config.get("is_residual") else patch, stride
    if name == LTX:
        stride, folds = vae.spatial_compression_ratio, set(config.downsample_type) != {"conv"}
        return stride if folds else config.patch_size, stride
    return vae.spatial_compression_ratio if name == DC_AE else 1, 1


def _empty_history() -> dict[int, Tensor | None]:
    """The last inputs of each causal convolution, by its number."""
    return defaultdict(lambda: None)


def _wan_moments(vae: Any, video: Tensor, history: dict[int, Tensor | None]) -> Tensor:
    video = patchify(video.contiguous(), vae.config.get("patch_size") or 1)
    return vae.quant_conv(vae.encoder(video, feat_cache=history, feat_idx=[0]))


def _posterior(moments: Tensor) -> dict[str, Tensor]:
    mu, logvar = moments.chunk(2, dim=1)
    return {"mu": mu, "logvar": logvar.clamp(-30, 20)}  # as diffusers clamps it
