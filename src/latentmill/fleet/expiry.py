"""Stop a child that reports no progress, so that another can take its shards."""

from time import monotonic

from latentmill.fleet.pools import Status, WorkerPools
from latentmill.fleet.sharding import label
from latentmill.fleet.work_queue import WorkQueue

STARTING_SECONDS = 45.0  # for Python's imports, on top of the timeout
# A stopped child gets this long to save its episodes and free its GPU. One that cannot be killed is then left behind.
STOPPING_SECONDS = 90.0


class ClaimTimer:
    """Times the claims of one round. It reads only the parent's clock, so the machines' clocks need not agree."""

    def __init__(self, queue: WorkQueue, pools: WorkerPools, seconds: float) -> None:
        self._queue, self._pools, self._seconds = queue, pools, seconds
        self._renewed: dict[str, tuple[int, float]] = {}  # by child: its signs of life so far, and the last one's time
        self.expired: dict[str, tuple[Status, float]] = {}  # by child: why, and when

    def check(self, statuses: dict[str, Status]) -> dict[str, Status]:
        """Return the statuses, with `hung` for each child that has fallen silent and has now stopped."""
        now, queue, claims = monotonic(), self._queue, self._queue.claims()
        for child in (child for child, status in statuses.items() if status.is_alive and child not in self.expired):
            if not (own := claims.get(child, [])) and statuses[child].state != "running":
                continue
            signs = sum(1 + queue.reports.get(index, 0) + (index in queue.done) for index in own)
            seconds = self._seconds + (0 if own else STARTING_SECONDS)
            if child not in self._renewed or self._renewed[child][0] != signs:
                self._renewed[child] = signs, now
            elif now - self._renewed[child][1] > seconds:
                shard = next((queue.shards[index] for index in own if index not in queue.done), None)
                lack = "claimed no shard" if shard is None else f"made no progress on {label(shard)}"
                self.expired[child] = Status("hung", f"it {lack} for {seconds:,.0f} s (`deploy.claim_timeout`)"), now
        return {child: self._status(child, status, now) for child, status in statuses.items()}

    def is_stuck_starting(self, child: str) -> bool:
        signs, since = self._renewed.get(child, (0, monotonic()))
        return not signs and monotonic() - since > STARTING_SECONDS

    def _status(self, child: str, status: Status, now: float) -> Status:
        if child not in self.expired:
            return status
        hung, since = self.expired[child]
        if status.is_alive:
            self._pools.stop(child, hung.message)
        return status if status.is_alive and now - since < STOPPING_SECONDS else hung
