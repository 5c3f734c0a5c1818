"""A worker's loop: take shards one after another, read the next one early, and report the progress of each."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, Protocol

from latentmill.core.episode import EpisodeRef
from latentmill.fleet.progress import Progress, Tally
from latentmill.fleet.sharding import Shard
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.worker.chunks import Chunk, Reading
from latentmill.pipeline.worker.worker import Observer, Upcoming, Worker

if TYPE_CHECKING:
    from latentmill.pipeline.text_worker import TextWorker


class ShardEncoder(Protocol):
    def encode(self, refs: Sequence[EpisodeRef], /) -> None: ...


EncodeShard = Callable[[ShardEncoder, Shard], None]  # the Prefect flows pass the `encode-shard` task


def encode_plainly(worker: ShardEncoder, shard: Shard) -> None:
    worker.encode(shard)


def worker_for(
    plan: Plan,
    device: str | None,
    batch_size: int | None,
    name: str | None = None,
    observe: Observer = lambda item: None,
    upcoming: Upcoming = lambda: None,
) -> "Worker | TextWorker":
    if not plan.texts:
        return Worker(plan, device, batch_size, name, observe, upcoming)
    from latentmill.pipeline.text_worker import TextWorker

    return TextWorker(plan, device, name, observe)


class Supply(Protocol):
    """Where a worker gets its shards, by number: from the work queue, or from its supervisor."""

    def take(self, is_early: bool) -> tuple[int, Shard] | None:
        """`is_early` means that the last shard is still being encoded."""

    def report(self, index: int, progress: Progress) -> None: ...

    def finish(self, index: int, progress: Progress) -> None: ...

    def check(self) -> None:
        """Raise an error if the worker should stop at once."""


class _Taken(NamedTuple):
    shard: Shard
    ids: set[str]
    tally: Tally


class ShardLoop:
    def __init__(
        self, supply: Supply, plan: Plan, device: str | None, batch_size: int | None, name: str | None = None
    ) -> None:
        self._supply, self._taken = supply, dict[int, _Taken]()
        self._telling = threading.Lock()  # so that a shard's last report comes before its finish
        self.worker = worker_for(plan, device, batch_size, name, self._observe, lambda: self._take(is_early=True))

    def run(self, encode: EncodeShard, report_seconds: float) -> int:
        """Return the number of episodes taken."""
        episodes = 0
        with self._reporting(report_seconds):
            while self._taken or self._take(is_early=False) is not None:
                index, (shard, _, tally) = next(iter(self._taken.items()))
                encode(self.worker, shard)
                with self._telling:
                    del self._taken[index]
                    self._supply.finish(index, tally.progress())
                episodes += len(shard)
        return episodes

    def close(self) -> None:
        self.worker.close()

    def _take(self, is_early: bool) -> Shard | None:
        with self._telling:
            if (taken := self._supply.take(is_early)) is None:
                return None
            index, shard = taken
            self._taken[index] = _Taken(shard, {ref.id for ref in shard}, Tally(len(shard)))
        return shard

    def _observe(self, item: Chunk | Reading | None) -> None:
        self._supply.check()
        reading = item.reading if isinstance(item, Chunk) else item
        next(own for own in self._taken.values() if reading is None or reading.ref.id in own.ids).tally(item)

    @contextmanager
    def _reporting(self, seconds: float) -> Iterator[None]:
        """Report from a thread of its own, and only what is new, so that a hung worker falls silent."""
        is_over = threading.Event()

        def repeat() -> None:
            last: dict[int, Progress] = {}
            while not is_over.wait(seconds):
                with self._telling:
                    now = {index: own.tally.progress() for index, own in self._taken.items()}
                    for index, progress in now.items():
                        if progress != last.get(index, Progress()):
                            self._supply.report(index, progress)
                last = now

        thread = threading.Thread(target=repeat, name="latentmill-progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()
