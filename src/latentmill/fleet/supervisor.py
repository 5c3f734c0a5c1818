"""Encode a plan on one device, in a process that is started again if an episode kills or hangs it."""

import ctypes
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Literal, NamedTuple

from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import JobError, MachineError
from latentmill.core.subprocesses import DeathError, Subprocess, interrupt_on_sigterm
from latentmill.encoders.weights.dependencies import own_code
from latentmill.fleet.expiry import STARTING_SECONDS
from latentmill.fleet.pools import ENDINGS, SAVING_SECONDS, Status
from latentmill.fleet.progress import Progress, RunProgress
from latentmill.fleet.retries import RetryTracker
from latentmill.fleet.sharding import Shard, cut, label
from latentmill.fleet.working import EncodeShard, ShardLoop, encode_plainly
from latentmill.pipeline.planning.plan import Plan

REPORT_SECONDS = 0.1
MOST_DEATHS_FIRST = 18  # before any shard is finished: enough to set eight episodes aside
MOST_DEATHS_IN_TEXT = 3
_CUDA_NOT_INITIALIZED = 3
_UNSAFE_TO_FORK = {"jax", "tensorflow"}


def supervise(
    plan: Plan,
    observe: Callable[[Progress], None],
    encode: EncodeShard = encode_plainly,
    device: str | None = None,
    batch_size: int | None = None,
) -> list[str]:
    """Leave a receipt for every episode, and return warnings."""
    shards, retries, run = cut(plan, slots=1), RetryTracker(plan), RunProgress(plan.costs())
    deaths: list[Status] = []
    has_finished_any = False
    while shards:
        run.start_round(shards)
        crashes = [retries.crashes(shard) for shard in shards] if deaths else None
        work = _Work(plan, shards, crashes, device, batch_size)
        with closing(_Watched(work, lambda by_shard: observe(run.total(by_shard)))) as worker:
            try:
                for shard in shards:
                    encode(worker, shard)
                break
            except DeathError as death:
                deaths.append(last := Status("hung" if worker.is_hung else "killed", str(death)))
        has_finished_any |= bool(worker.finished)
        most_deaths = MOST_DEATHS_IN_TEXT if plan.texts else MOST_DEATHS_FIRST
        if (len(deaths) > 1 and not worker.taken) or (len(deaths) == most_deaths and not has_finished_any):
            raise MachineError(
                f"The model's process keeps failing. The finished episodes are saved. It last {ENDINGS[last.state]}: "
                f"{last.message}. Check the model and the machine's memory, and run again."
            )
        unfinished = (index for index in range(len(shards)) if index not in worker.finished)
        shards = retries.next_shards([(shards[index], last if index in worker.taken else None) for index in unfinished])
    run.start_round([])
    observe(run.total({}))
    return list(dict.fromkeys(f"The model's process {ENDINGS[death.state]}: {death.message}" for death in deaths))


class _Work(NamedTuple):
    plan: Plan
    shards: list[Shard]
    crashes: list[int] | None  # how often each shard was open when a process died. None for the first process
    device: str | None
    batch_size: int | None


class _Message(NamedTuple):
    kind: Literal["taken", "progress", "finished"]
    shard: int
    progress: Progress


class _Watched:
    """The supervisor's side of the model's process, which works through the shards by itself."""

    def __init__(self, work: _Work, observe: Callable[[dict[int, Progress]], None]) -> None:
        self.taken: dict[int, Progress] = {}
        self.finished: set[int] = set()
        self.is_hung = False
        self._work, self._observe = work, observe
        self._is_loading = True
        self._process = Subprocess(_encode, work, environment=_environment_for(work.plan))

    def encode(self, refs: Sequence[EpisodeRef]) -> None:
        """Wait until the next shard is finished."""
        index, crashes = len(self.finished), self._work.crashes
        # Each death doubles the timeout, in case the work is only slow.
        timeout = self._work.plan.job.deploy.claim_timeout * 2 ** (crashes[index] if crashes else 0)
        while index not in self.finished:
            if not self._process.connection.poll(seconds := timeout + STARTING_SECONDS * self._is_loading):
                self.is_hung = True
                raise DeathError(
                    f"it made no progress on {label(list(refs))} for {seconds:,.0f} s (`deploy.claim_timeout`)"
                )
            kind, shard, self.taken[shard] = self._process.receive()
            # A retry loads its models before it takes a shard of episodes.
            self._is_loading &= kind == "taken" and not (crashes and refs)
            if kind == "finished":
                self.finished.add(shard)
            self._observe(self.taken)

    def close(self) -> None:
        if len(self.finished) < len(self._work.shards):
            self._process.signal(signal.SIGTERM)  # which saves the finished episodes
        self._process.close(SAVING_SECONDS)


class _Shards:
    """The model's process takes its shards from this, and reports on them to its supervisor."""

    def __init__(self, connection: Connection, work: _Work) -> None:
        self._connection, self._left = connection, deque(enumerate(work.shards))
        self._suspects: Collection[int] = {index for index, count in enumerate(work.crashes or ()) if count}

    def take(self, is_early: bool) -> tuple[int, Shard] | None:
        # A shard that was open at a death runs alone, so that the next death points to it.
        if not self._left or (is_early and any(self._left[0][0] - back in self._suspects for back in (0, 1))):
            return None
        self._connection.send(_Message("taken", self._left[0][0], Progress()))
        return self._left.popleft()

    def report(self, index: int, progress: Progress) -> None:
        self._connection.send(_Message("progress", index, progress))

    def finish(self, index: int, progress: Progress) -> None:
        self._connection.send(_Message("finished", index, progress))

    def check(self) -> None:
        """Nothing to check: the supervisor stops this process with a signal."""


def _encode(connection: Connection, work: _Work) -> None:
    interrupt_on_sigterm()
    with closing(ShardLoop(_Shards(connection, work), work.plan, work.device, work.batch_size)) as loop:
        if work.crashes is not None:
            loop.worker.prepare_for_retry()
        loop.run(encode_plainly, min(REPORT_SECONDS, work.plan.job.deploy.claim_timeout / 10))


def _environment_for(plan: Plan) -> Mapping[str, str] | None:
    """The environment of a new interpreter, or None to fork. CUDA and some libraries' threads break in a fork."""
    names = (name for dataset in plan.datasets.values() for name in own_code(dataset.recipe))
    if not (in_script := [name for name in names if name.startswith("__main__:")]):
        return os.environ if _has_started_cuda() or not _UNSAFE_TO_FORK.isdisjoint(sys.modules) else None
    if _has_started_cuda():
        raise JobError(
            f"The code {in_script[0]} is in the running script, which has already used CUDA, so the model's process "
            "cannot load it. Move it to a file of its own."
        )
    return None


def _has_started_cuda() -> bool:
    """Ask the driver and not PyTorch, because even `torch.cuda.is_available()` starts the driver."""
    with suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)
    return False
