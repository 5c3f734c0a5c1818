"""Wan's encoder, built from a checkpoint's tensors alone and streamed exactly."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentmill.encoders.models.wan.convolution import CausalConv, State
from latentmill.encoders.models.wan.layers import (
    Attention,
    Block,
    HalveSpace,
    HalveTime,
    Norm,
    Pointwise,
    ResidualLevel,
)
from latentmill.encoders.models.wan.names import use_diffusers_names
from latentmill.encoders.weights.checkpoint import Checkpoint

Layer = Block | HalveSpace | HalveTime
LIVE_ACTIVATIONS = 8  # a level holds at most this many tensors of its largest size


class WanEncoder(nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        root = use_diffusers_names(checkpoint)
        at = f"{root}encoder"
        levels = _layer_names(checkpoint, f"{at}.down_blocks")
        is_residual = checkpoint.has(f"{at}.down_blocks.0.resnets")
        self.time_stride = 2 ** sum(checkpoint.has(f"{name}.time_conv") for level in levels for name in level)
        self.patch = max(1, math.isqrt(checkpoint.shape(f"{at}.conv_in.weight", 5)[1] // 3))

        self.conv_in = CausalConv(checkpoint, f"{at}.conv_in", 3 * self.patch**2, None, self.time_stride)
        self.layers, width, step_frames = nn.ModuleList(), self.conv_in.width, self.time_stride
        for level in levels:
            layers: list[Layer] = []
            for name in level:
                layers += _layers(checkpoint, name, width, step_frames)
                width = layers[-1].width
                step_frames //= 2 if isinstance(layers[-1], HalveTime) else 1
            self.layers += [ResidualLevel(layers)] if is_residual else layers
        self.layers += [
            Block(checkpoint, f"{at}.mid_block.resnets.0", width, 1),
            Attention(checkpoint, f"{at}.mid_block.attentions.0", width),
            Block(checkpoint, f"{at}.mid_block.resnets.1", width, 1),
        ]
        self.norm_out = Norm(checkpoint, f"{at}.norm_out", width)
        self.conv_out = CausalConv(checkpoint, f"{at}.conv_out", width, None, 1)
        self.to_moments = Pointwise(checkpoint, f"{root}quant_conv", self.conv_out.width, self.conv_out.width)
        checkpoint.check_all_used(f"{at}.", f"{root}quant_conv.")

        self.stride = self.patch * 2 ** sum(isinstance(layer, HalveSpace) for layer in self.modules())
        # Layers that fold pixels into channels need whole cells. Strided convolutions take any size.
        self.multiple = self.stride if is_residual else self.patch

    def forward(self, video: Tensor, state: State) -> dict[str, Tensor]:
        """Map RGB [N, T, 3, H, W], from -1 to 1, to `mu` and `logvar`, each [N, steps, h, w, C].

        `state` is empty at a clip's start, where T is 1 + a multiple of `time_stride`. Later, T is a multiple of it.
        Entries of `state` are replaced and never written into, so a shallow copy of it can be continued again.
        """
        frames, first = video.shape[1], int(self.conv_in.name not in state)
        if not frames or (frames - first) % self.time_stride:
            raise ValueError(f"Wan takes {first} + a multiple of {self.time_stride} frames here, and got {frames}.")
        parts = [video[:, :1], video[:, 1:]] if first and frames > 1 else [video]
        mu, logvar = torch.cat([self._moments(part, state) for part in parts], dim=1).chunk(2, dim=-1)
        return {"mu": mu, "logvar": logvar.clamp(-30, 20)}  # as diffusers clamps it

    def _moments(self, video: Tensor, state: State) -> Tensor:
        cells = video.unflatten(4, (-1, self.patch)).unflatten(3, (-1, self.patch))
        # By colour, and then column and row. It is a copy, since the state may keep it while the caller reuses `video`.
        x = cells.permute(0, 1, 3, 5, 2, 6, 4).clone(memory_format=torch.contiguous_format).flatten(4)
        x = self.conv_in(x, state)
        for layer in self.layers:
            x = layer(x, state)
        return self.to_moments(self.conv_out(F.silu(self.norm_out(x), inplace=True), state))

    def use_winograd(self, enabled: bool | None) -> None:
        """Turn Winograd's convolution on or off. By default, which is None, it is on for float32 on a CPU."""
        for layer in self.modules():
            if isinstance(layer, CausalConv):
                layer.winograd = enabled

    def peak_bytes(self, clips: int, frames: int, frame_pixels: int) -> int:
        """An upper estimate of one call's tensors in float32, with the state before and after it.

        It leaves out the weights, the video, and the workspace of the library that convolves.
        """
        pixels = clips * frame_pixels // self.patch**2
        largest = state = weights = 0
        for layer in self.modules():
            if isinstance(layer, CausalConv):
                largest = max(largest, frames * pixels * layer.width)
                state += 2 * pixels * layer.inputs
                weights = max(weights, layer.weight.numel())  # of which a part is copied
            elif isinstance(layer, HalveSpace):
                pixels //= 4
            elif isinstance(layer, HalveTime):
                frames = math.ceil(frames / 2)
                state += pixels * layer.width
        return (LIVE_ACTIVATIONS * largest + 2 * state + weights) * 4


def _layer_names(checkpoint: Checkpoint, at: str) -> list[list[str]]:
    """Wan 2.2 groups its layers in levels. Wan 2.1 has one list of them all."""
    names = [f"{at}.{index}" for index in range(checkpoint.count(at))]
    if not checkpoint.has(f"{at}.0.resnets"):
        return [names]
    levels = []
    for level in names:
        blocks = [f"{level}.resnets.{index}" for index in range(max(1, checkpoint.count(f"{level}.resnets")))]
        levels.append(blocks if level == names[-1] else [*blocks, f"{level}.downsampler"])
    return levels


def _layers(checkpoint: Checkpoint, name: str, width: int, step_frames: int) -> list[Layer]:
    if checkpoint.has(f"{name}.time_conv"):
        return [HalveSpace(checkpoint, f"{name}.resample.1", width), HalveTime(checkpoint, f"{name}.time_conv", width)]
    if checkpoint.has(f"{name}.resample"):
        return [HalveSpace(checkpoint, f"{name}.resample.1", width)]
    return [Block(checkpoint, name, width, step_frames)]
