"""What one more episode costs as a dataset grows, and the memory that a large column takes. The encoder is trivial.

The source is HDF5 files of 1,000 tiny episodes, and the store is a local folder, so this is latentmill's own overhead.
Each run is a fresh process. The datasets are put together from copies of one real run's shard files. `first_run.py`
measures a real first run.

python -m benchmarks.scale.many_episodes [--keep FOLDER] [--episodes 2000 50000 1000000]
"""

import os
import shutil
import statistics
import tempfile
import time
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import against
from benchmarks.common.measure import TRIVIAL, Targets, isolated, parser_of, peak_mb, print_table, stopwatch, timed_run

SIZES = (2_000, 50_000, 1_000_000)
FORCE_SHAPE = (100, 4000, 6)  # of one episode, in float32: 9.6 MB


def prepare(root: Path, episodes: int) -> None:
    from benchmarks.scale import large_dataset

    if not (root / "built").exists():
        shutil.rmtree(root, ignore_errors=True)
        large_dataset.build(root, episodes)
        (root / "built").write_text("\n".join(map(str, root.rglob("*"))))
    if episodes == SIZES[0]:
        from latentmill.checking.verify import verify

        verdict = verify(f"{root}/latents@v2")
        assert (verdict.damaged, verdict.problem) == ({}, None), verdict


def reset(root: Path, add_episode: bool) -> dict[str, Any]:
    """Undo the last run, and return the job."""
    from benchmarks.scale import large_dataset

    for path in set(map(str, root.rglob("*"))) - {*(root / "built").read_text().splitlines(), str(root / "built")}:
        os.unlink(path)
    if add_episode:
        large_dataset.write_source_file(root, 10**6, episodes=1)
    return large_dataset.job_in(root)


def whole_run(job: dict[str, Any]) -> tuple[float, float, Any]:
    """Seconds with Python's imports, seconds without them, and the report."""
    started = time.perf_counter()
    seconds, report = timed_run(job)
    return time.perf_counter() - started, seconds, report


def list_and_rewrite(root: Path) -> float:
    """The least that a publish does: list the source, and read and write the episode table with plain PyArrow."""
    import pyarrow.parquet as pq

    table = max(root.glob("latents/tables/*.episodes.parquet"), key=os.path.getsize)
    with stopwatch() as seconds, tempfile.TemporaryFile(dir=root) as copy:
        for entry in os.scandir(root / "source"):
            entry.stat()
        pq.write_table(pq.ParquetFile(table).read(), copy, compression="zstd")
    return seconds[0]


def one_more_episode(root: Path, episodes: int, rounds: int) -> dict[str, float]:
    isolated(prepare, root, episodes)
    _, idle, report = isolated(whole_run, reset(root, add_episode=False))
    assert not report.published
    results = []
    for _ in range(rounds):
        reset(root, add_episode=True)
        least = isolated(list_and_rewrite, root)
        whole, inner, report = against.compared(
            f"One more on {episodes:,}, seconds",
            lambda: isolated(whole_run, reset(root, add_episode=True)),
            itemgetter(0),
        )
        assert (report.encoded, report.reused) == (1, episodes)
        results.append((whole, inner, peak_mb(whole_run, reset(root, add_episode=True)), least, idle))
    names = ("seconds", "seconds without imports", "peak MB", "listing and rewrite, s", "nothing to do, s")
    return dict(zip(names, map(statistics.median, zip(*results, strict=True)), strict=True))


def large_column_peak(episodes: int) -> float:
    import latentmill

    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(episodes):
            (folder := Path(scratch, f"source/ep_{number}")).mkdir(parents=True)
            np.save(folder / "frames.npy", random.integers(0, 256, (FORCE_SHAPE[0], 16, 16, 3), np.uint8))
            np.save(folder / "force.npy", random.standard_normal(FORCE_SHAPE, np.float32))
        job = {"source": {"path": f"{scratch}/source"}, "store": scratch, "datasets": {"latents": TRIVIAL}}
        peak = peak_mb(timed_run, job)
        assert len(latentmill.open(f"{scratch}/latents")) == episodes
        return peak


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--episodes", type=int, nargs="*", default=SIZES, help="multiples of 1,000")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="build the datasets there, and use them again")
    against.add_option(parser)
    arguments, targets, results = parser.parse_args(), Targets(), {}
    with tempfile.TemporaryDirectory() as scratch:
        for size in arguments.episodes:
            root = Path(arguments.keep or scratch, str(size)).absolute()
            results[size] = one_more_episode(root, size, arguments.rounds)
            print_table((f"One more on {size:,}", "Median"), *((k, f"{v:,.2f}") for k, v in results[size].items()))
    few, many = large_column_peak(3), large_column_peak(30)
    print_table(("Episodes of a large column", 3, 30), ("peak MB", f"{few:,.0f}", f"{many:,.0f}"))

    small, medium, large = map(results.get, SIZES)
    if small and medium:
        for name, most in (("seconds", 1.5), ("peak MB", 1.2)):
            targets.at_most(f"{name}: 50,000 over 2,000", medium[name] / small[name], most)
    if large:
        targets.at_most("peak MB on a million", large["peak MB"], 2000)
        targets.at_most(
            "seconds on a million, over listing and rewrite", large["seconds"] / large["listing and rewrite, s"], 3
        )
    targets.at_most("peak MB: 30 episodes of a large column over 3", many / few, 1.3)
    targets.finish()


if __name__ == "__main__":
    main()
