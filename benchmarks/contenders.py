"""The ways to encode a flat HDF5 file with LeWM. Each runs in a process of its own, and returns its steady seconds."""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401
import numpy as np

from measure import stopwatch, warm_up

Result = tuple[float, np.ndarray]
TINY = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768, "patch_size": 14}
TOKENS, WIDTH, LAYERS = 257, 192, 12
FLOPS = 2 * (256 * 588 * WIDTH + LAYERS * (12 * TOKENS * WIDTH**2 + 2 * TOKENS**2 * WIDTH) + 2 * 2048 * WIDTH)


def projector():
    from torch import nn

    return nn.Sequential(nn.Linear(WIDTH, 2048), nn.BatchNorm1d(2048), nn.GELU(), nn.Linear(2048, WIDTH))


class Model:
    """LeWM through transformers, as the original script has it."""

    def __init__(self, weights: Path, device: str, half: bool = False) -> None:
        import torch
        import transformers
        from safetensors.torch import save_file

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        tensors = torch.load(weights / "weights.pt", weights_only=True)

        def part(prefix: str) -> dict:
            return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

        with tempfile.TemporaryDirectory() as scratch:
            transformers.ViTConfig(**TINY).save_pretrained(scratch)
            save_file(part("encoder."), f"{scratch}/model.safetensors")
            self.vit = transformers.ViTModel.from_pretrained(scratch, add_pooling_layer=False).to(device).eval()
        self.projector = projector().to(device).eval()
        self.projector.load_state_dict(part("projector.net."))
        statistics = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=device)
        self.mean, self.std = statistics.view(2, 3, 1, 1)
        self.device, self.half = torch.device(device), half
        with torch.no_grad():
            self(np.zeros((2, 224, 224, 3), np.uint8))  # what a first call sets up is not steady time

    def __call__(self, pixels):
        return self.exact(pixels).half()

    def exact(self, pixels):
        import torch

        frames = torch.as_tensor(pixels).to(self.device, non_blocking=True).permute(0, 3, 1, 2).float() / 255
        with torch.autocast(self.device.type, torch.float16, enabled=self.half):
            return self.projector(self.vit((frames - self.mean) / self.std).last_hidden_state[:, 0])


def usual(source: Path, weights: Path, device: str) -> Result:
    """Reads and computes in turn, 512 frames at a time."""
    import torch

    model = Model(weights, device, half=device != "cpu")
    with stopwatch() as seconds, h5py.File(source) as file, torch.no_grad():
        pixels = file["pixels"]
        latents = [model(pixels[start : start + 512]).cpu().numpy() for start in range(0, len(pixels), 512)]
    return seconds[0], np.concatenate(latents)


