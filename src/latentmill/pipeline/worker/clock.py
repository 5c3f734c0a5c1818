"""Where a worker's time goes."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Clock:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.add(stage, time.perf_counter() - started)

    def add(self, stage: str, seconds: float) -> None:
        with self._lock:
            self._seconds[stage] += seconds

    def take(self) -> dict[str, float]:
        """The totals since the last call."""
        with self._lock:
            taken, self._seconds = self._seconds, defaultdict(float)
        return {stage: round(seconds, 4) for stage, seconds in taken.items()}
