"""What may be wrong with an array. Each rule takes the values and the facts about them, and says what, or None."""

from collections.abc import Callable
from typing import Any

import numpy as np

from latentmill.core.alignment import Alignment, latent_steps

Rule = Callable[..., str | None]


def latent_shape(values: np.ndarray, **_: Any) -> str | None:
    return None if values.ndim and values.size else f"has the shape {values.shape}, which holds nothing"


def latent_dtype(values: np.ndarray, dtype: str, **_: Any) -> str | None:
    is_right = values.dtype == dtype or values.dtype.kind in "iu"
    return None if is_right else f"is {values.dtype}, and neither {dtype} nor integer tokens"


def latent_length(values: np.ndarray, frames: int, time_stride: int, **_: Any) -> str | None:
    if len(values) == (expected := latent_steps(frames, time_stride)):
        return None
    return f"has {len(values)} steps, but {frames} frames at a time stride of {time_stride} make {expected}"


def posterior_pair(values: np.ndarray, partner: tuple[str, tuple[int, ...] | None] | None, **_: Any) -> str | None:
    if partner is None or partner[1] == values.shape:
        return None
    return f"has the shape {values.shape}, but `{partner[0]}` " + (f"has {partner[1]}" if partner[1] else "is missing")


def finite(values: np.ndarray, first_row: int = 0, dtype: str | None = None, **_: Any) -> str | None:
    if values.dtype == np.float16:
        # NumPy's own test widens each value first. Here it is enough that no exponent is all ones.
        is_finite = (values.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00
    else:
        is_finite = values.dtype.kind not in "fc" or np.isfinite(values).all()
    if is_finite:
        return None
    row = int(np.argwhere(~np.isfinite(values))[0, 0])
    where = f"in row {first_row + row} of {first_row + len(values)}"
    if np.isnan(values[row]).any():
        return f"NaN {where}"
    advice = ". Values beyond 65504 overflow float16: set `dtype: float32`" if dtype == "float16" else ""
    return f"infinity {where}{advice}"


def in_vocabulary(values: np.ndarray, vocabulary: int | None, **_: Any) -> str | None:
    if vocabulary is None or 0 <= values.min() <= values.max() < vocabulary:
        return None
    return f"runs from {values.min()} to {values.max()}, outside the vocabulary of {vocabulary}. Check the weights"


def column_type(values: np.ndarray, **_: Any) -> str | None:
    if values.ndim and (values.dtype.kind in "US" or (values.dtype.kind in "biuf" and values.itemsize <= 8)):
        return None
    return f"is {values.dtype} {values.shape}, not rows of numbers or text. Leave it out with `source.columns`"


def fitting_rate(rows: int, frames: int, alignment: Alignment) -> int | None:
    """The `rows_per_frame` under which the rows would fit, if they do not as it is."""
    rate = -(-rows // frames)
    fits = rate and rows in Alignment(rows_per_frame=rate).fitting_rows(frames)
    return rate if fits and rows not in alignment.fitting_rows(frames) else None


def rows_fit_frames(values: np.ndarray, frames: int, alignment: Alignment, **_: Any) -> str | None:
    if len(values) in (fitting := alignment.fitting_rows(frames)):
        return None
    advice = "Export the episode again, or list it under `source.exclude`"
    if rate := fitting_rate(len(values), frames, alignment):
        advice = f"If each frame has {rate} rows, set `source.rows_per_frame: {rate}`"
    return f"has {len(values)} rows for {frames} frames, which need {fitting[0]} to {fitting[-1]}. {advice}"
