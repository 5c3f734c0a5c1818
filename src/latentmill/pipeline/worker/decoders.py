"""The model's side of the decode processes: hand out episodes, take their frames, and replace one that dies."""

import math
import select
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from latentmill.core.errors import EpisodeError, MachineError
from latentmill.core.machine import cores
from latentmill.core.subprocesses import DeathError, Subprocess
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.worker.chunks import Ask, Chunk, Reading
from latentmill.pipeline.worker.decode_process import Closed, Decoded, DecodeProcess, Opened, ReadOrder
from latentmill.pipeline.worker.memory import budget_bytes
from latentmill.pipeline.worker.ring import Ring

Pin = Callable[[np.ndarray], Callable[[], None]]  # page-locks memory for a GPU, and returns what undoes that

LONGEST_ORDER = 16  # episodes
MOST_DECODER_THREADS = 8
MOST_DEATHS_FIRST = 16  # before any episode has been read to its end


@dataclass(eq=False)
class _Process:
    child: Subprocess
    ring: Ring
    readings: deque[Reading] = field(default_factory=deque)  # it is reading the first
    heard_at: float = 0.0
    held_bytes: int = 0  # that a video model holds of that episode
    is_pinned: bool = False


class Decoders:
    """One process for each core. Each is started when there is an episode for it."""

    def __init__(self, plan: Plan, may_reuse: Collection[str], ask: Ask, pin: Pin) -> None:
        self._plan, self._may_reuse, self._ask, self._pin = plan, may_reuse, ask, pin
        self._cores, self._budget = cores(), budget_bytes()
        self._timeout = plan.job.deploy.claim_timeout / 2  # before the whole worker counts as hung
        self._processes: list[_Process] = []
        self._unpinning = ExitStack()
        self._suspects: set[str] = set()  # episodes whose decoder has died once
        self._has_finished_any = False
        self._largest_held = 0

    def read(self, waiting: deque[Reading], refill: Callable[[], None]) -> Iterator[Chunk | Reading | None]:
        """Yield each episode's chunks and then its Reading, and None for any other sign of life.

        `refill` may add to `waiting` when that is empty.
        """
        while True:
            self._hand_out(waiting, refill)
            if not (busy := [process for process in self._processes if process.readings and self._has_room(process)]):
                return
            patience = min(process.heard_at for process in busy) + self._timeout - time.monotonic()
            ready = _readable([process.child.connection.fileno() for process in busy], max(0, patience))
            now = time.monotonic()
            for process in filter(self._has_room, busy):
                try:
                    if process.child.connection.fileno() in ready:
                        item = self._receive(process)
                    elif now - process.heard_at > self._timeout:
                        raise DeathError(f"no progress for {self._timeout:,.0f} s, half of `deploy.claim_timeout`")
                    else:
                        continue
                except DeathError as death:
                    item = self._bury(process, death, waiting)
                yield item

    def close(self) -> None:
        with self._unpinning:
            while self._processes:
                self._processes.pop().child.close()

    def _hand_out(self, waiting: deque[Reading], refill: Callable[[], None]) -> None:
        """Orders shrink towards the end, so that all processes finish together."""
        while True:
            process = min(self._processes, key=lambda process: len(process.readings), default=None)
            may_start = len(self._processes) < self._cores
            if process and len(process.readings) > 1 and not may_start:
                return
            if not waiting:
                refill()
            is_free = may_start or (process and not process.readings)
            # An early order keeps a process from waiting for the next. The last episodes go to whichever is free first.
            if len(waiting) < (1 if is_free else self._cores):
                return
            if process is None or (may_start and process.readings):
                self._processes.append(process := self._start())
            at_work = len(waiting) + sum(bool(each.readings) for each in self._processes)
            threads = min(max(1, self._cores // at_work), MOST_DECODER_THREADS)
            size = min(math.ceil(len(waiting) / (2 * self._cores)), LONGEST_ORDER)
            order = ReadOrder([waiting.popleft() for _ in range(size)], threads)
            process.child.send(order)
            process.heard_at = process.heard_at if process.readings else time.monotonic()
            process.readings += order.readings

    def _start(self) -> _Process:
        ring = Ring()
        return _Process(Subprocess(DecodeProcess.serve, self._plan, self._may_reuse, ring), ring)

    def _has_room(self, process: _Process) -> bool:
        """With a video model, an episode's frames stay in the ring until the open episodes leave it room."""
        if process.held_bytes or not self._largest_held:
            return True
        held = sum(each.held_bytes for each in self._processes)
        return not held or held + self._largest_held <= self._budget

    def _receive(self, process: _Process) -> Chunk | Reading | None:
        reading = process.readings[0]
        item: Chunk | Reading | None = None
        match process.child.receive():
            case Opened(facts, needs_answer):
                vars(reading).update(facts)
                if needs_answer:
                    process.child.send(self._ask(reading))
            case Decoded(datasets, camera, start, frames, yuv, held_bytes):
                if not process.is_pinned:
                    self._unpinning.callback(self._pin(process.ring.memory))
                process.is_pinned, process.held_bytes = True, max(process.held_bytes, held_bytes)
                self._largest_held = max(self._largest_held, held_bytes)
                item = Chunk(reading, datasets, camera, start, process.ring.take(frames), yuv, held_bytes)
            case Closed(facts):
                vars(reading).update(facts)
                item, process.held_bytes, self._has_finished_any = process.readings.popleft(), 0, True
        process.heard_at = time.monotonic()
        return item

    def _bury(self, process: _Process, death: DeathError, waiting: deque[Reading]) -> Reading:
        """The first death may be the machine's doing, so the episode is read once more."""
        self._processes.remove(process)
        process.child.close()
        reading, *others = process.readings
        reading.will_retry = reading.ref.id not in self._suspects
        self._suspects.add(reading.ref.id)
        if len(self._suspects) >= MOST_DEATHS_FIRST and not self._has_finished_any:
            raise MachineError(f"Every decode process dies or hangs ({death}). Check the source's format and library.")
        reading.error = EpisodeError(
            f"It killed or hung its decoder twice ({death}). Check {reading.ref.files[0].uri}, or list the episode "
            "under `source.exclude`."
        )
        waiting.extendleft(reversed([Reading(reading.ref, reading.datasets)] * reading.will_retry + others))
        return reading


def _readable(handles: list[int], seconds: float) -> list[int]:
    """`multiprocessing.connection.wait` does the same, at several times the cost for each chunk."""
    poll = select.poll()
    for handle in handles:
        poll.register(handle, select.POLLIN)
    return [handle for handle, _ in poll.poll(min(seconds, 3600) * 1000)]


def are_worth_starting(readings: Sequence[Reading]) -> bool:
    """Starting them takes about a tenth of a second. Less work than this is done sooner in the model's process."""
    refs = [reading.ref for reading in readings]
    size = sum(file.size for file in {file for ref in refs for file in ref.files})
    return cores() > 1 and (size >= 4 * 2**20 or len(refs) >= 100 or sum(ref.frames or 0 for ref in refs) >= 2000)
