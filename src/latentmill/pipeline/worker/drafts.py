"""From an encoded episode to its episode records: one for the episode or for each clip, in each view."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from latentmill.core.alignment import Alignment, Column
from latentmill.core.episode import role_of
from latentmill.core.errors import EpisodeError
from latentmill.core.hashing import hash_json
from latentmill.pipeline.summaries import column_rows, summarise
from latentmill.pipeline.worker.encoded_episode import EncodedEpisode
from latentmill.store.records import ColumnSummary, EpisodeRecord
from latentmill.store.shards import Piece
from latentmill.transforms.framing import TILED
from latentmill.transforms.time_steps import Clip


@dataclass
class Draft:
    """A record with the slices that are already stored, and the pieces that are yet to be written."""

    record: EpisodeRecord
    latents: dict[str, Piece] = field(default_factory=dict)
    columns: dict[str, Piece] = field(default_factory=dict)


def drafts_of(episode: EncodedEpisode, alignment: Alignment) -> list[Draft]:
    if episode.is_reused:
        return _reused(episode, alignment)
    return [draft for view in episode.views for draft in _encoded(episode, view, alignment)]


def column_summaries(drafts: Sequence[Draft], alignment: Alignment) -> dict[str, ColumnSummary]:
    """Summarise the large columns while they are in memory, so that the publisher need not read them."""
    pieces = {draft.record.id: draft.columns for draft in drafts}
    return {
        rows.key: summarise(pieces[rows.record][rows.name].data[rows.skipped :])
        for rows in column_rows([draft.record for draft in drafts], alignment)
        if rows.is_large and rows.name in pieces[rows.record]
    }


def _encoded(episode: EncodedEpisode, view: int, alignment: Alignment) -> list[Draft]:
    reading, fields, encoder = episode.reading, episode.fields_of(view), episode.model.runner.encoder
    if clash := {field.name for field in fields} & reading.columns.keys():
        raise EpisodeError(f"`{min(clash)}` is both a column and an output. Set `source.columns`.", "validate")
    streamed = {field.name: field.slices(field.file) for field in fields if field.file}
    frozen, black = (
        [name for name in episode.selection.cameras if name in own] for own in (reading.frozen, reading.black)
    )
    if episode.model.recipe.tile and len(frozen + black) == len(episode.selection.cameras):
        frozen.append(TILED)  # so that its constant latents are not blamed on the model
    drafts = []
    for clip, (record_id, span) in enumerate(_named_clips(episode, view)):
        draft = _draft(episode, record_id, span, encoder.time_stride or 1, encoder.first_step_frames, alignment)
        draft.latents = {field.name: field.piece(clip) for field in fields if not field.file}
        only_outputs = [field.only_output(clip) for field in fields]
        draft.record = replace(
            draft.record,
            slices={name: slices[clip] for name, slices in streamed.items()},
            frozen=frozen,
            black=black,
            only_output=hash_json(only_outputs) if all(only_outputs) else None,
        )
        drafts.append(draft)
    return drafts


def _reused(episode: EncodedEpisode, alignment: Alignment) -> list[Draft]:
    """Keep the stored latents, and the stored columns too if they are still the same."""
    drafts = []
    clips = (item for view in episode.views for item in _named_clips(episode, view))
    for (record_id, clip), old in zip(clips, episode.reading.reused[episode.model.name], strict=True):
        draft = _draft(episode, record_id, clip, old.time_stride, old.first_step_frames, alignment)
        latents = {name: stored for name, stored in old.slices.items() if stored.field.camera}
        is_same = draft.columns.keys() == old.slices.keys() - latents.keys() and all(
            piece.is_stored_as(old.slices[name]) for name, piece in draft.columns.items()
        )
        seen: dict[str, Any] = {"frozen": old.frozen, "black": old.black, "only_output": old.only_output}
        record = replace(draft.record, slices=old.slices if is_same else latents, **seen)
        drafts.append(Draft(record, columns={} if is_same else draft.columns))
    return drafts


def _named_clips(episode: EncodedEpisode, view: int) -> Iterator[tuple[str, Clip]]:
    """Each clip with its record's id. Overlapping segments, or a frame that `fps` repeats, can share a first frame."""
    seen: Counter[int] = Counter()
    for clip in episode.selection.clips:
        first = clip.frames[0]
        start = f"#{first}.{seen[first]}" if seen[first] else f"#{first}" if _is_cut(episode) else ""
        seen[first] += 1
        yield episode.reading.ref.id + start + (f"~{view}" if view else ""), clip


def _is_cut(episode: EncodedEpisode) -> bool:
    return bool(episode.model.recipe.clip or episode.model.recipe.segments)


def _draft(
    episode: EncodedEpisode, record_id: str, clip: Clip, time_stride: int, first_step_frames: int, alignment: Alignment
) -> Draft:
    """With the columns, and no latents."""
    reading, is_clip = episode.reading, _is_cut(episode)
    pieces = {"steps": Piece.of(Column(alignment.steps_of(clip.frames, time_stride, first_step_frames)), "steps")}
    for name, column in reading.columns.items():
        pieces[name] = Piece.of(alignment.cut(column, clip.frames) if is_clip else column, role_of(name))
    record = EpisodeRecord(
        id=record_id,
        episode=reading.ref.id,
        first_frame=clip.frames[0],
        length=len(clip.frames),
        time_stride=time_stride,
        first_step_frames=first_step_frames,
        content=reading.contents[episode.model.name],
        task=clip.task,
        split=reading.split,
        metadata=reading.metadata,
        frame_rate=episode.selection.frame_rate,
        channels=episode.selection.channels,
        slices={},
        frozen=[],
        black=[],
        only_output=None,
        unread=[f"`{name}` is not read: {why.rstrip('.')}" for name, why in reading.unread.items()]
        + episode.selection.notes,
    )
    return Draft(record, columns=pieces)
