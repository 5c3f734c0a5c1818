"""From a video decoder's YUV 4:2:0 planes to RGB, on whichever device holds them."""

import torch
from torch import Tensor

from latentmill.core.episode import Yuv

_RED_AND_BLUE_IN_LUMA = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}
_FRACTION_BITS = 13


def yuv_to_rgb(planes: Tensor, yuv: Yuv) -> Tensor:
    """Map uint8 [B, H * 3 / 2, W] to RGB uint8 [B, H, W, 3].

    It repeats each chroma sample over its four pixels and rounds each product down, as FFmpeg does on the host,
    so that a model sees the same pixels on every device.
    """
    count, height, width = len(planes), planes.shape[1] * 2 // 3, planes.shape[2]
    luma = planes[:, :height].reshape(count, height // 2, 2, width // 2, 2).int()
    u, v = (planes[:, height:].reshape(count, 2, height // 2, 1, width // 2, 1).int() - 128).unbind(1)
    black, luma_scale, chroma_scale = (0, 1.0, 1.0) if yuv.full_range else (16, 255 / 219, 255 / 224)
    red, blue = _RED_AND_BLUE_IN_LUMA[yuv.matrix]
    green = 1 - red - blue
    v_to_red, u_to_blue = 2 * (1 - red) * chroma_scale, 2 * (1 - blue) * chroma_scale
    grey = _scaled(luma - black, luma_scale)
    tints = (
        _scaled(v, v_to_red),
        _scaled(u, -u_to_blue * blue / green) + _scaled(v, -v_to_red * red / green),
        _scaled(u, u_to_blue),
    )
    channels = [(grey + tint).clamp_(0, 255).to(torch.uint8) for tint in tints]
    return torch.stack(channels, -1).view(count, height, width, 3)


def _scaled(values: Tensor, factor: float) -> Tensor:
    return (values * round(factor * 2**_FRACTION_BITS)) >> _FRACTION_BITS
