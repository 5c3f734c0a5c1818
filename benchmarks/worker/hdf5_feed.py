"""latentmill without a model to wait for: the whole pipeline against only reading, and how quickly it starts.

The source is a flat HDF5 file, repeated. The other contenders only read it by h5py slices, while latentmill also copies
each frame into a slot, hashes, checks, summarises and writes. Imports are left out. SeaweedFS shares the same cores.

python -m benchmarks.worker.hdf5_feed pusht.h5
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

import services
from benchmarks.common import against
from benchmarks.common.measure import (
    TRIVIAL,
    Targets,
    in_turn,
    isolated,
    parser_of,
    peak_mb,
    print_table,
    spread,
    stopwatch,
    timed_run,
    warm_up,
)

TIMES, ROUNDS = 30, 3


def repeat_file(source: Path, target: Path, times: int) -> None:
    with h5py.File(source) as old, h5py.File(target, "w") as new:
        rows = len(old["pixels"])
        for name in old.keys() - {"ep_len", "ep_offset"}:
            values = old[name][:]
            shape = (times * rows, *values.shape[1:])
            array = new.create_dataset(name, shape, values.dtype, chunks=old[name].chunks, **hdf5plugin.Blosc())
            for index in range(times):
                array[index * rows : (index + 1) * rows] = values
        new["ep_len"] = np.tile(old["ep_len"], times)
        new["ep_offset"] = np.concatenate([old["ep_offset"][:] + index * rows for index in range(times)])


def slices(path: Path, size: int | None) -> float:
    """Of an episode each, or of `size` frames."""
    with stopwatch() as seconds, h5py.File(path) as file:
        pixels = file["pixels"]
        spans = zip(file["ep_offset"][:], file["ep_len"][:], strict=True)
        frames = sum(
            len(pixels[a : a + n]) for a, n in ([(a, size) for a in range(0, len(pixels), size)] if size else spans)
        )
    return frames / seconds[0]


def pipeline(path: str, store: str) -> float:
    warm_up(path)
    seconds, report = timed_run({"source": {"path": path}, "store": store, "datasets": {"set": TRIVIAL}}, device="cpu")
    return report.frames / seconds


def start_up(*arguments: str) -> float:
    with stopwatch() as seconds:
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return seconds[0]


def main() -> None:
    from latentmill.filesystems import storage_of

    parser = parser_of(__doc__)
    parser.add_argument("source", type=Path, help="a flat HDF5 file")
    parser.add_argument("--times", type=int, default=TIMES, help="how often it is repeated, at least 10")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    against.add_option(parser)
    arguments, rates, numbers = parser.parse_args(), defaultdict(list), itertools.count()
    with tempfile.TemporaryDirectory() as scratch:
        services.isolate(folder := Path(scratch))
        repeat_file(arguments.source, large := folder / "large.h5", arguments.times)
        repeat_file(arguments.source, small := folder / "small.h5", arguments.times // 10)
        server = services.SeaweedFS(folder)
        try:
            os.environ["AWS_ENDPOINT_URL"] = server.endpoint
            storage_of("s3://").create("s3://lab/large.h5", large.read_bytes())
            field = {
                "h5py slices of one episode": lambda n: (slices, large, None),
                "h5py slices of 512 frames": lambda n: (slices, large, 512),
                "latentmill": lambda n: (pipeline, large, f"{folder}/{n}"),
                "latentmill, from and to SeaweedFS": lambda n: (pipeline, "s3://lab/large.h5", f"s3://lab/{n}"),
                "latentmill, on a tenth of the episodes": lambda n: (pipeline, small, f"{folder}/{n}"),
            }

            def trial(name: str) -> float:
                return isolated(*field[name](next(numbers)))

            for name in in_turn(list(field), arguments.rounds):
                run = partial(trial, name)
                rates[name].append(against.compared(f"{name}, frames/s", run) if "latentmill" in name else run())
            peaks = {name: peak_mb(*field[name](f"memory-{number}")) for number, name in enumerate(field)}
        finally:
            server.stop()
    print_table(("Contender", "Frames/s", "Peak MB"), *((n, spread(rates[n], 0), f"{peaks[n]:,.0f}") for n in field))
    bare, shown = (
        statistics.median(start_up(*a) for _ in range(9))
        for a in (("-c", "import click"), ("-m", "latentmill", "--help"))
    )
    print_table(("Command", "Seconds"), ("import click", f"{bare:.3f}"), ("latentmill --help", f"{shown:.3f}"))

    by_episode, by_512, local, remote, _ = (statistics.median(rates[name]) for name in field)
    targets, names = Targets(), list(field)
    for name, rate in zip(names, (by_episode, by_512), strict=False):
        targets.at_least(f"the pipeline over {name}", local / rate, 1)
        targets.at_least(f"from SeaweedFS over {name}", remote / rate, 0.5)
    targets.at_most("peak memory at ten times the episodes, ratio", peaks[names[2]] / peaks[names[4]], 1.1)
    targets.at_most("seconds that --help takes beyond importing click", shown - bare, 0.2)
    targets.finish()


if __name__ == "__main__":
    main()
