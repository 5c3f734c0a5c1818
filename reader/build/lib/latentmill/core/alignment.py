"""Which source rows belong to which frames and latent steps. No other module does this arithmetic."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from latentmill.core.specs import ClipSpec, Direction

Follows = Literal["frames", "rows"]  # what a column has a row for: each source frame, or each action row


def latent_steps(frames: int, time_stride: int, first_step_frames: int = 1) -> int:
    """T_lat = 1 + ceil((T - f) / s). The first step holds f frames: 1 for a VAE, and s for a video backbone."""
    return 1 + -(-(frames - first_step_frames) // time_stride)


def clip_spans(frames: int, clip: ClipSpec | None) -> list[range]:
    """The frames of each clip. The last clip is the first to reach the episode's end, and may be shorter."""
    if clip is None:
        return [range(frames)]
    hop = clip.hop or clip.frames
    starts = range(0, min(frames, max(frames - clip.frames, 0) + hop), hop)
    return [range(start, min(start + clip.frames, frames)) for start in starts]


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

    def encoded_frames(self, source_frames: int) -> int:
        return -(-source_frames // self.frame_stride)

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
        steps = np.arange(latent_steps(frames, time_stride, first_step_frames), dtype=np.int64)
        last_frames = np.minimum(first_step_frames - 1 + steps * time_stride, frames - 1)
        return last_frames * self.frame_stride * self.rows_per_frame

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

    def cut(self, column: Column, span: range) -> Column:
        """The part of a column that belongs to the encoded frames `span`, with its rows numbered from there."""
        if column.follows is None:
            return column
        rate = 1 if column.follows == "frames" else self.rows_per_frame
        start = span.start * self.frame_stride * rate
        stop = ((span.stop - 1) * self.frame_stride + 1) * rate
        first = max(start, column.first_row)
        return Column(column.values[first - column.first_row : stop - column.first_row], first - start, column.follows)


def _holds_nan(row: np.ndarray) -> bool:
    return np.asarray(row).dtype.kind == "f" and bool(np.isnan(row).any())
