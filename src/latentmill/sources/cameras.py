"""What only an opened camera shows: that it is deep grey, such as depth, or that its video has further streams."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from latentmill.config.job import SourceSpec
from latentmill.core.episode import Camera
from latentmill.sources.deep_pixels import check_range_is_used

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
