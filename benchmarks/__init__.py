"""Run each benchmark from the repository's root, as in `python -m benchmarks.worker.hot_path`.

A benchmark's docstring has its method, and `docs/performance.md` has its figures. It exits 1 if it misses a target.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# For the tests' writers of each format (`support`), and for the servers (`services`).
sys.path += [str(ROOT / "tests"), str(ROOT / "deployments")]
