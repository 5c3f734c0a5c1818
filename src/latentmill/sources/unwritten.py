"""Cut the rows at an episode's end that were allocated and never written, or that only pad it to a common length.

No file marks them. They are the rows in which every camera and every column holds nothing but zeros or NaN.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from latentmill.core.alignment import Alignment
from latentmill.core.episode import Episode, Frames
from latentmill.core.errors import EpisodeError

_CUT = "Every frame and column holds only zeros there, so they were never written or are padding."


def without_unwritten_rows(episode: Episode, rows_per_frame: int) -> Episode:
    cameras = {name: camera for name, camera in episode.cameras.items() if isinstance(camera, Frames) and camera.last}
    counts = {camera.count for camera in cameras.values()}
    if len(cameras) < len(episode.cameras) or len(counts) != 1 or (frames := counts.pop()) < 2:  # one may be a reset
        return episode
    fitting = Alignment(rows_per_frame=rows_per_frame).fitting_rows(frames)
    lengths = {name: len(values) for name, values in episode.columns.items() if values.ndim}
    rates = {
        name: 1 if rows == frames else rows_per_frame
        for name, rows in lengths.items()
        if rows in fitting or rows == frames
    }
    numbers = {
        name: episode.columns[name] for name in rates if lengths[name] and episode.columns[name].dtype.kind in "biuf"
    }
    # The cheap tests come first, and nearly every episode ends with one of them.
    if not numbers or any(_written(values[-1:]) for values in numbers.values()):
        return episode
    if any(camera.last and _written(camera.last()) for camera in cameras.values()):
        return episode
    kept = max(
        *map(_written_frames, cameras.values()), *(-(-_written(numbers[name]) // rates[name]) for name in numbers)
    )
    if not kept:
        raise EpisodeError(
            "All its frames and columns hold only zeros, so it was never written. Record the episode again, or list "
            "it under `source.exclude`."
        )
    if kept == frames:
        return episode
    cut = {name: episode.columns[name][: lengths[name] - (frames - kept) * rate] for name, rate in rates.items()}
    return replace(
        episode,
        cameras={name: _first(camera, kept) for name, camera in cameras.items()},
        columns=episode.columns | cut,
        unread={**episode.unread, "last rows": _CUT},
    )


def _written(values: np.ndarray) -> int:
    """The number of rows up to the last one that holds anything."""
    holds = ((values != 0) & (values == values)).any(axis=tuple(range(1, values.ndim)))
    return int(np.flatnonzero(holds).max(initial=-1)) + 1


def _written_frames(camera: Frames) -> int:
    start = written = 0
    for chunk in camera.chunks():
        written = start + own if (own := _written(chunk)) else written
        start += len(chunk)
    return written


def _first(camera: Frames, count: int) -> Frames:
    def chunks() -> Iterator[np.ndarray]:
        left = count
        for chunk in camera.chunks():
            yield chunk[:left]
            if (left := left - len(chunk)) <= 0:
                return

    return Frames(count, chunks)
