"""The families' networks as a lab would write them, at their real sizes and with random weights."""

import os
import time
from itertools import pairwise

import torch
from torch import Tensor, nn


class FewPixels(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        return frames[:, ::32, ::32].flatten(1).float()


def trivial(weights: None) -> nn.Module:
    return FewPixels()


class Thumbnail(nn.Module):
    """Costs next to nothing, yet returns as much as a video VAE: 29 kB in float16 for a frame of 640 x 480."""

    def forward(self, frames: Tensor) -> Tensor:
        return frames[:, ::8, ::8].flatten(1).float()


def thumbnail(weights: None) -> nn.Module:
    return Thumbnail()


class Identity(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        return frames.float()


def identity(weights: None) -> nn.Module:
    return Identity()


class Sleeping(FewPixels):
    """A stand-in for a model on a GPU: it takes its time, and no processor."""

    def __init__(self, seconds_per_frame: float) -> None:
        super().__init__()
        self.seconds_per_frame = seconds_per_frame

    def forward(self, frames: Tensor) -> Tensor:
        time.sleep(self.seconds_per_frame * len(frames))
        return super().forward(frames)


def sleeping(weights: None, seconds_per_frame: float) -> nn.Module:
    return Sleeping(seconds_per_frame * float(os.environ.get("SLOWDOWN", "1")))


class Posterior(nn.Module):
    def forward(self, frames: Tensor) -> dict[str, Tensor]:
        values = frames.flatten(1) / 255
        return {"mu": values[:, :16], "logvar": values[:, 16:32]}


def posterior(weights: None) -> nn.Module:
    return Posterior()


class Greedy(nn.Module):
    """Asks a GPU for a sixteenth of its memory for each frame, and returns the batch size beside a pixel."""

    def forward(self, frames: Tensor) -> Tensor:
        if frames.is_cuda:
            torch.empty(len(frames) * torch.cuda.mem_get_info()[1] // 16, dtype=torch.uint8, device=frames.device)
        elif len(frames) >= 16:  # a CPU would swap, so there it pretends
            raise torch.OutOfMemoryError
        return torch.cat([torch.full_like(frames[:, 0, 0, :1], len(frames)), frames[:, 0, 0]], 1).float()


def greedy(weights: None) -> nn.Module:
    return Greedy()


def convs(widths: tuple[int, ...], padding: int) -> nn.Sequential:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Conv2d(a, b, 4, 2, padding), nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten())


def own_model(weights: None) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(convs((3, 64, 128, 256, 512), 1), nn.Linear(512 * 16, 128))


class GaussianVae(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.enc, self.to_latent = convs((3, 16, 32, 64, 128), 1), nn.Linear(128 * 16, 32)

    def forward(self, frames: Tensor) -> Tensor:
        return self.to_latent(self.enc(frames))[:, :16]


class WorldModel(nn.Module):
    """NavDreams' VAE and transformer, under the names of its checkpoints."""

    def __init__(self) -> None:
        super().__init__()
        self.convVAE = nn.ModuleDict({"encoder": convs((3, 32, 64, 128, 256), 0), "fc1": nn.Linear(1024, 64)})
        self.pos_emb = nn.Parameter(torch.randn(1, 32, 64) / 10)
        self.action_emb, self.state_emb, self.ln_f = nn.Linear(3, 64), nn.Linear(2, 64), nn.LayerNorm(64)
        self.blocks = nn.ModuleList(
            nn.ModuleDict(
                {
                    "ln1": nn.LayerNorm(64),
                    "ln2": nn.LayerNorm(64),
                    "attn": nn.ModuleDict({name: nn.Linear(64, 64) for name in ("query", "key", "value", "proj")}),
                    "mlp": nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)),
                }
            )
            for _ in range(8)
        )

    def forward(self, frames: Tensor) -> Tensor:
        return self.convVAE.fc1(self.convVAE.encoder(frames))

    def last_slot(self, mu: Tensor, actions: Tensor, states: Tensor) -> Tensor:
        x = mu + self.action_emb(actions) + self.state_emb(states[:, :2]) + self.pos_emb[0, : len(mu)]
        for block in self.blocks:
            normed = block.ln1(x)
            heads = (block.attn[name](normed).view(1, -1, 8, 8).transpose(1, 2) for name in ("query", "key", "value"))
            attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + block.attn.proj(attended.transpose(1, 2).reshape(-1, 64))
            x = x + block.mlp(block.ln2(x))
        return self.ln_f(x[-1])


def image_decoder() -> nn.Module:
    """The VAE's other half, from 64 values back to 64 x 64 pixels."""
    sizes = ((1024, 128, 5), (128, 64, 5), (64, 32, 6), (32, 3, 6))
    layers = [layer for size in sizes for layer in (nn.ConvTranspose2d(*size, stride=2), nn.ReLU())]
    return nn.Sequential(nn.Linear(64, 1024), nn.Unflatten(1, (1024, 1, 1)), *layers[:-1], nn.Sigmoid())


def iris_tensors() -> dict[str, Tensor]:
    layers: dict[str, nn.Module] = {"encoder.conv_in": nn.Conv2d(3, 64, 3), "encoder.norm_out": nn.GroupNorm(32, 64)}
    layers |= {"encoder.conv_out": nn.Conv2d(64, 512, 3), "pre_quant_conv": nn.Conv2d(512, 512, 1)}
    layers |= {f"encoder.down.{level}.downsample.conv": nn.Conv2d(64, 64, 3) for level in range(4)}
    layers["embedding"] = nn.Embedding(512, 512)
    for name in ("mid.block_1", "mid.block_2", *(f"down.{i}.block.{j}" for i in range(5) for j in range(2))):
        layers |= {f"encoder.{name}.norm{n}": nn.GroupNorm(32, 64) for n in (1, 2)}
        layers |= {f"encoder.{name}.conv{n}": nn.Conv2d(64, 64, 3) for n in (1, 2)}
    for name in ("mid.attn_1", *(f"down.{i}.attn.{j}" for i in (2, 3) for j in range(2))):
        layers |= {f"encoder.{name}.{part}": nn.Conv2d(64, 64, 1) for part in ("q", "k", "v", "proj_out")}
        layers[f"encoder.{name}.norm"] = nn.GroupNorm(32, 64)
    return {f"{name}.{key}": tensor for name, layer in layers.items() for key, tensor in layer.state_dict().items()}
