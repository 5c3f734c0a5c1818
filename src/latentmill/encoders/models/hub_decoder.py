"""The decoder of a diffusers autoencoder."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from latentmill.encoders.encoder import Model
from latentmill.encoders.models.hub_vae import load_vae, time_stride
from latentmill.encoders.weights.vae_facts import COGVIDEOX, QWEN_IMAGE, SVD

_BATCH_FRAMES = 14  # the length of video that SVD's decoder was trained on


class VaeDecoder(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.vae = load_vae(model, optional=())
        self.name, self.stride = type(self.vae).__name__, time_stride(self.vae, model)
        self.each_frame = model.recipe.each_frame
        self.vae.encoder = nn.Identity()

    def forward(self, latents: Tensor) -> Iterator[Tensor]:
        """Map unscaled latents [steps, C, h, w] to pixels [T, 3, H, W] in the encoder's range, a part at a time."""
        if self.stride:
            videos = latents.split(1 if self.each_frame else len(latents))
            return (self._decode_video(video, self.stride) for video in videos)
        return map(self._decode_images, latents.split(_BATCH_FRAMES))

    def _decode_images(self, latents: Tensor) -> Tensor:
        if self.name == QWEN_IMAGE:
            return self.vae.decode(latents[:, :, None]).sample[:, :, 0]
        return self.vae.decode(latents, **{"num_frames": len(latents)} if self.name == SVD else {}).sample

    def _decode_video(self, latents: Tensor, stride: int) -> Tensor:
        frames = 1 + (len(latents) - 1) * stride
        if self.name == COGVIDEOX and len(latents) % 2 == 0:
            # Given an even number of steps, it would stretch the first one over four frames.
            latents = torch.cat([latents, latents[-1:]])
        # Some LTX decoders also denoise. At timestep 0 they take the latents to be clean.
        timestep = [latents.new_zeros(1)] if self.vae.config.get("timestep_conditioning") else []
        return self.vae.decode(latents.transpose(0, 1)[None], *timestep).sample[0, :, :frames].transpose(0, 1)
