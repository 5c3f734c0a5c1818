"""The layers of Cosmos's causal video encoder.

All take [N, T, H, W, C]. With the channels last, clips and time are the batch of each spatial convolution, and a
temporal one is three matrix products. A layer that looks back keeps what it needs of earlier chunks in `state[layer]`.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentmill.encoders.weights.checkpoint import Checkpoint

State = dict[nn.Module, Tensor]


def haar(x: Tensor) -> Tensor:
    """Halve T, H and W, and give 8C channels. Channel c lands at (4t + 2h + w) * C + c, where 1 is the high band."""
    for axis in (3, 2, 1):
        even, odd = x.unflatten(axis, (-1, 2)).unbind(axis + 1)
        x = torch.cat([even + odd, even - odd], dim=4)
    return x / 8


def on_images(function: Callable[..., Tensor], x: Tensor, *arguments: object) -> Tensor:
    """Apply a function of images [B, C, H, W] to every step."""
    return function(x.flatten(0, 1).movedim(-1, 1), *arguments).movedim(1, -1).unflatten(0, x.shape[:2])


class Conv(nn.Module):
    def __init__(self, checkpoint: Checkpoint, name: str, inputs: int, outputs: int, *kernel: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(self.arranged(checkpoint.take(f"{name}.conv3d.weight", outputs, inputs, *kernel)))
        self.bias = nn.Buffer(checkpoint.take(f"{name}.conv3d.bias", outputs))

    @staticmethod
    def arranged(weight: Tensor) -> Tensor:
        """Rearrange a convolution's weight as [time, out, in]."""
        return weight[..., 0, 0].permute(2, 0, 1).contiguous()


class Pointwise(Conv):
    def __init__(self, checkpoint: Checkpoint, name: str, inputs: int, outputs: int) -> None:
        super().__init__(checkpoint, name, inputs, outputs, 1, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight[0], self.bias)


class Spatial(Conv):
    def __init__(self, checkpoint: Checkpoint, name: str, inputs: int, outputs: int) -> None:
        super().__init__(checkpoint, name, inputs, outputs, 1, 3, 3)

    @staticmethod
    def arranged(weight: Tensor) -> Tensor:
        return weight[:, :, 0].contiguous(memory_format=torch.channels_last)

    def forward(self, x: Tensor, stride: int = 1, padding: int = 1) -> Tensor:
        return on_images(F.conv2d, x, self.weight, self.bias, stride, padding)


class Temporal(Conv):
    def __init__(self, checkpoint: Checkpoint, name: str, width: int, stride: int = 1) -> None:
        super().__init__(checkpoint, name, width, width, 3, 1, 1)
        self.stride = stride

    def taps(self, x: Tensor, state: State) -> list[Tensor]:
        """The three steps that each output sees. Before the episode's start, its first step repeats."""
        steps = torch.cat([state[self] if self in state else x[:, :1].expand(-1, 2, -1, -1, -1), x], dim=1)
        state[self] = steps[:, self.stride - 3 :].clone()
        return [steps[:, tap : steps.shape[1] - 2 + tap : self.stride] for tap in range(3)]

    def forward(self, taps: list[Tensor]) -> Tensor:
        # As rows, since torch would multiply a slice of the steps in many small products.
        first, second, third = (tap.flatten(0, 3) for tap in taps)
        output = F.linear(first, self.weight[0], self.bias)
        return output.add_(F.linear(second, self.weight[1])).add_(F.linear(third, self.weight[2])).view(taps[0].shape)


class Pair(nn.Module):
    def __init__(self, checkpoint: Checkpoint, name: str, inputs: int) -> None:
        super().__init__()
        self.width = checkpoint.shape(f"{name}.0.conv3d.weight", 5)[0]
        self.spatial = Spatial(checkpoint, f"{name}.0", inputs, self.width)
        self.temporal = Temporal(checkpoint, f"{name}.1", self.width)

    def forward(self, x: Tensor, state: State) -> Tensor:
        return self.temporal(self.temporal.taps(self.spatial(x), state))


class Norm(nn.Module):
    """Normalises each step alone, over its positions and channels, so that no step sees another."""

    def __init__(self, checkpoint: Checkpoint, name: str, width: int) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Buffer(checkpoint.take(f"{name}.norm.{key}", width)) for key in ("weight", "bias"))

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[2:], eps=1e-6).mul_(self.weight).add_(self.bias)


class Block(nn.Module):
    def __init__(self, checkpoint: Checkpoint, name: str, inputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = Norm(checkpoint, f"{name}.norm1", inputs), Pair(checkpoint, f"{name}.conv1", inputs)
        self.width = width = self.conv1.width
        self.norm2, self.conv2 = Norm(checkpoint, f"{name}.norm2", width), Pair(checkpoint, f"{name}.conv2", width)
        self.skip = nn.Identity() if width == inputs else Pointwise(checkpoint, f"{name}.nin_shortcut", inputs, width)

    def forward(self, x: Tensor, state: State) -> Tensor:
        hidden = self.conv1(F.silu(self.norm1(x), inplace=True), state)
        return self.conv2(F.silu(self.norm2(hidden), inplace=True), state).add_(self.skip(x))


class Downsample(nn.Module):
    def __init__(self, checkpoint: Checkpoint, name: str, width: int) -> None:
        super().__init__()
        self.spatial = Spatial(checkpoint, f"{name}.conv1", width, width)
        self.temporal = Temporal(checkpoint, f"{name}.conv2", width, stride=2)
        self.mix = Pointwise(checkpoint, f"{name}.conv3", width, width)

    def forward(self, x: Tensor, state: State) -> Tensor:
        x = F.pad(x, (0, 0, 0, 1, 0, 1))
        x = self.spatial(x, stride=2, padding=0) + on_images(F.avg_pool2d, x, 2)
        taps = self.temporal.taps(x, state)
        return self.mix(self.temporal(taps) + (taps[1] + taps[2]) / 2)


class Attention(nn.Module):
    """One head of attention among a step's positions or, with `over_time`, among a position's steps so far."""

    def __init__(self, checkpoint: Checkpoint, name: str, width: int, over_time: bool) -> None:
        super().__init__()
        self.over_time = over_time
        self.norm = Norm(checkpoint, f"{name}.norm", width)
        self.q, self.k, self.v, self.out = (
            Pointwise(checkpoint, f"{name}.{part}", width, width) for part in ("q", "k", "v", "proj_out")
        )

    def forward(self, x: Tensor, state: State) -> Tensor:
        normed = self.norm(x).flatten(2, 3)
        q, k, v = self.q(normed), self.k(normed), self.v(normed)  # [N, T, positions, C]
        if not self.over_time:
            return x + self.out(F.scaled_dot_product_attention(q, k, v)).view(x.shape)
        # A limited window would change the result, so all keys and values are kept. No other state grows.
        for layer, new in ((self.k, k), (self.v, v)):
            state[layer] = torch.cat([state[layer], new], dim=1) if layer in state else new
        new_steps, steps = x.shape[1], state[self.k].shape[1]
        visible = torch.ones(new_steps, steps, dtype=torch.bool, device=x.device).tril(steps - new_steps)
        q, k, v = (part.transpose(1, 2) for part in (q, state[self.k], state[self.v]))
        return x + self.out(F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2)).reshape(x.shape)
