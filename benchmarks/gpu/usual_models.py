"""The usual job's two models, with random weights: as a job's dataset, and as an expert's script would run them."""

import json
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _scale(frames: Tensor, size: tuple[int, int]) -> Tensor:
    """On uint8 this is torchvision's fast resize, which gives Pillow's pixels."""
    return F.interpolate(frames, size, mode="bicubic", antialias=True)


class Dinov2(nn.Module):
    title = "DINOv2-base patches"
    dataset: ClassVar[dict[str, Any]] = {"encoder": "vit", "output": "patches"}
    field = "latents"
    videos_at_once = 1
    episodes = 60  # 21 GB of latents

    @staticmethod
    def write(folder: Path, is_tiny: bool) -> None:
        from transformers import Dinov2Config, Dinov2Model

        sizes = {"hidden_size": 24, "num_hidden_layers": 1} if is_tiny else {}
        Dinov2Model(Dinov2Config(image_size=518, **sizes)).save_pretrained(folder)
        processor = {"size": {"shortest_edge": 256}, "do_center_crop": True, "crop_size": 224, "resample": 3}
        (folder / "preprocessor_config.json").write_text(
            json.dumps(processor | {"image_mean": _MEAN, "image_std": _STD})
        )

    @staticmethod
    def resize(frames: Tensor) -> Tensor:
        return _scale(frames, (256, 341))[:, :, 16:240, 58:282]

    def __init__(self, folder: Path, compiles: bool) -> None:
        from transformers import Dinov2Model

        super().__init__()
        self.network = Dinov2Model.from_pretrained(folder)
        self.mean, self.std = (nn.Buffer(torch.tensor(values).view(3, 1, 1) * 255) for values in (_MEAN, _STD))
        if compiles:
            self.compile()

    def forward(self, videos: Tensor) -> Tensor:
        """Map uint8 [B, T, 3, 224, 224] to float16 [B, 1, T, 256, D]."""
        patches = self.network((videos.flatten(0, 1) - self.mean) / self.std).last_hidden_state[:, 1:]
        return patches.unflatten(0, (len(videos), 1, -1)).half()


class Wan(nn.Module):
    title = "Wan 2.1's VAE at 240 x 320"
    dataset: ClassVar[dict[str, Any]] = {"encoder": "diffusers", "resize": [240, 320]}
    field = "mu"
    videos_at_once = 3  # an episode's cameras
    episodes = 8

    @staticmethod
    def write(folder: Path, is_tiny: bool) -> None:
        from diffusers import AutoencoderKLWan

        AutoencoderKLWan(**{"base_dim": 2, "num_res_blocks": 1} if is_tiny else {}).save_pretrained(folder)

    @staticmethod
    def resize(frames: Tensor) -> Tensor:
        return _scale(frames, (240, 320))

    def __init__(self, folder: Path, compiles: bool) -> None:
        from diffusers import AutoencoderKLWan

        super().__init__()
        self.vae = AutoencoderKLWan.from_pretrained(folder, low_cpu_mem_usage=False)
        if compiles:
            self.vae.encoder.compile(dynamic=False)  # `encode` calls it for every four frames

    def forward(self, videos: Tensor) -> Tensor:
        """Map uint8 [B, T, 3, H, W] to mu and logvar, as float16 [B, 2, T_lat, positions, C]."""
        posterior = self.vae.encode(videos.transpose(1, 2) / 127.5 - 1).latent_dist
        return torch.stack([posterior.mean, posterior.logvar], 1).flatten(4).permute(0, 1, 3, 4, 2).half()


MODELS = {"dinov2": Dinov2, "wan": Wan}
