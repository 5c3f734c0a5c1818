"""From an episode's columns and the encoder's outputs to checked rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from latentmill.core.alignment import Alignment, clip_spans
from latentmill.core.episode import role_of
from latentmill.core.errors import EpisodeError
from latentmill.core.recipe import Recipe
from latentmill.pipeline.feed import Reading
from latentmill.pipeline.schemas import check_latents
from latentmill.pipeline.writer import DraftRow
from latentmill.store.records import Row
from latentmill.store.shards import Piece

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
            row = replace(draft.row, slices=old.slices if is_same else latents)
            drafts.append(DraftRow(row, columns={} if is_same else draft.columns))
        return drafts

    def _draft(self, reading: Reading, span: range, time_stride: int) -> DraftRow:
        pieces = {"steps": Piece.of(self.alignment.steps(len(span), time_stride), "steps")}
        for name, column in reading.columns.items():
            if self.recipe.clip:
                per_frame = role_of(name) == "column" and len(column.values) == reading.source_frames
                column = self.alignment.cut(column, reading.source_frames, span, per_frame)
            pieces[name] = Piece.of(column.values, role_of(name), column.first_row)
        episode, first_frame = reading.ref.id, span.start * self.alignment.frame_stride
        row = Row(
            id=f"{episode}#{first_frame}" if self.recipe.clip else episode,
            episode=episode,
            first_frame=first_frame,
            length=len(span),
            time_stride=time_stride,
            content=reading.contents[self.dataset],
            task=reading.task,
            split=reading.split,
            slices={},
        )
        return DraftRow(row, columns=pieces)


def _latent_pieces(camera: str, outputs: Mapping[str, np.ndarray], encoder: "Encoder") -> Iterator[tuple[str, Piece]]:
    for name, values in outputs.items():
        grid = (values.shape[1], values.shape[2]) if encoder.grids else None
        if grid:
            values = values.reshape(len(values), -1, *values.shape[3:])
        if size := encoder.vocabulary:
            # int16 before uint16, which torch can do little with.
            values = values.astype(next(kind for kind in ("u1", "i2", "u2", "i4") if size - 1 <= np.iinfo(kind).max))
        yield f"{name}.{camera}", Piece.of(values, "latent", camera=camera, grid=grid, vocabulary=size)
