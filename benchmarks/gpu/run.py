r"""All that has to be checked on a GPU, on data and random weights that it makes itself. It needs no network.

`checks` compares each family, in float32 and with `precision: auto`, with a plain loop on the CPU. It compares the
GPU's colour conversion with FFmpeg's, for BT.601 and BT.709 in both ranges. It also runs out of memory on purpose.
`dinov2` races 54,180 frames through DINOv2-base to patches, and `wan` 7,224 through Wan 2.1's VAE at 240 x 320.
`wan` also races the encoder alone against diffusers, with and without `torch.compile`, and times each technique.
With no GPU it does the same on the CPU, at a tiny size, without `torch.compile` and with no targets.

The races read three cameras of 640 x 480 H.264. The other contender is an expert's script, with loader workers that
decode and resize, pinned memory, autocast, `torch.compile`, and threads that save and sync the latents. Both compute
and store in float16, and their outputs must agree. Loading, compiling and a first batch are left out of both times.
"Busy" is the mean of NVML's utilization over the timed part: the share of time in which any kernel ran.
The patches take 21 GB, and most disks are slower than the GPU, so outputs go to /dev/shm if it has room.

python -m benchmarks.gpu.run
python -m benchmarks.gpu.run --only wan --rounds 3

On a stock GPU image with no network, it needs about 50 MB of wheels, and no Prefect, zarr or hdf5plugin. The image must
have Python 3.12, torch, transformers, huggingface_hub, safetensors, NumPy, pandas, pyarrow, xarray, h5py, Pillow,
click, filelock, Jinja2, PyYAML, tqdm, xxhash, regex, requests, typing-inspect, zipp, setuptools and nvidia-ml-py. That
passes on a CPU with torch 2.11, transformers 5.17, huggingface_hub 1.33 and NumPy 2.5. In a clone with a network:

pip download --dest wheels --constraint constraints.txt --no-deps --only-binary :all: --python-version 3.12 \
    --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
    annotated-types av datasketches diffusers importlib_metadata lazy-importer ml_dtypes pandera pydantic \
    pydantic_core typeguard typing-inspection

Then copy the clone with wheels/ to the GPU machine, and run there:

python -m pip install --no-index --no-deps --no-build-isolation --target /tmp/site . wheels/*.whl
PYTHONPATH=/tmp/site python -m benchmarks.gpu.run
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "ORT_DISABLE_TELEMETRY": "1"}

import torch

from benchmarks.common.measure import Targets, in_turn, isolated, parser_of, print_table, spread
from benchmarks.common.robot_video import CAMERAS, write_episodes
from benchmarks.gpu import gpu_contenders, wan_race
from benchmarks.gpu.busy import BusyMeter
from benchmarks.gpu.gpu_contenders import Work
from benchmarks.gpu.usual_models import MODELS
from latentmill.encoders.runtime.precision import relative_error

EXPERT, OURS = "An expert's script", "latentmill"
CONTENDERS = {EXPERT: gpu_contenders.expert, OURS: gpu_contenders.ours}
FRAMES = 301  # ten seconds, and a whole number of Wan's steps
# Two runs in float16 round differently. A wrong frame, crop or colour differs by several times this.
AGREEMENT = {"cpu": 0.01, "cuda:0": 0.1}


def race(work: Work, frames: int, rounds: int, targets: Targets) -> bool:
    """Print the table, and return whether the outputs agree."""
    rates, shares, latents = defaultdict(list), defaultdict(list), {}
    for name in in_turn(list(CONTENDERS), rounds):
        with BusyMeter(work.device) as meter:
            # A fresh process gives each contender the whole GPU. On a CPU its imports would take most of the time.
            result = CONTENDERS[name](work) if work.device == "cpu" else isolated(CONTENDERS[name], work)
        rates[name].append(len(work.videos) * frames / (result.ended - result.started))
        shares[name] += [share] if (share := meter.share(result.started, result.ended)) is not None else []
        latents[name] = result.latents
    busy = {name: f"{statistics.median(values):.0%}" if values else "" for name, values in shares.items()}
    print_table(
        (work.model.title, "Frames/s", "GPU busy"), *((name, spread(rates[name]), busy[name]) for name in rates)
    )
    error = relative_error({"": latents[OURS]}, {"": latents[EXPERT]})
    print(f"\n{len(work.videos) * frames:,} frames. The outputs differ by {error:.2%} of the variation between frames.")
    if work.device != "cpu":
        ratio = statistics.median(rates[OURS]) / statistics.median(rates[EXPERT])
        targets.at_least(f"{work.model.title}: over the expert's script", ratio, 1.5)
        targets.at_least(f"{work.model.title}: GPU busy", statistics.median(shares[OURS]), 0.9)
    return error <= AGREEMENT[work.device]


def race_all(names: list[str], device: str, store: Path, rounds: int, targets: Targets) -> bool:
    is_tiny, agreements = device == "cpu", []
    frames, episodes = 5 if is_tiny else FRAMES, {name: 1 if is_tiny else MODELS[name].episodes for name in names}
    print(f"\nEpisodes have {len(CAMERAS)} cameras of {frames} frames. Outputs go to {store}.")
    with tempfile.TemporaryDirectory() as scratch:
        source = write_episodes(Path(scratch, "source"), max(episodes.values()), frames)
        for name in names:
            torch.manual_seed(0)
            MODELS[name].write(weights := Path(scratch, name), is_tiny)
            work = Work(MODELS[name], weights, source, episodes[name], device, store)
            agreements.append(race(work, frames, rounds, targets))
            if name == "wan":
                agreements.append(wan_race.race(weights, device, AGREEMENT[device], targets))
    return all(agreements)


def fastest_folder() -> Path:
    """Memory, if it has room. A GPU makes gigabytes of patches a second, which is more than most disks take."""
    memory = Path("/dev/shm")
    return memory if memory.is_dir() and shutil.disk_usage(memory).free > 32e9 else Path(tempfile.gettempdir())


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--only", nargs="+", choices=["checks", *MODELS], default=["checks", *MODELS])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument(
        "--store", type=Path, default=fastest_folder(), help="a folder with 25 GB free, for the outputs"
    )
    arguments, targets, verdicts = parser.parse_args(), Targets(), []
    started, device = time.perf_counter(), "cuda:0" if torch.cuda.is_available() else "cpu"
    sys.stdout.reconfigure(line_buffering=True)
    print(f"On {'the CPU' if device == 'cpu' else torch.cuda.get_device_name()}, with PyTorch {torch.__version__}.")
    if "checks" in arguments.only:
        from benchmarks.gpu.checks import (
            check_all,  # not at the top, since each contender's process imports this module again
        )

        verdicts.append(check_all(device))
        torch.cuda.empty_cache()
    if names := [name for name in MODELS if name in arguments.only]:
        verdicts.append(race_all(names, device, arguments.store, arguments.rounds, targets))
    print(f"\n{'Every check passed' if all(verdicts) else 'A CHECK FAILED'}, in {time.perf_counter() - started:.0f} s.")
    if not all(verdicts):
        sys.exit(1)
    if names and device != "cpu":
        targets.at_most("Minutes for one round", (time.perf_counter() - started) / 60 / arguments.rounds, 10)
        targets.finish()


if __name__ == "__main__":
    main()
