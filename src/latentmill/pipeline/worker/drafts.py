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
from latentmill.store.records import ColumnSummary, EpisodeRecord, Slice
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
    return [draft for view in episode.views for draft in _drafts_of_view(episode, view, alignment)]


def column_summaries(drafts: Sequence[Draft], alignment: Alignment) -> dict[str, ColumnSummary]:
    """Summarise the large columns while they are in memory, so that the publisher need not read them."""
    pieces = {draft.record.id: draft.columns for draft in drafts}
    return {
        rows.key: summarise(pieces[rows.record][rows.name].data[rows.skipped :])
        for rows in column_rows([draft.record for draft in drafts], alignment)
        if rows.is_large and rows.name in pieces[rows.record]
    }


def _drafts_of_view(episode: EncodedEpisode, view: int, alignment: Alignment) -> Iterator[Draft]:
    """Each record has the parts that were kept, and those that were encoded."""
    fields, clips = list(episode.fields_of(view)), len(episode.selection.clips)
    if clash := {field.name for _, field in fields} & episode.reading.columns.keys():
        raise EpisodeError(f"`{min(clash)}` is both a column and an output. Set `source.columns`.", "validate")
    results = {field.name: encoding.results(field) for encoding, field in fields}
    latents = [(encoding, field) for encoding, field in fields if field.field.role == "latent"]
    spans = {clip: span for span, clip in enumerate(latents[0][0].clips)} if latents else {}
    kept = episode.reading.kept.get(episode.model.name)
    for number, (record_id, clip) in enumerate(_named_clips(episode, view)):
        old = kept[view * clips + number] if kept else None
        if old and number not in spans:
            draft = _draft(episode, record_id, clip, old.time_stride, old.first_step_frames, alignment)
            seen: dict[str, Any] = {"frozen": old.frozen, "black": old.black, "only_output": old.only_output}
        else:
            encoder = episode.model.runner.encoder
            draft = _draft(episode, record_id, clip, encoder.time_stride or 1, encoder.first_step_frames, alignment)
            only_outputs = [field.only_output(spans[number]) for _, field in latents]
            seen = _still_cameras(episode) | {"only_output": hash_json(only_outputs) if all(only_outputs) else None}
        slices = _kept_slices(draft, old) if old else {}
        for name, by_clip in results.items():
            if isinstance(result := by_clip.get(number), Piece):
                draft.latents[name] = result
            elif result:
                slices[name] = result
        draft.record = replace(draft.record, slices=slices, **seen)
        yield draft


def _still_cameras(episode: EncodedEpisode) -> dict[str, Any]:
    reading, cameras = episode.reading, episode.selection.cameras
    frozen, black = ([name for name in cameras if name in own] for own in (reading.frozen, reading.black))
    if episode.model.recipe.tile and len(frozen + black) == len(cameras):
        frozen.append(TILED)  # so that its constant latents are not blamed on the model
    return {"frozen": frozen, "black": black}


def _kept_slices(draft: Draft, old: EpisodeRecord) -> dict[str, Slice]:
    """The stored parts. If the stored columns are still the same, they take the place of the draft's too."""
    parts = {name: stored for name, stored in old.slices.items() if stored.field.camera}
    if draft.columns.keys() != old.slices.keys() - parts.keys():
        return parts
    if not all(piece.is_stored_as(old.slices[name]) for name, piece in draft.columns.items()):
        return parts
    draft.columns = {}
    return dict(old.slices)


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
