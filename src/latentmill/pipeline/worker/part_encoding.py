"""One part of an episode's clips on its way through its model: the frames that go in, and the fields that come out."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from latentmill.core.alignment import Column
from latentmill.core.episode import FrameChunk
from latentmill.core.parts import Part, chosen_frames
from latentmill.encoders.runtime.batching import CameraStream
from latentmill.pipeline.worker.chunks import Chunk
from latentmill.pipeline.worker.latents import LatentField, OpenFile
from latentmill.pipeline.worker.model import DatasetModel
from latentmill.store.records import Slice
from latentmill.store.shards import Piece
from latentmill.transforms.augment import Augment
from latentmill.transforms.clips import ClipCutter
from latentmill.transforms.framing import TILED, CameraJoiner, Framing, framed
from latentmill.validation.facts import LatentFacts
from latentmill.validation.measuring import latent_facts

if TYPE_CHECKING:
    from latentmill.encoders.runtime.outputs import Output
    from latentmill.pipeline.worker.encoded_episode import EncodedEpisode


@dataclass(eq=False, kw_only=True)
class ClipStream(CameraStream):
    episode: "EncodedEpisode"
    encoding: "PartEncoding"
    camera: str
    span: int
    view: int  # 0 is the episode as it is, and the others are augmented


class PartEncoding:
    def __init__(self, part: Part, model: DatasetModel, clips: Mapping[int, Sequence[int]]) -> None:
        """`clips` has the source frames of those clips that lack the part, by their number in the episode."""
        self.part, self.model, self.clips = part, model, clips
        self.streams: dict[str, list[ClipStream]] = {}  # those of each camera's newest span
        self.outputs: dict[tuple[int, str], dict[str, LatentField]] = {}  # by view and camera, and then by name
        self.source: PartEncoding | None = None  # if this part is the first step of each of that one's clips
        self._copied: set[tuple[int, str, int]] = set()  # from it, by view, camera and span
        self._cutters: dict[str, ClipCutter] = {}
        self._joiner: CameraJoiner | None = None

    @cached_property
    def spans(self) -> list[Sequence[int]]:
        """What the model encodes on its own: each clip, or each chosen frame, once however many clips choose it."""
        if self.part.frames is None:
            return list(self.clips.values())
        frames = {frame for clip in self.clips.values() for frame in chosen_frames(clip, self.part.frames)}
        return [[frame] for frame in sorted(frames)]

    @property
    def encoded_frames(self) -> int:
        return len(self.outputs) * sum(map(len, self.spans))

    def cut(self, episode: "EncodedEpisode", chunk: Chunk) -> Iterator[tuple[ClipStream, np.ndarray]]:
        """Divide a camera's next frames among the spans and their views."""
        recipe = self.model.recipe
        camera = TILED if recipe.tile else chunk.camera
        for start, chunks in self._complete_frames(episode, chunk):
            frames, framing = framed(recipe, chunks, is_resized=self.model.feed.preprocessing is not None)
            numbers = episode.reading.decoded[start : start + len(frames)]
            for span, own in self._cutters.setdefault(camera, ClipCutter(self.spans)).add(numbers, frames):
                if camera not in self.streams or self.streams[camera][0].span != span:
                    self.streams[camera] = list(self._new_streams(episode, camera, span, framing))
                for stream in self.streams[camera]:
                    yield stream, own

    def add(self, stream: ClipStream, outputs: "Mapping[str, Output[np.ndarray]]", open_file: OpenFile | None) -> None:
        """Take what the model made of a stream's next frames."""
        if self.part.field:
            outputs = {self.part.field: outputs.get("mu") or next(iter(outputs.values()))}
        fields, encoder = self.outputs.setdefault((stream.view, stream.camera), {}), self.model.runner.encoder
        for name, output in outputs.items():
            if name == "logvar" and self.model.recipe.store_logvar is False:
                continue
            if name not in fields:
                fields[name] = LatentField(
                    name, stream.camera, output.values, self.spans, encoder, open_file, self.part
                )
            fields[name].add(stream.span, output)

    def copy_first_step(self, stream: ClipStream, outputs: "Mapping[str, Output[np.ndarray]]") -> None:
        """Take what the model made of the next frames of one of the source's streams, if they start a clip."""
        first = [stream.encoding.spans[stream.span][0]]
        span = bisect_left(self.spans, first[0], key=lambda own: own[0])
        if self.spans[span : span + 1] == [first] and (key := (stream.view, stream.camera, span)) not in self._copied:
            self._copied.add(key)
            steps = {name: replace(own, values=own.values[:1].copy(), moments=None) for name, own in outputs.items()}
            self.add(replace(stream, span=span), steps, None)

    def complete(self) -> None:
        self.streams, self._cutters, self._joiner = {}, {}, None

    def facts(self, episode: str) -> Iterator[LatentFacts]:
        recipe = self.model.recipe
        for fields in self.outputs.values():
            for field in fields.values():
                field.measure()
            # Under its full name, `mu` is not expected to have a `logvar`.
            named = {field.name: field for field in fields.values()} if recipe.store_logvar is False else fields
            for span in range(len(self.spans)):
                arrays = {name: field.clips[span].measured for name, field in named.items()}
                yield from latent_facts(episode, arrays, recipe.dtype, self.model.runner.encoder.vocabulary)

    def results(self, field: LatentField) -> dict[int, Slice | Piece]:
        """Each clip's rows of a field: where they were streamed to, or else what is to be written."""
        if field.file:
            return dict(zip(self.clips, field.slices(field.file), strict=True))
        numbers = {span[0]: number for number, span in enumerate(self.spans)}
        results: dict[int, Slice | Piece] = {}
        for position, (number, clip) in enumerate(self.clips.items()):
            chosen = self.part.frames
            spans = [numbers[frame] for frame in chosen_frames(clip, chosen)] if chosen else [position]
            values = np.concatenate([steps for span in spans for steps in field.clips[span].kept])
            results[number] = replace(Piece.of(Column(values), field.field.role), field=field.field)
        return results

    def largest_field_bytes(self, views: int, outputs: "Mapping[str, Output[np.ndarray]]") -> int:
        steps = views * sum(self.model.runner.encoder.steps_of(len(span)) for span in self.spans)
        return steps * max(output.values.itemsize * math.prod(output.values.shape[1:]) for output in outputs.values())

    def _complete_frames(self, episode: "EncodedEpisode", chunk: Chunk) -> list[tuple[int, dict[str, FrameChunk]]]:
        """The chunk, or with `tile`, the frames that all cameras have by now."""
        own, recipe = FrameChunk(chunk.frames, chunk.yuv), self.model.recipe
        if not recipe.tile:
            return [(chunk.start, {chunk.camera: own})]
        self._joiner = self._joiner or CameraJoiner([c for c in episode.selection.cameras if c in recipe.named_cameras])
        return self._joiner.add(chunk.camera, own)

    def _new_streams(self, episode: "EncodedEpisode", camera: str, span: int, framing: Framing) -> Iterator[ClipStream]:
        frames, reading, augment = self.spans[span], episode.reading, episode.model.recipe.augment
        columns = {
            name: reading.columns[name].values[np.asarray(frames)]
            for name in (() if self.part.only_first else self.model.columns)
            if name in reading.columns and len(reading.columns[name].values) == reading.source_frames
        }
        if self.part.only_first:
            framing = replace(framing, only_first=True)
        for view in episode.views:
            if view and augment:
                framing = replace(framing, augment=Augment.draw(augment, reading.contents[episode.model.name], view))
            yield ClipStream(
                frames=len(frames),
                framing=framing,
                columns=columns,
                episode=episode,
                encoding=self,
                camera=camera,
                span=span,
                view=view,
            )
