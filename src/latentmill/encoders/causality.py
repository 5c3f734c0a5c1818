"""Measuring whether a video model's latents depend on later frames."""

from collections.abc import Callable

import numpy as np

from latentmill.encoders.encoder import Encoder

_LEAK = 1e-3  # of the change in the step that holds the changed frames. Rounding stays below this


def measure_causal(
    encoder: Encoder, encode: Callable[[np.ndarray], dict[str, np.ndarray]], shape: tuple[int, ...]
) -> bool | None:
    """Encode a short video, change the frames of its last step, and see whether an earlier step changes.

    `encode` maps uint8 frames [T, *shape] to the outputs. Returns None if the probe cannot tell.
    """
    stride = encoder.time_stride or 1
    video = np.random.default_rng(0).integers(0, 128, (encoder.first_step_frames + 2 * stride, *shape), np.uint8)
    changed = video.copy()
    changed[-stride:] += 127
    first, again, other = (encode(frames.copy()) for frames in (video, video, changed))
    verdicts = set()
    for name, values in first.items():
        if len(values) != 3 or not values.shape == again[name].shape == other[name].shape or not values.size:
            return None
        # A model that samples its output differs from itself by `noise`.
        noise, change = (_gaps(values, repeat[name]) for repeat in (again, other))
        floor = 3 * noise.max()
        if change.max() > floor:
            verdicts.add(bool(change[:-1].max() <= floor + _LEAK * change[-1]))
    return all(verdicts) if verdicts else None


def _gaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The root mean square difference at each step."""
    with np.errstate(invalid="ignore"):
        return np.sqrt(np.square(first.astype(np.float64) - second).reshape(len(first), -1).mean(1))
