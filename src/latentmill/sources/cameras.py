"""Handle cameras with more than 8 bits, such as depth, and videos with several streams."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Camera
from latentmill.core.errors import EpisodeError
from latentmill.transforms.rgb import scaled_to_bytes

_DARK = 64  # of 255. Values of up to 14 bits stay below it
_DEEP_GREY = (
    "It is grey with more than 8 bits, as 16-bit depth is. To encode it, name it in `source.cameras`, and set "
    "`source.pixels.range` to the value that is white."
)
_STREAM = "It is a further video stream in the camera's file, and does not match its frames. Copy it to its own file."


def settled_cameras(spec: SourceSpec, opened: Mapping[str, Camera]) -> tuple[dict[str, Camera], dict[str, str]]:
    """The cameras to encode, and why anything else in them is not read."""
    unread = {}
    if not spec.cameras:
        streams = (f"{name}.{n}" for name, own in opened.items() for n in getattr(own, "further_streams", ()))
        unread = {name: _STREAM for name in streams if name not in opened}
        if len(deep := [name for name in opened if _is_deep_grey(opened[name])]) < len(opened):
            unread |= dict.fromkeys(deep, _DEEP_GREY)
    return {name: _with_white(name, own, spec) for name, own in opened.items() if name not in unread}, unread


def _is_deep_grey(camera: Camera) -> bool:
    return getattr(camera, "is_deep_grey", False)


def _with_white(name: str, camera: Any, spec: SourceSpec) -> Camera:
    if (white := spec.pixels.range or 1) > 1 and hasattr(camera, "white"):
        return replace(camera, white=white)
    if camera.digest and _is_deep_grey(camera):  # check now, since a camera with a known digest is never decoded
        check_range_is_used((chunk.frames for chunk in camera.select(range(camera.count))), f"The camera `{name}`")
    return camera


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
