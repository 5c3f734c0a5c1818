"""Infer whether float frames run to 1 or to 255. One dark episode cannot show that, so several are sampled."""

from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cached_property

import numpy as np

from latentmill.config.job import SourceSpec
from latentmill.core.errors import EpisodeError
from latentmill.core.messages import natural_key
from latentmill.core.specs import PixelSpec
from latentmill.sources.file_groups import episodes_of
from latentmill.sources.inclusion import Choice
from latentmill.sources.read_errors import classifying_errors
from latentmill.sources.registry import source_class
from latentmill.sources.source import Source
from latentmill.sources.tree import Tree
from latentmill.transforms.rgb import OVERSHOOT, to_rgb

SAMPLED_EPISODES = 16


class Pixels:
    def __init__(self, spec: SourceSpec, format: str) -> None:
        self._spec = spec
        self._format = format

    def to_rgb(self, frames: np.ndarray) -> np.ndarray:
        if frames.dtype.kind != "f" or self._spec.pixels.range:
            return to_rgb(frames, self._spec.pixels)
        if self._inferred.range == 255 and frames.max() <= 1 and _is_bytes_over_255(frames):
            raise EpisodeError("Its frames run from 0 to 1, and other episodes' to 255. Set `source.pixels.range`.")
        return to_rgb(frames, self._inferred)

    @cached_property
    def _inferred(self) -> PixelSpec:
        """One value well above 1 means 255. Otherwise fractions in two episodes, or exact 255ths in one, mean 1."""
        evidence = 0
        with closing(source_class(self._format)(self._spec)) as source:
            for seen, chunks in enumerate(self._spread_episodes(source), 1):
                weight = 0
                for frames in chunks:
                    values = frames[np.isfinite(frames)]
                    if values.max(initial=0) > OVERSHOOT:
                        return self._spec.pixels.model_copy(update={"range": 255})
                    if weight < 2 and (values != np.rint(values)).any():
                        weight = 2 if _is_bytes_over_255(values) else 1
                evidence += weight
                if seen >= SAMPLED_EPISODES and evidence >= 2:
                    break
        return self._spec.pixels.model_copy(update={"range": 1 if evidence >= 2 else None})

    def _spread_episodes(self, source: Source) -> Iterator[Iterator[np.ndarray]]:
        """The float frames of each of the job's episodes, in an order that spreads the first few over the source."""

        def chunks(index: int) -> Iterator[np.ndarray]:
            with suppress(EpisodeError), classifying_errors(refs[index]):  # the run reports a bad episode later
                for camera in source.read(refs[index]).cameras.values():
                    yield from (frames for frames, _ in camera.select(range(camera.count)) if frames.dtype.kind == "f")

        is_included = Choice(self._spec)
        listed = episodes_of(source.episodes(Tree.scan(self._spec)))
        refs = sorted(
            (ref for ref in listed if is_included(ref.id) and not ref.problem), key=lambda ref: natural_key(ref.id)
        )
        step = -(-len(refs) // SAMPLED_EPISODES)
        return (chunks(index) for start in range(step) for index in range(start, len(refs), step))


def _is_bytes_over_255(values: np.ndarray) -> bool:
    levels = values.astype(np.float32) * 255
    return bool((np.abs(levels - np.rint(levels)) < 0.07).all() and (np.rint(levels) % 255).any())
