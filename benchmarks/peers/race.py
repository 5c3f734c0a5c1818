"""latentmill against Ray Data, Daft and a tuned script, all on the same runtime, and against the hardware's limit.

`video` is the usual job with a trivial model: three cameras of 640 x 480 H.264 in, and 29 kB for each frame out.
`lewm` is LeWM on ONNX Runtime, on a flat HDF5 file of 224 x 224 frames.

Each contender runs in a fresh process, and their outputs must agree. Steady time leaves out imports and loading the
model. latentmill's includes planning, starting its processes, hashing, checking, writing with fsync and publishing,
which the others do not do. Starting and publishing cost the same for any job, so a shorter job has lower ratios.
In `video`, the script has a process and a model on each core. The others feed one model from all cores, as a job with
one GPU must. The limit is the model's FLOPs over the best matrix-multiply rate of PyTorch and ONNX Runtime.

python -m benchmarks.peers.race pusht.h5 MODEL_FOLDER [--plot peers.svg]
python -m benchmarks.peers.race --only video
"""

import argparse
import operator
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np

from benchmarks.common import against
from benchmarks.common.measure import Targets, in_turn, isolated, machine, parser_of, print_table, spread, stopwatch
from benchmarks.common.robot_video import CAMERAS, write_episodes
from benchmarks.peers import lewm_contenders, video_contenders

SCRIPT, RAY, DAFT, OURS, LIMIT = "A tuned script", "Ray Data", "Daft", "latentmill", "The limit"
Rates = dict[str, list[float]]


def race(field: Mapping[str, Callable[[], Any]], frames: int, rounds: int, agree: Callable[[Any, Any], bool]) -> Rates:
    """Print the table, and return each contender's steady frames/s."""
    rates, wholes, expected = defaultdict(list), defaultdict(list), None

    def trial(name: str) -> tuple[Any, float]:
        with stopwatch() as whole:
            result = isolated(field[name])
        return result, whole[0]

    for name in in_turn(list(field), rounds):
        if name == OURS:
            label = f"{frames:,} frames, steady frames/s"
            result, whole = against.compared(label, partial(trial, name), lambda outcome: frames / outcome[0][0])
        else:
            result, whole = trial(name)
        if name == LIMIT:
            rates[name].append(result)
            continue
        seconds, outputs = result
        expected = outputs if expected is None else expected
        assert agree(outputs, expected), f"The outputs of {name} differ from those of the first contender"
        for series, value in ((rates, frames / seconds), (wholes, whole)):
            series[name].append(value)
    rows = []
    for name in field:
        ratio = statistics.median(rates[OURS]) / statistics.median(rates[name])
        whole = "" if name == LIMIT else spread(wholes[name], 0)
        rows.append((name, spread(rates[name]), f"{ratio:.2f}", whole))
    print_table(("Contender", "Steady frames/s", "latentmill over it", "Whole process, s"), *rows)
    print(f"\n{frames:,} frames.", flush=True)
    return dict(rates)


def race_video(scratch: Path, episodes: int, frames: int, rounds: int) -> Rates:
    source = write_episodes(scratch / "robot", episodes, frames)
    ways = video_contenders.script, video_contenders.ray_data, video_contenders.daft_frame, video_contenders.ours
    field = {name: partial(way, source) for name, way in zip((SCRIPT, RAY, DAFT, OURS), ways, strict=True)}
    return race(field, episodes * frames * len(CAMERAS), rounds, operator.eq)


def race_lewm(scratch: Path, source: Path, weights: Path, episodes: int, rounds: int) -> Rates:
    frames = copy_first_episodes(source, copy := scratch / "lewm.h5", episodes)
    setup = lewm_contenders.Setup(copy, scratch / "graph", frames)
    loading = isolated(lewm_contenders.export_both, setup, weights)
    setup = isolated(lewm_contenders.tune, setup)
    field = {
        SCRIPT: partial(lewm_contenders.script, setup),
        RAY: partial(lewm_contenders.ray_data, setup),
        DAFT: partial(lewm_contenders.daft_frame, setup),
        OURS: partial(lewm_contenders.ours, copy, weights),
        LIMIT: lewm_contenders.limit,
    }
    rates = race(field, frames, rounds, are_close)
    print(f"The peers: {setup.workers} workers, batches of {setup.batch}. latentmill's first load: {loading:.0f} s.")
    return rates


