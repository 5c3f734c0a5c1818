"""Each stage of the worker alone, on 640 x 480 video: processor milliseconds for a frame.

The model's process runs the usual job with the trivial model of `benchmarks.peers.race`. Of its threads, only the
coordinating one cannot be spread over cores. Statistics, checking and writing run on up to four.

python -m benchmarks.worker.stages
"""

import gc
import re
import statistics
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import torch

from benchmarks.common import robot_video
from benchmarks.common.measure import (
    TRIVIAL,
    Targets,
    in_turn,
    isolated,
    parser_of,
    plan_for,
    print_table,
    spread,
    warm_up,
)
from latentmill.core.episode import FrameChunk
from latentmill.core.specs import FrameSpec
from latentmill.filesystems.disk import Disk
from latentmill.pipeline.worker.ring import Ring
from latentmill.pipeline.worker.worker import Worker
from latentmill.sources.filetypes.video import all_frames
from latentmill.transforms.model_input import ModelInput
from latentmill.transforms.pixel_steps import run_on_host
from latentmill.transforms.preprocessing import Preprocessing
from latentmill.validation.frozen_frames import FrozenFrames

EPISODES, FRAMES, CAMERAS = 8, 300, 3
USUAL = TRIVIAL | {"factory": "benchmarks.common.plain_models:thumbnail", "precision": "float32", "dtype": "float16"}
COORDINATING = "Coordinating: messages, batches and progress"
THREADS = {
    "MainThread": COORDINATING,
    "compute": "The trivial model",
    "reduce": "Statistics",
    "writer": "Checking and writing",
}


def decoder_stages(video: Path) -> dict[str, Callable[[], float]]:
    """Each gives the processor seconds that it takes for the video."""
    info, ring = Disk().stat(str(video)), Ring()
    resizing = Preprocessing.of(FrameSpec(), ModelInput((224, 224))).sizing(None)

    def timed(work: Callable[[], object]) -> float:
        started = time.process_time()
        work()
        return time.process_time() - started

    def only_decode() -> None:
        with av.open(video) as container:
            container.streams.video[0].thread_count = 1
            sum(1 for _ in container.decode(video=0))

    def into_slots(allow_yuv: bool) -> float:
        chunks = all_frames(info).select(range(FRAMES), allow_yuv=allow_yuv, into=ring.allocate)
        return timed(lambda: sum(len(ring.take(ring.put(chunk.frames))) for chunk in chunks))

    def after_decoding(work: Callable[[FrameChunk], object]) -> float:
        chunks: Iterator[FrameChunk] = all_frames(info).select(range(FRAMES))
        return sum(timed(lambda: work(chunk)) for chunk in chunks)  # noqa: B023

    return {
        "Only opening and decoding, with PyAV": lambda: timed(only_decode),
        "Opening, demuxing and hashing": lambda: timed(lambda: all_frames(info)),
        "Decoding into slots, as planes": lambda: into_slots(allow_yuv=True),
        "Decoding into slots, as RGB": lambda: into_slots(allow_yuv=False),
        "The frozen-frame check": lambda: after_decoding(FrozenFrames().add),
        "Resizing to 224": lambda: after_decoding(lambda chunk: run_on_host(resizing, chunk.frames)),
    }


def model_process(source: Path) -> dict[str, float]:
    """Processor seconds of each kind of thread in the model's process, on the usual job, after a first shard."""

    def by_thread() -> Counter[str]:
        seconds = Counter[str]()
        for thread in threading.enumerate():
            kind = THREADS.get(re.sub(r"latentmill-|_\d+", "", thread.name), THREADS["writer"])
            seconds[kind] += time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
        seconds["The whole process"] = time.process_time()
        return seconds

    warm_up(source)
    gc.freeze()  # as in the process that a run starts
    with tempfile.TemporaryDirectory() as store, closing(Worker(plan_for(source, store, USUAL), "cpu")) as worker:
        worker.encode(worker.plan.episodes[:2])
        before = by_thread()
        worker.encode(worker.plan.episodes[2:])
        return {kind: seconds - before[kind] for kind, seconds in by_thread().items()}


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--codec", choices=robot_video.CODECS, default="h264")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, decoder, model = parser.parse_args(), defaultdict(list), defaultdict(list)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        source = robot_video.write_episodes(Path(scratch), EPISODES, FRAMES, CAMERAS, arguments.codec)
        cameras = [decoder_stages(video) for video in sorted(source.glob("ep_0000/*.mp4"))]
        for name in in_turn(list(cameras[0]), arguments.rounds):
            decoder[name].append(np.mean([stages[name]() for stages in cameras]) * 1000 / FRAMES)
        for _ in range(arguments.rounds):
            for name, seconds in isolated(model_process, source).items():
                model[name].append(seconds * 1000 / ((EPISODES - 2) * CAMERAS * FRAMES))
    for title, times in (("In a decode process", decoder), ("In the model's process", model)):
        print_table((title, "ms for a frame"), *((name, spread(values, 3)) for name, values in times.items()))
    targets = Targets()
    targets.at_most("Coordinating, microseconds for a frame", 1000 * statistics.median(model[COORDINATING]), 30)
    targets.finish()


if __name__ == "__main__":
    main()
