"""Claims that expire: stop a child that reports no progress on its shard, so that another can take it."""

from time import monotonic

from latentmill.fleet.pools import Status, WorkerPools
from latentmill.fleet.shards import label
from latentmill.fleet.work_queue import WorkQueue

# A stopped child gets this long to save its episodes and free its GPU. One that cannot be killed is then left behind.
STOPPING_SECONDS = 90.0


class ClaimTimer:
    """For one round. It reads only the parent's clock, so the machines' clocks need not agree."""

    def __init__(self, queue: WorkQueue, pools: WorkerPools, seconds: float) -> None:
        self._queue, self._pools, self._seconds = queue, pools, seconds
        self._renewed: dict[int, tuple[int, float]] = {}  # for each claim: the number of its last report, and when
        self.expired: dict[str, tuple[Status, float]] = {}  # by child: why, and when

    def check(self, statuses: dict[str, Status]) -> dict[str, Status]:
        """Return the statuses, with `hung` for each child whose claim has expired and which has now stopped."""
        now, queue = monotonic(), self._queue
        for index in queue.unfinished():
            child, number = queue.owners.get(index), queue.reports.get(index, 0)
            if child is None or child not in statuses or child in self.expired or not statuses[child].is_alive:
                continue
            if index not in self._renewed or self._renewed[index][0] != number:
                self._renewed[index] = number, now
            elif now - self._renewed[index][1] > self._seconds:
                reason = f"it made no progress on {label(queue.shards[index])} for {self._seconds:,.0f} s"
                self.expired[child] = Status("hung", f"{reason} (`deploy.claim_timeout`)"), now
        return {child: self._status(child, status, now) for child, status in statuses.items()}

    def _status(self, child: str, status: Status, now: float) -> Status:
        if child not in self.expired:
            return status
        hung, since = self.expired[child]
        if status.is_alive:
            self._pools.stop(child, hung.message)
        return status if status.is_alive and now - since < STOPPING_SECONDS else hung
