"""How close `latentmill estimate` comes on real datasets, and how the memory of Wan's VAE grows with an episode.

It encodes published samples of DROID, LeRobot, RLDS and Zarr with a narrow Wan VAE, and compares the bytes and the time
with an estimate from one to three episodes of each.

python -m benchmarks.encoders.estimate FOLDER
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common.measure import Targets, parser_of, peak_mb, print_table, timed_run

# Each dataset's source keys, and how many episodes the estimate may encode. That is fewer than it has.
SAMPLES: dict[str, tuple[dict[str, Any], int]] = {
    "droid_mp4_3cam": ({"rows_per_frame": 3}, 1),
    "lerobot_v21_g1_partial": ({"include": ["29", "30"], "frame_stride": 2}, 1),
    "rlds_bridge_debug": ({}, 3),
    "zarr_pusht_3ep": ({}, 2),
}
SIZE = (64, 96)
SHORT, LONG = 41, 401


def save_wan(folder: Path) -> dict[str, Any]:
    """Wan 2.1's architecture with fewer channels, and random weights."""
    import diffusers
    import torch

    torch.manual_seed(0)
    diffusers.AutoencoderKLWan(base_dim=8, num_res_blocks=1).save_pretrained(folder)
    return {"encoder": "diffusers", "weights": str(folder), "resize": SIZE, "precision": "float32"}


def job_of(source: dict[str, Any], store: Path, wan: dict[str, Any]) -> dict[str, Any]:
    return {"source": source, "store": str(store), "datasets": {"set": wan}}


def compare_estimates(real: Path, scratch: Path, wan: dict[str, Any], targets: Targets) -> None:
    from latentmill.pipeline.estimating.estimate import estimate
    from latentmill.pipeline.planning.jobs import load_job

    timed_run(job_of({"path": write_episode(scratch, 5)}, scratch / "warm", wan), device="cpu")  # for the imports
    rows = []
    for name, (keys, sampled) in SAMPLES.items():
        job = job_of({"path": str(real / name), **keys}, scratch / name, wan)
        timed_run(job, dry_run=True)  # imports the format's libraries
        guess = estimate(load_job(job), "cpu", sampled)["set"]
        seconds, report = timed_run(job, device="cpu")
        size = sum(path.stat().st_size for path in (scratch / name).rglob("*") if path.is_file())
        sizes, times = (f"{guess.bytes:,}", f"{size:,}"), (f"{guess.seconds:.1f}", f"{seconds:.1f}")
        rows.append((name, f"{guess.sampled} of {report.encoded}", *sizes, *times))
        targets.at_most(f"{name}: error in bytes, %", 100 * abs(guess.bytes / size - 1), 10)
        targets.at_most(f"{name}: error in time, factor", max(guess.seconds / seconds, seconds / guess.seconds), 1.5)
    print_table(("Dataset", "Episodes sampled", "Bytes estimated", "Stored", "Seconds estimated", "Taken"), *rows)


def write_episode(scratch: Path, frames: int) -> str:
    (folder := scratch / f"frames_{frames}/episode").mkdir(parents=True)
    np.save(folder / "frames.npy", np.random.default_rng(0).integers(0, 256, (frames, *SIZE, 3), np.uint8))
    return str(folder.parent)


def encode(job: dict[str, Any]) -> None:
    timed_run(job, device="cpu")


def compare_memory(scratch: Path, wan: dict[str, Any], targets: Targets) -> None:
    jobs = {n: job_of({"path": write_episode(scratch, n)}, scratch / f"memory_{n}", wan) for n in (SHORT, LONG)}
    peaks = {frames: peak_mb(encode, job) for frames, job in jobs.items()}
    print_table(("Frames", "Peak memory, MB"), *((frames, f"{peak:,.0f}") for frames, peak in peaks.items()))
    targets.at_most("Wan's memory on an episode ten times as long, factor", peaks[LONG] / peaks[SHORT], 1.3)


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("folder", type=Path, help=f"holds the datasets {', '.join(SAMPLES)}")
    arguments, targets = parser.parse_args(), Targets()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        wan = save_wan(scratch / "wan")
        compare_estimates(arguments.folder.resolve(), scratch, wan, targets)
        compare_memory(scratch, wan, targets)
    targets.finish()


if __name__ == "__main__":
    main()
