"""What the dispatch loop needs from whatever runs its children, and how a child starts."""

import gc
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Literal, Protocol

from latentmill.fleet.work_queue import Assignment

# A `refused` child raised a JobError, and a `failed` one another error. A `killed` one ended without raising any.
# The parent stopped a `hung` one, because its claim expired.
State = Literal["waiting", "running", "finished", "refused", "failed", "killed", "hung"]
ENDINGS = {"refused": "refused the work", "failed": "failed", "killed": "died", "hung": "was stopped"}
SAVING_SECONDS = 30  # between asking a process to end and killing it


@dataclass(frozen=True)
class Status:
    state: State
    message: str = ""

    @property
    def is_alive(self) -> bool:
        return self.state in ("waiting", "running")

    @property
    def may_blame_episode(self) -> bool:
        return self.state in ("killed", "hung")


class WorkerPools(Protocol):
    slots: Mapping[str, int]  # of each pool
    poll_seconds: float

    def start(self, pool: str, assignment: Assignment) -> None: ...

    def poll(self, children: Collection[str]) -> dict[str, Status]: ...

    def stop(self, child: str, reason: str) -> None:
        """Ask a child to end, and kill it if it does not. This may be called again until it has ended."""

    def dismiss(self, child: str) -> None:
        """End a child that has not started, since the others have done the work."""

    def unserved(self) -> Collection[str]:
        """The pools that have no worker to start a child."""


def import_worker_modules() -> None:
    """Import PyTorch and pandera with the garbage collector off. Scanning their objects would cost a child seconds."""
    gc.disable()
    try:
        for module in ("latentmill.fleet.child", "latentmill.encoders.runtime.runner"):
            import_module(module)
    finally:
        gc.freeze()
        gc.enable()
