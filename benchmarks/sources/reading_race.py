"""Reading a format, with hashing and the checks on columns, against a bare loop that only decodes its frames.

Each case has eight episodes of 300 frames of 192 x 320. latentmill reads several episodes at once, and a bare loop
reads one, so `--cpu-time` compares processor time instead. Memory is for one episode, and for one ten times as long.
`--against` compares whole runs with a trivial encoder, since they need only public names.
"""

import io
import os
import statistics
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

import av
import numpy as np
from PIL import Image

from benchmarks.common import against
from benchmarks.common.measure import (
    TRIVIAL,
    Targets,
    in_turn,
    isolated,
    parser_of,
    peak_mb,
    plan_for,
    print_table,
    spread,
    timed_run,
    warm_up,
)

SIZE, EPISODES, FRAMES, ROUNDS = (192, 320), 8, 300, 3


def episodes_of(count: int, frames: int, cameras: int) -> list[dict]:
    """A textured scene that pans."""
    scene = np.random.default_rng(0).integers(0, 255, (24, 120, 3), np.uint8)
    scene = np.asarray(Image.fromarray(scene).resize((3 * SIZE[1], SIZE[0]), Image.BICUBIC))
    views = np.moveaxis(np.lib.stride_tricks.sliding_window_view(scene, SIZE[1], 1), (1, 3), (0, 2))
    return [
        {
            "cameras": {f"cam{c}": views[(np.arange(frames) + 50 * e + 7 * c) % len(views)] for c in range(cameras)},
            "actions": np.random.default_rng(e).normal(size=(frames, 2)).astype(np.float32),
        }
        for e in range(count)
    ]


def decoded(data: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(data)))


def frames_of_video(file: object) -> int:
    with av.open(file) as container:
        container.streams.video[0].thread_type = "AUTO"
        return sum(frame.to_ndarray(format="rgb24") is not None for frame in container.decode(video=0))


def bare_video(root: Path) -> Iterator[int]:
    return map(frames_of_video, root.rglob("*.mp4"))


def feed(root: Path) -> Iterator[int]:
    """The worker's decode processes, with no model. Starting them counts, and planning too."""
    from latentmill.pipeline.worker.chunks import Chunk, Feed, Reading
    from latentmill.pipeline.worker.decoders import Decoders

    plan, feeds = plan_for(root, root), {"set": Feed("set", takes_yuv=False, preprocessing=None, held_frames=0)}
    with closing(Decoders(plan, (), lambda reading: feeds, lambda memory: lambda: None)) as decoders:
        waiting = deque(Reading(ref, ["set"]) for ref in plan.episodes)
        for item in filter(None, decoders.read(waiting, refill=lambda: None)):
            assert isinstance(item, Chunk) or not item.error, item.error
            yield len(item.frames) if isinstance(item, Chunk) else 0


def processor_time() -> float:
    """With that of the children that have ended."""
    return sum(os.times()[:4])


def frames_in(root: Path) -> int:
    return sum(feed(root))


def whole_run(root: Path) -> float:
    """Frames/s."""
    warm_up(root)
    with tempfile.TemporaryDirectory() as store:
        job = {"source": {"path": root}, "store": store, "datasets": {"set": TRIVIAL | {"precision": "float32"}}}
        seconds, report = timed_run(job, device="cpu")
    return report.frames / seconds


def race(cases: Mapping[str, tuple[Callable, Callable, int]], most_memory: float = 1.15) -> None:
    """Each case is a writer, a bare loop and a number of cameras. Words on the command line choose among them."""
    from latentmill.pipeline.worker.reader import Reader

    parser = parser_of(__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--cpu-time", action="store_true", help="rates by processor time, for a busy machine")
    against.add_option(parser)
    arguments = parser.parse_args()
    clock = processor_time if arguments.cpu_time else time.perf_counter
    os.environ["SVT_LOG"] = "1"
    targets = Targets()
    print_table(("Format", "Bare frames/s", "latentmill's", "Ratio", f"Peak MB at {FRAMES} and {10 * FRAMES:,} frames"))
    for name, (write, bare, cameras) in cases.items():
        if arguments.words and not any(word in name for word in arguments.words):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            rates, peaks = defaultdict(list), []
            write(root := Path(scratch, "many"), episodes_of(EPISODES, FRAMES, cameras))
            plan = plan_for(root, root)
            with closing(
                Reader(plan)
            ) as warming:  # so that the decode processes inherit the imports, as `bare` has them
                warming.first_frames(plan.episodes[0], "set")
            for reader in in_turn([bare, feed], ROUNDS):
                start = clock()
                assert sum(reader(root)) == EPISODES * FRAMES * cameras
                rates[reader].append(EPISODES * FRAMES * cameras / (clock() - start))
            for _ in range(ROUNDS if against.other_src else 0):
                against.compared(f"{name}, frames/s of a whole run", partial(isolated, whole_run, root))
            for frames in (FRAMES, 10 * FRAMES):
                write(root := Path(scratch, str(frames)), episodes_of(1, frames, cameras))
                peaks.append(peak_mb(frames_in, root))
        ratio = statistics.median(rates[feed]) / statistics.median(rates[bare])
        row = name, spread(rates[bare], 0), spread(rates[feed], 0), f"{ratio:.2f}", f"{peaks[0]:.0f}, {peaks[1]:.0f}"
        print(f"| {' | '.join(row)} |", flush=True)
        targets.at_least(f"{name}: rate", ratio, 0.85)
        targets.at_most(f"{name}: memory", peaks[1] / peaks[0], most_memory)
    targets.finish()
