"""Pictures and videos with more than 8 bits. Depth and 12-bit sensors use only a part of that range."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from latentmill.core.errors import EpisodeError
from latentmill.transforms.rgb import scaled_to_bytes

_DARK = 64  # of 255. Values of up to 14 bits stay below it


def rgb_of_deep(frame: Any, white: int) -> np.ndarray:
    """RGB uint8 [H, W, 3] from a PyAV frame with one plane, and two bytes for each channel."""
    plane, channels = frame.planes[0], len(frame.format.components)
    dtype, strides = ">u2" if frame.format.is_big_endian else "<u2", (plane.line_size, 2 * channels, 2)
    values: np.ndarray = np.ndarray((frame.height, frame.width, channels), dtype, plane, strides=strides)
    return scaled_to_bytes(values[..., [0, 1, 2] if channels > 2 else [0, 0, 0]], white)


def check_range_is_used(frames: Iterable[np.ndarray], where: str) -> None:
    """Refuse RGB uint8 frames that came out almost black. White does not count, since it often marks invalid depth."""
    is_dim = False
    for frame in frames:
        if ((frame >= _DARK) & (frame < 255)).any():
            return
        is_dim = is_dim or bool(((frame > 0) & (frame < _DARK)).any())
    if is_dim:
        raise EpisodeError(
            f"{where} has more than 8 bits a pixel and uses little of that range, as 16-bit depth does, so it would be "
            "encoded almost black. Set `source.pixels.range` to the value that is white, such as 4000 for depth of up "
            "to 4 m in millimetres, or leave the camera out with `source.cameras`."
        )
