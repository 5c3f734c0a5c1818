"""Winograd's convolution along time: four frames for six 2D convolutions instead of twelve, or two for four of six.

A convolution is a product of polynomials, transposed. So it can be had from one multiplication at each of a few
points, with weighted sums before and after. Here each multiplication is a whole 2D convolution, and the sums are cheap.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

Matrix = list[list[float]]


@dataclass(frozen=True)
class Winograd:
    frames: int  # in a tile, which is computed from its own frames and the two before them
    from_frames: Matrix  # [points, frames + 2]
    from_taps: Matrix  # [points, 3]
    to_frames: Matrix  # [frames, points]

    @classmethod
    def at(cls, *points: float) -> "Winograd":
        """The matrices for these points and infinity, by Lagrange's interpolation."""
        frames = len(points) - 1
        from_frames, from_taps = [], []
        for point in points:
            others = np.poly([other for other in points if other != point])
            from_frames.append([*others[::-1].tolist(), 0.0])
            from_taps.append([point**power / float(np.polyval(others, point)) for power in range(3)])
        from_frames.append(np.poly(points)[::-1].tolist())
        from_taps.append([0.0, 0.0, 1.0])
        to_frames = [[*(point**power for point in points), float(power == frames - 1)] for power in range(frames)]
        return cls(frames, from_frames, from_taps, to_frames)

    def convolve(self, past: Tensor, x: Tensor, taps: Sequence[Tensor], conv: Callable[..., Tensor]) -> Tensor:
        """Convolve `x` [N, T, H, W, C], whole tiles that follow the two frames `past`. `conv` applies one tap."""
        own = x.unflatten(1, (-1, self.frames)).unbind(2)
        before = [torch.cat([past[:, i : i + 1], own[i - 2][:, :-1]], dim=1) for i in range(2)]
        products = [
            conv(_weighted_sum(of_frames, [*before, *own]), _weighted_sum(of_taps, taps))
            for of_frames, of_taps in zip(self.from_frames, self.from_taps, strict=True)
        ]
        return torch.stack([_weighted_sum(row, products) for row in self.to_frames], dim=2).flatten(1, 2)


def _weighted_sum(factors: Sequence[float], terms: Sequence[Tensor]) -> Tensor:
    (factor, term), *rest = [(factor, term) for factor, term in zip(factors, terms, strict=True) if factor]
    total = term * factor
    for factor, term in rest:
        total.add_(term, alpha=factor)
    return total


# By the frames in a tile. For four, these points round less than the usual 0, ±1 and ±2.
TILES = {2: Winograd.at(0, 1, -1), 4: Winograd.at(0, 0.625, -0.625, 1.5, -1.5)}
