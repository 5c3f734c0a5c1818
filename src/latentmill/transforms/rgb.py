"""From frames as people store them to RGB uint8."""

import numpy as np

from latentmill.core.errors import EpisodeError
from latentmill.core.specs import PixelSpec

_CHANNEL_COUNTS = (1, 3, 4)
OVERSHOOT = 1.25  # resampling leaves float frames a little outside their range


def to_rgb(frames: np.ndarray, spec: PixelSpec) -> np.ndarray:
    """Map [n, H, W], [n, H, W, C] or [n, C, H, W] to RGB uint8 [n, H, W, 3]. Floats need `spec.range`."""
    frames = _channels_last(frames, spec)
    frames = _as_bytes(frames[..., :3], spec)
    if frames.shape[3] == 1:
        frames = frames.repeat(3, axis=3)
    flipped = {"none": (), "vertical": (1,), "horizontal": (2,), "both": (1, 2)}[spec.flip]
    return np.ascontiguousarray(np.flip(frames, flipped + ((3,) if spec.order == "bgr" else ())))


def _channels_last(frames: np.ndarray, spec: PixelSpec) -> np.ndarray:
    if frames.ndim == 3:
        return frames[..., None]
    axes = {"first": 1, "last": 3} if frames.ndim == 4 else {}
    fitting = [side for side, axis in axes.items() if frames.shape[axis] in _CHANNEL_COUNTS]
    fitting = [side for side in fitting if spec.channels in (None, side)]
    if not fitting:
        raise EpisodeError(
            f"A frame of shape {frames.shape[1:]} is no grey, RGB or RGBA picture with its channels "
            f"{spec.channels or 'first or last'}. Check `source.cameras` and `source.pixels.channels`."
        )
    if len(fitting) > 1:
        raise EpisodeError(
            f"A frame of shape {frames.shape[1:]} could have its channels first or last. Set `source.pixels.channels`."
        )
    return np.moveaxis(frames, axes[fitting[0]], 3)


def _as_bytes(frames: np.ndarray, spec: PixelSpec) -> np.ndarray:
    if frames.dtype == np.uint8:
        return frames
    if frames.dtype.kind not in "iuf":
        raise EpisodeError(f"Frames of type {frames.dtype} are not pictures. Check `source.cameras`.")
    is_float = frames.dtype.kind == "f"
    if is_float and spec.range is None:
        raise EpisodeError(
            "The frames are floats, too few or too dark to tell whether they run to 1 or to 255. "
            "Set `source.pixels.range`."
        )
    if spec.range and spec.range not in (1, 255) and (is_float or frames.dtype.itemsize == 2):
        return scaled_to_bytes(np.nan_to_num(frames, posinf=spec.range), spec.range)  # depth has NaN for no return
    top = (spec.range or 255) if is_float else 255
    low, high = float(frames.min()), float(frames.max())
    slack = top * (OVERSHOOT - 1) if is_float else 0
    if not -slack <= low <= high <= top + slack:
        raise EpisodeError(
            f"The frames hold values from {low:g} to {high:g}, outside the range 0 to {top}. "
            "Set `source.pixels.range` to the value that is white, or store them as bytes."
        )
    return scaled_to_bytes(frames, top)


def scaled_to_bytes(values: np.ndarray, white: int) -> np.ndarray:
    """Map 0..`white` to uint8, and clip what lies outside."""
    return np.rint(values.astype(np.float32) * (255 / white)).clip(0, 255).astype(np.uint8)
