"""Shared by the benchmarks: each contender runs in a fresh process, in turn, and results are ratios."""

import multiprocessing
import os
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

CORES = len(os.sched_getaffinity(0))
TRIVIAL = {"encoder": "python", "factory": "plain_models:trivial", "input": "uint8"}


def isolated(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The function's result, and its process's peak resident memory in MB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def _with_peak(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    result = function(*arguments)
    # Not getrusage, whose peak a child inherits from its parent.
    return result, int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def in_turn(names: Sequence[str], rounds: int) -> Iterator[str]:
    """Forwards and then backwards, so that a machine that drifts favours nobody."""
    for index in range(rounds):
        yield from names[:: -1 if index % 2 else 1]


@contextmanager
def stopwatch() -> Iterator[list[float]]:
    seconds = [time.perf_counter()]
    yield seconds
    seconds[0] = time.perf_counter() - seconds[0]


def timed_run(job: Mapping[str, Any], **flags: Any) -> tuple[float, Any]:
    """A whole `latentmill.run`, with loading the model, validating and publishing, but without Python's imports."""
    import latentmill
    import latentmill.encoders.runtime.runner
    import latentmill.pipeline.worker.worker

    with stopwatch() as seconds:
        report = latentmill.run(job, progress=False, **flags)
    return seconds[0], next(iter(report.datasets.values()))


def warm_up(source: Path | str) -> None:
    """Encode one episode trivially, since the libraries import much of themselves only when they are first used."""
    with tempfile.TemporaryDirectory() as store:
        timed_run(
            {"source": {"path": source}, "store": store, "datasets": {"set": TRIVIAL}}, limit_episodes=1, device="cpu"
        )


def spread(values: Sequence[float], digits: int = 1) -> str:
    low, middle, high = (f"{value:,.{digits}f}" for value in (min(values), statistics.median(values), max(values)))
    return f"{middle} ({low} to {high})"


def print_table(*rows: Sequence[object]) -> None:
    print()
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{CORES} cores of {model[1] if model else platform.machine()}"


class Targets:
    def __init__(self) -> None:
        self._rows: list[tuple[str, str, str, str]] = []

    def at_least(self, name: str, value: float, target: float) -> None:
        self._rows.append((name, f"{value:,.2f}", f"{target:g} or more", "yes" if value >= target else "NO"))

    def at_most(self, name: str, value: float, target: float) -> None:
        self._rows.append((name, f"{value:,.2f}", f"{target:g} or less", "yes" if value <= target else "NO"))

    def finish(self) -> None:
        print_table(("Target", "Measured", "Wanted", "Met"), *self._rows)
        print(f"\n{machine()}")
        sys.exit(any(row[3] == "NO" for row in self._rows))
