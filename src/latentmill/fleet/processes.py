"""Worker pools on this machine, with no server: one process for each device."""

import os
import signal
import time
from collections import Counter
from collections.abc import Collection, Mapping
from multiprocessing.connection import Connection

from latentmill.core.errors import Error, JobError, describe
from latentmill.core.machine import cores
from latentmill.core.subprocesses import DeathError, Subprocess, interrupt_on_sigterm
from latentmill.fleet.pools import SAVING_SECONDS, Status, import_worker_modules
from latentmill.fleet.work_queue import Assignment


class Processes:
    poll_seconds = 0.2

    def __init__(self, devices: list[str], batch_size: int | None) -> None:
        self.slots: Mapping[str, int] = Counter(devices)
        self._batch_size = batch_size
        self._children: dict[str, Subprocess] = {}
        self._stopped_at: dict[str, float] = {}
        self._environment = os.environ | {"OMP_NUM_THREADS": str(max(1, cores() // len(devices)))}

    def start(self, pool: str, assignment: Assignment) -> None:
        device, visible = _own_gpu(pool)
        environment = self._environment | {"CUDA_VISIBLE_DEVICES": visible}
        self._children[assignment.child] = Subprocess(
            _child, assignment, device, self._batch_size, environment=environment
        )

    def poll(self, children: Collection[str]) -> dict[str, Status]:
        return {child: _status(self._children[child]) for child in children}

    def stop(self, child: str, reason: str) -> None:
        is_overdue = time.monotonic() - self._stopped_at.setdefault(child, time.monotonic()) > SAVING_SECONDS
        self._children[child].signal(signal.SIGKILL if is_overdue else signal.SIGTERM)

    def dismiss(self, child: str) -> None:
        self.stop(child, "there is no more work for it")

    def unserved(self) -> Collection[str]:
        return ()

    def close(self) -> None:
        for process in self._children.values():
            process.close(SAVING_SECONDS)


def _own_gpu(device: str) -> tuple[str, str]:
    """The device as its child names it, and the child's CUDA_VISIBLE_DEVICES.

    A child that saw every GPU would take memory on the first whenever a library called `.cuda()`.
    """
    if device == "cpu":
        return device, ""
    index, listed = device.removeprefix("cuda:"), os.environ.get("CUDA_VISIBLE_DEVICES")
    return "cuda:0", listed.split(",")[int(index)].strip() if listed else index


def _status(process: Subprocess) -> Status:
    try:
        return process.receive() if process.connection.poll() else Status("running")
    except DeathError as death:
        return Status("killed", str(death))


def _child(connection: Connection, assignment: Assignment, device: str, batch_size: int | None) -> None:
    os.dup2(2, 1)  # the parent's stdout is for --json alone
    try:
        interrupt_on_sigterm()  # which saves the finished episodes
        import_worker_modules()
        from latentmill.fleet.child import take_shards

        take_shards(assignment, lambda: True, device=device, batch_size=batch_size)
        status = Status("finished")
    except (Exception, KeyboardInterrupt) as error:
        message = str(error) if isinstance(error, Error) else describe(error)
        status = Status("refused" if isinstance(error, JobError) else "failed", message)
    connection.send(status)
