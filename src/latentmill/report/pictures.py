"""The frames of a report: read from the source, and cropped, resized and tiled as they were for the encoder."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import numpy as np
import torch
from PIL import Image

from latentmill.cache.pixel_lists import model_input_of
from latentmill.checking.alignment.signals import motion
from latentmill.checking.origin import NAME, check_recipe
from latentmill.checking.sample import MAX_STEPS
from latentmill.checking.source_frames import SourceFrames
from latentmill.config.job import Job
from latentmill.core.episode import FrameChunk
from latentmill.core.errors import ChangedError, Error
from latentmill.core.messages import count, some
from latentmill.pipeline.worker.selection import select
from latentmill.store.records import EpisodeRecord
from latentmill.store.version import Version
from latentmill.transforms.framing import framed
from latentmill.transforms.model_input import ModelInput
from latentmill.transforms.preprocessing import Preprocessing
from latentmill.transforms.short_keys import calls_in

MAX_LOSSLESS_PIXELS = 128 * 128
MAX_SHOWN_PIXELS = 100_000  # a larger picture is shrunk, which leaves room for more of them


class Pictures:
    """Frames of an episode that has changed or cannot be read are left out, and a note or a warning says why."""

    def __init__(self, version: Version, job: Job) -> None:
        self.is_exact = True  # whether the frames have the model's own resizing
        self._version, self._spec = version, version.manifest.recipe
        self._notes: list[str] = []
        self._warnings: list[str] = []
        self._changed: set[str] = set()
        self._unreadable: dict[str, str] = {}
        self._preprocessing = Preprocessing.of(self._spec, self._model_input(job)).for_viewing()
        self._source: SourceFrames | None = None
        try:
            self._source = SourceFrames(version, job)
        except Error as error:
            self._notes = [f"There are no frames, since the source cannot be read. {error}"]

    @property
    def notes(self) -> list[str]:
        unreadable = (f"Episode {episode} is shown without frames. {why}" for episode, why in self._unreadable.items())
        rest = len(self._unreadable) - 3
        return [*self._notes, *islice(unreadable, 3), *[f"Frames are also missing for {rest:,} more."] * (rest > 0)]

    @property
    def warnings(self) -> list[str]:
        changed = (
            f"At least {count(len(self._changed), 'episode')} changed in the source after this version was encoded: "
            f"{some(sorted(self._changed))}. The new frames are not shown. Run the job again."
        )
        return [*self._warnings, *[changed] * bool(self._changed)]

    def encoded_frames(self, record: EpisodeRecord) -> Sequence[int]:
        """Return the numbers of the source frames that were encoded, or none if they cannot be shown."""
        if self._source:
            with self._noting_errors(record):
                return self._source.encoded_frames(record, self._source.open(record))
        return ()

    def episode_frames(self, record: EpisodeRecord) -> list[int]:
        """The same for all clips of the record's episode, ascending and each once."""
        if self._source:
            with self._noting_errors(record):
                return sorted(set().union(*self._source.clips(record, self._source.open(record))))
        return []

    def seen(self, record: EpisodeRecord, camera: str, wanted: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield the encoder's input for these ascending source frames, as RGB uint8 [H, W, 3]."""
        if not self._source:
            return
        with self._noting_errors(record):
            episode = self._source.open(record)
            names = self._spec.named_cameras if self._spec.tile else [camera]
            for frames in zip(*(self._source.frames(record, episode, name, wanted) for name in names), strict=True):
                chunks = {name: FrameChunk(frame[None]) for name, frame in zip(names, frames, strict=True)}
                rgb, framing = framed(self._spec, chunks)
                yield self._preprocessing(torch.from_numpy(rgb), framing)[0].permute(1, 2, 0).numpy()

    def motion(self, record: EpisodeRecord) -> np.ndarray | None:
        """Return how much each source camera changes from frame to frame, from the record's first frame on."""
        if self._source and (encoded := self.encoded_frames(record)):
            with self._noting_errors(record):
                episode, wanted = self._source.open(record), range(encoded[0], encoded[-1] + 1)[:MAX_STEPS]
                cameras = select(self._version.manifest.recipe, episode).cameras
                return np.column_stack([motion(self._source.frames(record, episode, name, wanted)) for name in cameras])
        return None

    def close(self) -> None:
        if self._source:
            self._source.close()
            self._source.check_unchanged()

    @contextmanager
    def _noting_errors(self, record: EpisodeRecord) -> Iterator[None]:
        try:
            yield
        except ChangedError:
            self._changed.add(record.episode)
        except Error as error:
            self._unreadable[record.episode] = str(error)

    def _model_input(self, job: Job) -> ModelInput:
        manifest, spec = self._version.manifest, job.datasets[NAME]
        try:
            check_recipe(self._version, job)
        except ChangedError as error:
            self._warnings.append(str(error))
        except Error:
            pass  # the weights or the factory are not on this machine, which is no sign of a change
        if calls := calls_in(manifest.recipe):
            self.is_exact = False
            self._notes.append(f"The frames are shown without {some(calls)}, since a report runs none of your code.")
        try:
            return model_input_of(manifest, spec.weights, spec.trust_pickle)
        except Error as error:
            self.is_exact = False
            self._notes.append(f"The frames are shown without the model's own cropping and resizing. {error}")
            return ModelInput()


def data_uri(pixels: np.ndarray) -> str:
    """Compress RGB uint8 [H, W, 3] for the page."""
    is_lossless = pixels[..., 0].size <= MAX_LOSSLESS_PIXELS
    image, scale = Image.fromarray(pixels), math.sqrt(MAX_SHOWN_PIXELS / pixels[..., 0].size)
    image.thumbnail((image.width * scale, image.height * scale), Image.Resampling.BILINEAR)
    image.save(buffer := io.BytesIO(), "WEBP", lossless=is_lossless, quality=80, method=1)
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"
