"""The ways to do the usual job with a trivial model: decode three cameras, call the model, and store its outputs.

The model stands in for one on a GPU. So latentmill, Ray Data and Daft each have one copy of it, fed by decoders on
all cores. Each function returns its steady seconds, and a digest of the stored outputs for each video.
"""

import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import xxhash

from benchmarks.common.measure import CORES, stopwatch, timed_run, warm_up
from benchmarks.common.robot_video import BATCH, HEIGHT, WIDTH, decode
from benchmarks.peers.engines import local_daft, local_ray

Result = tuple[float, dict[str, str]]


class Model:
    def __init__(self) -> None:
        import torch

        from benchmarks.common import plain_models

        torch.set_num_threads(1)
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # the model only reads it
        self.module, self.as_tensor = plain_models.thumbnail(None), torch.as_tensor

    def encode(self, frames: np.ndarray) -> np.ndarray:
        return self.module(self.as_tensor(frames)).half().numpy()

    def __call__(self, rows: dict[str, np.ndarray]) -> dict[str, Any]:
        frames = rows.pop("data")
        return rows | {"latents": [row.tobytes() for row in self.encode(frames)]}


def _videos(source: Path) -> list[str]:
    return sorted(map(str, source.glob("*/*.mp4")))


def _name(video: str) -> str:
    return f"{Path(video).parent.name}.{Path(video).stem}"


def _digests(store: str) -> dict[str, str]:
    """Of Parquet files with a row for each frame, in any order."""
    rows = sorted(pq.read_table(store).to_pylist(), key=lambda row: (row["path"], row["frame_index"]))
    videos = groupby(rows, lambda row: _name(row["path"]))
    return {name: xxhash.xxh3_64_hexdigest(b"".join(row["latents"] for row in frames)) for name, frames in videos}


def _encode_and_save(store: str, video: str) -> None:
    model = Model()
    np.save(f"{store}/{_name(video)}.npy", np.concatenate([model.encode(frames) for frames in decode(video)]))


def script(source: Path) -> Result:
    """A process with its own model for each core. It hands no frame over, which a job with one GPU has to."""
    Model()  # imports torch once, before the fork
    with tempfile.TemporaryDirectory() as store, multiprocessing.get_context("fork").Pool(CORES) as pool:
        with stopwatch() as seconds:
            pool.map(partial(_encode_and_save, store), _videos(source), chunksize=1)
        return seconds[0], {path.stem: xxhash.xxh3_64_hexdigest(np.load(path)) for path in Path(store).iterdir()}


def _ray_frames(rows: dict[str, np.ndarray]) -> Iterator[dict[str, Any]]:
    """In place of `read_videos`, which needs decord, and builds a block for each frame."""
    started, [video] = time.time(), rows["item"]
    for index, frames in enumerate(decode(video)):
        facts = {"path": [video] * len(frames), "started": np.full(len(frames), started)}
        yield facts | {"frame_index": index * BATCH + np.arange(len(frames)), "data": frames}


def ray_data(source: Path) -> Result:
    """Decoding tasks, one actor with the model, and `write_parquet`. The clock starts with the first decoder."""

    def run(videos: list[str], store: str) -> None:
        frames = ray.data.from_items(videos, override_num_blocks=len(videos)).map_batches(
            _ray_frames, batch_size=1, compute=ray.data.TaskPoolStrategy(size=CORES)
        )
        encoded = frames.map_batches(Model, batch_size=BATCH, compute=ray.data.ActorPoolStrategy(size=1))
        encoded.write_parquet(store, compression="none", use_dictionary=False, write_statistics=False)

    with local_ray() as ray, tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as store:
        run(_videos(source)[: 2 * CORES], first)  # starts the worker processes
        run(_videos(source), store)
        seconds = time.time() - min(pq.read_table(store, columns=["started"])["started"].to_pylist())
        return seconds, _digests(store)


def daft_frame(source: Path) -> Result:
    """A source that decodes on threads, a class with the model in the same process, and `write_parquet`."""
    daft = local_daft()
    from benchmarks.peers.daft_video import Videos

    @daft.cls(use_process=False)
    class Encoder:
        def __init__(self) -> None:
            self.model = Model()

        @daft.method.batch(return_dtype=daft.DataType.binary(), batch_size=BATCH)
        def encode(self, pixels: Any) -> list[bytes]:
            frames = pixels.to_arrow().flatten().to_numpy().reshape(-1, HEIGHT, WIDTH, 3)  # with no copy
            return [row.tobytes() for row in self.model.encode(frames)]

    def run(videos: list[str], store: str) -> None:
        frames = Videos(videos).read()
        encoded = frames.select("path", "frame_index", latents=Encoder().encode(frames["data"]))
        encoded.write_parquet(store, compression="none")

    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as store:
        run(_videos(source)[:1], first)
        with stopwatch() as seconds:
            run(_videos(source), store)
        return seconds[0], _digests(store)


def ours(source: Path) -> Result:
    """A whole run. It also hashes the source, checks the outputs, keeps actions and statistics, and syncs to disk."""
    import latentmill

    warm_up(source)
    dataset = {"encoder": "python", "factory": "benchmarks.common.plain_models:thumbnail", "input": "uint8"}
    dataset |= {"precision": "float32", "dtype": "float16"}  # as the peers compute and store
    with tempfile.TemporaryDirectory() as store:
        seconds, report = timed_run(
            {"source": {"path": source}, "store": store, "datasets": {"set": dataset}}, device="cpu"
        )
        assert not report.reused, "latentmill took the copied videos for one episode"
        cache, digests = latentmill.open(report.uri), {}
        for video in map(Path, _videos(source)):
            latents = cache[video.parent.name][f"latents.{video.stem}"]
            digests[_name(str(video))] = xxhash.xxh3_64_hexdigest(latents.tobytes())
        return seconds, digests
