"""A vision transformer for inference: ViT and DINOv2, under the tensor names of transformers 4 or 5."""

from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import BaseModel, PositiveInt
from torch import Tensor, nn

from latentmill.core.errors import EpisodeError
from latentmill.encoders.weights.checkpoint import Checkpoint

BATCH_PIXELS = 2 * 224 * 224  # a core's activations then stay in its cache
FIRST = slice(0, 1)

# Each part of a block, under every name that transformers has given it.
_NAMES = {
    "norm1": ("layernorm_before", "norm1"),
    "norm2": ("layernorm_after", "norm2"),
    "query": ("attention.attention.query", "attention.q_proj"),
    "key": ("attention.attention.key", "attention.k_proj"),
    "value": ("attention.attention.value", "attention.v_proj"),
    "mix": ("attention.output.dense", "attention.o_proj"),
    "up": ("intermediate.dense", "mlp.fc1", "mlp.weights_in"),
    "down": ("output.dense", "mlp.fc2", "mlp.weights_out"),
}


class Architecture(BaseModel):
    """The keys of a transformers `config.json` that shape the computation, with ViT's defaults."""

    model_type: Literal["vit", "dinov2", "dinov2_with_registers"] = "vit"
    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    intermediate_size: PositiveInt | None = None
    patch_size: PositiveInt = 16
    image_size: PositiveInt = 224
    layer_norm_eps: float = 1e-12
    hidden_act: Literal["gelu"] = "gelu"
    qkv_bias: bool = True
    mlp_ratio: float = 4
    use_swiglu_ffn: bool = False
    num_register_tokens: int = 0

    @property
    def suits_onnx(self) -> bool:
        return self.hidden_size <= 384  # larger ones have not been measured

    @property
    def mlp_width(self) -> int:
        width = int(self.hidden_size * self.mlp_ratio)
        if self.use_swiglu_ffn:
            return (int(width * 2 / 3) + 7) // 8 * 8
        return self.intermediate_size if self.intermediate_size and self.model_type == "vit" else width


class Block(nn.Module):
    """Norms' scales, biases and layer scales are folded into the weights, which makes LeWM about 9% faster."""

    def __init__(self, checkpoint: Checkpoint, layer: str, layer_zero: str, shape: Architecture) -> None:
        super().__init__()
        width, self.eps = shape.hidden_size, shape.layer_norm_eps
        self.heads, self.is_gated = shape.num_attention_heads, shape.use_swiglu_ffn

        def name(part: str) -> str:
            known = (name for name in _NAMES[part] for at in (layer, layer_zero) if checkpoint.has(f"{at}.{name}"))
            return f"{layer}.{next(known, _NAMES[part][0])}"

        query, key, value = (
            _after_norm(
                checkpoint.layer_norm(name("norm1"), width), checkpoint.linear(name(part), width, width, shape.qkv_bias)
            )
            for part in ("query", "key", "value")
        )
        self.mix = checkpoint.linear(name("mix"), width, width)
        up = checkpoint.linear(name("up"), width, shape.mlp_width * (2 if self.is_gated else 1))
        self.up = _after_norm(checkpoint.layer_norm(name("norm2"), width), up)
        self.down = checkpoint.linear(name("down"), shape.mlp_width, width)
        # Softmax ignores the keys' bias, and its weights add up to 1, so the values' bias passes through it unchanged.
        self.qkv, self.query_bias = nn.Parameter(torch.cat([query.weight, key.weight, value.weight])), query.bias
        self.mix.bias = nn.Parameter(self.mix(value.bias))
        if shape.model_type != "vit":
            _fold_scale(self.mix, checkpoint.take(f"{layer}.layer_scale1.lambda1", width))
            _fold_scale(self.down, checkpoint.take(f"{layer}.layer_scale2.lambda1", width))

    def forward(self, tokens: Tensor, kept: slice) -> Tensor:
        """Map [B, N, D] to its `kept` tokens, and overwrite the input. They attend to all N tokens."""
        normed = F.layer_norm(tokens, tokens.shape[2:], eps=self.eps)
        attended = self._attend_once(normed) if kept == FIRST else self._attend(normed, kept)
        tokens = _add_linear(tokens[:, kept].contiguous(), attended, self.mix)
        hidden = F.linear(F.layer_norm(tokens, tokens.shape[2:], eps=self.eps), self.up.weight, self.up.bias)
        if self.is_gated:
            gate, hidden = hidden.chunk(2, dim=2)
            return _add_linear(tokens, F.silu(gate) * hidden, self.down)
        return _add_linear(tokens, torch.ops.aten.gelu_(hidden), self.down)

    def _attend(self, tokens: Tensor, kept: slice) -> Tensor:
        if torch.compiler.is_exporting():  # ONNX Runtime's fused attention is faster than the separate steps
            inputs = tokens, self.qkv.T, F.pad(self.query_bias, (0, 2 * len(self.query_bias)))
            operator = partial(torch.onnx.ops.symbolic, "com.microsoft::Attention", version=1)
            return operator(inputs, {"num_heads": self.heads}, dtype=tokens.dtype, shape=tokens.shape)[:, kept]
        query, key, value = F.linear(tokens, self.qkv).chunk(3, dim=2)
        parts = query[:, kept] + self.query_bias.to(query.dtype), key, value
        by_head = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        return F.scaled_dot_product_attention(*by_head).transpose(1, 2)

    def _attend_once(self, tokens: Tensor) -> Tensor:
        """Attention for the first token only. Multiplying its query by the key weights avoids all keys and values."""
        to_query, to_key, to_value = self.qkv.unflatten(0, (3, self.heads, -1))  # [heads, d, D]
        query = F.linear(tokens[:, 0], to_query.flatten(0, 1), self.query_bias).unflatten(1, (self.heads, -1))
        probe = torch.einsum("bhd,hdw->bhw", query * query.shape[2] ** -0.5, to_key)
        return torch.einsum("bhw,hdw->bhd", (probe @ tokens.mT).softmax(2) @ tokens, to_value)[:, None]


