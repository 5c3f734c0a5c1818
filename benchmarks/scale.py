"""How runs and reading grow with the number of episodes, with a trivial encoder and a folder for each episode.

python benchmarks/scale.py
"""

import argparse
import io
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import latentmill
from measure import TRIVIAL, Targets, isolated, print_table, stopwatch, timed_run


def draw(source: Path, indices: range) -> None:
    random = np.random.default_rng(indices.start)
    np.save(actions := io.BytesIO(), random.normal(size=(3, 2)).astype(np.float32))
    for index in indices:
        (folder := source / f"ep_{index}").mkdir(parents=True)
        np.save(folder / "frames.npy", random.integers(0, 256, (4, 16, 16, 3), np.uint8))
        (folder / "actions.npy").write_bytes(actions.getvalue())


def bare_listing(source: Path) -> float:
    """Every file's name, size and times: the least that tells whether anything changed."""
    with stopwatch() as seconds:
        for folder, _, names in os.walk(source):
            for name in names:
                os.stat(f"{folder}/{name}")
    return seconds[0]


def idle_run(job: dict[str, Any]) -> float:
    run = latentmill.run  # the imports are start-up
    with stopwatch() as seconds:
        report = run(job)
    assert not report.datasets["latents"].published
    assert "torch" not in sys.modules
    return seconds[0]


def requests_to_open(uri: str) -> int:
    requests = []

    def count(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "os.scandir") and str(arguments[0]).startswith(uri):
            requests.append(arguments[0])

    sys.addaudithook(count)
    latentmill.open(uri)
    return len(requests)


def shards(dataset: Path) -> dict[str, tuple[int, int]]:
    return {path.name: (path.stat().st_size, path.stat().st_ctime_ns) for path in (dataset / "shards").iterdir()}


def measure(episodes: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        source, dataset = Path(scratch, "source"), Path(scratch, "latents")
        job = {"source": {"path": source}, "store": scratch, "datasets": {"latents": TRIVIAL}}
        draw(source, range(episodes))
        (first, report), first_peak = isolated(timed_run, job)
        assert report.encoded == episodes
        pairs = [(isolated(bare_listing, source)[0], isolated(idle_run, job)[0]) for _ in range(3)]
        before = shards(dataset)
        draw(source, range(episodes, episodes + 1))
        (one_more, report), one_more_peak = isolated(timed_run, job)
        assert (report.encoded, report.reused) == (1, episodes)
        return {
            "first run, s": first,
            "first run, peak MB": first_peak,
            "bare listing, s": statistics.median(pair[0] for pair in pairs),
            "run with nothing to do, s": statistics.median(pair[1] for pair in pairs),
            "run with one new episode, s": one_more,
            "run with one new episode, peak MB": one_more_peak,
            "old shards that it touched": len(before.items() - shards(dataset).items()),
            "shard bytes that it wrote": sum(size for name, (size, _) in shards(dataset).items() if name not in before),
            "requests to open": isolated(requests_to_open, str(dataset))[0],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=10_000, help="then ten times as many")
    episodes = parser.parse_args().episodes
    small, large = measure(episodes), measure(10 * episodes)
    rows = [(name, *(f"{x[name]:,.{2 if name.endswith(', s') else 0}f}" for x in (small, large))) for name in small]
    print_table(("Episodes", f"{episodes:,}", f"{10 * episodes:,}"), *rows)

    targets = Targets()
    for name in small:
        if name.startswith(("first", "run with one")):
            targets.at_most(f"{name}: growth", large[name] / small[name], 11)  # linear, and noise
    for result, number in ((small, episodes), (large, 10 * episodes)):
        ratio = result["run with nothing to do, s"] / result["bare listing, s"]
        targets.at_most(f"nothing to do over a bare listing, {number:,} episodes", ratio, 3)
    targets.at_most("requests to open: growth", large["requests to open"] / small["requests to open"], 1)
    targets.at_most("old shards touched", large["old shards that it touched"], 0)
    targets.finish()


if __name__ == "__main__":
    main()
