"""The `diffusers` encoder: the posterior of an image VAE or a causal video VAE, unscaled."""

from typing import Any

import diffusers
from diffusers.utils import logging
from torch import Tensor, nn

from latentmill.core.errors import JobError
from latentmill.encoders.encoder import Encoder, Model
from latentmill.encoders.models.pretrained import from_pretrained, quiet
from latentmill.transforms.resize import Resize


class Posterior(nn.Module):
    def __init__(self, vae: Any, is_video: bool) -> None:
        super().__init__()
        self.vae = vae
        self.is_video = is_video

    def forward(self, frames: Tensor, state: Any = None) -> dict[str, Tensor]:
        pixels = frames / 127.5 - 1
        inputs = pixels.transpose(0, 1)[None] if self.is_video else pixels
        posterior = getattr(self.vae.encode(inputs.contiguous()), "latent_dist", None)
        if posterior is None or not hasattr(posterior, "logvar"):
            raise JobError(
                f"{type(self.vae).__name__} has no Gaussian posterior. Use the `cosmos` or `python` encoder."
            )
        outputs = {"mu": posterior.mean, "logvar": posterior.logvar}
        return {
            name: x[0].permute(1, 2, 3, 0) if self.is_video else x.permute(0, 2, 3, 1) for name, x in outputs.items()
        }


def load(model: Model) -> Encoder:
    weights = model.weights
    name = str(weights.config("config.json").get("_class_name"))
    with quiet(logging):
        if "AutoencoderKL" not in name or not hasattr(diffusers, name):
            raise JobError(f"{weights.origin} is a {name}, not a VAE that diffusers knows. Check `subfolder`.")
        vae, _ = from_pretrained(getattr(diffusers, name), model, ("decoder.", "post_quant"), low_cpu_mem_usage=False)
    vae.decoder = nn.Identity()  # the larger half, which need not go to the device
    stride = _time_stride(vae) if any(isinstance(layer, nn.Conv3d) for layer in vae.modules()) else None
    resize = Resize(method="bicubic").overridden(model.recipe)
    posterior = Posterior(vae, is_video=stride is not None)
    return Encoder(posterior, resize, grids=True, batch_pixels=8 * 64 * 64, reentrant=not stride, time_stride=stride)


def _time_stride(vae: Any) -> int:
    if halvings := vae.config.get("temperal_downsample"):  # Wan spells it so
        return 2 ** sum(halvings)
    if ratio := vae.config.get("temporal_compression_ratio") or vars(vae).get("temporal_compression_ratio"):
        return int(ratio)
    raise JobError(f"The time stride of {type(vae).__name__} is unknown. Wrap it as a `python` encoder.")
