"""What this process may use of its machine."""

import os
from pathlib import Path

MOST_READING_THREADS = 16  # beyond that they queue for the interpreter


def cores() -> int:
    """As Slurm or taskset leave them, or as OMP_NUM_THREADS shares them among workers."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = os.environ.get("OMP_NUM_THREADS", "")
    return min(allowed, int(share)) if share.isdecimal() and int(share) else allowed


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "latentmill" / name


def spare_threads() -> int:
    return min(cores(), MOST_READING_THREADS)
