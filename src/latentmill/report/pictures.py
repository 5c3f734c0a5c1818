"""Read the report's frames from the source, and crop, resize and tile them as the encoder does."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import torch
from PIL import Image

from latentmill.config.job import Job
from latentmill.core.episode import FrameChunk
from latentmill.core.errors import ChangedError, Error
from latentmill.core.specs import FrameSpec
from latentmill.encoders.encoder import Model
from latentmill.pipeline.planning.jobs import find_weights
from latentmill.report.origin import NAME, SourceFrames, check_recipe
from latentmill.store.version import Version
from latentmill.transforms.framing import framed
from latentmill.transforms.preprocessing import Preprocessing, as_bytes
from latentmill.transforms.resize import Resize

MAX_LOSSLESS_PIXELS = 256 * 256


class FrameId(NamedTuple):
    episode: str  # the source episode's id
    camera: str
    frame: int


class Pictures:
    """The report's pictures. A frame that can no longer be read is left out, and a note says why."""

    def __init__(self, version: Version, job: Job, frame_ids: Iterable[FrameId]) -> None:
        self.found: dict[FrameId, str] = {}  # as data URIs
        self.notes: list[str] = []
        self.warnings: list[str] = []
        spec, wanted = _without_normalize(version.manifest.recipe), defaultdict(set)
        resize = self._resize(version, job)
        if spec.augment:
            self.notes.append("Augmented views are shown without their random crop and colours.")
        for episode, camera, frame in frame_ids:
            wanted[episode, camera].add(frame)
        try:
            source = SourceFrames(job)
            stamps = source.listing.stamps
        except Error as error:
            self.notes = [f"There are no frames, since the source cannot be read. {error}"]
            return
        for (episode, camera), frames in wanted.items():
            with suppress(Error, KeyError):
                cameras = {
                    name: source.read(episode, name, frames) for name in (spec.named_cameras if spec.tile else [camera])
                }
                for index in sorted(frames):
                    rgb, framing = framed(spec, {name: FrameChunk(own[index][None]) for name, own in cameras.items()})
                    seen = Preprocessing(spec, resize)(torch.from_numpy(rgb), framing)
                    self.found[FrameId(episode, camera, index)] = _data_uri(seen)
        if any(stamps.get(episode) != version.stamps[episode] for episode, _ in wanted):
            self.notes.append("Some of these episodes' files are gone, or were moved or written since this version.")

    def _resize(self, version: Version, job: Job) -> Resize:
        recipe = version.manifest.recipe
        try:
            check_recipe(version, job)
            if recipe.encoder != "python":  # a report must not run the user's code
                return Model(recipe, find_weights(job.datasets[NAME]), job.folder).load().resize
        except Error as error:
            if isinstance(error, ChangedError):
                self.warnings.append(str(error))
            if recipe.encoder != "python":
                self.notes.append(f"The frames are shown without the model's own resizing. {error}")
        return Resize().overridden(recipe)


def _without_normalize(spec: FrameSpec) -> FrameSpec:
    cameras = {name: keys.model_copy(update={"normalize": None}) for name, keys in (spec.cameras or {}).items()}
    return spec.model_copy(update={"normalize": None, "cameras": cameras or None})


def _data_uri(frames: torch.Tensor) -> str:
    pixels = as_bytes(frames[0]).permute(1, 2, 0).numpy()
    kind = "PNG" if pixels[..., 0].size <= MAX_LOSSLESS_PIXELS else "JPEG"
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind, quality=90)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"
