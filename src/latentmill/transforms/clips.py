"""Cutting one camera's frames into clips as they arrive."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np


class ClipCutter:
    """Gives out one clip after another. Where clips overlap, it keeps the frames that later clips still need."""

    def __init__(self, clips: Sequence[Sequence[int]]) -> None:
        """Each clip lists its frames' numbers in order, and may repeat one. Clips are sorted by their first frame."""
        self._clips = clips
        self._clip = 0
        self._given = 0  # frames of that clip
        self._kept: deque[tuple[Sequence[int], np.ndarray]] = deque()

    def add(self, numbers: Sequence[int], frames: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Take the camera's next frames, and yield the number and the next frames of each clip that can go on."""
        self._kept.append((numbers, frames))
        while self._clip < len(self._clips):
            clip = self._clips[self._clip]
            for own, chunk in self._kept:
                if wanted := clip[self._given : bisect_right(clip, own[-1])]:
                    self._given += len(wanted)
                    yield self._clip, _take(chunk, own, wanted)
            if self._given < len(clip):
                break
            self._clip, self._given = self._clip + 1, 0
        needed = self._clips[self._clip + 1][0] if self._clip + 1 < len(self._clips) else numbers[-1] + 1
        while self._kept and self._kept[0][0][-1] < needed:
            self._kept.popleft()


def _take(chunk: np.ndarray, numbers: Sequence[int], wanted: Sequence[int]) -> np.ndarray:
    """Without copying, if the wanted frames are neighbours."""
    first = bisect_left(numbers, wanted[0])
    neighbours = slice(first, first + len(wanted))
    is_run = numbers[neighbours] == wanted or list(numbers[neighbours]) == list(wanted)
    return chunk[neighbours] if is_run else chunk[np.searchsorted(numbers, wanted)]
