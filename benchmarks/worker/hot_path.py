"""The host's side of the usual job, with an encoder that costs nothing: storing patch latents, and feeding video.

latentmill's time is a whole run, with `precision: float32` so that no probe runs.
`store` publishes float16 latents of 256 x 384 for 24 episodes of 500 frames, against only saving them with fsync.
latentmill is bound by the processor there, so its ratio is lower on a faster disk.
`memory` compares the peak for one episode with that for one of ten times the frames.
`h264` reads 12 episodes of three 640 x 480 cameras and 300 frames, against a decoder on each core that converts
nothing. With a stride, latentmill does not decode the frames that no wanted frame depends on.
`av1` does the same for 4 episodes, written as LeRobot does. It has no targets.

python -m benchmarks.worker.hot_path
"""

import os
import shutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np
import torch

from benchmarks.common import against, robot_video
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

PATCHES = (256, 384)  # DINOv2-small's, in float16
FRAME_MB = np.prod(PATCHES) * 2 / 1e6
EXACT = {"precision": "float32"}  # `auto` would probe first, which costs a worker the same for a job of any length
PATCH_ENCODER = {"encoder": "python", "factory": "benchmarks.worker.hot_path:Patches", "input": "uint8"} | EXACT
EPISODES, FRAMES = 24, 500
VIDEO_EPISODES, VIDEO_FRAMES, CAMERAS = {"h264": 12, "av1": 4}, 300, 3


class Patches(torch.nn.Module):
    """Hands out latents that were drawn beforehand."""

    def __init__(self, weights):
        super().__init__()
        self.drawn = torch.randn(128, *PATCHES, dtype=torch.float16)

    def forward(self, frames):
        return self.drawn[: len(frames)]


def write_frames(folder: Path, episodes: int, frames: int) -> Path:
    for index in range(episodes):
        (episode := folder / f"ep_{index}").mkdir(parents=True)
        np.save(episode / "frames.npy", np.random.default_rng(index).integers(0, 256, (frames, 32, 32, 3), np.uint8))
        np.save(episode / "actions.npy", np.random.default_rng(index).normal(size=(frames, 7)))
    return folder


def only_save(source: Path, store: Path) -> float:
    latents = torch.randn(FRAMES, *PATCHES, dtype=torch.float16).numpy()
    episodes = len(list(source.iterdir()))
    store.mkdir()
    with stopwatch() as seconds:
        for index in range(episodes):
            with (store / f"{index}.npy").open("wb") as file:
                np.save(file, latents)
                file.flush()
                os.fsync(file.fileno())
    return episodes * FRAMES * FRAME_MB / seconds[0]


def publish_patches(source: Path, store: Path) -> float:
    warm_up(source)
    job = {"source": {"path": source}, "store": store, "datasets": {"set": PATCH_ENCODER}}
    seconds, report = timed_run(job, device="cpu")
    return report.frames * FRAME_MB / (seconds - report.seconds["loading"])


def publish_trivially(source: Path, store: Path) -> None:
    timed_run({"source": {"path": source}, "store": store, "datasets": {"set": TRIVIAL | EXACT}}, device="cpu")


def with_decoders(publish: Callable[[Path, Path], object], source: Path, store: Path) -> None:
    """A short episode would otherwise get no decode process, and a long one would."""
    from latentmill.pipeline.worker import worker

    with patch.object(worker, "are_worth_starting", lambda readings: True):
        publish(source, store)


def only_decode(source: Path, store: Path) -> float:
    """A decoder on each core, which is FFmpeg's fastest way. Nothing is converted."""

    def decode(path: Path) -> int:
        with av.open(str(path)) as container:
            container.streams.video[0].thread_count = 1
            return sum(1 for _ in container.decode(video=0))

    with stopwatch() as seconds, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        frames = sum(pool.map(decode, sorted(source.rglob("*.mp4"))))
    return frames / seconds[0]


def feed_video(source: Path, store: Path, stride: int = 1, resize: list[int] | None = None) -> float:
    """Source frames a second, over the whole run."""
    warm_up(source)
    job = {"source": {"path": source, "frame_stride": stride}, "store": store}
    seconds, report = timed_run(job | {"datasets": {"set": TRIVIAL | EXACT | {"resize": resize}}}, device="cpu")
    videos = len(list(source.rglob("*.mp4")))
    assert report.frames == videos * len(range(0, VIDEO_FRAMES, stride))
    return videos * VIDEO_FRAMES / seconds


