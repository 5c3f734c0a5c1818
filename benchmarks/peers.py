"""LeWM on a flat HDF5 file: latentmill against the usual script, that script tuned, Ray Data, and the hardware's limit.

python benchmarks/peers.py pusht.h5 MODEL_FOLDER --plot docs/images/peers.svg
"""

import argparse
import os
import statistics
import tempfile
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

import contenders
from measure import Targets, in_turn, isolated, machine, print_table, spread, stopwatch

USUAL, TUNED, RAY, OURS, LIMIT = "The usual script", "That script, tuned", "Ray Data", "latentmill", "The limit"


def race(source: Path, weights: Path, device: str, rounds: int, tuning_frames: int) -> dict[str, list[float]]:
    """Print the table, and return each contender's steady frames/s."""
    (batch, workers), _ = isolated(contenders.tune, source, weights, device, tuning_frames)
    field = {USUAL: (contenders.usual,), TUNED: (contenders.tuned, batch, workers), OURS: (contenders.ours,)}
    field |= {RAY: (contenders.ray_data, batch)} if find_spec("ray") else {}
    rates, wholes, peaks, expected = defaultdict(list), defaultdict(list), defaultdict(list), None
    for name in in_turn([*field, LIMIT], rounds):
        if name == LIMIT:
            rates[name].append(isolated(contenders.matmul_rate, device)[0] / contenders.FLOPS)
            continue
        with stopwatch() as whole:
            (seconds, latents), peak = isolated(field[name][0], source, weights, device, *field[name][1:])
        expected = latents.astype(float) if expected is None else expected
        error = np.sqrt(np.mean((latents - expected) ** 2) / expected.var(0).mean())
        assert error < 0.03, f"{name} is off by {error:.1%} of the variation between frames"
        for series, value in ((rates, len(latents) / seconds), (wholes, whole[0]), (peaks, peak)):
            series[name].append(value)
    ours = statistics.median(rates[OURS])
    rows = [
        (name, spread(rates[name]), f"{ours / statistics.median(rates[name]):.2f}")
        + ((spread(wholes[name], 0), "" if name == RAY else f"{max(peaks[name]):,.0f}") if name in field else ("", ""))
        for name in (USUAL, TUNED, RAY, OURS, LIMIT)
        if name in rates
    ]
    print_table(("Contender", "Steady frames/s", "latentmill over it", "Whole process, s", "Peak MB"), *rows)
    print(f"\n{len(expected):,} frames. Tuned: batches of {batch}, {workers} loader workers.", flush=True)
    return rates


def first_episodes(source: Path, target: Path, count: int) -> Path:
    with h5py.File(source) as old, h5py.File(target, "w") as new:
        new["ep_len"], new["ep_offset"] = old["ep_len"][:count], old["ep_offset"][:count]
        new["action"] = old["action"][: (rows := new["ep_len"][:].sum())]
        new.create_dataset("pixels", data=old["pixels"][:rows], chunks=old["pixels"].chunks, **hdf5plugin.Blosc())
    return target


def plot(rates: dict[str, list[float]], title: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    names = [name for name in (LIMIT, OURS, RAY, TUNED, USUAL) if name in rates]
    axes = Figure(figsize=(6.4, 2.2), layout="constrained").subplots()
    colours = [{OURS: "#3b6fd4", LIMIT: "#dde2e9"}.get(name, "#9aa5b4") for name in names]
    axes.bar_label(
        axes.barh(names, [statistics.median(rates[name]) for name in names], color=colours), fmt="{:,.1f}", padding=3
    )
    axes.set_xlabel(f"Frames/s: {title}")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        axes.figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("weights", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--episodes", type=int, default=8)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        inputs = (
            first_episodes(arguments.source, Path(scratch, "a.h5"), arguments.episodes),
            arguments.weights.resolve(),
        )
        print(f"Loading the model for the first time took {isolated(contenders.export_first, *inputs)[0]:.0f} s.")
        rates = race(*inputs, "cpu", arguments.rounds, tuning_frames=64)
    if arguments.plot:
        plot(rates, f"LeWM on {machine()}", arguments.plot)
    targets = Targets()
    for name, wanted in {USUAL: 3, TUNED: 1.3, RAY: 1.3, LIMIT: 0.8}.items():
        if name in rates:
            targets.at_least(
                f"latentmill over: {name}", statistics.median(rates[OURS]) / statistics.median(rates[name]), wanted
            )
    targets.finish()


if __name__ == "__main__":
    main()
