"""The layers of Wan's encoder. Each maps [N, T, H, W, C] to the like, and `width` is the C that it returns.

`step_frames` is the number of frames that make one latent step at a layer's input.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentmill.encoders.models.wan.convolution import CausalConv, State, constant, conv2d, conv3d
from latentmill.encoders.weights.checkpoint import Checkpoint


class Norm(nn.Module):
    def __init__(self, checkpoint: Checkpoint, name: str, width: int, axes: int = 3) -> None:
        super().__init__()
        self.gamma = constant(checkpoint.take(f"{name}.gamma", width, *[1] * axes).flatten())
        self.eps = 1e-24 / width  # Wan divides by a vector's length, or by 1e-12 if that is more

    def forward(self, x: Tensor) -> Tensor:
        # Autocast would copy half precision to float32, in which the kernel sums anyway.
        with torch.autocast(x.device.type, enabled=False):
            return F.rms_norm(x, self.gamma.shape, self.gamma.to(x.dtype), self.eps)


class Pointwise(nn.Module):
    def __init__(self, checkpoint: Checkpoint, name: str, inputs: int, outputs: int, axes: int = 3) -> None:
        super().__init__()
        self.weight = constant(checkpoint.take(f"{name}.weight", outputs, inputs, *[1] * axes).flatten(1))
        self.bias = constant(checkpoint.take(f"{name}.bias", outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Block(nn.Module):
    def __init__(self, checkpoint: Checkpoint, name: str, inputs: int, step_frames: int) -> None:
        super().__init__()
        self.norm1 = Norm(checkpoint, f"{name}.norm1", inputs)
        self.conv1 = CausalConv(checkpoint, f"{name}.conv1", inputs, None, step_frames)
        self.width = width = self.conv1.width
        self.norm2 = Norm(checkpoint, f"{name}.norm2", width)
        self.conv2 = CausalConv(checkpoint, f"{name}.conv2", width, width, step_frames)
        self.skip = nn.Identity() if inputs == width else Pointwise(checkpoint, f"{name}.conv_shortcut", inputs, width)

    def forward(self, x: Tensor, state: State) -> Tensor:
        y = self.conv1(F.silu(self.norm1(x), inplace=True), state)
        y = F.silu(self.norm2(y), inplace=True)
        return self.conv2(y, state).add_(self.skip(x))


class Attention(nn.Module):
    """One head, within each frame."""

    def __init__(self, checkpoint: Checkpoint, name: str, width: int) -> None:
        super().__init__()
        self.norm = Norm(checkpoint, f"{name}.norm", width, axes=2)
        self.to_qkv = Pointwise(checkpoint, f"{name}.to_qkv", width, 3 * width, axes=2)
        self.project = Pointwise(checkpoint, f"{name}.proj", width, width, axes=2)
        self.width = width

    def forward(self, x: Tensor, state: State) -> Tensor:
        query, key, value = self.to_qkv(self.norm(x)).flatten(2, 3).chunk(3, dim=-1)
        return self.project(F.scaled_dot_product_attention(query, key, value)).reshape(x.shape).add_(x)


class HalveSpace(nn.Module):
    def __init__(self, checkpoint: Checkpoint, name: str, width: int) -> None:
        super().__init__()
        self.weight = constant(checkpoint.take(f"{name}.weight", width, width, 3, 3).movedim(1, -1))
        self.bias = constant(checkpoint.take(f"{name}.bias", width))
        self.width = width

    def forward(self, x: Tensor, state: State) -> Tensor:
        # Only the right and the bottom are padded, which a convolution cannot do by itself.
        return conv2d(F.pad(x, (0, 0, 0, 1, 0, 1)), self.weight, self.bias, stride=2, padding=0)


class HalveTime(nn.Module):
    """Passes a clip's first frame on unchanged."""

    def __init__(self, checkpoint: Checkpoint, name: str, width: int) -> None:
        super().__init__()
        self.weight = constant(checkpoint.take(f"{name}.weight", width, width, 3, 1, 1).movedim(1, -1))
        self.bias = constant(checkpoint.take(f"{name}.bias", width))
        self.name, self.width = name, width

    def forward(self, x: Tensor, state: State) -> Tensor:
        past, state[self.name] = state.get(self.name), x[:, -1:].clone()
        if past is None:
            return x
        return conv3d(torch.cat([past, x], dim=1), self.weight, self.bias, time_stride=2, padding=0)


class ResidualLevel(nn.Module):
    """Wan 2.2 adds a level's input to its output, folded into channels and averaged in groups."""

    def __init__(self, layers: Sequence[Block | HalveSpace | HalveTime]) -> None:
        super().__init__()
        self.layers, self.width = nn.ModuleList(layers), layers[-1].width
        self.space = 2 if any(isinstance(layer, HalveSpace) for layer in layers) else 1
        self.time = 2 if any(isinstance(layer, HalveTime) for layer in layers) else 1

    def forward(self, x: Tensor, state: State) -> Tensor:
        skip = self._averaged(x)
        for layer in self.layers:
            x = layer(x, state)
        return x.add_(skip)

    def _averaged(self, x: Tensor) -> Tensor:
        if x.shape[1] < self.time:  # a clip's first frame
            x = torch.cat([torch.zeros_like(x), x], dim=1)
        cells = x.unflatten(3, (-1, self.space)).unflatten(2, (-1, self.space)).unflatten(1, (-1, self.time))
        folded = cells.permute(0, 1, 3, 5, 7, 2, 4, 6).flatten(4)  # by channel, and then frame, row and column
        return folded.unflatten(4, (self.width, -1)).mean(5)
