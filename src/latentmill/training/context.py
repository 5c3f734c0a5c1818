"""Say what the latents of a video model have seen outside their window."""

import warnings

import numpy as np

from latentmill.cache.cache import is_video
from latentmill.core.errors import JobError
from latentmill.training.index import EpisodeIndex
from latentmill.training.reader import WindowReader


def check_context(index: EpisodeIndex, reader: WindowReader, windows: np.ndarray, allow_non_causal: bool) -> None:
    """`windows` counts those of each episode."""
    timed = [own for own in reader.fields.values() if own.series.field.role == "latent" and own.kind == "steps"]
    if not timed:
        return
    # A window that holds all steps of its clip is what the model gives for those frames.
    steps = min(len(np.unique(own.offsets)) for own in timed)
    is_used = windows > 0
    is_cut = (windows > 1) | (is_used & (index.transitions >= steps))
    for number, part in enumerate(index.parts):
        uri, causal, own = part.cache.uri, part.cache.recipe["causal"], index.cache_numbers == number
        if causal is False and not allow_non_causal and is_used[own].any():
            problem = f"The encoder of {uri} is not causal: each latent has seen later frames of its episode or clip"
            if is_cut[own].any():
                raise JobError(
                    f"{problem}, also past the window's end. Encode with `each_frame: true`, or with a `clip` as long "
                    "as a window. To train on these latents anyway, pass `allow_non_causal=True`."
                )
            warnings.warn(f"{problem}. Pass `allow_non_causal=True` if that is intended.", stacklevel=3)
        elif causal is not False and is_video(part.version) and is_cut[own].any():
            unprobed = " No probe has shown that it is causal, so it may have seen later frames too." * (not causal)
            warnings.warn(
                f"{uri} comes from a video model. A window that starts after step 0 has seen earlier frames, so it is "
                f"not what that model gives for the same frames as a clip.{unprobed} To train on clips, encode with a "
                "`clip` as long as a window.",
                stacklevel=3,
            )
