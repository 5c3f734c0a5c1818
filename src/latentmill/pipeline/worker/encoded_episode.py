"""One episode on its way through one dataset's encoder."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from latentmill.core.episode import FrameChunk
from latentmill.core.errors import EpisodeError
from latentmill.encoders.runtime.batching import CameraStream
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.worker.chunks import Chunk, Reading
from latentmill.pipeline.worker.latents import LatentField
from latentmill.pipeline.worker.model import DatasetModel
from latentmill.pipeline.worker.selection import Selection
from latentmill.store import receipts
from latentmill.store.folder import Folder
from latentmill.store.streaming import StreamedFile, UploadPool
from latentmill.transforms.augment import Augment
from latentmill.transforms.clips import ClipCutter
from latentmill.transforms.framing import TILED, CameraJoiner, Framing, framed
from latentmill.validation.facts import LatentFacts
from latentmill.validation.measuring import latent_facts

if TYPE_CHECKING:
    from latentmill.encoders.runtime.outputs import Output

STREAMED_BYTES = 16 * 2**20  # an episode with a larger latent field gets shard files and a receipt of its own
CONDITION = "condition"


@dataclass(eq=False, kw_only=True)
class ClipStream(CameraStream):
    episode: "EncodedEpisode"
    camera: str
    clip: int
    view: int  # 0 is the episode as it is, and the others are augmented
    is_condition: bool


class EncodedEpisode:
    def __init__(self, plan: Plan, model: DatasetModel, reading: Reading, folder: Folder, uploads: UploadPool) -> None:
        self.model, self.reading = model, reading
        self.streams: dict[str, list[ClipStream]] = {}  # those of each camera's newest clip
        self.outputs: dict[tuple[int, str], dict[str, LatentField]] = {}  # by view and camera, and then by name
        self.own_receipt: str | None = None  # its name, if the latents are streamed
        self._plan, self._folder, self._uploads = plan, folder, uploads
        self._cutters: dict[str, ClipCutter] = {}
        self._joiner: CameraJoiner | None = None
        self._files: list[StreamedFile] = []
        self._error: EpisodeError | None = None

    @property
    def error(self) -> EpisodeError | None:
        return self.reading.error or self.reading.misfits.get(self.model.name) or self._error

    @property
    def is_reused(self) -> bool:
        return self.model.name in self.reading.reused

    @property
    def selection(self) -> Selection:
        return self.reading.selections[self.model.name]

    @cached_property
    def spans(self) -> list[Sequence[int]]:
        """The source frames of each clip."""
        return [clip.frames for clip in self.selection.clips]

    @property
    def views(self) -> range:
        augment = self.model.recipe.augment
        return range(1 + augment.views if augment else 1)

    @property
    def fields(self) -> list[LatentField]:
        return [field for own in self.outputs.values() for field in own.values()]

    def fields_of(self, view: int) -> list[LatentField]:
        """In the order of the source's cameras, whichever was decoded first. A camera's condition comes last."""
        cameras = (self.outputs.get((view, camera), {}) for camera in dict.fromkeys([*self.selection.cameras, TILED]))
        return [own[name] for own in cameras for name in sorted(own, key=lambda name: name == CONDITION)]

    def cut(self, chunk: Chunk) -> Iterator[tuple[ClipStream, np.ndarray]]:
        """Divide a camera's next frames among the episode's clips, their views and their conditions."""
        recipe = self.model.recipe
        camera = TILED if recipe.tile else chunk.camera
        for start, chunks in self._complete_frames(chunk):
            frames, framing = framed(recipe, chunks, is_resized=self.model.feed.preprocessing is not None)
            numbers = self.reading.decoded[start : start + len(frames)]
            for clip, part in self._cutters.setdefault(camera, ClipCutter(self.spans)).add(numbers, frames):
                if is_first := camera not in self.streams or self.streams[camera][0].clip != clip:
                    self.streams[camera] = list(self._new_streams(camera, clip, framing))
                for stream in self.streams[camera]:
                    if not (stream.is_condition and recipe.condition == "frame"):
                        yield stream, part
                    elif is_first:
                        yield stream, part[:1]

    def add(self, stream: ClipStream, outputs: "Mapping[str, Output[np.ndarray]] | EpisodeError") -> None:
        """Take what the model made of a stream's next frames."""
        if isinstance(outputs, EpisodeError):
            self.fail(outputs)
        if isinstance(outputs, EpisodeError) or self.error:
            return
        if not self.outputs and self._largest_field_bytes(outputs) > STREAMED_BYTES:
            self.own_receipt = receipts.new_name(self._plan.run, self._plan.attempt, self.model.recipe.hash)
        if stream.is_condition:
            outputs = {CONDITION: outputs.get("mu") or next(iter(outputs.values()))}
        fields = self.outputs.setdefault((stream.view, stream.camera), {})
        for name, output in outputs.items():
            if name not in fields:
                fields[name] = self._new_field(name, stream, output.values)
            fields[name].add(stream.clip, output)

    def fail(self, error: EpisodeError) -> None:
        self._error = self._error or error

    def complete(self) -> None:
        """Call it once all frames are through the model. It also ends the cycle between the episode and its streams."""
        self.streams, self._cutters, self._joiner = {}, {}, None

    def facts(self) -> Iterator[LatentFacts]:
        for latents in self.fields:
            latents.measure()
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

    def _complete_frames(self, chunk: Chunk) -> list[tuple[int, dict[str, FrameChunk]]]:
        """The chunk, or with `tile`, the frames that all cameras have by now."""
        own = FrameChunk(chunk.frames, chunk.yuv)
        if not self.model.recipe.tile:
            return [(chunk.start, {chunk.camera: own})]
        self._joiner = self._joiner or CameraJoiner(self.selection.cameras)
        return self._joiner.add(chunk.camera, own)

    def _new_streams(self, camera: str, clip: int, framing: Framing) -> Iterator[ClipStream]:
        recipe, span = self.model.recipe, self.spans[clip]
        for view in self.views:
            if view and recipe.augment:
                augment = Augment.draw(recipe.augment, self.reading.contents[self.model.name], view)
                framing = replace(framing, augment=augment)
            new = partial(ClipStream, episode=self, camera=camera, clip=clip, view=view)
            yield new(frames=len(span), framing=framing, columns=self._columns(span), is_condition=False)
            if recipe.condition == "first_frame":
                yield new(frames=len(span), framing=replace(framing, only_first=True), is_condition=True)
            elif recipe.condition == "frame":
                yield new(frames=1, framing=framing, columns=self._columns(span[:1]), is_condition=True)

    def _new_field(self, name: str, stream: ClipStream, first: np.ndarray) -> LatentField:
        encoder, open_file = self.model.runner.encoder, self._open_file if self.own_receipt else None
        if stream.is_condition and self.model.recipe.condition == "frame":
            # A latent field has a row for each step, and this has one in all, so it is stored as a column.
            first_frames = [span[:1] for span in self.spans]
            return LatentField(name, stream.camera, first, first_frames, encoder, open_file, "column")
        return LatentField(name, stream.camera, first, self.spans, encoder, open_file)

    def _largest_field_bytes(self, outputs: "Mapping[str, Output[np.ndarray]]") -> int:
        steps = len(self.views) * sum(self.model.runner.encoder.steps_of(len(span)) for span in self.spans)
        return steps * max(output.values.itemsize * math.prod(output.values.shape[1:]) for output in outputs.values())

    def _open_file(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> StreamedFile:
        path = receipts.shard_path(str(self.own_receipt), f"latents-{len(self._files)}")
        self._files.append(StreamedFile(self._folder, path, name, dtype, shape, self._uploads))
        return self._files[-1]

    def _columns(self, span: Sequence[int]) -> dict[str, np.ndarray]:
        """The columns that the encoder reads, with a row for each frame of the span."""
        reading = self.reading
        wanted = (name for name in self.model.columns if name in reading.columns)
        arrays = {name: reading.columns[name].values for name in wanted}
        return {name: x[np.asarray(span)] for name, x in arrays.items() if len(x) == reading.source_frames}
