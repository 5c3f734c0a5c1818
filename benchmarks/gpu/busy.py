"""The share of time in which a GPU runs a kernel, from NVML's samples."""

import statistics
import threading
import time
from importlib.util import find_spec
from types import TracebackType

import torch

_SECONDS_BETWEEN_SAMPLES = 0.05


class BusyMeter:
    """Use it in another process than the one that is measured, so that it does not wait for that one's interpreter."""

    def __init__(self, device: str) -> None:
        self._device, self._samples, self._stop = device, list[tuple[float, int]](), threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def __enter__(self) -> "BusyMeter":
        if self._device != "cpu":
            assert find_spec("pynvml"), "Measuring the GPU's load needs NVML. Run `pip install nvidia-ml-py`."
            torch.cuda.utilization(self._device)  # so that an error is raised here, and not on the thread
        self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stop.set()
        self._thread.join()

    def share(self, started: float, ended: float) -> float | None:
        """From 0 to 1, between two values of time.time(). None where there is no GPU."""
        percents = [percent for moment, percent in self._samples if started <= moment <= ended]
        return statistics.mean(percents) / 100 if percents else None

    def _sample(self) -> None:
        while self._device != "cpu" and not self._stop.wait(_SECONDS_BETWEEN_SAMPLES):
            self._samples.append((time.time(), torch.cuda.utilization(self._device)))