def feed_planes(source: Path, store: Path) -> float:
    """What the host does for a GPU. The conversion that would run there is left out."""
    from latentmill.pipeline.worker import model
    from latentmill.transforms import preprocessing

    with (
        patch.object(model, "YUV_DEVICES", ("cpu",)),
        patch.object(preprocessing, "yuv_to_rgb", lambda planes, yuv: planes[:, :8, :24].unflatten(2, (8, 3))),
    ):
        return feed_video(source, store)


def race(field: dict, source: Path, scratch: Path, rounds: int, unit: str) -> list[float]:
    """Print the table, and return each contender's median ratio to the first, round by round."""

    def trial(function: Callable[..., float], *arguments: object) -> float:
        rate = isolated(function, source, scratch / "store", *arguments)
        shutil.rmtree(scratch / "store", ignore_errors=True)
        os.sync()
        return rate

    rates, bare = defaultdict(list), next(iter(field))
    for name in in_turn(list(field), rounds):
        run = partial(trial, *field[name])
        rates[name].append(run() if name == bare else against.compared(f"{source.name}: {name}, {unit}", run))
    ratios = [statistics.median(np.divide(rates[name], rates[bare])) for name in field]
    rows = zip(field, ratios, strict=True)
    print_table(
        ("Contender", unit, "Ratio"),
        *((name, spread(rates[name], 0), f"{ratio:.2f}") for name, ratio in rows),
    )
    return ratios


def storing(scratch: Path, rounds: int, episodes: int | None, targets: Targets) -> None:
    field = {"Only saving, with fsync": (only_save,), "latentmill": (publish_patches,)}
    _, ratio = race(field, write_frames(scratch / "frames", episodes or EPISODES, FRAMES), scratch, rounds, "MB/s")
    targets.at_least("publishing patch latents, over only saving them", ratio, 0.7)


def memory(scratch: Path, rounds: int, _episodes: int | None, targets: Targets) -> None:
    """Of one episode, over all processes."""

    def peak(publish: Callable[[Path, Path], object], source: Path) -> float:
        return peak_mb(with_decoders, publish, source, tempfile.mkdtemp(dir=scratch))

    rows = []
    cases = {
        "Patch latents": (write_frames, publish_patches, FRAMES),
        "H.264": (partial(robot_video.write_episodes, cameras=1), publish_trivially, 150),
    }
    for name, (write, publish, frames) in cases.items():
        short, long = (
            statistics.median(
                against.compared(f"{source.name}, peak MB", partial(peak, publish, source)) for _ in range(rounds)
            )
            for source in (write(scratch / f"{name}-{length}", 1, length) for length in (frames, 10 * frames))
        )
        rows.append((name, frames, f"{short:,.0f}", f"{long:,.0f}"))
        targets.at_most(f"{name}: peak memory at ten times the length, ratio", long / short, 1.3)
    print_table(("Episode", "Frames", "Peak MB", "At ten times the frames"), *rows)


def video(codec: str, scratch: Path, rounds: int, episodes: int | None, targets: Targets) -> None:
    field = {
        f"Only decoding {codec}": (only_decode,),
        "As YUV planes, for a GPU": (feed_planes,),
        "As RGB": (feed_video,),
        "With `frame_stride: 3`": (feed_video, 3),
        "Resized to 224 on the CPU": (feed_video, 1, [224, 224]),
    }
    source = robot_video.write_episodes(
        scratch / codec, episodes or VIDEO_EPISODES[codec], VIDEO_FRAMES, CAMERAS, codec
    )
    ratios = race(field, source, scratch, rounds, "Source frames/s")
    for name, ratio, target in zip(list(field)[1:], ratios[1:], (0.85, 0.7, 0.85, 0.5), strict=True):
        if codec == "h264":
            targets.at_least(f"{name}, over only decoding", ratio, target)


def main() -> None:
    parts = {"store": storing, "memory": memory, "h264": partial(video, "h264"), "av1": partial(video, "av1")}
    parser = parser_of(__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--episodes", type=int, help="for a shorter race, which has lower ratios")
    against.add_option(parser)
    arguments, targets = parser.parse_args(), Targets()
    with tempfile.TemporaryDirectory() as scratch:
        for name in [arguments.only] if arguments.only else parts:
            parts[name](Path(scratch), arguments.rounds, arguments.episodes, targets)
    targets.finish()


if __name__ == "__main__":
    main()
