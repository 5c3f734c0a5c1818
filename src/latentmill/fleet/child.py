"""What a child does: load each model once, and take shards from the work queue until none is left."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Protocol

from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import JobError
from latentmill.fleet.shards import Shard
from latentmill.fleet.work_queue import Assignment, WorkQueue
from latentmill.pipeline.encoding.worker import Worker
from latentmill.pipeline.planning.plan import Plan

if TYPE_CHECKING:
    import torch


class ShardEncoder(Protocol):
    name: str

    @property
    def device(self) -> Callable[[], "torch.device"]: ...

    def encode(self, refs: Sequence[EpisodeRef], /) -> None: ...

    def close(self) -> None: ...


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
    encode: Callable[[ShardEncoder, Shard], None] = lambda worker, shard: worker.encode(shard),
    device: str | None = None,
    batch_size: int | None = None,
) -> int:
    """Return the number of episodes taken. A pool's worker names no `device`, and takes the one that it finds."""
    if (queue := WorkQueue.find(assignment)) is None:
        return 0
    episodes = 0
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
            encode(worker, queue.shards[index])
            queue.finish(index)
            episodes += len(queue.shards[index])
    return episodes
