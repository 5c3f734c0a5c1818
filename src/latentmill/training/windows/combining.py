"""Whether datasets can share a batch: the same latent space, time step and order of channels."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow.compute as pc

from latentmill.core.errors import JobError
from latentmill.core.messages import some
from latentmill.core.specs import CameraSpec
from latentmill.store.version import Version

# The recipe keys that the caches of one `Windows` need not share. `check_same_step` judges those for time.
MAY_DIFFER = {"pixels", "clip", "precision", "frame_stride", "fps", "recorded_fps", "segments", "augment"}
# The datasets of a `Mixture` may also be framed differently. Their latents still mean the same.
MAY_DIFFER_IN_MIXTURE = MAY_DIFFER | {*CameraSpec.model_fields, "cameras", "tile", "condition", "dtype", "tolerance"}
MAY_DIFFER_IN_MIXTURE -= {"normalize"}
_SAME_RATE = 0.05  # 29.97 and 30 frames a second are one rate, and so are two recordings with a little jitter


def check_same_encoder(first: Version, other: Version, may_differ: Collection[str] = MAY_DIFFER) -> None:
    if differing := set(other.manifest.recipe.differences(first.manifest.recipe)) - set(may_differ):
        raise JobError(f"{first.uri} and {other.uri} differ in their {some(sorted(differing))}. Use one encoder.")


def check_same_step(first: Version, other: Version) -> None:
    """Compare the encoded frames per second or, if a source has no clock, the setting that chose its frames."""
    (rate, setting), (other_rate, other_setting) = pace(first), pace(other)
    if rate and other_rate:
        if math.isclose(rate, other_rate, rel_tol=_SAME_RATE):
            return
        setting, other_setting = f"a frame rate of {rate:.3g}", f"one of {other_rate:.3g}"
    if setting != other_setting:
        raise JobError(
            f"A step spans another time in {first.uri}, with {setting}, than in {other.uri}, with {other_setting}. "
            "Encode both with one `source.fps`, or put a `Windows` for each in a `Mixture`, where each has its own "
            "`frameskip`."
        )


def pace(version: Version) -> tuple[float | None, str]:
    """The encoded frames in a second if that is known, and the setting that chose them."""
    recipe, table = version.manifest.recipe, version.table
    stride = recipe.frame_stride * ((recipe.clip and recipe.clip.stride) or 1)
    recorded = pc.approximate_median(table["frame_rate"]).as_py() if "frame_rate" in table.column_names else None
    rate = recipe.fps or recorded or version.manifest.source_settings.get("recorded_fps")
    return rate and rate / stride, f"`fps` {recipe.fps / stride:g}" if recipe.fps else f"a frame stride of {stride}"


def channel_order(wanted: Sequence[str] | None, own: Sequence[str] | None) -> np.ndarray | None:
    """Where each wanted channel lies among a field's own, if the two have the same names in another order."""
    if not (wanted and own) or wanted == own or not sorted(wanted) == sorted(own) == sorted(set(own)):
        return None
    return np.array([own.index(name) for name in wanted])
