"""One episode on its way through one dataset's encoder."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from latentmill.core.alignment import clip_spans
from latentmill.core.errors import EpisodeError
from latentmill.encoders.runtime.batching import CameraStream
from latentmill.pipeline.encoding.latents import LatentField
from latentmill.pipeline.encoding.model import DatasetModel
from latentmill.pipeline.encoding.reader import Chunk, Reading
from latentmill.pipeline.planning.plan import Plan
from latentmill.store import receipts
from latentmill.store.folder import Folder
from latentmill.store.streaming import StreamedFile, UploadPool
from latentmill.transforms.clips import ClipCutter
from latentmill.validation.facts import LatentFacts
from latentmill.validation.measuring import latent_facts

if TYPE_CHECKING:
    from latentmill.encoders.runtime.outputs import Output

STREAMED_BYTES = 16 * 2**20  # an episode with a larger latent field gets shard files and a receipt of its own


@dataclass(eq=False, kw_only=True)
class ClipStream(CameraStream):
    episode: "EncodedEpisode"
    camera: str
    clip: int


class EncodedEpisode:
    def __init__(self, plan: Plan, model: DatasetModel, reading: Reading, folder: Folder, uploads: UploadPool) -> None:
        self.model, self.reading = model, reading
        self.streams: dict[str, ClipStream] = {}  # the newest of each camera
        self.outputs: dict[str, dict[str, LatentField]] = {}  # by camera, and then by name
        self.own_receipt: str | None = None  # its name, if the latents are streamed
        self._plan, self._folder, self._uploads = plan, folder, uploads
        self._cutters: dict[str, ClipCutter] = {}
        self._files: list[StreamedFile] = []
        self._error: EpisodeError | None = None

    @property
    def error(self) -> EpisodeError | None:
        return self.reading.error or self._error

    @property
    def is_reused(self) -> bool:
        return self.model.name in self.reading.reused

    @cached_property
    def spans(self) -> list[range]:
        return clip_spans(self.reading.frames, self.model.recipe.clip)

    @property
    def fields(self) -> list[LatentField]:
        """In the order of the source's cameras, whichever was decoded first."""
        return [field for camera in self.reading.cameras for field in self.outputs.get(camera, {}).values()]

    def cut(self, chunk: Chunk) -> Iterator[tuple[ClipStream, np.ndarray]]:
        """Divide a camera's next frames among the episode's clips."""
        camera = chunk.camera
        for clip, frames in self._cutters.setdefault(camera, ClipCutter(self.spans)).add(chunk.frames):
            if camera not in self.streams or self.streams[camera].clip != clip:
                span = self.spans[clip]
                self.streams[camera] = ClipStream(
                    frames=len(span), yuv=chunk.yuv, columns=self._columns(span), episode=self, camera=camera, clip=clip
                )
            yield self.streams[camera], frames

    def add(self, stream: ClipStream, outputs: "Mapping[str, Output[np.ndarray]] | EpisodeError") -> None:
        """Take what the model made of a stream's next frames."""
        if isinstance(outputs, EpisodeError):
            self.fail(outputs)
        if isinstance(outputs, EpisodeError) or self.error:
            return
        encoder = self.model.runner.encoder
        if not self.outputs and self._largest_field_bytes(outputs) > STREAMED_BYTES:
            self.own_receipt = receipts.new_name(self._plan.run, self._plan.attempt, self.model.recipe.hash)
        fields = self.outputs.setdefault(stream.camera, {})
        for name, output in outputs.items():
            if name not in fields:
                open_file = self._open_file if self.own_receipt else None
                fields[name] = LatentField(name, stream.camera, output.values, self.spans, encoder, open_file)
            fields[name].add(stream.clip, output)

    def fail(self, error: EpisodeError) -> None:
        self._error = self._error or error

    def release_frames(self) -> None:
        """Once all frames are through the model. It also ends the cycle between the episode and its streams."""
        self.streams, self._cutters = {}, {}

    def facts(self) -> Iterator[LatentFacts]:
        for fields in self.outputs.values():
            for clip in range(len(self.spans)):
                arrays = {name: field.clips[clip].measured for name, field in fields.items()}
                vocabulary = self.model.runner.encoder.vocabulary
                yield from latent_facts(self.reading.ref.id, arrays, self.model.recipe.dtype, vocabulary)

    def finish_files(self) -> None:
        """Make the streamed files appear, unless the episode has failed."""
        while self._files and not self.error:
            self._files.pop().finish()
        self.discard_files()

    def discard_files(self) -> None:
        while self._files:
            self._files.pop().discard()

    def _largest_field_bytes(self, outputs: "Mapping[str, Output[np.ndarray]]") -> int:
        steps = sum(self.model.runner.encoder.steps_of(len(span)) for span in self.spans)
        return steps * max(output.values.itemsize * math.prod(output.values.shape[1:]) for output in outputs.values())

    def _open_file(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> StreamedFile:
        path = receipts.shard_path(str(self.own_receipt), f"latents-{len(self._files)}")
        self._files.append(StreamedFile(self._folder, path, name, dtype, shape, self._uploads))
        return self._files[-1]

    def _columns(self, span: range) -> dict[str, np.ndarray]:
        """The columns that the encoder reads, with a row for each frame of the span."""
        reading, stride = self.reading, self._plan.alignment.frame_stride
        wanted = (name for name in self.model.columns if name in reading.columns)
        arrays = {name: reading.columns[name].values for name in wanted}
        return {
            name: x[::stride][span.start : span.stop] for name, x in arrays.items() if len(x) == reading.source_frames
        }
