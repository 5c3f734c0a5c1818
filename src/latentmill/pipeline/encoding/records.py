"""From an encoded episode to its episode records: one for the episode, or one for each clip."""

from dataclasses import dataclass, field, replace
from typing import Any

from latentmill.core.alignment import Alignment, Column
from latentmill.core.episode import role_of
from latentmill.core.errors import EpisodeError
from latentmill.core.hashing import hash_json
from latentmill.pipeline.encoding.episode import EncodedEpisode
from latentmill.store.records import EpisodeRecord
from latentmill.store.shards import Piece


@dataclass
class Draft:
    """A record with the slices that are already stored, and the pieces that are yet to be written."""

    record: EpisodeRecord
    latents: dict[str, Piece] = field(default_factory=dict)
    columns: dict[str, Piece] = field(default_factory=dict)


def drafts_of(episode: EncodedEpisode, alignment: Alignment) -> list[Draft]:
    return (_reused if episode.is_reused else _encoded)(episode, alignment)


def _encoded(episode: EncodedEpisode, alignment: Alignment) -> list[Draft]:
    reading, fields, encoder = episode.reading, episode.fields, episode.model.runner.encoder
    if clash := {field.name for field in fields} & reading.columns.keys():
        raise EpisodeError(f"`{min(clash)}` is both a column and an output. Set `source.columns`.", "validate")
    streamed = {field.name: field.slices(field.file) for field in fields if field.file}
    drafts = []
    for clip, span in enumerate(episode.spans):
        draft = _draft(episode, span, encoder.time_stride or 1, encoder.first_step_frames, alignment)
        draft.latents = {field.name: field.piece(clip) for field in fields if not field.file}
        only_outputs = [field.only_output(clip) for field in fields]
        draft.record = replace(
            draft.record,
            slices={name: slices[clip] for name, slices in streamed.items()},
            frozen=[camera for camera in reading.cameras if camera in reading.frozen],
            black=[camera for camera in reading.cameras if camera in reading.black],
            only_output=hash_json(only_outputs) if all(only_outputs) else None,
        )
        drafts.append(draft)
    return drafts


def _reused(episode: EncodedEpisode, alignment: Alignment) -> list[Draft]:
    """Keep the stored latents, and the stored columns too if they are still the same."""
    drafts = []
    for span, old in zip(episode.spans, episode.reading.reused[episode.model.name], strict=True):
        draft = _draft(episode, span, old.time_stride, old.first_step_frames, alignment)
        latents = dict(old.latents())
        is_same = draft.columns.keys() == old.slices.keys() - latents.keys() and all(
            piece.is_stored_as(old.slices[name]) for name, piece in draft.columns.items()
        )
        seen: dict[str, Any] = {"frozen": old.frozen, "black": old.black, "only_output": old.only_output}
        record = replace(draft.record, slices=old.slices if is_same else latents, **seen)
        drafts.append(Draft(record, columns={} if is_same else draft.columns))
    return drafts


def _draft(
    episode: EncodedEpisode, span: range, time_stride: int, first_step_frames: int, alignment: Alignment
) -> Draft:
    """With the columns, and no latents."""
    reading, is_clip = episode.reading, episode.model.recipe.clip is not None
    pieces = {"steps": Piece.of(Column(alignment.steps(len(span), time_stride, first_step_frames)), "steps")}
    for name, column in reading.columns.items():
        pieces[name] = Piece.of(alignment.cut(column, span) if is_clip else column, role_of(name))
    first_frame = span.start * alignment.frame_stride
    record = EpisodeRecord(
        id=f"{reading.ref.id}#{first_frame}" if is_clip else reading.ref.id,
        episode=reading.ref.id,
        first_frame=first_frame,
        length=len(span),
        time_stride=time_stride,
        first_step_frames=first_step_frames,
        content=reading.contents[episode.model.name],
        task=reading.task,
        split=reading.split,
        metadata=reading.metadata,
        slices={},
        frozen=[],
        black=[],
        only_output=None,
        unread=[f"`{name}` is not read: {why.rstrip('.')}" for name, why in reading.unread.items()],
    )
    return Draft(record, columns=pieces)
