"""How far a shard or a whole run has come, and counting that in a worker."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from latentmill.core.errors import LeftOutError
from latentmill.core.report import Failure
from latentmill.fleet.shards import Shard
from latentmill.pipeline.worker.chunks import Chunk, Reading

REPORT_SECONDS = 3.0


@dataclass(frozen=True)
class Progress:
    share: float = 0.0  # of the work, from 0 to 1
    episodes: int = 0
    frames: int = 0
    failures: list[tuple[str, Failure]] = field(default_factory=list)  # with their dataset. Only those found in reading


class Tally:
    """Counts what a worker reads of one shard. Reading waits for the model, so this also follows the encoding."""

    def __init__(self, episodes: int) -> None:
        self._total = max(episodes, 1)
        self._episodes = self._frames = 0
        self._begun: dict[Reading, float] = {}  # the share of each unfinished episode that is read
        self._failures: list[tuple[str, Failure]] = []
        self._lock = threading.Lock()

    def __call__(self, item: Chunk | Reading) -> None:
        with self._lock:
            if isinstance(item, Chunk):
                whole = len(item.reading.decoded) * len(item.reading.cameras)
                self._begun[item.reading] = self._begun.get(item.reading, 0) + len(item.frames) / whole
                self._frames += len(item.frames)
            else:
                self._begun.pop(item, None)
                self._episodes += 1
                self._failures += _failures_of(item)

    def progress(self) -> Progress:
        with self._lock:
            share = min(1.0, (self._episodes + sum(self._begun.values())) / self._total)
            return Progress(share, self._episodes, self._frames, list(self._failures))

    @contextmanager
    def reported(self, report: Callable[[Progress], None], seconds: float) -> Iterator[None]:
        """Report from a thread of its own, and only what is new, so that a hung worker falls silent."""
        is_over = threading.Event()

        def repeat() -> None:
            last = Progress()
            while not is_over.wait(seconds):
                if (now := self.progress()) != last:
                    report(last := now)

        thread = threading.Thread(target=repeat, name="latentmill-progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()


class RunProgress:
    """Adds up the progress of a run's shards."""

    def __init__(self, costs: dict[str, int]) -> None:
        self._costs, self._total = costs, sum(costs.values()) or 1
        self._shards: list[tuple[int, int]] = []  # the episodes and the cost of each in this round
        self._frames = self._earlier_frames = 0

    def start_round(self, shards: list[Shard]) -> None:
        """Episodes that are in none of the shards count as finished."""
        self._shards = [(len(shard), sum(self._costs[ref.id] for ref in shard)) for shard in shards]
        self._earlier_frames = self._frames

    def total(self, by_shard: Mapping[int, Progress]) -> Progress:
        each = [(*size, by_shard.get(index, Progress())) for index, size in enumerate(self._shards)]
        self._frames = self._earlier_frames + sum(own.frames for own in by_shard.values())
        return Progress(
            share=1 - sum(cost * (1 - own.share) for _, cost, own in each) / self._total,
            episodes=len(self._costs) - sum(episodes - own.episodes for episodes, _, own in each),
            frames=self._frames,
            failures=[failure for own in by_shard.values() for failure in own.failures],
        )


def _failures_of(reading: Reading) -> Iterator[tuple[str, Failure]]:
    for dataset in reading.datasets:
        if (error := reading.error or reading.misfits.get(dataset)) and not isinstance(error, LeftOutError):
            yield dataset, Failure(episode=reading.ref.id, stage=error.stage, reason=str(error))
