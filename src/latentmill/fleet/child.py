"""What a child does: load each model once, and take shards from the work queue until none is left."""

from collections.abc import Callable
from contextlib import closing

from latentmill.core.errors import JobError
from latentmill.fleet.shards import Shard
from latentmill.fleet.work_queue import Assignment, WorkQueue
from latentmill.pipeline.encoding.worker import Worker


def take_shards(
    assignment: Assignment,
    is_parent_alive: Callable[[], bool],
    encode: Callable[[Worker, Shard], None] = Worker.encode,
    device: str | None = None,
    batch_size: int | None = None,
) -> int:
    """Return the number of episodes taken. A pool's worker names no `device`, and takes the one that it finds."""
    if (queue := WorkQueue.find(assignment)) is None:
        return 0
    episodes = 0
    with closing(Worker(queue.plan, device, batch_size, assignment.child)) as worker:
        if device is None and queue.plan.job.deploy.device == "cuda" and worker.device().type != "cuda":
            raise JobError(
                f"{worker.name} finds no GPU, and the job has `deploy.device: cuda`. Check that worker's driver, "
                "its CUDA_VISIBLE_DEVICES, and that its PyTorch is a CUDA build."
            )
        worker.check_weights()
        if queue.is_retry:
            worker.load_models()
        while is_parent_alive() and (index := queue.claim(assignment.child)) is not None:
            encode(worker, queue.shards[index])
            queue.finish(index)
            episodes += len(queue.shards[index])
    return episodes
