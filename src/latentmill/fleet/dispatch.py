"""The parent's loop: keep each pool's slots filled, and hand out again what a dead or hung child left."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing

from latentmill.core.errors import Error, JobError, MachineError
from latentmill.core.messages import some
from latentmill.fleet.expiry import ClaimTimer
from latentmill.fleet.pools import ENDINGS, Status, WorkerPools
from latentmill.fleet.progress import Progress, RunProgress
from latentmill.fleet.retries import RetryTracker
from latentmill.fleet.sharding import cut
from latentmill.fleet.work_queue import Crew, WorkQueue
from latentmill.pipeline.planning.plan import Plan

MOST_ROUNDS = 10  # quarantining an episode takes four
PATIENCE_SECONDS = 120.0  # how long to wait with no worker in any pool: enough for one to be restarted
SPARE_CHILDREN = 2  # a pool is given up once its slots and so many more children have finished no shard


def dispatch(plan: Plan, pools: WorkerPools, observe: Callable[[Progress], None]) -> list[str]:
    """Leave a receipt for every episode, and return warnings. `observe` is shown the progress after each poll."""
    return _Dispatch(plan, pools, observe).run()


class _Dispatch:
    def __init__(self, plan: Plan, pools: WorkerPools, observe: Callable[[Progress], None]) -> None:
        self._plan, self._pools, self._observe = plan, pools, observe
        self._progress = RunProgress(plan.costs())
        self._pool_of: dict[str, str] = {}  # every child so far
        self._alive: dict[str, Status] = {}  # those of this round
        self._ended: dict[str, Status] = {}
        self._wasted: Counter[str] = Counter()  # children of each pool since the last that finished a shard
        self._last_fault = Status("failed", "its children ended without taking a shard")
        self._served_at = time.monotonic()
        self._warnings: dict[str, None] = {}

    def run(self) -> list[str]:
        shards, retries = cut(self._plan, sum(self._pools.slots.values())), RetryTracker(self._plan)
        timeout, has_gpus = self._plan.job.deploy.claim_timeout, False
        for number in range(MOST_ROUNDS):
            self._progress.start_round(shards)
            served = (slots for pool, slots in self._pools.slots.items() if pool not in self._pools.unserved())
            crew = Crew(sum(min(slots, len(shards)) for slots in served), has_gpus)
            with closing(WorkQueue.post(self._plan, shards, number, crew)) as queue:
                self._run_round(queue, timer := ClaimTimer(queue, self._pools, timeout))
            has_gpus = queue.has_gpus
            if timer.expired:  # in case the work is only slow
                timeout *= 2
            unfinished = [(shards[index], self._ended.get(queue.owners[index])) for index in queue.unfinished()]
            if not (unfinished and (shards := retries.next_shards(unfinished))):
                self._progress.start_round([])
                self._observe(self._progress.total({}))
                return list(self._warnings)
        raise self._failure()

    def _run_round(self, queue: WorkQueue, timer: ClaimTimer) -> None:
        """Return once each shard is finished, or its child is dead."""
        is_over = False
        try:
            while not is_over:
                self._fill_slots(queue)
                time.sleep(self._pools.poll_seconds)
                self._poll(queue, timer)
                owners = [queue.owners.get(index) for index in queue.unfinished()]
                is_over = all(owner in self._ended for owner in owners)
        finally:
            for child, status in self._alive.items():
                # The other children find no shard left, and end by themselves.
                if not is_over or timer.is_stuck_starting(child):
                    self._pools.stop(child, "there is no more work for it")
                elif status.state == "waiting":
                    self._pools.dismiss(child)
            self._alive = {}

    def _fill_slots(self, queue: WorkQueue) -> None:
        free_shards = len(queue.shards) - len(queue.owners)
        usable = {pool: n for pool, n in self._pools.slots.items() if self._wasted[pool] < n + SPARE_CHILDREN}
        busy = {queue.owners.get(index) for index in queue.unfinished()}
        for pool, slots in usable.items():
            own = [child for child in self._alive if self._pool_of[child] == pool]
            for _ in range(min(slots - len(own), free_shards - sum(child not in busy for child in own))):
                child = f"{pool} #{sum(other == pool for other in self._pool_of.values()) + 1}"
                self._pools.start(pool, queue.assignment(child))
                self._pool_of[child], self._alive[child] = pool, Status("waiting")
                self._served_at = time.monotonic()  # `start` may have waited for the server
        if not self._alive:
            raise self._failure()

    def _poll(self, queue: WorkQueue, timer: ClaimTimer) -> None:
        statuses = self._pools.poll(self._alive)
        queue.refresh()  # after the poll, so that it shows all that an ended child did
        statuses = timer.check(statuses)
        self._alive = {child: status for child, status in statuses.items() if status.is_alive}
        for child in statuses.keys() - self._alive.keys():
            self._note_end(child, statuses[child], queue)
        self._observe(self._progress.total(queue.progress))
        self._check_served()

    def _note_end(self, child: str, status: Status, queue: WorkQueue) -> None:
        pool, claimed = self._pool_of[child], set(queue.claims().get(child, ()))
        if status.state == "finished" and not claimed <= queue.done:
            status = Status("killed", "it exited in the middle of a shard")
        self._ended[child] = status
        if status.state != "finished":
            self._last_fault = status
            self._warnings[f"A child in `{pool}` {ENDINGS[status.state]}: {status.message}"] = None
        is_episode_at_fault = queue.is_retry and claimed and status.may_blame_episode and not self._plan.texts
        if claimed & queue.done:
            self._wasted[pool] = 0
        elif status.state == "refused":  # the next child would too
            self._wasted[pool] += 1 + SPARE_CHILDREN
        elif not is_episode_at_fault and (claimed or len(queue.owners) < len(queue.shards)):
            self._wasted[pool] += 1

    def _check_served(self) -> None:
        unserved = self._pools.unserved()
        for pool in unserved:
            self._warnings[f"The work pool `{pool}` had no worker, or was paused."] = None
        can_progress = (
            s.state == "running" or self._pool_of[child] not in unserved for child, s in self._alive.items()
        )
        if not self._alive or any(can_progress):
            self._served_at = time.monotonic()
        elif time.monotonic() - self._served_at > PATIENCE_SECONDS:
            raise MachineError(
                f"No worker took this run's children for {PATIENCE_SECONDS:.0f} s. Start one in {some(unserved)}, as "
                f"`latentmill deploy` prints, and run again. {' '.join(self._warnings)}"
            )

    def _failure(self) -> Error:
        fault = self._last_fault
        if fault.state == "refused":
            return JobError(fault.message)
        return MachineError(
            f"The workers keep failing, and the finished shards are saved. The last one {ENDINGS[fault.state]}: "
            f"{fault.message.rstrip('.')}. Fix that, and run again."
        )
