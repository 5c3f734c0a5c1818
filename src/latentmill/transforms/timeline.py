"""Which source frames are encoded, and in which clips: `fps` or `frame_stride`, then `segments`, then `clip`."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from latentmill.core.alignment import clip_spans
from latentmill.core.errors import EpisodeError, MisfitError
from latentmill.core.messages import some
from latentmill.core.specs import ClipSpec, SegmentSpec

_SAME_MOMENT = 1e-4  # seconds. Timestamps are often float32, which blurs a tie


class Clip(NamedTuple):
    """What is encoded on its own: a clip, a segment or a whole episode."""

    frames: Sequence[int]  # the numbers of its source frames, in order. One may repeat
    task: str | None


class Segment(NamedTuple):
    start: int
    end: int  # exclusive
    task: str | None


def clock_of(times: np.ndarray | None, frames: int, recorded_fps: float | None) -> np.ndarray:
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


def frames_at_ticks(times: np.ndarray, fps: float) -> list[int]:
    """The frame nearest to each tick, up to the time of the last frame. A tie takes the earlier frame."""
    ticks = np.arange(int((times[-1] + _SAME_MOMENT) * fps) + 1) / fps
    return np.searchsorted((times[1:] + times[:-1]) / 2, ticks - _SAME_MOMENT).tolist()


def segments_of(spec: SegmentSpec, metadata: Mapping[str, Any], frames: int) -> list[Segment]:
    if spec.key not in metadata:
        lists = [key for key, value in metadata.items() if isinstance(value, list)]
        fix = (
            f"Set `segments` to one of: {some(lists)}" if lists else "It has no list of spans, so leave `segments` out"
        )
        raise MisfitError(f"`segments` names `{spec.key}`, which the episode's metadata lacks. {fix}.")
    spans = metadata[spec.key]
    if not isinstance(spans, list) or not all(isinstance(span, Mapping) for span in spans):
        raise MisfitError(f"`segments` needs a list of spans, but `{spec.key}` is {spans!r:.80}. Name another key.")
    return [_segment(spec, span, frames) for span in spans]


def frames_in(segment: Segment, frames: Sequence[int]) -> Sequence[int]:
    return frames[bisect_left(frames, segment.start) : bisect_left(frames, segment.end)]


def clips_of(whole: Clip, spec: ClipSpec | None) -> list[Clip]:
    if spec is None:
        return [whole]
    clips = []
    for span in clip_spans(len(whole.frames), spec):
        frames = whole.frames[span.start : span.stop : span.step]
        if spec.last == "pad" and len(frames) < spec.frames:
            frames = [*frames, *[whole.frames[-1]] * (spec.frames - len(frames))]
        clips.append(Clip(frames, whole.task))
    return clips


def _segment(spec: SegmentSpec, span: Mapping[str, Any], frames: int) -> Segment:
    for name, key in (("start", spec.start), ("end", spec.end), ("text", spec.text)):
        if key and key not in span:
            raise MisfitError(f"A span in `{spec.key}` has no `{key}`. Set `segments.{name}` to one of: {some(span)}.")
    start, end = span[spec.start], span[spec.end]
    if not (_is_whole(start) and _is_whole(end) and 0 <= start < end <= frames):
        raise EpisodeError(
            f"A span in `{spec.key}` runs from {start!r} to {end!r}. Correct it: both are whole numbers from 0 to "
            f"{frames}, and the end, which is exclusive, comes after the start."
        )
    text = span[spec.text] if spec.text else span.get("action_text", span.get("text"))
    return Segment(int(start), int(end), None if text is None else str(text))


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and float(value).is_integer()
