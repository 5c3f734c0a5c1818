"""Which cameras and frames of an episode each dataset encodes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from latentmill.core.episode import Episode
from latentmill.core.errors import EpisodeError, MisfitError
from latentmill.core.messages import some
from latentmill.core.parts import chosen_frames
from latentmill.core.recipe import Recipe
from latentmill.sources.filetypes.video_frames import VideoFrames
from latentmill.transforms.short_keys import time_steps
from latentmill.transforms.time_steps import Clip, Timeline, cut, hashed_frames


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


def select(recipe: Recipe, episode: Episode, content: str | None = None) -> Selection:
    """Without the episode's `content` hash, `clip.starts` leaves the episode or its segments uncut."""
    cameras = _cameras(recipe, episode)
    # All datasets of a job go by one clock, whichever cameras they encode.
    length, first = common_length(episode, cameras), next(iter(episode.cameras.values()))
    times = first.times if episode.times is None and isinstance(first, VideoFrames) else episode.times
    steps, timeline = list(time_steps(recipe)), Timeline(length, times, episode.task, episode.metadata, content)
    clips, frames = cut(steps, timeline), hashed_frames(steps, timeline)
    if recipe.extra:  # the lengths of drawn clips do not depend on the draw
        _check_extras(recipe, cameras, cut(steps, replace(timeline, content="00")))
    return Selection(cameras, frames, clips, sorted(timeline.notes), _frame_rate(times), dict(episode.channels))


def _check_extras(recipe: Recipe, cameras: list[str], clips: list[Clip]) -> None:
    for name, extra in (recipe.extra or {}).items():
        if unknown := [camera for camera in extra.recipe.named_cameras if camera not in cameras]:
            raise MisfitError(
                f"`extra.{name}` names the camera `{unknown[0]}`, which the dataset lacks. "
                f"Choose from: {some(cameras, 20)}."
            )
        for clip in clips:
            chosen_frames(clip.frames, extra.frames)


def _frame_rate(times: np.ndarray | None) -> float | None:
    period = float(np.median(np.diff(times))) if times is not None and len(times) > 1 else 0
    return round(1 / period, 3) if period > 0 else None


def frames_to_decode(selections: Collection[Selection], only_in_clips: bool) -> Sequence[int]:
    """Ascending, and each once."""
    if only_in_clips:
        return sorted({frame for each in selections for clip in each.clips for frame in clip.frames})
    first, *others = (each.frames for each in selections)
    return first if all(frames == first for frames in others) else sorted(set(first).union(*others))
