"""How far a shard or a whole run has come: counting that in a worker, adding it up, and the progress bar."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tqdm import tqdm

from latentmill.core.errors import LeftOutError
from latentmill.core.report import Failure
from latentmill.fleet.sharding import Shard
from latentmill.pipeline.worker.chunks import Chunk, Reading

REPORT_SECONDS = 3.0
ALMOST = 0.9999  # the share once all frames are read, until the last episode has ended


@dataclass(frozen=True)
class Progress:
    share: float = 0.0  # of the work, from 0 to 1
    episodes: int = 0
    frames: int = 0
    failures: list[tuple[str, Failure]] = field(default_factory=list)  # with their dataset. Only those found in reading
    steps: int = 0  # grows with any work, also on text

    @property
    def percent(self) -> int:
        """Rounded down, so that 100 means finished."""
        return int(100 * self.share)


class Tally:
    """Counts what a worker reads of one shard. Reading waits for the model, so this also follows the encoding."""

    def __init__(self, episodes: int) -> None:
        self._total = max(episodes, 1)
        self._episodes = self._frames = self._steps = 0
        self._begun: dict[Reading, Counter[str]] = {}  # the frames read of each camera of each unfinished episode
        self._failures: list[tuple[str, Failure]] = []
        self._lock = threading.Lock()

    def __call__(self, item: Chunk | Reading | None) -> None:
        with self._lock:
            self._steps += 1
            if isinstance(item, Chunk):
                read = self._begun.setdefault(item.reading, Counter())
                new = max(0, item.start + len(item.frames) - read[item.camera])  # they may come in several sizes
                read[item.camera] += new
                self._frames += new
            elif item is not None:
                self._begun.pop(item, None)
                if not item.will_retry:
                    self._episodes += 1
                    self._failures += _failures_of(item)

    def progress(self) -> Progress:
        with self._lock:
            begun = (read.total() / (len(own.decoded) * len(own.cameras)) for own, read in self._begun.items())
            share = min(1.0, (self._episodes + sum(begun)) / self._total)
            return Progress(share, self._episodes, self._frames, list(self._failures), self._steps)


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
        share = 1 - sum(cost * (1 - own.share) for _, cost, own in each) / self._total
        unfinished = sum(episodes - own.episodes for episodes, _, own in each)
        return Progress(
            share=min(share, ALMOST) if unfinished > 0 else share,
            episodes=len(self._costs) - unfinished,
            frames=self._frames,
            failures=[failure for own in by_shard.values() for failure in own.failures],
        )


def _failures_of(reading: Reading) -> Iterator[tuple[str, Failure]]:
    for dataset in reading.datasets:
        if (error := reading.error or reading.misfits.get(dataset)) and not isinstance(error, LeftOutError):
            yield dataset, Failure(episode=reading.ref.id, stage=error.stage, reason=str(error))


class Bar:
    def __init__(self, episodes: int, show: bool | None) -> None:
        """With `show` None, the bar appears only on a terminal."""
        self._episodes = episodes
        self._started = time.perf_counter()  # the last report with no frames, which comes once the model is loaded
        self._bar = tqdm(
            total=1,
            disable=None if show is None else not show,
            bar_format="{percentage:3.0f}% |{bar}| {desc}, {remaining} left",
            desc=f"0/{episodes:,} episodes",
            dynamic_ncols=True,
            miniters=0,
            smoothing=0.05,
        )

    def show(self, progress: Progress) -> None:
        now, text = time.perf_counter(), f"{progress.episodes:,}/{self._episodes:,} episodes"
        if not progress.frames:
            self._started = now
        else:
            text += f", {progress.frames / (now - self._started):,.0f} frames/s"
        self._bar.set_description_str(text, refresh=False)
        share = min(progress.share, 0.99) if progress.share < 1 else 1  # tqdm would round up to 100%
        self._bar.update(max(0, share - self._bar.n))

    def close(self) -> None:
        self._bar.close()
