"""Which cameras and frames of an episode each dataset encodes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from latentmill.core.episode import Episode
from latentmill.core.errors import EpisodeError, MisfitError
from latentmill.core.messages import some
from latentmill.core.recipe import Recipe
from latentmill.sources.filetypes.video_frames import VideoFrames
from latentmill.transforms.timeline import Clip, clips_of, clock_of, frames_at_ticks, frames_in, segments_of


@dataclass(frozen=True)
class Selection:
    cameras: list[str]
    frames: Sequence[int]  # ascending: those that `fps` or `frame_stride` takes from the episode or its segments
    clips: list[Clip]  # sorted by their first frame
    notes: list[str] = field(default_factory=list)  # about what is left out
    frame_rate: float | None = None  # the source's, before `fps` or `frame_stride`
    channels: dict[str, list[str]] = field(default_factory=dict)


def _cameras(recipe: Recipe, episode: Episode) -> list[str]:
    if not (named := recipe.named_cameras):
        return list(episode.cameras)
    if unknown := [camera for camera in named if camera not in episode.cameras]:
        raise MisfitError(
            f"`{'tile' if recipe.tile else 'cameras'}` names the camera `{unknown[0]}`, which the source lacks. "
            f"Choose from: {some(episode.cameras, 20)}."
        )
    return [camera for camera in episode.cameras if camera in named]


def common_length(episode: Episode, cameras: Sequence[str]) -> int:
    counts = {name: episode.cameras[name].count for name in cameras}
    if len(set(counts.values())) > 1:
        lengths = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise EpisodeError(f"Its cameras differ in their frames: {lengths}. Choose with `source.cameras`.")
    if not counts[cameras[0]]:
        raise EpisodeError("It has no frames. List it under `source.exclude`.")
    return counts[cameras[0]]


def select(recipe: Recipe, episode: Episode) -> Selection:
    cameras = _cameras(recipe, episode)
    # All datasets of a job go by one clock, whichever cameras they encode.
    length, first = common_length(episode, cameras), next(iter(episode.cameras.values()))
    frames: Sequence[int] = range(0, length, recipe.frame_stride)
    times = first.times if episode.times is None and isinstance(first, VideoFrames) else episode.times
    if recipe.fps:
        frames = frames_at_ticks(clock_of(times, length, recipe.recorded_fps), recipe.fps)
    parts, notes = [Clip(frames, episode.task)], []
    if recipe.segments:
        parts = [
            Clip(
                frames_in(each, frames) if recipe.fps else range(each.start, each.end, recipe.frame_stride),
                episode.task if each.task is None else each.task,
            )
            for each in segments_of(recipe.segments, episode.metadata, length)
        ]
    if recipe.fps or recipe.segments:
        frames = sorted({*frames, *(frame for part in parts for frame in part.frames)})
    cut = [clips_of(part, recipe.clip) if part.frames else [] for part in parts]
    if not any(cut):
        raise _nothing_to_encode(recipe, max((len(part.frames) for part in parts), default=0))
    if not all(cut):
        notes.append("A segment is left out: it has no frame to encode, or too few for a whole clip")
    clips = sorted((clip for own in cut for clip in own), key=lambda clip: clip.frames[0])
    return Selection(cameras, frames, clips, notes, _frame_rate(times), dict(episode.channels))


def _frame_rate(times: np.ndarray | None) -> float | None:
    period = float(np.median(np.diff(times))) if times is not None and len(times) > 1 else 0
    return round(1 / period, 3) if period > 0 else None


def frames_to_decode(selections: Collection[Selection], only_in_clips: bool) -> Sequence[int]:
    """Ascending, and each once."""
    if only_in_clips:
        return sorted({frame for each in selections for clip in each.clips for frame in clip.frames})
    first, *others = (each.frames for each in selections)
    return first if all(frames == first for frames in others) else sorted(set(first).union(*others))


def _nothing_to_encode(recipe: Recipe, longest: int) -> MisfitError:
    if not (longest and recipe.clip):
        return MisfitError("`segments` finds no span with a frame to encode. List the episode under `source.exclude`.")
    return MisfitError(
        f"Its {longest} frames are too few for one whole `clip`. Set `clip.last` to keep or pad, or `clip.frames` to "
        f"{len(range(0, longest, recipe.clip.stride or 1))}, or list the episode under `source.exclude`."
    )
