"""Wan's causal convolution. Activations are [N, T, H, W, C] throughout, so the channels are last in memory."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentmill.encoders.models.wan.winograd import TILES
from latentmill.encoders.weights.checkpoint import Checkpoint

State = dict[str, Tensor]  # the last input frames of each convolution over time, by its name


class CausalConv(nn.Module):
    """3 x 3 x 3, over a frame and the two before it. It gets a clip's first frame alone, and then whole steps."""

    def __init__(self, checkpoint: Checkpoint, name: str, inputs: int, outputs: int | None, step_frames: int) -> None:
        super().__init__()
        weight = checkpoint.take(f"{name}.weight", outputs, inputs, 3, 3, 3)
        self.name, self.inputs, self.width = name, inputs, len(weight)
        self.weight = constant(weight.movedim(1, -1))
        self.bias = constant(checkpoint.take(f"{name}.bias", self.width))
        # A tile is one latent step, so not even its rounding depends on later steps or on where a chunk ends.
        self.tile = TILES.get(step_frames)
        self.winograd: bool | None = None

    def forward(self, x: Tensor, state: State) -> Tensor:
        past = state.get(self.name)
        if past is None:  # the two earlier taps see only zeros
            state[self.name] = x
            return conv2d(x, self.weight[:, 2], self.bias)
        # A copy, since a view would keep the whole chunk in memory.
        state[self.name] = torch.cat([past[:, -1:], x], dim=1) if x.shape[1] == 1 else x[:, -2:].clone()
        # Winograd's rounding is harmless in float32, but a GPU may use TF32 or half precision.
        is_float32 = x.is_cpu and not torch.is_autocast_enabled("cpu")
        if self.tile and (is_float32 if self.winograd is None else self.winograd):
            past = past if past.shape[1] == 2 else torch.cat([torch.zeros_like(past), past], dim=1)
            return self.tile.convolve(past, x, self.weight.unbind(1), conv2d).add_(self.bias)
        return self._directly(torch.cat([past, x], dim=1), from_start=past.shape[1] == 1)

    def _directly(self, frames: Tensor, from_start: bool) -> Tensor:
        if not from_start:
            return conv3d(frames, self.weight, self.bias)
        second = conv3d(frames[:, :2], self.weight[:, 1:], self.bias)  # its earliest tap sees only zeros
        return second if frames.shape[1] == 2 else torch.cat([second, conv3d(frames, self.weight, self.bias)], dim=1)


def constant(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.contiguous(), requires_grad=False)


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1, padding: int = 1) -> Tensor:
    """Convolve each frame with `weight` [outputs, height, width, inputs]."""
    images = F.conv2d(x.flatten(0, 1).movedim(-1, 1), weight.movedim(-1, 1), bias, stride, padding)
    return images.movedim(1, -1).contiguous().unflatten(0, x.shape[:2])


def conv3d(x: Tensor, weight: Tensor, bias: Tensor, time_stride: int = 1, padding: int = 1) -> Tensor:
    """Convolve with `weight` [outputs, time, height, width, inputs]. Only the height and the width are padded."""
    video = F.conv3d(x.movedim(-1, 1), weight.movedim(-1, 1), bias, (time_stride, 1, 1), (0, padding, padding))
    return video.movedim(1, -1).contiguous()
