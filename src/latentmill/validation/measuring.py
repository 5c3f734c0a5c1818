"""Measuring the facts of one latent array a chunk at a time, so that it never has to be in memory whole."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from latentmill.core.alignment import latent_steps
from latentmill.validation.facts import LatentFacts, find_non_finite

_PARTNERS = {"mu": "logvar", "logvar": "mu"}


class MeasuredArray:
    """One output of the encoder, for one camera of one episode or clip."""

    def __init__(
        self, frames: int, time_stride: int, dtype: np.dtype, step_shape: tuple[int, ...], first_step_frames: int = 1
    ) -> None:
        self.frames, self.time_stride, self.dtype, self.step_shape = frames, time_stride, dtype, step_shape
        self.first_step_frames, self.steps = first_step_frames, 0
        self.other_step_shape = self.non_finite = ""
        self.lowest, self.highest = math.inf, -math.inf

    def add(self, values: np.ndarray, lowest: float, highest: float) -> None:
        """`lowest` and `highest` come from the device. Only if they are not finite are the values searched."""
        if (values.dtype, values.shape[1:]) != (self.dtype, self.step_shape):
            self.other_step_shape = f"{values.dtype} {values.shape[1:]}"
        if math.isfinite(lowest) and math.isfinite(highest):
            self.lowest, self.highest = min(self.lowest, lowest), max(self.highest, highest)
        elif not self.non_finite:
            all_steps = latent_steps(self.frames, self.time_stride, self.first_step_frames)
            self.non_finite = find_non_finite(values, self.steps, all_steps)
        self.steps += len(values)

    @property
    def shape(self) -> str:
        return str((self.steps, *self.step_shape))


def latent_facts(
    episode: str, outputs: Mapping[str, MeasuredArray], recipe_dtype: str, vocabulary: int | None
) -> Iterator[LatentFacts]:
    """`outputs` are those of one camera of one episode or clip."""
    for name, array in outputs.items():
        partner = outputs.get(_PARTNERS.get(name, ""))
        yield LatentFacts(
            episode=episode,
            output=name,
            frames=array.frames,
            time_stride=array.time_stride,
            first_step_frames=array.first_step_frames,
            steps=array.steps,
            shape=array.shape,
            step_values=math.prod(array.step_shape),
            other_step_shape=array.other_step_shape,
            partner_shape=partner.shape if partner else "",
            dtype=array.dtype.name,
            kind=array.dtype.kind,
            recipe_dtype=recipe_dtype,
            non_finite=array.non_finite,
            lowest=array.lowest,
            highest=array.highest,
            vocabulary=vocabulary or 0,
        )