class VisionTransformer(nn.Module):
    def __init__(self, checkpoint: Checkpoint, prefix: str, shape: Architecture, offset: float = 0) -> None:
        """With an `offset`, positions are resized by the factor (side + offset) / their own side, and not to a size."""
        super().__init__()
        self.offset = offset
        width, self.patch = shape.hidden_size, shape.patch_size
        if width % shape.num_attention_heads:
            raise checkpoint.error(f"{shape.num_attention_heads} heads do not divide its width of {width}")
        self.side = shape.image_size // self.patch
        self.antialias = shape.model_type == "dinov2_with_registers"

        embeddings = f"{prefix}embeddings"
        first = checkpoint.take(f"{embeddings}.cls_token", 1, 1, width)
        positions = checkpoint.take(f"{embeddings}.position_embeddings", 1, 1 + self.side**2, width)
        leading = [first + positions[:, :1]]
        if shape.num_register_tokens:
            leading.append(checkpoint.take(f"{embeddings}.register_tokens", 1, shape.num_register_tokens, width))
        self.leading = nn.Buffer(torch.cat(leading, dim=1))
        self.positions = nn.Buffer(positions[:, 1:])
        self._resized_positions: dict[tuple[int, int], Tensor] = {}
        self.projection = checkpoint.conv(f"{embeddings}.patch_embeddings.projection", 3, width, self.patch, self.patch)

        layers = prefix + ("layers" if checkpoint.has(f"{prefix}layers") else "encoder.layer")
        self.blocks = nn.ModuleList(
            Block(checkpoint, f"{layers}.{index}", f"{layers}.0", shape) for index in range(shape.num_hidden_layers)
        )
        self.norm = checkpoint.layer_norm(f"{prefix}layernorm", width, shape.layer_norm_eps)
        checkpoint.check_all_used(embeddings, layers, but=("mask_token",))

    def cls(self, pixels: Tensor) -> Tensor:
        """Map [B, 3, H, W] to [B, D]."""
        return self(pixels, FIRST)[:, 0]

    def patches(self, pixels: Tensor) -> Tensor:
        """Map [B, 3, H, W] to [B, H // patch, W // patch, D]."""
        return self(pixels, slice(self.leading.shape[1], None)).unflatten(1, (pixels.shape[2] // self.patch, -1))

    def forward(self, pixels: Tensor, kept: slice) -> Tensor:
        if min(pixels.shape[2:]) < self.patch:
            raise EpisodeError(f"The frames are smaller than one patch of {self.patch} pixels. Set `resize`.", "encode")
        grid = self.projection(pixels)
        # The positions are float32, which keeps the residual stream in float32 under autocast.
        patches = grid.flatten(2).transpose(1, 2) + self._positions_for(grid.shape[2], grid.shape[3])
        tokens = torch.cat([self.leading.expand(len(pixels), -1, -1), patches], dim=1)
        for block in self.blocks:  # the last one computes only the tokens that are kept
            tokens = block(tokens, kept if block is self.blocks[-1] else slice(None))
        return self.norm(tokens)

    def _positions_for(self, height: int, width: int) -> Tensor:
        if (height, width) == (self.side, self.side):
            return self.positions
        if (height, width) not in self._resized_positions:
            image = self.positions.unflatten(1, (self.side, self.side)).permute(0, 3, 1, 2)
            factors = [(side + self.offset) / self.side for side in (height, width)]
            size, scale = (None, factors) if self.offset else ((height, width), None)
            # On the CPU and copied back, so that every CUDA stream finds it complete.
            image = F.interpolate(image.cpu(), size, scale, mode="bicubic", antialias=self.antialias)
            self._resized_positions[height, width] = image.flatten(2).mT.contiguous().to(self.positions.device)
        return self._resized_positions[height, width]


def _fold_scale(layer: nn.Linear, scale: Tensor) -> None:
    layer.weight = nn.Parameter(layer.weight * scale[:, None])
    layer.bias = nn.Parameter(layer.bias * scale)


def _after_norm(norm: nn.LayerNorm, layer: nn.Linear) -> nn.Linear:
    """Fold the norm's scale and shift into the linear layer that follows it."""
    layer.bias = nn.Parameter(layer(norm.bias))
    layer.weight = nn.Parameter(layer.weight * norm.weight)
    return layer


def _add_linear(tokens: Tensor, inputs: Tensor, layer: nn.Linear) -> Tensor:
    """Add `layer(inputs)` to `tokens`. In float32 the product is accumulated in place."""
    if torch.compiler.is_exporting():  # writing through a view is slow to export, and gives a slow graph
        return tokens + layer(inputs.flatten(2))
    inputs = inputs.reshape(-1, layer.in_features)
    if inputs.dtype != tokens.dtype:
        return tokens.add_(layer(inputs).view(tokens.shape))
    return tokens.add_(layer.bias).flatten(0, 1).addmm_(inputs, layer.weight.T).view(tokens.shape)
