"""Worker pools whose children are threads, for tests of the dispatch loop."""

import threading
import time

from latentmill.config.job import Request
from latentmill.core.errors import JobError
from latentmill.fleet.child import take_shards
from latentmill.fleet.dispatch import dispatch
from latentmill.fleet.pools import Status
from latentmill.pipeline.planning.jobs import load_job
from latentmill.pipeline.run import Stages, run_job


class Threads:
    """`behaviours` has, for a pool, what its children do in place of encoding a shard; None for no worker."""

    poll_seconds = 0.01

    def __init__(self, **behaviours):
        self.slots, self.behaviours, self.statuses = dict.fromkeys(behaviours, 1), behaviours, {}
        self.threads = []

    def start(self, pool, assignment):
        def work():
            try:
                take_shards(assignment, lambda: True, self.behaviours[pool])
                self.statuses[assignment.child] = Status("finished")
            except Ending as ending:
                self.statuses[assignment.child] = Status(*ending.args)
            except JobError as error:
                self.statuses[assignment.child] = Status("refused", str(error))

        self.statuses[assignment.child] = Status("running" if self.behaviours[pool] else "waiting")
        if self.behaviours[pool]:
            self.threads.append(threading.Thread(target=work, daemon=True))
            self.threads[-1].start()

    def has_ended(self, child):
        return child in self.statuses and not self.statuses[child].is_alive

    def poll(self, children):
        return {child: self.statuses[child] for child in children}

    def stop(self, child, reason):
        """A thread cannot be killed, like a process that hangs in a driver."""
        if self.statuses[child].state == "waiting":
            self.statuses[child] = Status("failed", "stopped")

    def dismiss(self, child):
        self.stop(child, "")

    def unserved(self):
        return [pool for pool, behaviour in self.behaviours.items() if behaviour is None]


class Ending(Exception):
    pass


def healthy(worker, shard):
    worker.encode(shard)


def healthy_after(is_ready):
    """A child that waits for another. Otherwise it might finish every shard before the other has started."""

    def encode(worker, shard):
        deadline = time.monotonic() + 60
        while not is_ready() and time.monotonic() < deadline:
            time.sleep(0.01)
        worker.encode(shard)

    return encode


def run_on(pools, spec, observe=lambda progress: None):
    stages = Stages(lambda plan: dispatch(plan, pools, observe))
    try:
        return run_job(load_job(spec), Request(), stages).datasets["set"]
    finally:
        for thread in pools.threads:
            thread.join()
