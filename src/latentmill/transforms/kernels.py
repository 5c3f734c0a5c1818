"""The arithmetic of resizing, as each library does it, on any device. Pixels are [B, 3, H, W]."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

Size = tuple[int, int]

_PILLOW_UNIT, _OPENCV_UNIT = 2**22, 2**11  # on bytes, both round their weights to fixed point


def torch_float(pixels: Tensor, size: Size, mode: str, antialias: bool, align_corners: bool | None = None) -> Tensor:
    scaled = F.interpolate(pixels.float(), size, mode=mode, antialias=antialias, align_corners=align_corners or None)
    return scaled if pixels.is_floating_point() else scaled.div_(255)


def torch_uint8(pixels: Tensor, size: Size, mode: str) -> Tensor:
    """Within two levels of Pillow. Floats are not rounded."""
    if pixels.is_floating_point():
        return torch_float(pixels, size, mode, antialias=True).clamp_(0, 1)
    if pixels.device.type == "cpu":
        return F.interpolate(pixels, size, mode=mode, antialias=True)
    return torch_uint8_by_floats(pixels, size, mode)


def torch_uint8_by_floats(pixels: Tensor, size: Size, mode: str) -> Tensor:
    """For devices with no uint8 kernel. That one scales the width, rounds, and then scales the height."""
    values = pixels.float()
    for step in ((pixels.shape[2], size[1]), size):
        values = _round_half_up(F.interpolate(values, step, mode=mode, antialias=True))
    return values.byte()


def pillow(pixels: Tensor, size: Size, mode: str) -> Tensor:
    if pixels.device.type != "cpu":
        return pillow_by_weights(pixels, size, mode)
    pictures = (Image.fromarray(frame) for frame in pixels.permute(0, 2, 3, 1).numpy())
    scaled = [np.asarray(picture.resize(size[::-1], Image.Resampling[mode.upper()])) for picture in pictures]
    return torch.from_numpy(np.stack(scaled)).permute(0, 3, 1, 2)


def pillow_by_weights(pixels: Tensor, size: Size, mode: str) -> Tensor:
    return _pillow_passes(pixels, size, mode, _pillow_order(pixels.shape[2:], size, mode))


def pillow_float(pixels: Tensor, size: Size, mode: str) -> Tensor:
    return _weighted(pixels, size, lambda old, new: _pillow_weights(old, new, mode, pixels.device))


def opencv(pixels: Tensor, size: Size, mode: str) -> Tensor:
    """Equal to OpenCV for `nearest` and `bilinear`, and within one level otherwise."""
    (height, width), device = pixels.shape[2:], pixels.device
    if mode == "nearest":
        return pixels[:, :, _opencv_nearest(height, size[0], device)][..., _opencv_nearest(width, size[1], device)]
    if mode == "bilinear" or (mode == "area" and (height, width) == (2 * size[0], 2 * size[1])):
        return _opencv_bilinear(pixels, size)
    scaled = opencv_float(pixels, size, mode) if mode == "area" else torch_float(pixels, size, mode, antialias=False)
    return scaled.mul_(255).round_().clamp_(0, 255).byte()


def opencv_float(pixels: Tensor, size: Size, mode: str) -> Tensor:
    weigh = _area if size[0] <= pixels.shape[2] and size[1] <= pixels.shape[3] else _area_enlarging
    return _weighted(pixels, size, lambda old, new: weigh(old, new, pixels.device))


OTHERS: dict[str, Callable[[Tensor, Size, str], Tensor]] = {
    function.__name__: function for function in (torch_uint8, pillow, pillow_float, opencv, opencv_float)
}


@lru_cache(64)
def per_channel(values: tuple[float, ...], factor: int, device: torch.device) -> Tensor:
    """As [C, 1, 1]. It is kept, since a copy to a GPU would wait for the work before it."""
    return torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1) * factor


def _round_half_up(levels: Tensor) -> Tensor:
    return levels.add_(0.5).floor_().clamp_(0, 255)


def _weighted(pixels: Tensor, size: Size, weigh: Callable[[int, int], Tensor]) -> Tensor:
    """`weigh` gives the weight of each old pixel in each new one, along one side: [new, old]."""
    scaled = weigh(pixels.shape[2], size[0]) @ (pixels.float() @ weigh(pixels.shape[3], size[1]).T)
    return scaled if pixels.is_floating_point() else scaled.div_(255)


def _pillow_passes(pixels: Tensor, size: Size, mode: str, axes: tuple[int, int]) -> Tensor:
    """Along one axis and then the other, rounding each time. In float64, Pillow's fixed-point sums are exact."""
    values = pixels.double()
    for axis in axes:
        weights = _pillow_weights(pixels.shape[axis], size[axis - 2], mode, pixels.device).double()
        weights = weights.mul_(_PILLOW_UNIT).round_().div_(_PILLOW_UNIT)
        values = _round_half_up(weights @ values if axis == 2 else values @ weights.T)
    return values.byte()


@lru_cache(64)
def _pillow_order(old: Size, new: Size, mode: str) -> tuple[int, int]:
    """Which axis Pillow scales first depends on the sizes and on its version, so it is tried on noise."""
    picture = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (4, 3, *old), np.uint8))
    expected = pillow(picture, new, mode)
    return min((3, 2), (2, 3), key=lambda axes: int((_pillow_passes(picture, new, mode, axes) != expected).sum()))


@lru_cache(64)
def _pillow_weights(old: int, new: int, mode: str, device: torch.device) -> Tensor:
    """Pillow tells them itself, by resizing the identity matrix along one side."""
    identity = Image.fromarray(np.eye(old, dtype=np.float32))
    return torch.tensor(np.asarray(identity.resize((old, new), Image.Resampling[mode.upper()])), device=device)


@lru_cache(64)
def _opencv_nearest(old: int, new: int, device: torch.device) -> Tensor:
    return torch.tensor(np.floor(np.arange(new) * (1 / (new / old))).clip(max=old - 1).astype(int), device=device)


def _opencv_bilinear(pixels: Tensor, size: Size) -> Tensor:
    """In OpenCV's integer arithmetic, which often gives another byte than rounding a float would."""
    rows, down = _opencv_neighbours(pixels.shape[2], size[0], False, pixels.device)
    columns, across = _opencv_neighbours(pixels.shape[3], size[1], True, pixels.device)
    wide = (pixels[..., columns[0]] * across[0] + pixels[..., columns[1]] * across[1]) >> 4
    upper, lower = ((wide[:, :, rows[side]] * down[side, :, None]) >> 16 for side in (0, 1))
    return ((upper + lower + 2) >> 2).byte()


@lru_cache(64)
def _opencv_neighbours(old: int, new: int, is_across: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """The two old pixels of each new one, and their weights: each [2, new]."""
    places = ((np.arange(new) + 0.5) * (1 / (new / old)) - 0.5).astype(np.float32)
    places = places.clip(0, old - 1) if is_across else places
    first = np.floor(places)
    weights = np.rint(np.stack([1 - (places - first), places - first]) * _OPENCV_UNIT).astype(np.int32)
    neighbours = np.stack([first, first + 1]).clip(0, old - 1).astype(int)
    return torch.tensor(neighbours, device=device), torch.tensor(weights, device=device)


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
