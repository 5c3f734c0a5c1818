"""The networks that no library has, in plain torch.nn and under their checkpoints' tensor names.

They are the tests' oracles, so they share no code with latentmill and use no speed tricks.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


def convs(widths, padding):
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Conv2d(a, b, 4, 2, padding), nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten())


def parts(**modules):
    return nn.ModuleDict(modules)


class GaussianVae(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc, self.to_latent = convs((3, 2, 4, 8, 16), padding=1), nn.Linear(16 * 4 * 4, 2 * 16)

    def forward(self, pixels):
        return self.to_latent(self.enc(pixels)).chunk(2, dim=1)


class Policy(nn.Module):
    """NavDreams' policy."""

    def __init__(self):
        super().__init__()
        cnn = nn.Sequential(nn.Conv2d(3, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Flatten())
        self.features_extractor = parts(cnn=cnn, linear=nn.Sequential(nn.Linear(2304, 16), nn.ReLU()))
        self.action_net = nn.Linear(16, 3)

    def forward(self, pixels):
        return self.features_extractor.linear(self.features_extractor.cnn(pixels))


class WorldModel(nn.Module):
    """NavDreams' VAE and transformer, with a context of 6 rows."""

    def __init__(self, width=16, heads=8):
        super().__init__()
        self.heads = heads
        self.convVAE = parts(encoder=convs((3, 32, 64, 128, 256), padding=0), fc1=nn.Linear(1024, width))
        self.pos_emb = nn.Parameter(torch.randn(1, 6, width))
        self.action_emb, self.state_emb, self.ln_f = nn.Linear(3, width), nn.Linear(2, width), nn.LayerNorm(width)
        self.blocks = nn.ModuleList(
            parts(
                ln1=nn.LayerNorm(width),
                ln2=nn.LayerNorm(width),
                attn=parts(**{name: nn.Linear(width, width) for name in ("query", "key", "value", "proj")}),
                mlp=nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)),
            )
            for _ in range(2)
        )

    def forward(self, pixels):
        return self.convVAE.fc1(self.convVAE.encoder(pixels))

    def sequence(self, pixels, actions, states):
        tokens = self(pixels) + self.action_emb(actions) + self.state_emb(states[:, :2])
        context = self.pos_emb.shape[1]
        return torch.stack([self._last_slot(tokens[: row + 1][-context:]) for row in range(len(tokens))])

    def _last_slot(self, window):
        x = window + self.pos_emb[0, : len(window)]
        for block in self.blocks:
            normed = block.ln1(x)
            q, k, v = (
                block.attn[name](normed).view(len(x), self.heads, -1).transpose(0, 1)
                for name in ("query", "key", "value")
            )
            scores = (q @ k.mT / q.shape[2] ** 0.5).masked_fill(torch.ones(len(x), len(x)).triu(1) > 0, -torch.inf)
            x = x + block.attn.proj((scores.softmax(2) @ v).transpose(0, 1).flatten(1))
            x = x + block.mlp(block.ln2(x))
        return self.ln_f(x[-1])


def group_norm(width):
    return nn.GroupNorm(32, width, eps=1e-6)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.norm1, self.conv1 = group_norm(inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2, self.conv2 = group_norm(outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.nin_shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x):
        return self.nin_shortcut(x) + self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = group_norm(width)
        self.q, self.k, self.v, self.proj_out = (nn.Conv2d(width, width, 1) for _ in range(4))

    def forward(self, x):
        q, k, v = (layer(self.norm(x)).flatten(2) for layer in (self.q, self.k, self.v))
        weights = (q.mT @ k / x.shape[1] ** 0.5).softmax(2)
        return x + self.proj_out((v @ weights.mT).view_as(x))


class Tokenizer(nn.Module):
    """A VQ tokenizer with three levels. The last level is wider and has attention."""

    def __init__(self, vocabulary):
        super().__init__()
        halving = [
            parts(block=nn.Sequential(Residual(32, 32)), downsample=parts(conv=nn.Conv2d(32, 32, 3, 2)))
            for _ in range(2)
        ]
        last = parts(block=nn.Sequential(Residual(32, 64)), attn=nn.Sequential(Attention(64)))
        self.encoder = parts(
            conv_in=nn.Conv2d(3, 32, 3, padding=1),
            down=nn.ModuleList([*halving, last]),
            mid=parts(block_1=Residual(64, 64), attn_1=Attention(64), block_2=Residual(64, 64)),
            norm_out=group_norm(64),
            conv_out=nn.Conv2d(64, 8, 3, padding=1),
        )
        self.pre_quant_conv, self.embedding = nn.Conv2d(8, 4, 1), nn.Embedding(vocabulary, 4)

    def forward(self, pixels):
        encoder = self.encoder
        x = encoder.conv_in(2 * pixels - 1)
        for level in encoder.down:
            x = level.block(x)
            x = level.attn(x) if "attn" in level else level.downsample.conv(F.pad(x, (0, 1, 0, 1)))
        for layer in encoder.mid.values():
            x = layer(x)
        z = self.pre_quant_conv(encoder.conv_out(F.silu(encoder.norm_out(x)))).flatten(2).mT
        return (z[:, :, None] - self.embedding.weight).square().sum(3).argmin(2)
