"""What a child does: load each model once, and take shards from the work queue until none is left."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Protocol

from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import JobError
from latentmill.fleet.progress import REPORT_SECONDS, Progress, RunProgress, Tally
from latentmill.fleet.shards import Shard, cut
from latentmill.fleet.work_queue import Assignment, WorkQueue
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.worker.chunks import Chunk, Reading
from latentmill.pipeline.worker.worker import Observer, Worker

if TYPE_CHECKING:
    import torch


class ShardEncoder(Protocol):
    name: str

    @property
    def device(self) -> Callable[[], "torch.device"]: ...

    def encode(self, refs: Sequence[EpisodeRef], /) -> None: ...

    def close(self) -> None: ...


EncodeShard = Callable[[ShardEncoder, Shard, Observer], None]


def encode_observed(worker: ShardEncoder, shard: Shard, observe: Observer) -> None:
    if isinstance(worker, Worker):
        worker.encode(shard, observe)
    else:
        worker.encode(shard)


def worker_for(
    plan: Plan, device: str | None = None, batch_size: int | None = None, name: str | None = None
) -> ShardEncoder:
    if not plan.texts:
        return Worker(plan, device, batch_size, name)
    from latentmill.pipeline.text.worker import TextWorker

    return TextWorker(plan, device, name)


def take_shards(
    assignment: Assignment,
    is_parent_alive: Callable[[], bool],
    encode: EncodeShard = encode_observed,
    device: str | None = None,
    batch_size: int | None = None,
) -> int:
    """Return the number of episodes taken. A pool's worker names no `device`, and takes the one that it finds."""
    if (queue := WorkQueue.find(assignment)) is None:
        return 0
    episodes, report_seconds = 0, min(REPORT_SECONDS, queue.plan.job.deploy.claim_timeout / 10)
    with closing(worker_for(queue.plan, device, batch_size, assignment.child)) as worker:
        if device is None and queue.plan.job.deploy.device == "cuda" and worker.device().type != "cuda":
            raise JobError(
                f"{worker.name} finds no GPU, and the job has `deploy.device: cuda`. Check that worker's driver, "
                "its CUDA_VISIBLE_DEVICES, and that its PyTorch is a CUDA build."
            )
        if isinstance(worker, Worker):  # only the child that claims the text shard fetches the text encoder
            worker.check_weights()
            if queue.is_retry:
                worker.load_models()
        while is_parent_alive() and (index := queue.claim(assignment.child)) is not None:
            if (shard := queue.load(index)) is None:
                break
            tally = Tally(len(shard))
            with tally.reported(partial(queue.report, index), report_seconds):
                encode(worker, shard, tally)
            queue.finish(index, tally.progress())
            episodes += len(shard)
    return episodes


def encode_alone(plan: Plan, encode: EncodeShard, observe: Callable[[Progress], None]) -> None:
    """Encode a whole plan in this process, shard by shard, with no work queue."""
    shards, run, by_shard = cut(plan, slots=1), RunProgress(plan.costs()), dict[int, Progress]()
    run.start_round(shards)
    next_report = 0.0

    def count(index: int, tally: Tally, item: Chunk | Reading) -> None:
        nonlocal next_report
        tally(item)
        if time.monotonic() >= next_report:
            next_report = time.monotonic() + REPORT_SECONDS
            observe(run.total(by_shard | {index: tally.progress()}))

    with closing(worker_for(plan)) as worker:
        for index, shard in enumerate(shards):
            encode(worker, shard, partial(count, index, tally := Tally(len(shard))))
            by_shard[index] = tally.progress()
    observe(run.total(by_shard))
