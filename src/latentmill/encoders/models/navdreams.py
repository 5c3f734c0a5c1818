"""The `navdreams` encoder: a policy's CNN, a world model's VAE, or its transformer over the episode so far."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentmill.encoders.encoder import Context, Encoder, Model
from latentmill.encoders.weights.checkpoint import Checkpoint, read_file
from latentmill.encoders.weights.files import Weights, members
from latentmill.transforms.model_input import ModelInput


class Features(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return {"latents": self.layers(pixels)}


class Block(nn.Module):
    """A transformer block. It is narrow and bound by memory, so norms and biases are folded into its weights."""

    def __init__(self, checkpoint: Checkpoint, name: str, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        ln1, ln2 = (checkpoint.layer_norm(f"{name}.{part}", width) for part in ("ln1", "ln2"))
        query, key, value, proj = (
            checkpoint.linear(f"{name}.attn.{part}", width, width) for part in ("query", "key", "value", "proj")
        )
        up = checkpoint.linear(f"{name}.mlp.0", width, 4 * width)
        down = checkpoint.linear(f"{name}.mlp.2", 4 * width, width)
        # The keys' bias shifts all of a query's scores alike, and the values' passes through the average unchanged.
        self.qkv = nn.Buffer((torch.cat([query.weight, key.weight, value.weight]) * ln1.weight).T.contiguous())
        self.query_bias = nn.Buffer(query(ln1.bias))
        self.proj, self.proj_bias = nn.Buffer(proj.weight.T.contiguous()), nn.Buffer(proj(value(ln1.bias)))
        self.up, self.up_bias = nn.Buffer((up.weight * ln2.weight).T.contiguous()), nn.Buffer(up(ln2.bias))
        self.down, self.down_bias = nn.Buffer(down.weight.T.contiguous()), nn.Buffer(down.bias)

    def forward(self, slots: Tensor, only_last: bool) -> Tensor:
        """Map [B, K, D] to [B, K, D], or to [B, 1, D] with `only_last`. Overwrites `slots`."""
        kept, width = slice(-1, None) if only_last else slice(None), slots.shape[2]
        query, key, value = (F.layer_norm(slots, (width,)) @ self.qkv).chunk(3, dim=2)
        parts = (query[:, kept].add_(self.query_bias), key, value)
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=not only_last).transpose(1, 2)
        rows = slots[:, kept].reshape(-1, width).addmm_(attended.reshape(-1, width), self.proj).add_(self.proj_bias)
        hidden = torch.ops.aten.gelu_(torch.addmm(self.up_bias, F.layer_norm(rows, (width,)), self.up))
        return rows.addmm_(hidden, self.down).add_(self.down_bias).view(len(slots), -1, width)


class SlidingTransformer(nn.Module):
    def __init__(self, checkpoint: Checkpoint, width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise checkpoint.error(f"`heads: {heads}` does not divide its width of {width}")
        self.positions = nn.Buffer(checkpoint.take("pos_emb", 1, None, width))
        self.action, self.state = (
            checkpoint.linear(name, checkpoint.shape(f"{name}.weight", 2)[1], width)
            for name in ("action_emb", "state_emb")
        )
        names = (f"blocks.{index}" for index in range(max(1, checkpoint.count("blocks"))))
        self.blocks = nn.ModuleList(Block(checkpoint, name, width, heads) for name in names)
        self.norm = checkpoint.layer_norm("ln_f", width)
        checkpoint.check_all_used("blocks.", but=("attn.mask",))

    def forward(self, rows: Tensor, history: int) -> Tensor:
        """Map [T, mu, action and state] to [T - history, D]."""
        mu, action, state = rows.split([self.positions.shape[2], self.action.in_features, self.state.in_features], 1)
        tokens = mu + self.action(action) + self.state(state)
        window = self.positions.shape[1]
        # One causal pass serves the first window's rows. Later rows each need their own, as the positions shift.
        outputs = [self._attend(tokens[None, :window], only_last=False)[0, history:]] if history < window - 1 else []
        if len(later := tokens[len(outputs) :]) >= window:
            outputs.append(self._attend(later.unfold(0, window, 1).mT, only_last=True)[:, 0])
        return torch.cat(outputs)

    def _attend(self, windows: Tensor, only_last: bool) -> Tensor:
        slots = (windows + self.positions[:, : windows.shape[1]]).contiguous()
        for block in self.blocks:
            slots = block(slots, only_last and block is self.blocks[-1])
        return self.norm(slots)


def load(model: Model) -> Encoder:
    output, own = model.recipe.options["output"], ModelInput((64, 64), is_only_size=True)
    checkpoint = _read(model.weights, output)
    if output == "e2e":
        convs = checkpoint.relu_convs("features_extractor.cnn", (3, 32, 64), kernels=(8, 4), strides=(4, 2))
        width = checkpoint.shape("features_extractor.linear.0.weight", 2)[0]
        checkpoint.check_all_used("features_extractor.cnn.")
        linear = checkpoint.linear("features_extractor.linear.0", 2304, width)
        return Encoder(Features(convs, linear, nn.ReLU()), own)
    convs = checkpoint.relu_convs("convVAE.encoder", (3, 32, 64, 128, 256), kernels=(4,) * 4, strides=(2,) * 4)
    width = checkpoint.shape("convVAE.fc1.weight", 2)[0]
    checkpoint.check_all_used("convVAE.encoder.")
    vae = Features(convs, checkpoint.linear("convVAE.fc1", 1024, width))
    if output == "vae":
        return Encoder(vae, own)
    sequence = SlidingTransformer(checkpoint, width, model.recipe.options["heads"])
    widths = {"actions": sequence.action.in_features, "robotstates": sequence.state.in_features}
    return Encoder(vae, own, context=Context(sequence, sequence.positions.shape[1], widths))


def _read(weights: Weights, output: str) -> Checkpoint:
    names = members(weights)
    refuse = Checkpoint({}, str(weights.path), "navdreams").error
    if "parameters" in names:
        raise refuse("it is a TensorFlow policy from navrep, with no policy.pth")
    if ("policy.pth" in names) != (output == "e2e"):
        raise refuse(f"`output: {output}` needs " + ("a policy's zip archive" if output == "e2e" else "a world model"))
    if output != "e2e":
        return Checkpoint.read(weights, "navdreams")
    # The archive's other members may hold pickled objects, and are left alone.
    return Checkpoint.of(read_file(weights, "policy.pth"), weights, "navdreams")
