"""The arithmetic of resizing, as each library does it, on any device."""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentmill.core.specs import Kernel

_LANCZOS_LOBES = 3


def resize(pixels: Tensor, size: tuple[int, int], like: str, mode: Kernel, antialias: bool) -> Tensor:
    """Map [B, 3, H, W] to [B, 3, *size]. Only `torch_uint8` gives bytes, and only for bytes."""
    is_bytes, (height, width) = not pixels.is_floating_point(), pixels.shape[2:]
    if like == "torch_uint8" and is_bytes:
        return (scale_bytes if pixels.device.type == "cpu" else scale_floats)(pixels, size, mode)
    if like == "torch_uint8":
        return F.interpolate(pixels, size, mode=mode, antialias=True).clamp_(0, 1)
    if like == "torch":
        scaled = F.interpolate(pixels.float(), size, mode=mode, antialias=antialias)
    else:
        weigh = _lanczos if mode == "lanczos" else _area if size[0] <= height and size[1] <= width else _area_enlarging
        scaled = weigh(height, size[0], pixels.device) @ (pixels.float() @ weigh(width, size[1], pixels.device).T)
    return scaled.div_(255) if is_bytes else scaled


def scale_bytes(pixels: Tensor, size: tuple[int, int], mode: Kernel) -> Tensor:
    return F.interpolate(pixels, size, mode=mode, antialias=True)


def scale_floats(pixels: Tensor, size: tuple[int, int], mode: Kernel) -> Tensor:
    """For devices with no uint8 kernel. That one scales the width, rounds, and then scales the height."""
    values = pixels.float()
    for step in ((pixels.shape[2], size[1]), size):
        values = F.interpolate(values, step, mode=mode, antialias=True).add_(0.5).floor_().clamp_(0, 255)
    return values.to(torch.uint8)


@lru_cache(64)
def per_channel(values: tuple[float, ...], factor: int, device: torch.device) -> Tensor:
    """As [C, 1, 1]. It is kept, since a copy to a GPU would wait for the work before it."""
    return torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1) * factor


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
