"""What the dispatch loop needs from whatever runs its children."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from latentmill.fleet.work_queue import Assignment

# A `refused` child raised a JobError, and a `failed` one another error. A `killed` one ended without raising any.
State = Literal["waiting", "running", "finished", "refused", "failed", "killed"]


@dataclass(frozen=True)
class Status:
    state: State
    message: str = ""

    @property
    def is_alive(self) -> bool:
        return self.state in ("waiting", "running")


class WorkerPools(Protocol):
    slots: Mapping[str, int]  # of each pool
    poll_seconds: float

    def start(self, pool: str, assignment: Assignment) -> None: ...

    def poll(self, children: Collection[str]) -> dict[str, Status]: ...

    def stop(self, child: str) -> None: ...

    def unserved(self) -> Collection[str]:
        """The pools that have no worker to start a child."""