class Blocks:
    """Runs of whole chunks, so that none is decompressed twice."""

    def __init__(self, source: Path, least: int, limit: int | None = None) -> None:
        with h5py.File(source) as file:
            chunk, self.frames = file["pixels"].chunks[0], min(limit or np.inf, len(file["pixels"]))
        self.source, self.size = source, -(-least // chunk) * chunk

    def __len__(self) -> int:
        return -(-self.frames // self.size)

    def __getitem__(self, index: int) -> np.ndarray:
        with h5py.File(self.source) as file:
            return file["pixels"][index * self.size : min((index + 1) * self.size, self.frames)]


def _tuned_loop(model: Model, blocks: Blocks, batch: int, workers: int) -> Result:
    import torch

    options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    loader = torch.utils.data.DataLoader(blocks, None, pin_memory=model.device.type == "cuda", **options)
    with stopwatch() as seconds, torch.inference_mode():
        latents = torch.cat([model(frames) for block in loader for frames in block.split(batch)]).cpu().numpy()
    return seconds[0], latents


def tuned(source: Path, weights: Path, device: str, batch: int, workers: int) -> Result:
    return _tuned_loop(Model(weights, device, half=device != "cpu"), Blocks(source, batch), batch, workers)


def tune(source: Path, weights: Path, device: str, limit: int) -> tuple[int, int]:
    """The best batch size, and then the best number of loader workers."""
    model, cores = Model(weights, device, half=device != "cpu"), len(os.sched_getaffinity(0))

    def seconds(batch: int, workers: int) -> float:
        return min(_tuned_loop(model, Blocks(source, batch, limit), batch, workers)[0] for _ in range(2))

    batch = min(
        (2, 4, 8, 16, 32) if device == "cpu" else (100, 200, 500),
        key=lambda size: seconds(size, cores // 2 * (device != "cpu")),
    )
    return batch, min({0, cores // 4, cores // 2}, key=lambda workers: seconds(batch, workers))


class RayActor:
    def __init__(self, weights: Path, device: str, batch: int) -> None:
        self.model, self.batch = Model(weights, device, half=device != "cpu"), batch

    def __call__(self, rows: dict) -> dict:
        import torch

        started = time.time()
        with torch.inference_mode():
            latents = torch.cat([self.model(part) for part in torch.tensor(rows["pixels"]).split(self.batch)]).cpu()
        return {"row": rows["row"], "latents": latents.numpy(), "started": np.full(len(latents), started)}


def ray_data(source: Path, weights: Path, device: str, batch: int) -> Result:
    """An actor for each core, or one for the GPU. The steady time starts with the first batch."""
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the latter: loopback
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    import ray

    blocks, actors = Blocks(source, batch), len(os.sched_getaffinity(0)) if device == "cpu" else 1

    def read(indices: dict) -> dict:
        pixels = blocks[index := int(indices["id"][0])]
        return {"row": index * blocks.size + np.arange(len(pixels)), "pixels": pixels}

    ray.init(
        address="local",
        _node_ip_address="127.0.0.1",
        include_dashboard=False,
        num_cpus=actors + len(os.sched_getaffinity(0)),
        logging_level="error",
        log_to_driver=False,
    )
    ray.data.DataContext.get_current().enable_progress_bars = False
    try:
        frames = ray.data.range(len(blocks), override_num_blocks=len(blocks)).map_batches(read, batch_size=1)
        encoded = frames.map_batches(
            RayActor,
            fn_constructor_args=(weights, device, batch),
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(size=actors, max_tasks_in_flight_per_actor=2),
            **{"num_cpus": 1} if device == "cpu" else {"num_gpus": 1},
        )
        parts = list(encoded.iter_batches(batch_size=None))
        ended = time.time()
    finally:
        ray.shutdown()
    rows, latents, started = (np.concatenate([part[key] for part in parts]) for key in ("row", "latents", "started"))
    return ended - started.min(), latents[np.argsort(rows)]


def ours(source: Path, weights: Path, device: str) -> Result:
    """Planning, hashing, checking, writing and publishing all count. Only loading the model and imports do not."""
    import latentmill

    warm_up(source)
    with tempfile.TemporaryDirectory() as store:
        report = latentmill.run(
            source, encoder="lewm", weights=weights, to=f"{store}/set", device=device, progress=False
        )
        latents = np.concatenate([episode["latents"] for episode in latentmill.open(f"{store}/set")])
    return report.seconds - report.datasets["set"].seconds["loading"], latents


def export_first(source: Path, weights: Path) -> float:
    """Leave the ONNX export that any earlier long job would have, and return the seconds that loading then took."""
    import latentmill
    from latentmill.encoders.runtime import onnx

    onnx.SECONDS_THAT_REPAY_AN_EXPORT = 0
    with tempfile.TemporaryDirectory() as store:
        report = latentmill.run(
            source, encoder="lewm", weights=weights, to=f"{store}/set", device="cpu", limit_episodes=1
        )
    return report.datasets["set"].seconds["loading"]


def onnx_product(matrix: np.ndarray) -> Callable[[], object]:
    import onnx
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> product (float[N, N] x) => (float[N, N] y) { y = MatMul(x, weights) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(matrix, "weights"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    return partial(onnxruntime.InferenceSession(model.SerializeToString(), options).run, None, {"x": matrix})


def matmul_rate(device: str) -> float:
    """FLOP/s: the best over sizes and, on a CPU, over PyTorch's two libraries and ONNX Runtime. In float16 on a GPU."""
    import torch

    rates = []
    for size in (1024, 2048) if device == "cpu" else (4096, 8192):
        a = torch.randn(size, size, device=device, dtype=torch.float32 if device == "cpu" else torch.float16)
        products = [
            partial(torch.nn.functional.linear, x, x) for x in ((a, a.to_mkldnn()) if device == "cpu" else (a,))
        ]
        for product in products + ([onnx_product(a.numpy())] if device == "cpu" and find_spec("onnxruntime") else []):
            for _ in range(5):
                with stopwatch() as seconds:
                    for _ in range(4):
                        product()
                    getattr(torch, a.device.type).synchronize()
                rates.append(4 * 2 * size**3 / seconds[0])
    return max(rates)
