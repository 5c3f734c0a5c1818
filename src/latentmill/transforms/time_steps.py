"""The steps that choose an episode's frames and cut them into clips."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from latentmill.core.alignment import clip_spans
from latentmill.core.errors import EpisodeError, MisfitError
from latentmill.core.messages import some
from latentmill.core.specs import ClipSpec, SegmentSpec

_SAME_MOMENT = 1e-4  # seconds. Timestamps are often float32, which blurs a tie
_LEFT_OUT = "A segment is left out: it has no frame to encode, or too few for a whole clip"


class Clip(NamedTuple):
    """What is encoded on its own: a clip, a segment or a whole episode."""

    frames: Sequence[int]  # the numbers of its source frames, in order. One may repeat
    task: str | None


@dataclass(frozen=True)
class Timeline:
    """What the steps know of an episode."""

    frames: int
    times: np.ndarray | None
    task: str | None
    metadata: Mapping[str, Any]
    content: str | None = None  # the episode's hash, once it is known
    notes: set[str] = field(default_factory=set)  # the steps add what they leave out


class TimeStep(Protocol):
    def __call__(self, clips: list[Clip], episode: Timeline, /) -> list[Clip]: ...


def cut(steps: Iterable[TimeStep], episode: Timeline) -> list[Clip]:
    """An episode's clips, sorted by their first frame."""
    clips = [Clip(range(episode.frames), episode.task)]
    for step in steps:
        clips = step(clips, episode)
    return sorted(clips, key=lambda clip: clip.frames[0])


def hashed_frames(steps: Sequence[TimeStep], episode: Timeline) -> Sequence[int]:
    """The frames that an episode's content hash covers: those taken from all of it, and from each segment."""
    uncut = [step for step in steps if not isinstance(step, Clips)]
    parts = [*cut([step for step in uncut if not isinstance(step, Segments)], episode), *cut(uncut, episode)]
    if all(isinstance(part.frames, range) and part == parts[0] for part in parts):
        return parts[0].frames
    return sorted({frame for part in parts for frame in part.frames})


@dataclass(frozen=True)
class Rate:
    """The frame nearest to each tick, up to the time of the last frame. A tie takes the earlier frame."""

    fps: float
    recorded_fps: float | None = None

    def __call__(self, clips: list[Clip], episode: Timeline) -> list[Clip]:
        times = _clock(episode.times, episode.frames, self.recorded_fps)
        ticks = np.arange(int((times[-1] + _SAME_MOMENT) * self.fps) + 1) / self.fps
        frames = np.searchsorted((times[1:] + times[:-1]) / 2, ticks - _SAME_MOMENT).tolist()
        return [Clip(_between(frames, clip.frames[0], clip.frames[-1] + 1), clip.task) for clip in clips]


@dataclass(frozen=True)
class Stride:
    frames: int

    def __call__(self, clips: list[Clip], episode: Timeline) -> list[Clip]:
        return [Clip(clip.frames[:: self.frames], clip.task) for clip in clips]


@dataclass(frozen=True)
class Segments:
    """A clip for each span that the episode's metadata lists."""

    spec: SegmentSpec

    def __call__(self, clips: list[Clip], episode: Timeline) -> list[Clip]:
        spans = self._spans(episode.metadata)
        parts = [self._part(clip, span, episode.frames) for clip in clips for span in spans]
        if not (kept := [part for part in parts if part.frames]):
            raise MisfitError(
                "`segments` finds no span with a frame to encode. List the episode under `source.exclude`."
            )
        if len(kept) < len(parts):
            episode.notes.add(_LEFT_OUT)
        return kept

    def _spans(self, metadata: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        if (key := self.spec.key) not in metadata:
            lists = [name for name, value in metadata.items() if isinstance(value, list)]
            fix = (
                f"Set `segments` to one of: {some(lists)}"
                if lists
                else "It has no list of spans, so leave `segments` out"
            )
            raise MisfitError(f"`segments` names `{key}`, which the episode's metadata lacks. {fix}.")
        spans = metadata[key]
        if not isinstance(spans, list) or not all(isinstance(span, Mapping) for span in spans):
            raise MisfitError(f"`segments` needs a list of spans, but `{key}` is {spans!r:.80}. Name another key.")
        return spans

    def _part(self, clip: Clip, span: Mapping[str, Any], frames: int) -> Clip:
        spec = self.spec
        for name, key in (("start", spec.start), ("end", spec.end), ("text", spec.text)):
            if key and key not in span:
                raise MisfitError(
                    f"A span in `{spec.key}` has no `{key}`. Set `segments.{name}` to one of: {some(span)}."
                )
        start, end = span[spec.start], span[spec.end]
        if not (_is_whole(start) and _is_whole(end) and 0 <= start < end <= frames):
            raise EpisodeError(
                f"A span in `{spec.key}` runs from {start!r} to {end!r}. Correct it: both are whole numbers from 0 to "
                f"{frames}, and the end, which is exclusive, comes after the start."
            )
        text = span[spec.text] if spec.text else span.get("action_text", span.get("text"))
        return Clip(_between(clip.frames, int(start), int(end)), clip.task if text is None else str(text))


@dataclass(frozen=True)
class Clips:
    spec: ClipSpec

    def __call__(self, clips: list[Clip], episode: Timeline) -> list[Clip]:
        content = bytes.fromhex(episode.content or "")
        parts = [
            [self._part(clip, span) for span in clip_spans(len(clip.frames), self.spec, [clip.frames[0], *content])]
            for clip in clips
        ]
        if not any(parts):
            longest = max(len(clip.frames) for clip in clips)
            raise MisfitError(
                f"Its {longest} frames are too few for one whole `clip`. Set `clip.last` to keep or pad, or "
                f"`clip.frames` to {len(range(0, longest, self.spec.stride or 1))}, or list the episode under "
                "`source.exclude`."
            )
        if not all(parts):
            episode.notes.add(_LEFT_OUT)
        if self.spec.starts and not content:  # until they can be drawn, any frame may be in a clip
            return clips
        return [part for own in parts for part in own]

    def _part(self, whole: Clip, span: range) -> Clip:
        frames = whole.frames[span.start : span.stop : span.step]
        if self.spec.last == "pad" and len(frames) < self.spec.frames:
            frames = [*frames, *[whole.frames[-1]] * (self.spec.frames - len(frames))]
        return Clip(frames, whole.task)


def _clock(times: np.ndarray | None, frames: int, recorded_fps: float | None) -> np.ndarray:
    """The time of each frame in seconds, from the source's own `times` or else from `recorded_fps`."""
    if times is None and recorded_fps:
        return np.arange(frames) / recorded_fps
    if times is None:
        raise MisfitError(
            "`source.fps` needs a clock, and this source has no timestamps. Add the rate at which it was recorded, "
            "such as `source.recorded_fps: 30`, or use `source.frame_stride`."
        )
    if recorded_fps:
        raise MisfitError("This source has timestamps of its own. Leave `source.recorded_fps` out.")
    is_stuck = times.size > 1 and not np.ptp(times)  # a few frames may share a stamp, but not all
    if times.shape != (frames,) or not np.isfinite(times).all() or is_stuck or (np.diff(times) < 0).any():
        raise EpisodeError(
            "Its timestamps do not rise from frame to frame. Correct them, or use `source.frame_stride`."
        )
    return times.astype(np.float64) - float(times[0])


def _between(frames: Sequence[int], start: int, end: int) -> Sequence[int]:
    return frames[bisect_left(frames, start) : bisect_left(frames, end)]


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and float(value).is_integer()
