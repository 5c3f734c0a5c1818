"""Your own model as an encoder: `latentmill run my_encoder.yaml`."""

import torch
from torch import nn


def network(width: int = 32) -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, width, 8, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten())


def load(weights: str, width: int) -> nn.Module:
    """The module gets float32 (B, 3, H, W) from 0 to 1, and returns a tensor or a dict of tensors."""
    model = network(width)
    model.load_state_dict(torch.load(weights))
    return model
