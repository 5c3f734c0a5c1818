"""The `cosmos` encoder: NVIDIA's causal CV8x8x8 video tokenizer, streamed exactly."""

import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentmill.core.errors import EpisodeError
from latentmill.encoders.encoder import Encoder, Model
from latentmill.encoders.models.cosmos_layers import (
    Attention,
    Block,
    Downsample,
    Norm,
    Pair,
    Pointwise,
    State,
    haar,
    on_images,
)
from latentmill.encoders.weights.checkpoint import Checkpoint
from latentmill.encoders.weights.files import Weights
from latentmill.transforms.model_input import CENTRED, ModelInput

COMPRESSION = 8
CHUNK_FRAMES = 64

_FROM_DIFFUSERS = (
    (r"down_blocks\.(\d+)\.resnets", r"down.\1.block"),
    (r"down_blocks\.(\d+)\.downsamplers\.0", r"down.\1.downsample"),
    (r"mid_block\.resnets\.0", "mid.block_1"),
    (r"mid_block\.resnets\.1", "mid.block_2"),
    (r"mid_block\.attentions\.0", "mid.attn_1.0"),
    (r"mid_block\.temp_attentions\.0", "mid.attn_1.1"),
    (r"\.conv_s\.", ".0."),
    (r"\.conv_t\.", ".1."),
    ("conv_shortcut", "nin_shortcut"),
    (r"to_out\.0", "proj_out"),
    (r"\.to_([qkv])\.", r".\1."),
    (r"(?<!\.norm)\.(weight|bias)$", r".conv3d.\1"),
)


class Cosmos(nn.Module):
    def __init__(self, checkpoint: Checkpoint, pool_tokens: int | None) -> None:
        super().__init__()
        root = checkpoint.prefix_of("quant_conv.conv3d.weight")
        at = f"{root}encoder"
        first = Pair(checkpoint, f"{at}.conv_in", 192)
        self.layers, width = nn.ModuleList([first]), first.width
        for level in range(3):
            for index in range(2):
                self.layers.append(block := Block(checkpoint, f"{at}.down.{level}.block.{index}", width))
                width = block.width
            if level == 0:
                self.layers.append(Downsample(checkpoint, f"{at}.down.0.downsample", width))
        self.layers += [
            Block(checkpoint, f"{at}.mid.block_1", width),
            Attention(checkpoint, f"{at}.mid.attn_1.0", width, over_time=False),
            Attention(checkpoint, f"{at}.mid.attn_1.1", width, over_time=True),
            Block(checkpoint, f"{at}.mid.block_2", width),
        ]
        self.norm, self.last = Norm(checkpoint, f"{at}.norm_out", width), Pair(checkpoint, f"{at}.conv_out", width)
        channels = checkpoint.shape(f"{root}quant_conv.conv3d.weight", 5)[0]
        self.project = Pointwise(checkpoint, f"{root}quant_conv", self.last.width, channels)
        self.pooled_side = round(pool_tokens**0.5) if pool_tokens else None
        # The second downsample is stored even where the compression leaves it unused.
        checkpoint.check_all_used(f"{at}.", but=("patcher", "patch_embed", "down.1.downsample"))

    def forward(self, pixels: Tensor, state: State) -> dict[str, Tensor]:
        """Map [N, T, 3, H, W], from -1 to 1, to [N, steps, H/8, W/8, C]."""
        x = pixels.movedim(2, -1)
        if not state:
            x = torch.cat([x[:, :1].expand(-1, 3, -1, -1, -1), x], dim=1)
        x = haar(haar(x))
        for layer in self.layers:
            x = layer(x, state)
        x = self.project(self.last(F.silu(self.norm(x)), state))
        if self.pooled_side:
            if self.pooled_side > min(x.shape[2:4]):
                raise EpisodeError(f"The latent grid is only {tuple(x.shape[2:4])}. Lower `pool_tokens`.", "encode")
            x = on_images(F.adaptive_avg_pool2d, x, self.pooled_side)
        return {"latents": x}


def load(model: Model) -> Encoder:
    checkpoint = Checkpoint.read(model.weights, "cosmos")
    _check_compression(model.weights, checkpoint)
    if checkpoint.has("encoder.down_blocks"):
        checkpoint.rename(_FROM_DIFFUSERS)
    network = Cosmos(checkpoint, model.recipe.options.get("pool_tokens"))
    own = ModelInput(None, CENTRED, "stretch", "bicubic", like_pillow=False)
    # ONNX Runtime is only about 12% faster here, and an exported graph would have to carry the streaming state.
    return Encoder(network, own, grids=True, time_stride=COMPRESSION, chunk_frames=CHUNK_FRAMES, multiple=COMPRESSION)


def _check_compression(weights: Weights, checkpoint: Checkpoint) -> None:
    """CV8x16x16 has the same tensors, and would give wrong latents. Only its config or its name reveals it."""
    config = weights.config("config.json") if (weights.path.parent / "config.json").exists() else {}
    ratios = [config.get(f"{axis}_compression_ratio") for axis in ("temporal", "spatial")]
    if any(ratio not in (None, COMPRESSION) for ratio in ratios):
        raise checkpoint.error(f"its config.json compresses time {ratios[0]} and space {ratios[1]} times, not 8")
    names = re.findall(r"[CD][VI]\d+x\d+(?:x\d+)?", weights.origin)
    if names and names[-1] != "CV8x8x8" and not any(ratios):
        raise checkpoint.error(f"its name says {names[-1]}, and only CV8x8x8 is supported")
