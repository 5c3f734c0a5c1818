"""From an episode's columns and the encoder's outputs to checked rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from latentmill.core.alignment import Alignment, Column, clip_spans
from latentmill.core.episode import role_of
from latentmill.core.errors import EpisodeError
from latentmill.core.recipe import Recipe
from latentmill.pipeline.encoding.reader import Reading
from latentmill.pipeline.encoding.writer import DraftRow
from latentmill.store.records import EpisodeRecord
from latentmill.store.shards import Piece
from latentmill.validation.frozen_frames import only_output
from latentmill.validation.schemas import check_latents

if TYPE_CHECKING:
    from latentmill.encoders.encoder import Encoder

Outputs = Mapping[str, Mapping[str, np.ndarray]]  # camera: name: [T_lat, ...]


@dataclass(frozen=True)
class RowMaker:
    dataset: str
    recipe: Recipe
    alignment: Alignment
    encoder_columns: tuple[str, ...]

    def spans(self, reading: Reading) -> list[range]:
        return clip_spans(reading.frames, self.recipe.clip)

    def beside_frames(self, reading: Reading, span: range) -> dict[str, np.ndarray]:
        """A row for each frame of the span, of those of the encoder's columns that have one."""
        columns = {name: reading.columns[name] for name in self.encoder_columns if name in reading.columns}
        whole = {name: column.values for name, column in columns.items() if len(column.values) == reading.source_frames}
        return {name: values[:: self.alignment.frame_stride][span.start : span.stop] for name, values in whole.items()}

    def encoded(self, reading: Reading, clips: Sequence[Outputs], encoder: "Encoder") -> list[DraftRow]:
        time_stride = encoder.time_stride or 1
        drafts = []
        for span, cameras in zip(self.spans(reading), clips, strict=True):
            draft = self._draft(reading, span, time_stride)
            for camera, outputs in cameras.items():
                check_latents(outputs, len(span), time_stride, self.recipe.dtype, encoder.vocabulary)
                draft.latents |= dict(_latent_pieces(camera, outputs, encoder))
            if clash := draft.latents.keys() & draft.columns.keys():
                raise EpisodeError(f"`{min(clash)}` is a column and an output. Set `source.columns`.", "validate")
            draft.row = replace(
                draft.row,
                frozen=[camera for camera, seen in reading.stillness.items() if seen.is_frozen],
                black=[camera for camera, seen in reading.stillness.items() if seen.is_black],
                only_output=only_output([piece.data for piece in draft.latents.values()]),
            )
            drafts.append(draft)
        return drafts

    def reused(self, reading: Reading) -> list[DraftRow]:
        """Keep the stored latents, and the stored columns too if they are still the same."""
        drafts = []
        for span, old in zip(self.spans(reading), reading.reused[self.dataset], strict=True):
            draft = self._draft(reading, span, old.time_stride)
            latents = dict(old.latents())
            is_same = draft.columns.keys() == old.slices.keys() - latents.keys() and all(
                piece.is_stored_as(old.slices[name]) for name, piece in draft.columns.items()
            )
            seen: dict[str, Any] = {"frozen": old.frozen, "black": old.black, "only_output": old.only_output}
            row = replace(draft.row, slices=old.slices if is_same else latents, **seen)
            drafts.append(DraftRow(row, columns={} if is_same else draft.columns))
        return drafts

    def _draft(self, reading: Reading, span: range, time_stride: int) -> DraftRow:
        pieces = {"steps": Piece.of(Column(self.alignment.steps(len(span), time_stride)), "steps")}
        for name, column in reading.columns.items():
            pieces[name] = Piece.of(self.alignment.cut(column, span) if self.recipe.clip else column, role_of(name))
        episode, first_frame = reading.ref.id, span.start * self.alignment.frame_stride
        row = EpisodeRecord(
            id=f"{episode}#{first_frame}" if self.recipe.clip else episode,
            episode=episode,
            first_frame=first_frame,
            length=len(span),
            time_stride=time_stride,
            content=reading.contents[self.dataset],
            task=reading.task,
            split=reading.split,
            slices={},
            frozen=[],
            black=[],
            only_output=None,
        )
        return DraftRow(row, columns=pieces)


def _latent_pieces(camera: str, outputs: Mapping[str, np.ndarray], encoder: "Encoder") -> Iterator[tuple[str, Piece]]:
    for name, values in outputs.items():
        grid = (values.shape[1], values.shape[2]) if encoder.grids else None
        stored = Column(encoder.as_stored(values))
        yield f"{name}.{camera}", Piece.of(stored, "latent", camera=camera, grid=grid, vocabulary=encoder.vocabulary)
