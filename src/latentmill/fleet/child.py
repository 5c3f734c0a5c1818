"""What a child does: load each model once, and take shards from the work queue until none is left."""

import time
from collections.abc import Callable
from contextlib import closing

from latentmill.core.errors import JobError
from latentmill.fleet.progress import REPORT_SECONDS, Progress
from latentmill.fleet.sharding import Shard
from latentmill.fleet.work_queue import Assignment, WorkQueue
from latentmill.fleet.working import EncodeShard, ShardLoop, encode_plainly

ROLL_CALL_SECONDS = 20.0  # how long a child with no GPU waits to hear whether the others have one


def take_shards(
    assignment: Assignment,
    is_parent_alive: Callable[[], bool],
    encode: EncodeShard = encode_plainly,
    device: str | None = None,
    batch_size: int | None = None,
) -> int:
    """Return the number of episodes taken. A pool's worker names no `device`, and takes the one that it finds."""
    if (queue := WorkQueue.find(assignment)) is None:
        return 0
    claims = _Claims(queue, assignment.child, is_parent_alive)
    with closing(ShardLoop(claims, queue.plan, device, batch_size, assignment.child)) as loop:
        if device is None:
            claims.answer_roll_call(loop.worker.name, has_gpu=loop.worker.device().type == "cuda")
        loop.worker.check_weights()
        if queue.is_retry:
            loop.worker.prepare_for_retry()
        return loop.run(encode, min(REPORT_SECONDS, queue.plan.job.deploy.claim_timeout / 10))


class _Claims:
    def __init__(self, queue: WorkQueue, child: str, is_parent_alive: Callable[[], bool]) -> None:
        self._queue, self._child, self._is_parent_alive = queue, child, is_parent_alive
        self._refusal: JobError | None = None  # to raise once the run is known to have a GPU

    def answer_roll_call(self, worker: str, has_gpu: bool) -> None:
        """On its CPU, a worker would hold a shard for days. So by default it takes none if another has a GPU."""
        queue, wanted = self._queue, self._queue.plan.job.deploy.device
        advice = "Check that worker's driver, its CUDA_VISIBLE_DEVICES, and that its PyTorch is a CUDA build"
        if wanted == "cuda" and not has_gpu:
            raise JobError(f"{worker} finds no GPU, and the job has `deploy.device: cuda`. {advice}.")
        if wanted is not None:
            return
        queue.answer_roll_call(self._child, has_gpu)
        if not has_gpu:
            self._refusal = JobError(
                f"{worker} finds no GPU, and other workers of this run have one. {advice}, or set `deploy.device: any`."
            )
            deadline = time.monotonic() + ROLL_CALL_SECONDS
            while not queue.is_roll_call_over() and time.monotonic() < deadline:
                time.sleep(0.25)
            self.check()

    def take(self, is_early: bool) -> tuple[int, Shard] | None:
        # In a retry, a death must point to one shard.
        if (is_early and self._queue.is_retry) or not self._is_parent_alive():
            return None
        self._look_for_gpus()
        self.check()
        index = self._queue.claim(self._child, is_early)
        return None if index is None or (shard := self._queue.load(index)) is None else (index, shard)

    def report(self, index: int, progress: Progress) -> None:
        self._queue.report(index, progress)
        self._look_for_gpus()

    def finish(self, index: int, progress: Progress) -> None:
        self._queue.finish(index, progress)

    def check(self) -> None:
        if self._refusal and self._queue.has_gpus:
            raise self._refusal

    def _look_for_gpus(self) -> None:
        if self._refusal:
            self._queue.look_for_gpus()
