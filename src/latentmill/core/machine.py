"""What this process may use of its machine."""

import os
import sys
from pathlib import Path
from typing import NoReturn

MOST_READING_THREADS = 16  # more would only wait for the GIL


def cores() -> int:
    """The cores that Slurm or taskset allow, or fewer if OMP_NUM_THREADS shares them among workers."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = os.environ.get("OMP_NUM_THREADS", "")
    return min(allowed, int(share)) if share.isdecimal() and int(share) else allowed


def memory_bytes() -> int:
    """The machine's memory, or the container's limit or this Slurm task's share if that is lower."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    share = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) * 2**20
    limit = path.read_text().strip() if (path := Path("/sys/fs/cgroup/memory.max")).exists() else ""
    return min(installed, share or installed, int(limit) if limit.isdecimal() else installed)


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "latentmill" / name


def spare_threads() -> int:
    return min(cores(), MOST_READING_THREADS)


def exit_now(status: int) -> NoReturn:
    """End the process without waiting for its threads. One of them may be in a model that hangs."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
