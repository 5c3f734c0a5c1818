"""How a first run's time and memory grow with its episodes. The encoder is trivial, so this is latentmill's overhead.

The source is HDF5 files of 1,000 episodes with two frames of 8 x 8 each, and the store is a local folder. Each size
runs once, in a fresh process whose memory is watched. The published statistics are checked against NumPy's.

python -m benchmarks.scale.first_run [--episodes 20000 200000]
"""

import tempfile
from pathlib import Path

import numpy as np

import latentmill
from benchmarks.common.measure import Targets, parser_of, peak_mb, print_table, stopwatch, timed_run
from benchmarks.scale.large_dataset import PER_FILE, job_in, write_source_file


def first_run(episodes: int) -> tuple[float, float]:
    """Seconds, and peak MB."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        actions = np.concatenate([write_source_file(root, number)["actions"] for number in range(episodes // PER_FILE)])
        with stopwatch() as seconds:
            peak = peak_mb(timed_run, job_in(root), interval=0.2)
        cache = latentmill.open(root / "latents")
        assert len(cache) == episodes
        np.testing.assert_allclose(cache.stats["actions"]["std"], actions.std((0, 1), np.float64), rtol=1e-4)
    return seconds[0], peak


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--episodes", type=int, nargs=2, default=[20_000, 200_000], help="multiples of 1,000")
    few, many = parser.parse_args().episodes
    results, targets = {size: first_run(size) for size in (few, many)}, Targets()
    rows = ((f"{size:,}", f"{seconds:,.1f}", f"{peak:,.0f}") for size, (seconds, peak) in results.items())
    print_table(("Episodes", "Seconds", "Peak MB"), *rows)
    targets.at_most(f"seconds: {many:,} over {few:,}", results[many][0] / results[few][0], 1.1 * many / few)
    targets.at_most(f"peak MB: {many:,} over {few:,}", results[many][1] / results[few][1], 1.5)
    targets.finish()


if __name__ == "__main__":
    main()
