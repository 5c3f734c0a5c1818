"""Your own model as an encoder: `latentmill run examples/my_encoder.yaml`."""

import torch
from torch import nn


def load(weights: str | None, width: int) -> nn.Module:
    """The module gets float32 (B, 3, H, W) from 0 to 1, and returns a tensor or a dict of tensors."""
    torch.manual_seed(0)  # without weights, every worker has to make the same random ones
    model = nn.Sequential(nn.Conv2d(3, width, 8, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten())
    if weights:
        model.load_state_dict(torch.load(weights))
    return model
