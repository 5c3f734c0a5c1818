"""Scaling frames as floats, with no rounding and no clipping."""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentmill.core.specs import Kernel

_LANCZOS_LOBES = 3


def scale_exactly(frames: Tensor, size: tuple[int, int], kernel: Kernel, antialias: bool) -> Tensor:
    """Map [B, 3, H, W] to float32 [B, 3, *size]. `area` equals OpenCV's, `lanczos` Pillow's, and the others torch's."""
    values, (height, width) = frames.float(), frames.shape[2:]
    if kernel not in ("area", "lanczos"):
        return F.interpolate(values, size, mode=kernel, antialias=antialias and kernel != "nearest")
    weigh = _lanczos if kernel == "lanczos" else _area if size[0] <= height and size[1] <= width else _area_enlarging
    return weigh(height, size[0], values.device) @ (values @ weigh(width, size[1], values.device).T)


@lru_cache(64)
def _lanczos(old: int, new: int, device: torch.device) -> Tensor:
    """Like the two functions below, the weight of each old pixel in each new one: [new, old]."""
    scale = old / new
    distances = (np.arange(old) + 0.5 - (np.arange(new)[:, None] + 0.5) * scale) / max(scale, 1)
    weights = np.sinc(distances) * np.sinc(distances / _LANCZOS_LOBES) * (np.abs(distances) < _LANCZOS_LOBES)
    return _summing_to_one(weights, device)


@lru_cache(64)
def _area(old: int, new: int, device: torch.device) -> Tensor:
    edges, pixels = np.arange(new + 1)[:, None] * old / new, np.arange(old)
    return _summing_to_one((np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)).clip(0), device)


@lru_cache(64)
def _area_enlarging(old: int, new: int, device: torch.device) -> Tensor:
    """If either side grows, OpenCV blends only two neighbours, along both sides."""
    pixels, growth = np.arange(new), new / old
    # Rounded as OpenCV rounds. Where an old and a new edge coincide, that can decide which pixel is taken.
    first = np.floor(pixels * (1 / growth)).astype(int)
    share = np.maximum(pixels + 1 - (first + 1) * growth, 0).astype(np.float32) % 1
    weights = np.zeros((new, old))
    weights[pixels, first] = 1 - share
    weights[pixels, np.minimum(first + 1, old - 1)] += share
    return _summing_to_one(weights, device)


def _summing_to_one(weights: np.ndarray, device: torch.device) -> Tensor:
    return torch.tensor(weights / weights.sum(1, keepdims=True), dtype=torch.float32, device=device)