def are_close(latents: np.ndarray, expected: np.ndarray) -> bool:
    """Within 3% of the variation between frames. Rounding to float16 takes a part of that."""
    expected = expected.astype(float)
    return np.mean((latents - expected) ** 2) < 0.03**2 * expected.var(0).mean()


def copy_first_episodes(source: Path, target: Path, count: int) -> int:
    """Return their frames."""
    with h5py.File(source) as old, h5py.File(target, "w") as new:
        new["ep_len"], new["ep_offset"] = old["ep_len"][:count], old["ep_offset"][:count]
        new["action"] = old["action"][: (rows := int(new["ep_len"][:].sum()))]
        chunks = (min(rows, old["pixels"].chunks[0]), *old["pixels"].chunks[1:])
        new.create_dataset("pixels", data=old["pixels"][:rows], chunks=chunks, **hdf5plugin.Blosc())
    return rows


def plot(races: Mapping[str, Rates], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 2.1 * len(races)), layout="constrained")
    for axes, (title, rates) in zip(figure.subplots(len(races), squeeze=False).flat, races.items(), strict=True):
        names = list(rates)[::-1]
        colours = [{OURS: "#3b6fd4", LIMIT: "#dde2e9"}.get(name, "#9aa5b4") for name in names]
        bars = axes.barh(names, [statistics.median(rates[name]) for name in names], color=colours)
        axes.bar_label(bars, fmt="{:,.1f}", padding=3)
        axes.set_title(title, loc="left", fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"Frames/s on {machine()}", fontsize="medium")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def parse_arguments() -> argparse.Namespace:
    parser = parser_of(__doc__)
    parser.add_argument("source", type=Path, nargs="?", help="the flat HDF5 file, for lewm")
    parser.add_argument("weights", type=Path, nargs="?", help="the model's folder, for lewm")
    parser.add_argument("--only", nargs="+", choices=["video", "lewm"], default=["video", "lewm"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--lewm-episodes", type=int, default=4)
    parser.add_argument("--video-episodes", type=int, default=12)
    parser.add_argument("--video-frames", type=int, default=300, help="in each episode")
    parser.add_argument("--plot", type=Path)
    against.add_option(parser)
    arguments = parser.parse_args()
    if "lewm" in arguments.only and not arguments.weights:
        parser.error("lewm needs a source and weights. Give both, or use `--only video`.")
    if not all(map(find_spec, ("ray", "daft", "onnxruntime"))):
        parser.error('The peers are not installed. Run `pip install ".[benchmarks]"`.')
    return arguments


def main() -> None:
    arguments, targets, races = parse_arguments(), Targets(), {}
    with tempfile.TemporaryDirectory() as name:
        os.environ |= {"XDG_CACHE_HOME": name, "ORT_DISABLE_TELEMETRY": "1"}
        if "video" in arguments.only:
            rates = race_video(Path(name), arguments.video_episodes, arguments.video_frames, arguments.rounds)
            races["Three cameras of 640 x 480 H.264, with a trivial model"] = rates
            ours, peer = statistics.median(rates[OURS]), max(statistics.median(rates[peer]) for peer in (RAY, DAFT))
            targets.at_least("The usual job, over the better of Ray Data and Daft", ours / peer, 1.3)
            targets.at_least("The usual job, over the script", ours / statistics.median(rates[SCRIPT]), 0.8)
        if "lewm" in arguments.only:
            inputs = arguments.source, arguments.weights.resolve()
            rates = race_lewm(Path(name), *inputs, arguments.lewm_episodes, arguments.rounds)
            races["LeWM on ONNX Runtime"] = rates
            targets.at_least(
                "LeWM, over the limit", statistics.median(rates[OURS]) / statistics.median(rates[LIMIT]), 0.8
            )
    if arguments.plot:
        plot(races, arguments.plot)
    targets.finish()


if __name__ == "__main__":
    main()
