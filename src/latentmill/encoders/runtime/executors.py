"""Moving a batch to the device, running a function on it there, and bringing back its outputs and their statistics."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from time import perf_counter
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from latentmill.core.machine import cores
from latentmill.encoders.runtime.outputs import Computed, Results, has_large_output, map_results, with_moments

Compute = Callable[[Tensor], Computed]

_MOST_CPU_THREADS = 16  # more would only wait for the GIL
_SHARE_SECONDS = 0.1  # between two changes of a model's cores


class Executor(Protocol):
    most_in_flight: int  # batches that it takes to keep the device busy

    def submit(self, compute: Compute, chunks: Sequence[np.ndarray]) -> Future[Results[np.ndarray]]:
        """Run `compute` on the uint8 chunks, joined into one tensor. Never waits."""

    def close(self) -> None:
        """Does not wait for running batches, so that a model which hangs cannot keep a run from ending."""


class CpuExecutor:
    """A thread for each core. A small batch on each is faster than a large one on all, as it stays in the cache."""

    def __init__(self, grids: bool, in_parallel: bool, may_overwrite: bool) -> None:
        """`may_overwrite` says that nothing else reads the chunks, so a model may get them without a copy."""
        self.yields_cores = False  # set it if decode processes run beside the model
        self._threads_before, self._all_cores = torch.get_num_threads(), min(torch.get_num_threads(), cores())
        most_threads = min(self._all_cores, _MOST_CPU_THREADS)
        self.threads = most_threads if in_parallel else 1
        self.cores_each = max(1, self._all_cores // self.threads)
        self.most_in_flight = self.threads + most_threads
        self._grids, self._may_overwrite = grids, may_overwrite
        self._share = _CoreShare(self.cores_each)
        self._computers = _pool("compute", self.threads, self.cores_each)
        # Statistics take many small operations. Spread over cores, each would wait for one that a decoder is using.
        self._reducers = _pool("reduce", most_threads, cores_each=1)

    def submit(self, compute: Compute, chunks: Sequence[np.ndarray]) -> Future[Results[np.ndarray]]:
        results = Future[Results[np.ndarray]]()
        self._computers.submit(self._compute, compute, chunks).add_done_callback(partial(self._hand_on, results))
        return results

    def close(self) -> None:
        for pool in (self._computers, self._reducers):
            pool.shutdown(wait=False, cancel_futures=True)
        torch.set_num_threads(self._threads_before)

    def _compute(self, compute: Compute, chunks: Sequence[np.ndarray]) -> Computed:
        needs_no_copy = self._may_overwrite and len(chunks) == 1 and chunks[0].flags.writeable
        with (
            torch.inference_mode(),
            self._share.measuring() if self.yields_cores and self.threads == 1 else nullcontext(),
        ):
            return compute(torch.from_numpy(chunks[0] if needs_no_copy else np.concatenate(chunks)))

    def _hand_on(self, results: Future[Results[np.ndarray]], computed: Future[Computed]) -> None:
        """Only large outputs have statistics to take here, and are worth waking another thread for."""
        if computed.cancelled():
            results.cancel()
        elif computed.exception() or not has_large_output(computed.result()):
            self._reduce(results, computed)
        else:
            with suppress(RuntimeError):  # it has been closed meanwhile
                self._reducers.submit(self._reduce, results, computed)

    def _reduce(self, results: Future[Results[np.ndarray]], computed: Future[Computed]) -> None:
        try:
            with torch.inference_mode():
                results.set_result(map_results(Tensor.numpy, with_moments(computed.result(), self._grids)))
        except BaseException as error:
            results.set_exception(error)


class _CoreShare:
    """Gives a model fewer cores while it waits for frames, and more while they wait for it.

    Between batches, OpenMP's idle threads spin on cores that the decoders need.
    """

    def __init__(self, most: int) -> None:
        self._most = self._cores = most
        self._since, self._busy = perf_counter(), 0.0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        started = perf_counter()
        yield
        now = perf_counter()
        self._busy += now - started
        if now - self._since > _SHARE_SECONDS:
            load = self._busy / (now - self._since)
            wanted = (
                min(self._most, 2 * self._cores) if load > 0.9 else self._cores if load > 0.45 else -(-self._cores // 2)
            )
            if wanted != self._cores:
                torch.set_num_threads(wanted)
            self._cores, self._since, self._busy = wanted, now, 0.0


def _pool(name: str, threads: int, cores_each: int) -> ThreadPoolExecutor:
    def start_thread() -> None:
        torch.get_num_threads()  # a thread's first call into torch would otherwise undo the next line
        torch.set_num_threads(cores_each)

    return ThreadPoolExecutor(threads, f"latentmill-{name}", initializer=start_thread)
