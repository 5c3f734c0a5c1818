"""Shared by the benchmarks: each contender runs in a fresh process, in turn, and results are ratios."""

import argparse
import multiprocessing
import os
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.common import against

CORES = len(os.sched_getaffinity(0))
TRIVIAL = {"encoder": "python", "factory": "benchmarks.common.plain_models:trivial", "input": "uint8"}


def parser_of(docstring: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter)


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_mb(function: Callable[..., Any], *arguments: Any, interval: float = 0.03) -> float:
    """The peak memory of a fresh process and all below it, with shared pages counted once. Watching slows them."""
    peak = 0
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process, result = pool.submit(os.getpid).result(), pool.submit(function, *arguments)
        while not wait([result], interval).done:
            # A fork or an exit in the middle of a count would make pages count twice.
            family = _family(process)
            total = sum(map(_proportional_kb, family))
            peak = max(peak, total) if family == _family(process) else peak
        result.result()
    return peak * 1024 / 1e6


def _family(process: int) -> list[int]:
    with suppress(OSError):
        listed = " ".join(path.read_text() for path in Path(f"/proc/{process}/task").glob("*/children"))
        return [process, *(member for child in listed.split() for member in _family(int(child)))]
    return []


def _proportional_kb(process: int) -> int:
    with suppress(OSError, TypeError):
        return int(re.search(r"Pss:\s+(\d+)", Path(f"/proc/{process}/smaps_rollup").read_text())[1])
    return 0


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
    import latentmill.encoders.runtime.calibration
    import latentmill.fleet.supervisor

    with stopwatch() as seconds:
        report = latentmill.run(job, progress=False, **flags)
    return seconds[0], next(iter(report.datasets.values()))


def plan_for(source: Path | str, store: Path | str, dataset: Mapping[str, Any] = TRIVIAL, **request: Any) -> Any:
    from latentmill.config.job import Request
    from latentmill.pipeline.planning.jobs import load_job
    from latentmill.pipeline.planning.planner import make_plan

    job = load_job({"source": {"path": source}, "store": store, "datasets": {"set": dataset}})
    return make_plan(job, Request(**request), "run")


def warm_up(source: Path | str) -> None:
    """Encode one episode trivially, since the libraries import much of themselves only when they are first used."""
    from latentmill.pipeline.worker import worker

    with tempfile.TemporaryDirectory() as store:
        # Here, so that the processes of a later run inherit the imports.
        plan = plan_for(source, f"{store}/here", limit_episodes=1)
        with patch.object(worker, "are_worth_starting", lambda _: False), closing(worker.Worker(plan, "cpu")) as here:
            here.encode(plan.episodes)
        job = {"source": {"path": source}, "store": store, "datasets": {"set": TRIVIAL}}
        timed_run(job, limit_episodes=1, device="cpu")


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
        if rows := against.rows():
            print_table(("Figure", "This checkout", against.other_src.parent, "This over that"), *rows)
        print_table(("Target", "Measured", "Wanted", "Met"), *self._rows)
        print(f"\n{machine()}")
        sys.exit(any(row[3] == "NO" for row in self._rows))
