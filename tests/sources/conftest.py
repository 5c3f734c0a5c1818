from dataclasses import dataclass, field

import numpy as np
import pytest

import latentmill
from latentmill.config.job import SourceSpec
from latentmill.core.errors import EpisodeError
from latentmill.pipeline.planning.listing import Listing
from latentmill.sources.read_errors import classifying_errors
from latentmill.sources.registry import source_class
from latentmill.transforms.rgb import to_rgb
from support.formats import BITS


@dataclass
class Read:
    """What a source gives to a run. Each episode is a dict of its columns, its task, and its first camera's frames."""

    episodes: dict = field(default_factory=dict)
    failed: dict = field(default_factory=dict)
    unread: dict = field(default_factory=dict)
    warnings: list = field(default_factory=list)
    refusal: str = ""

    @property
    def said(self):
        return "\n".join([self.refusal, *self.failed.values(), *self.warnings, *map(": ".join, self.unread.items())])

    @property
    def numbers(self):
        """The row number that each frame of `formats.counting` shows."""

        def shown(frames):
            bars = frames[:, frames.shape[1] // 2, ((np.arange(BITS) + 0.5) * frames.shape[2] / BITS).astype(int), 0]
            return ((bars > 127) @ (1 << np.arange(BITS))).tolist()

        return {name: shown(episode["frames"]) for name, episode in self.episodes.items()}


def _read(path, **keys):
    spec, result = SourceSpec(path=str(path), **keys), Read()
    try:
        listing = Listing(spec)
        refs, result.warnings = listing.episodes, listing.warnings
    except latentmill.Error as error:
        return Read(refusal=str(error))
    source = source_class(listing.format)(spec)
    for name, ref in refs.items():
        try:
            if ref.problem:
                raise EpisodeError(ref.problem)
            with classifying_errors(ref):
                episode = source.read_annotated(ref)
                cameras = [list(camera.select(range(camera.count))) for camera in episode.cameras.values()]
        except EpisodeError as error:
            result.failed[name] = str(error)
            continue
        frames = np.concatenate([to_rgb(chunk.frames, spec.pixels) for chunk in cameras[0]])
        result.episodes[name] = episode.columns | {"frames": frames, "task text": episode.task}
        result.unread |= episode.unread
    return result


@pytest.fixture(scope="session")
def read():
    """Read a source as a run does, without encoding or publishing it."""
    return _read
