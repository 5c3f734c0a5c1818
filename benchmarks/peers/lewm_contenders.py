"""The ways to encode a flat HDF5 file with LeWM on ONNX Runtime. Each returns its steady seconds and the latents."""

import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin  # noqa: F401
import numpy as np

from benchmarks.common.measure import CORES, stopwatch, warm_up
from benchmarks.peers.engines import local_daft, local_ray

Result = tuple[float, np.ndarray]
Block = dict[str, Any]

BLOCK = 8  # frames in a unit of work: few enough that no core idles at the end, and a multiple of each batch size
_TOKENS, _WIDTH, _LAYERS = 257, 192, 12
_LAYER_PRODUCTS = 12 * _TOKENS * _WIDTH**2 + 2 * _TOKENS**2 * _WIDTH
FLOPS = 2 * (256 * 588 * _WIDTH + _LAYERS * _LAYER_PRODUCTS + 2 * 2048 * _WIDTH)  # for one frame


@dataclass(frozen=True)
class Setup:
    source: Path
    graph: Path
    frames: int
    batch: int = BLOCK
    workers: int = 1  # which share the cores equally

    @property
    def starts(self) -> list[int]:
        return list(range(0, self.frames, BLOCK))


def onnx_session(model: Path | bytes, threads: int, **sizes: int) -> Any:
    """`sizes` fixes the graph's free dimensions, which lets ONNX Runtime fold everything that depends on them."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


class BlockEncoder:
    """Every peer's worker. It reads its own frames, so that no pixels pass between processes."""

    def __init__(self, setup: Setup) -> None:
        self.batch = setup.batch
        self.session = onnx_session(setup.graph, CORES // setup.workers, batch=setup.batch)
        self.pixels = h5py.File(setup.source, rdcc_nbytes=2**26)["pixels"]  # a chunk is then decompressed once
        self._encode(self.pixels[: self.batch])  # what a first call sets up is not steady time

    def encode(self, start: int) -> Block:
        started, pixels = time.time(), self.pixels[start : start + BLOCK]
        latents = np.concatenate(
            [self._encode(pixels[at : at + self.batch]) for at in range(0, len(pixels), self.batch)]
        )
        return {"start": start, "worker": os.getpid(), "started": started, "latents": latents.tobytes()}

    def __call__(self, row: dict[str, int]) -> Block:
        return self.encode(row["item"])

    def _encode(self, pixels: np.ndarray) -> np.ndarray:
        full = pixels if len(pixels) == self.batch else np.resize(pixels, (self.batch, *pixels.shape[1:]))
        return self.session.run(None, {"pixels": full})[0][: len(pixels)].astype(np.float16)


def _result(blocks: list[Block], ended: float) -> Result:
    """The clock starts at the mean of the workers' first blocks, so that a worker's late start costs nothing."""
    blocks = sorted(blocks, key=lambda block: block["start"])
    workers = {block["worker"] for block in blocks}
    firsts = [min(block["started"] for block in blocks if block["worker"] == worker) for worker in workers]
    latents = np.frombuffer(b"".join(block["latents"] for block in blocks), np.float16).reshape(-1, _WIDTH)
    return ended - statistics.mean(firsts), latents


def script(setup: Setup) -> Result:
    return _on_threads(BlockEncoder(setup), setup)


def _on_threads(encoder: BlockEncoder, setup: Setup) -> Result:
    with ThreadPoolExecutor(setup.workers) as pool:
        return _result(list(pool.map(encoder.encode, setup.starts)), time.time())


def tune(setup: Setup) -> Setup:
    """The best batch size, and then the best number of workers. All peers get this choice."""

    @cache
    def seconds(trial: Setup) -> float:
        encoder, short = BlockEncoder(trial), replace(trial, frames=min(setup.frames, 2 * BLOCK * CORES))
        return min(_on_threads(encoder, short)[0] for _ in range(2))

    best = min((replace(setup, batch=batch, workers=CORES) for batch in (1, 2, 4, 8)), key=seconds)
    return min((replace(best, workers=workers) for workers in {1, -(-CORES // 2), CORES}), key=seconds)


def ray_data(setup: Setup) -> Result:
    with local_ray() as ray:
        encoded = ray.data.from_items(setup.starts, override_num_blocks=len(setup.starts)).map(
            BlockEncoder,
            fn_constructor_args=(setup,),
            compute=ray.data.ActorPoolStrategy(size=setup.workers, max_tasks_in_flight_per_actor=2),
            num_cpus=CORES // setup.workers,
        )
        return _result(*_with_last_arrival(encoded.iter_rows()))


def daft_frame(setup: Setup) -> Result:
    daft = local_daft()
    kinds = daft.DataType
    fields = {"start": kinds.int64(), "worker": kinds.int64(), "started": kinds.float64(), "latents": kinds.binary()}

    @daft.cls(max_concurrency=setup.workers)
    class Encoder:
        def __init__(self, setup: Setup) -> None:
            self.encoder = BlockEncoder(setup)

        @daft.method.batch(return_dtype=kinds.struct(fields), unnest=True, batch_size=1)
        def encode(self, starts: Any) -> list[Block]:
            return [self.encoder.encode(start) for start in starts.to_pylist()]

    encoded = daft.from_pydict({"item": setup.starts}).select(Encoder(setup).encode(daft.col("item")))
    return _result(*_with_last_arrival(encoded.iter_rows()))


def _with_last_arrival(blocks: Any) -> tuple[list[Block], float]:
    """Stopping an engine's workers is not steady time either."""
    arrivals = [(block, time.time()) for block in blocks]
    return [block for block, _ in arrivals], arrivals[-1][1]


def ours(source: Path, weights: Path) -> Result:
    """Planning, hashing, checking, writing and publishing all count. Only loading the model and imports do not."""
    import latentmill

    warm_up(source)
    with tempfile.TemporaryDirectory() as store:
        report = latentmill.run(_job(source, weights, store), device="cpu", progress=False)
        latents = np.concatenate([episode["latents"] for episode in latentmill.open(f"{store}/set")])
    return report.seconds - report.datasets["set"].seconds["loading"], latents


def export_both(setup: Setup, weights: Path) -> float:
    """Export the peers' graph, and ours as any earlier long job would have. Return the seconds that our load took."""
    import latentmill
    from benchmarks.common import lewm_model
    from latentmill.encoders.runtime import onnx

    onnx.SECONDS_THAT_REPAY_AN_EXPORT = 0
    with tempfile.TemporaryDirectory() as store:
        report = latentmill.run(_job(setup.source, weights, store), device="cpu", limit_episodes=1, progress=False)
    assert any(Path(os.environ["XDG_CACHE_HOME"]).rglob("*.onnx")), "latentmill did not export the model"
    lewm_model.export(weights, setup.graph)
    return report.datasets["set"].seconds["loading"]


def _job(source: Path, weights: Path, store: str) -> dict[str, Any]:
    dataset = {"encoder": "lewm", "weights": weights, "precision": "float32"}  # as the peers' graph computes
    return {"source": {"path": source}, "store": store, "datasets": {"set": dataset}}


def limit() -> float:
    """Frames/s if all of the model's FLOPs ran at the best matrix product rate of PyTorch and ONNX Runtime."""
    import onnx
    import torch

    rates = []
    for size in (1024, 2048):
        matrix = torch.randn(size, size)
        model = onnx.parser.parse_model(
            '<ir_version: 9, opset_import: ["": 18]> product (float[N, N] x) => (float[N, N] y) { y = MatMul(x, w) }'
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(matrix.numpy(), "w"))
        products = [partial(torch.nn.functional.linear, x, x) for x in (matrix, matrix.to_mkldnn())]
        products.append(partial(onnx_session(model.SerializeToString(), CORES).run, None, {"x": matrix.numpy()}))
        for product in products:
            for _ in range(3):
                with stopwatch() as seconds:
                    for _ in range(4):
                        product()
                rates.append(4 * 2 * size**3 / seconds[0])
    return max(rates) / FLOPS
