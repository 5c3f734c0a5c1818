"""The `vq` encoder: a frame as a grid of codebook indices, from neural-game-engine or IRIS checkpoints."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from latentmill.core.errors import EpisodeError
from latentmill.encoders.encoder import Encoder, Model
from latentmill.encoders.weights.checkpoint import Checkpoint, read_file
from latentmill.transforms.model_input import CENTRED, ModelInput


def _norm(checkpoint: Checkpoint, name: str, width: int) -> nn.GroupNorm:
    if width % 32:
        raise checkpoint.error(f"`{name}` has {width} channels, which is not a multiple of 32")
    return checkpoint.fill(nn.GroupNorm(32, width, eps=1e-6, device="meta"), name)


def _width(checkpoint: Checkpoint, conv: str) -> int:
    return checkpoint.shape(f"{conv}.weight", 4)[0]


class Residual(nn.Module):
    def __init__(self, checkpoint: Checkpoint, name: str, inputs: int) -> None:
        super().__init__()
        self.width = width = _width(checkpoint, f"{name}.conv1")
        self.branch = nn.Sequential(
            _norm(checkpoint, f"{name}.norm1", inputs),
            nn.SiLU(inplace=True),
            checkpoint.conv(f"{name}.conv1", inputs, width, 3, padding=1),
            _norm(checkpoint, f"{name}.norm2", width),
            nn.SiLU(inplace=True),
            checkpoint.conv(f"{name}.conv2", width, width, 3, padding=1),
        )
        self.shortcut = nn.Identity() if width == inputs else checkpoint.conv(f"{name}.nin_shortcut", inputs, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x))


class Attention(nn.Module):
    def __init__(self, checkpoint: Checkpoint, name: str, width: int) -> None:
        super().__init__()
        self.norm = _norm(checkpoint, f"{name}.norm", width)
        self.q, self.k, self.v, self.out = (
            checkpoint.conv(f"{name}.{part}", width, width, 1) for part in ("q", "k", "v", "proj_out")
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = (part(normed).flatten(2).mT.contiguous()[:, None] for part in (self.q, self.k, self.v))
        return x + self.out(F.scaled_dot_product_attention(q, k, v)[:, 0].mT.contiguous().view_as(x))


class Tokenizer(nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        root = checkpoint.prefix_of("pre_quant_conv.weight")
        at = f"{root}encoder"
        width = _width(checkpoint, f"{at}.conv_in")
        self.layers = nn.Sequential(checkpoint.conv(f"{at}.conv_in", 3, width, 3, padding=1))
        levels = max(1, checkpoint.count(f"{at}.down"))
        self.smallest_side = 2 ** (levels - 1)
        blocks = max(1, *(checkpoint.count(f"{at}.down.{level}.block") for level in range(levels)))
        for level in range(levels):
            name = f"{at}.down.{level}"
            for index in range(blocks):
                self.layers.append(block := Residual(checkpoint, f"{name}.block.{index}", width))
                width = block.width
                if checkpoint.has(f"{name}.attn"):
                    self.layers.append(Attention(checkpoint, f"{name}.attn.{index}", width))
            if level < levels - 1:
                self.layers.append(nn.ZeroPad2d((0, 1, 0, 1)))
                self.layers.append(checkpoint.conv(f"{name}.downsample.conv", width, width, 3, stride=2))
        outputs = _width(checkpoint, f"{at}.conv_out")
        self.codes = nn.Buffer(checkpoint.take(f"{root}embedding.weight", None, None))
        self.layers += nn.Sequential(
            Residual(checkpoint, f"{at}.mid.block_1", width),
            Attention(checkpoint, f"{at}.mid.attn_1", width),
            Residual(checkpoint, f"{at}.mid.block_2", width),
            _norm(checkpoint, f"{at}.norm_out", width),
            nn.SiLU(inplace=True),
            checkpoint.conv(f"{at}.conv_out", width, outputs, 3, padding=1),
            checkpoint.conv(f"{root}pre_quant_conv", outputs, self.codes.shape[1], 1),
        )
        checkpoint.check_all_used(f"{at}.")

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        if min(pixels.shape[2:]) < self.smallest_side:
            raise EpisodeError(f"The frames are under {self.smallest_side} pixels a side. Set `resize`.", "encode")
        # Channels-last convolutions are faster, but GroupNorm on the CPU is then inaccurate enough to change tokens.
        z = self.layers(pixels.contiguous()).permute(0, 2, 3, 1)
        distances = z.square().sum(3, keepdim=True) + self.codes.square().sum(1) - 2 * z @ self.codes.T
        nearest = distances.min(3)
        # A NaN would otherwise pass as token 0. No vocabulary holds -1, so the schema stops it.
        return {"tokens": nearest.indices.where(nearest.values.isfinite(), -1)}


def load(model: Model) -> Encoder:
    content = read_file(model.weights)
    tokenizer = Tokenizer(Checkpoint.of(content, model.weights, "vq"))
    side = _training_side(content)
    own = ModelInput((side, side) if side else None, CENTRED)
    return Encoder(
        tokenizer, own, grids=True, batch_pixels=4 * 64 * 64, suits_onnx=True, vocabulary=len(tokenizer.codes)
    )


def _training_side(content: Any) -> int | None:
    for key in ("config", "encoder", "config", "resolution"):
        content = content.get(key) if isinstance(content, Mapping) else None
    return content if isinstance(content, int) else None
