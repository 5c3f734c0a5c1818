"""The progress bar: share done, frames per second and time left."""

import time
from typing import TYPE_CHECKING

from tqdm import tqdm

from latentmill.pipeline.worker.chunks import Chunk, Reading

if TYPE_CHECKING:
    from latentmill.pipeline.planning.plan import Plan


class Progress:
    def __init__(self, plan: "Plan", show: bool | None) -> None:
        """With `show` None, the bar appears only on a terminal."""
        self._costs = plan.costs()
        self._episodes = len(plan.episodes)
        self._done = self._done_episodes = self._frames = 0
        self._started: float | None = None
        self._bar = tqdm(
            total=sum(self._costs.values()),
            disable=None if show is None else not show,
            bar_format="{percentage:3.0f}% |{bar}| {desc}, {remaining} left",
            desc=f"0/{self._episodes:,} episodes",
            dynamic_ncols=True,
            smoothing=0.05,
        )

    def __call__(self, item: Chunk | Reading) -> None:
        now = time.perf_counter()
        if isinstance(item, Chunk):
            self._frames += len(item.frames) if self._started else 0  # the first chunk waits for the model to load
            self._started = self._started or now
            share = (item.start + len(item.frames)) / len(item.reading.decoded)
            position = self._done + int(share * self._costs[item.reading.ref.id])
        else:
            self._done_episodes += 1
            self._done = position = self._done + self._costs[item.ref.id]
        rate = f", {self._frames / (now - self._started):,.0f} frames/s" if self._frames and self._started else ""
        self._bar.set_description_str(f"{self._done_episodes:,}/{self._episodes:,} episodes{rate}", refresh=False)
        self._bar.update(max(0, position - self._bar.n))

    def show_finished(self, episodes: int, share: float) -> None:
        """For work that other processes do."""
        self._bar.set_description_str(f"{episodes:,}/{self._episodes:,} episodes", refresh=False)
        self._bar.update(round(share * sum(self._costs.values())) - self._bar.n)

    def close(self) -> None:
        self._bar.close()
