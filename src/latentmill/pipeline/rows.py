"""From an episode's columns and the encoder's outputs to checked rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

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

Outputs = Mapping[str, Mapping[str, np.ndarray]]  # camera: name: [T_lat, ...]


@dataclass(frozen=True)
class RowMaker:
    dataset: str
    recipe: Recipe
    alignment: Alignment

    def spans(self, reading: Reading) -> list[range]:
        return clip_spans(reading.frames, self.recipe.clip)

    def encoded(self, reading: Reading, clips: Sequence[Outputs], time_stride: int, grids: bool) -> list[DraftRow]:
        drafts = []
        for span, cameras in zip(self.spans(reading), clips, strict=True):
            draft = self._draft(reading, span, time_stride)
            for camera, outputs in cameras.items():
                check_latents(outputs, len(span), time_stride, self.recipe.dtype)
                draft.latents |= dict(_latent_pieces(camera, outputs, grids))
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


def _latent_pieces(camera: str, outputs: Mapping[str, np.ndarray], grids: bool) -> Iterator[tuple[str, Piece]]:
    for name, values in outputs.items():
        grid = (values.shape[1], values.shape[2]) if grids else None
        flat = values.reshape(len(values), -1, *values.shape[3:]) if grids else values
        yield f"{name}.{camera}", Piece.of(flat, "latent", camera=camera, grid=grid)
