"""The cores, memory and cache folder that this process may use."""

import math
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NoReturn

MOST_THREADS = 16  # more would only wait for the GIL


def cores() -> int:
    """The cores that affinity and the cgroup's quota allow, or fewer if OMP_NUM_THREADS shares them among workers."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = os.environ.get("OMP_NUM_THREADS", "")
    return min(allowed, int(share) if share.isdecimal() and int(share) else allowed, *_quotas(Path("/")))


@cache
def _quotas(root: Path) -> tuple[int, ...]:
    """The processor quota of this process's cgroup and of each above it, in whole cores. `root` holds proc and sys."""
    listed = path.read_text().splitlines() if (path := root / "proc/self/cgroup").exists() else []
    quotas = []
    for _, controllers, group in (line.split(":", 2) for line in listed):
        files = ("cpu/{}/cpu.cfs_quota_us", "cpu/{}/cpu.cfs_period_us") if controllers else ("./{}/cpu.max",)  # v1, v2
        for folder in (Path(group), *Path(group).parents) if not controllers or "cpu" in controllers.split(",") else ():
            with suppress(OSError, ValueError):  # no such file, or `max`
                text = " ".join((root / "sys/fs/cgroup" / file.format(folder)).read_text() for file in files)
                quota, period = map(int, text.split())
                quotas += [math.ceil(quota / period)] * (quota > 0)
    return tuple(quotas)


def memory_bytes() -> int:
    """The machine's memory, or the container's limit or this Slurm task's share if that is lower."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    share = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) * 2**20
    limit = path.read_text().strip() if (path := Path("/sys/fs/cgroup/memory.max")).exists() else ""
    return min(installed, share or installed, int(limit) if limit.isdecimal() else installed)


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "latentmill" / name


def spare_threads() -> int:
    return min(cores(), MOST_THREADS)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # it may be closed, or None
            stream.flush()


def exit_now(status: int) -> NoReturn:
    """End the process without waiting for its threads. One of them may be in a model that hangs."""
    flush_output()
    os._exit(status)
