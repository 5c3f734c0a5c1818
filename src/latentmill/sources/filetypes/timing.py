"""Match an episode's rows to the frames of a video by their timestamps."""

import math
from dataclasses import dataclass, replace

import numpy as np

from latentmill.core.errors import EpisodeError

_MAX_DRIFT = 0.1  # how much faster or slower than the video the rows' clock may run


@dataclass(frozen=True)
class Timing:
    """All times are in seconds."""

    times: np.ndarray  # of each row, float64
    period: float
    span: tuple[float, float] | None = None  # the part of the video that is this episode's; its end is exclusive
    all_spans: tuple[float, float] | None = None  # from the first episode's start to the last one's end, in this file

    def on_clock_of(self, where: str, first_frame: float, duration: float) -> "Timing":
        """Shift the times if a video of several episodes starts late. Otherwise each would get another's frames."""
        if not (self.span and self.all_spans and duration):
            return self
        (start, stop), half = self.all_spans, self.period / 2
        late = first_frame - start
        if late < half or first_frame + duration - stop < half:
            return self
        if abs(duration - (stop - start)) >= half:
            raise EpisodeError(
                f"{where} runs from {first_frame:.3f} s to {first_frame + duration:.3f} s, but the timestamps of its "
                f"episodes run from {start:.3f} s to {stop:.3f} s. Correct `from_timestamp` and `to_timestamp`."
            )
        return replace(self, times=self.times + late, span=(self.span[0] + late, self.span[1] + late))


def match_rows(where: str, frames: np.ndarray, timing: Timing) -> tuple[np.ndarray, int]:
    """The position in `frames` (ascending times) of each row's frame, and the number of spare frames in the span."""
    rows, half = len(timing.times), timing.period / 2
    start, stop = timing.span or (-math.inf, math.inf)
    first, end = np.searchsorted(frames, [start - half, stop - half]).tolist()
    own = frames[first:end]
    if len(own) < rows:
        span = f" from {start:.3f} s to {stop:.3f} s" if stop < math.inf else ""
        raise EpisodeError(
            f"{where} has {len(own)} frames{span} for {rows} rows. The video is truncated or belongs to another "
            "episode. Copy it again, or list the episode under `source.exclude`."
        )
    spare = len(own) - rows if timing.span else 0
    nearest = np.searchsorted((own[1:] + own[:-1]) / 2, timing.times)
    # With spare frames, a drifting clock would skip one unnoticed, so the times must agree more closely.
    is_near = np.abs(own[nearest] - timing.times) < (half / 2 if spare else half)
    is_matched = is_near & (np.diff(nearest, prepend=-1) > 0)
    if is_matched.all():
        return first + nearest, spare
    # If the counts are equal and neither clock has a gap, row k has frame k, whatever their offset or drift.
    if timing.span and not spare and _is_steady(own, timing.period) and _is_steady(timing.times, timing.period):
        return first + np.arange(rows), 0
    # A stamp that repeats the one before says nothing, and the rows around it leave only one frame for its row.
    is_repeat = np.diff(timing.times, prepend=-math.inf) == 0
    is_in_place = is_near & (nearest == np.arange(rows))
    if len(own) == rows and (is_in_place | is_repeat).all() and not is_repeat[1:].all():
        return first + np.arange(rows), 0
    row = int(np.argmin(is_matched))
    raise EpisodeError(
        f"The timestamps of the {rows} rows do not match those of the {len(own)} frames in {where}: row {row}, at "
        f"{timing.times[row]:.3f} s, has no frame of its own. Correct the timestamps, or list the episode under "
        "`source.exclude`."
    )


def _is_steady(times: np.ndarray, period: float) -> bool:
    steps = np.diff(times) / period
    return not len(steps) or bool((np.abs(steps - 1) < 0.5).all() and abs(steps.mean() - 1) <= _MAX_DRIFT)
