"""Keeping one device busy: batches run on a few threads, called lanes, while the caller prepares the next."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import torch
from torch import Tensor

from latentmill.core.errors import JobError

Arrays = dict[str, np.ndarray]
Step = Callable[[Tensor], dict[str, Tensor]]

_MOST_CPU_LANES = 16  # beyond that they queue for the interpreter
_CUDA_LANES = 2  # one copies while the other computes


def devices_named(names: str) -> list[str]:
    """The devices in a list such as `cuda:0,cuda:1`. `cuda` is every visible GPU."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    listed = (name.strip() for name in names.split(","))
    return [str(choose_device(each)) for name in listed for each in (gpus if name == "cuda" and gpus else [name])]


def choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    known = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if (full_name := "cuda:0" if name == "cuda" else name) not in known:
        raise JobError(f"There is no device `{name}` here. Choose one of: {', '.join(known)}.")
    return torch.device(full_name)


class Lanes:
    """On a CPU, a small batch on each core beats one large batch on all. On CUDA, each lane is a stream."""

    def __init__(self, device: torch.device, reentrant: bool, in_order: bool = False) -> None:
        self.device = device
        self._all_threads = torch.get_num_threads()
        count = _CUDA_LANES if device.type == "cuda" else min(self._all_threads, _MOST_CPU_LANES) if reentrant else 1
        self.count = count = 1 if in_order else count
        self.threads = max(1, self._all_threads // count)  # of each lane
        self._pool = ThreadPoolExecutor(count, "latentmill-lane", initializer=self._start_lane)
        self._lane = threading.local()
        self._launching = threading.Lock()
        self._in_flight: deque[Future[Arrays]] = deque()
        self._most_in_flight = 2 * count

    def submit(self, step: Step, parts: Sequence[np.ndarray], may_borrow: bool = False) -> Future[Arrays]:
        """Run `step` on the parts, uint8 [n, H, W, 3], as one batch. Waits while the lanes have enough to do."""
        if len(self._in_flight) >= self._most_in_flight:
            wait([self._in_flight.popleft()])
        self._in_flight.append(self.start(step, parts, may_borrow))
        return self._in_flight[-1]

    def start(self, step: Step, parts: Sequence[np.ndarray], may_borrow: bool = False) -> Future[Arrays]:
        """Like `submit`, but never waits, and may be called from any thread."""
        if self.device.type == "cuda":
            return self._pool.submit(self._on_cuda, step, parts)
        return self._pool.submit(self._on_cpu, step, parts, may_borrow)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        torch.set_num_threads(self._all_threads)

    def _start_lane(self) -> None:
        torch.get_num_threads()  # a thread's first call into torch would otherwise undo the next line
        torch.set_num_threads(self.threads)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            self._lane.stream = torch.cuda.Stream(self.device)
            self._lane.stream.wait_stream(torch.cuda.default_stream(self.device))  # for the weights

    def _on_cpu(self, step: Step, parts: Sequence[np.ndarray], may_borrow: bool) -> Arrays:
        frames = parts[0] if may_borrow and len(parts) == 1 and parts[0].flags.writeable else np.concatenate(parts)
        with torch.inference_mode():
            return {name: output.numpy() for name, output in step(torch.from_numpy(frames)).items()}

    def _on_cuda(self, step: Step, parts: Sequence[np.ndarray]) -> Arrays:
        # torch keeps freed pinned buffers, so this allocates only at first.
        dtype = getattr(torch, parts[0].dtype.name)
        staged = torch.empty((sum(map(len, parts)), *parts[0].shape[1:]), dtype=dtype, pin_memory=True)
        np.concatenate(parts, out=staged.numpy())
        with torch.inference_mode(), torch.cuda.stream(self._lane.stream):
            frames = staged.to(self.device, non_blocking=True)
            with self._launching:
                outputs = step(frames)
            pinned = {name: output.to("cpu", non_blocking=True) for name, output in outputs.items()}
            self._lane.stream.synchronize()
        return {name: output.numpy().copy() for name, output in pinned.items()}
