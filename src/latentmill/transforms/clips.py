"""Cutting one camera's frames into clips as they arrive."""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np


class ClipCutter:
    """Gives out one clip after another. Where clips overlap, it keeps the frames that later clips still need."""

    def __init__(self, spans: Sequence[range]) -> None:
        self._spans = spans
        self._clip = 0
        self._given = 0  # frames of that clip
        self._kept: deque[tuple[int, np.ndarray]] = deque()  # each chunk with the number of its first frame
        self._received = 0

    def add(self, frames: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Take the camera's next frames, and yield the number and the next frames of each clip that can go on."""
        self._kept.append((self._received, frames))
        self._received += len(frames)
        while self._clip < len(self._spans):
            span = self._spans[self._clip]
            start, stop = span.start + self._given, min(span.stop, self._received)
            for first, chunk in self._kept:
                if len(part := chunk[max(start - first, 0) : max(stop - first, 0)]):
                    self._given += len(part)
                    yield self._clip, part
            if self._given < len(span):
                break
            self._clip, self._given = self._clip + 1, 0
        needed = self._spans[self._clip + 1].start if self._clip + 1 < len(self._spans) else self._received
        while self._kept and self._kept[0][0] + len(self._kept[0][1]) <= needed:
            self._kept.popleft()
