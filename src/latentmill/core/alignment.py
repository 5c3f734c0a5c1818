"""Which source rows belong to which frames and latent steps. No other module does this arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from latentmill.core.specs import ClipSpec, Direction

Follows = Literal["frames", "rows"]  # what a column has a row for: each source frame, or each action row


def latent_steps(frames: int, time_stride: int, first_step_frames: int = 1) -> int:
    """T_lat = 1 + ceil((T - f) / s). The first step holds f frames: 1 for a VAE, and s for a video backbone."""
    return 1 + -(-(frames - first_step_frames) // time_stride)


def clip_spans(frames: int, clip: ClipSpec | None, seed: Sequence[int] = (0,)) -> list[range]:
    """The frames of each clip. The last clip is the first to reach the episode's end, and may be shorter.

    With `starts`, they are the first of an order that `seed` decides, so that asking for more keeps those.
    """
    if clip is None:
        return [range(frames)]
    stride = clip.stride or 1
    hop, extent = clip.hop or clip.frames * stride, (clip.frames - 1) * stride + 1
    if clip.starts and frames >= extent:
        # The legacy generator, because NumPy promises never to change its numbers.
        starts = np.random.RandomState(list(seed)).permutation(frames - extent + 1)[: clip.starts]
        return [range(start, start + extent, stride) for start in sorted(starts.tolist())]
    end = frames - extent + 1 if clip.last == "drop" else min(frames, max(frames - extent, 0) + hop)
    return [range(start, min(start + extent, frames), stride) for start in range(0, end, hop)[: clip.count]]


@dataclass(frozen=True)
class Column:
    """Rows of a column. `values[0]` is source row `first_row`."""

    values: np.ndarray
    first_row: int = 0
    follows: Follows | None = None  # None if its rows are no moments of the episode


@dataclass(frozen=True)
class Alignment:
    """Source frame t lies at row t * rows_per_frame. Every `frame_stride`-th source frame is encoded."""

    direction: Direction = "leaving"
    rows_per_frame: int = 1
    frame_stride: int = 1

    def fitting_rows(self, source_frames: int) -> range:
        """The numbers of action rows that fit so many frames."""
        return range((source_frames - 1) * self.rows_per_frame, source_frames * self.rows_per_frame + 1)

    def rate_that_fits(self, rows: int, source_frames: int) -> int | None:
        """The `rows_per_frame` under which so many action rows would fit, if they do not fit under this one."""
        rate = -(-rows // source_frames)
        fits = rate and rows in Alignment(rows_per_frame=rate).fitting_rows(source_frames)
        return rate if fits and rows not in self.fitting_rows(source_frames) else None

    def steps(self, frames: int, time_stride: int, first_step_frames: int = 1) -> np.ndarray:
        """The last source row that each latent step has seen, int64 [T_lat], for `frames` encoded frames."""
        numbers = range(0, frames * self.frame_stride, self.frame_stride)
        return self.steps_of(numbers, time_stride, first_step_frames)

    def steps_of(self, frames: Sequence[int], time_stride: int, first_step_frames: int = 1) -> np.ndarray:
        """The same for the source frames with these numbers, with rows counted from the first of them."""
        last_frames = np.full(latent_steps(len(frames), time_stride, first_step_frames), frames[-1], np.int64)
        whole = frames[first_step_frames - 1 :: time_stride]
        last_frames[: len(whole)] = whole
        return (last_frames - frames[0]) * self.rows_per_frame

    def transition(self, step: int, next_step: int) -> range:
        """The source rows of the actions that lead from one value of `steps` to another."""
        shift = self.direction == "arriving"
        return range(step + shift, next_step + shift)

    def place(self, values: np.ndarray, source_frames: int) -> Column:
        """Number the rows of actions or rewards, without a NaN row that only pads the end that no transition uses."""
        needed = self.fitting_rows(source_frames).start
        if self.direction == "leaving":
            while len(values) > needed and _holds_nan(values[-1]):
                values = values[:-1]
        elif len(values) > needed and _holds_nan(values[0]):
            return Column(values[1:], 1, "rows")
        return self._as_rows(values, source_frames)

    def place_carried(self, values: np.ndarray, source_frames: int) -> Column:
        """Any other column, which is known only by its length."""
        if len(values) == source_frames:
            return Column(values, follows="frames")
        fits = len(values) in self.fitting_rows(source_frames)
        return self._as_rows(values, source_frames) if fits else Column(values)

    def _as_rows(self, values: np.ndarray, source_frames: int) -> Column:
        # When arriving, nothing led to the first frame, so its row is the one that may be absent.
        lacks_first = self.direction == "arriving" and len(values) == self.fitting_rows(source_frames).start
        return Column(values, int(lacks_first), "rows")

    def cut(self, column: Column, frames: Sequence[int]) -> Column:
        """The part of a column that runs from the first of these source frames to the last, numbered from there."""
        if column.follows is None:
            return column
        rate = 1 if column.follows == "frames" else self.rows_per_frame
        start, stop = frames[0] * rate, (frames[-1] + 1) * rate
        first = max(start, column.first_row)
        values = column.values[first - column.first_row : max(stop - column.first_row, 0)]
        return Column(values, first - start, column.follows)


def _holds_nan(row: np.ndarray) -> bool:
    return np.asarray(row).dtype.kind == "f" and bool(np.isnan(row).any())
