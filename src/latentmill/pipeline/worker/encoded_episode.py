"""One episode of one dataset on its way through the models that make its missing parts."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from latentmill.core.errors import EpisodeError
from latentmill.core.parts import Part
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.worker.chunks import Chunk, Reading
from latentmill.pipeline.worker.latents import LatentField
from latentmill.pipeline.worker.model import DatasetModel
from latentmill.pipeline.worker.part_encoding import ClipStream, PartEncoding
from latentmill.pipeline.worker.reuse import missing_clips
from latentmill.pipeline.worker.selection import Selection
from latentmill.store import receipts
from latentmill.store.folder import Folder
from latentmill.store.streaming import StreamedFile, UploadPool
from latentmill.transforms.framing import TILED
from latentmill.validation.facts import LatentFacts

if TYPE_CHECKING:
    from latentmill.encoders.runtime.outputs import Output

STREAMED_BYTES = 16 * 2**20  # an episode with a larger latent field gets shard files and a receipt of its own


class EncodedEpisode:
    def __init__(self, plan: Plan, model: DatasetModel, reading: Reading, folder: Folder, uploads: UploadPool) -> None:
        self.model, self.reading = model, reading
        self.encodings: list[PartEncoding] = []  # of the missing parts, once frames have come
        self.own_receipt: str | None = None  # its name, if the latents are streamed
        self._plan, self._folder, self._uploads = plan, folder, uploads
        self._files: list[StreamedFile] = []
        self._error: EpisodeError | None = None
        self._has_latents = False

    @property
    def error(self) -> EpisodeError | None:
        return self.reading.error or self.reading.misfits.get(self.model.name) or self._error

    @property
    def selection(self) -> Selection:
        return self.reading.selections[self.model.name]

    @cached_property
    def views(self) -> range:
        return range(self.model.recipe.views)

    @property
    def fields(self) -> list[LatentField]:
        return [field for each in self.encodings for own in each.outputs.values() for field in own.values()]

    def fields_of(self, view: int) -> Iterator[tuple[PartEncoding, LatentField]]:
        """In the order of the source's cameras, whichever was decoded first."""
        for camera in dict.fromkeys([*self.selection.cameras, TILED]):
            for encoding in self.encodings:
                yield from ((encoding, field) for field in encoding.outputs.get((view, camera), {}).values())

    def cut(self, model: str, chunk: Chunk) -> Iterator[tuple[ClipStream, np.ndarray]]:
        """Divide a camera's next frames among the parts that the model with this key makes."""
        self.encodings = self.encodings or self._missing_encodings()
        for encoding in self.encodings:
            if encoding.model.key == model and not encoding.source:
                yield from encoding.cut(self, chunk)

    def add(self, stream: ClipStream, outputs: "Mapping[str, Output[np.ndarray]] | EpisodeError") -> None:
        """Take what a model made of a stream's next frames."""
        if isinstance(outputs, EpisodeError):
            self.fail(outputs)
        if isinstance(outputs, EpisodeError) or self.error:
            return
        is_latent = stream.encoding.part.frames is None  # single frames are few, and may be out of order
        if is_latent and not self._has_latents:
            self._has_latents = True
            if stream.encoding.largest_field_bytes(len(self.views), outputs) > STREAMED_BYTES:
                self.own_receipt = receipts.new_name(self._plan.run, self._plan.attempt, self.model.recipe.hash)
        stream.encoding.add(stream, outputs, self._open_file if is_latent and self.own_receipt else None)
        for encoding in self.encodings:
            if encoding.source is stream.encoding:
                encoding.copy_first_step(stream, outputs)

    def fail(self, error: EpisodeError) -> None:
        self._error = self._error or error

    def complete(self) -> None:
        """Call it once all frames are encoded. It also ends the cycle between the episode and its streams."""
        for encoding in self.encodings:
            encoding.complete()

    def facts(self) -> Iterator[LatentFacts]:
        return (facts for encoding in self.encodings for facts in encoding.facts(self.reading.ref.id))

    def finish_files(self) -> None:
        """Make the streamed files appear, unless the episode has failed."""
        while self._files and not self.error:
            self._files.pop().finish()
        self.discard_files()

    def discard_files(self) -> None:
        while self._files:
            self._files.pop().discard()

    def _missing_encodings(self) -> list[PartEncoding]:
        encodings = {part: own for part in self.model.makers if (own := self._encoding(part))}
        clips, first = encodings.get(Part()), encodings.get(Part("condition", frames=(0,)))
        if clips and first and first.clips.keys() <= clips.clips.keys() and self.model.encodes_first_frame_alone:
            first.source = clips
        return list(encodings.values())

    def _encoding(self, part: Part) -> PartEncoding | None:
        clips = self.selection.clips
        missing = missing_clips(self.reading.kept.get(self.model.name), len(clips), part)
        return PartEncoding(part, self.model.makers[part], {n: clips[n].frames for n in missing}) if missing else None

    def _open_file(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> StreamedFile:
        path = receipts.shard_path(str(self.own_receipt), f"latents-{len(self._files)}")
        self._files.append(StreamedFile(self._folder, path, name, dtype, shape, self._uploads))
        return self._files[-1]
