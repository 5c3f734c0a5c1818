"""Wan 2.1's encoder alone, on frames that are already on the device: diffusers', and ours with each technique."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.common.measure import Targets, in_turn, print_table, spread
from latentmill.encoders.models.wan.network import WanEncoder
from latentmill.encoders.runtime.compiling import BACKENDS, Compiled
from latentmill.encoders.runtime.devices import wait_for
from latentmill.encoders.runtime.precision import computing_in, relative_error
from latentmill.encoders.weights.checkpoint import Checkpoint

STOCK, STOCK_COMPILED = "diffusers", "diffusers, compiled"
DEFAULT, COMPILED = "Ours, long chunks in a batch (the default)", "The default, compiled"
# The batch and size of the expert's script, whose compiled code torch then finds in its cache.
SHAPE, TINY_SHAPE = (3, 33, 3, 240, 320), (2, 9, 3, 16, 16)
ROUNDS = 3

Encode = Callable[[Tensor], Tensor]  # from clips [N, T, 3, H, W] to mu [N, steps, h, w, C]


def in_parts(model: Callable[..., dict[str, Tensor]], clips: int, chunk: int, video: Tensor) -> Tensor:
    """So many clips at once, and so many frames after the first."""

    def stream(batch: Tensor) -> Tensor:
        state, lengths = {}, [1 + chunk] + [chunk] * ((batch.shape[1] - 1) // chunk - 1)
        return torch.cat([model(part, state)["mu"] for part in batch.split(lengths, dim=1)], dim=1)

    return torch.cat([stream(batch) for batch in video.split(clips)])


def contenders_for(weights: Path, device: torch.device, clips: int, frames: int) -> dict[str, Encode]:
    from diffusers import AutoencoderKLWan

    def stock(compiles: bool) -> Encode:
        vae = AutoencoderKLWan.from_pretrained(weights, low_cpu_mem_usage=False).to(device).eval()
        if compiles:
            vae.encoder.compile(dynamic=False)  # `encode` calls it for every four frames
        return lambda video: vae.encode(video.transpose(1, 2)).latent_dist.mean.movedim(1, -1)

    tensors = AutoencoderKLWan.from_pretrained(weights, low_cpu_mem_usage=False).state_dict()
    ours, winograd = (WanEncoder(Checkpoint(tensors, str(weights), "diffusers")).to(device) for _ in range(2))
    ours.use_winograd(False)
    winograd.use_winograd(True)
    contenders = {
        STOCK: stock(compiles=False),
        "Ours, four frames of one clip at a time": partial(in_parts, ours, 1, 4),
        "That, with only long chunks": partial(in_parts, ours, 1, frames - 1),
        "That, with only a batch": partial(in_parts, ours, clips, 4),
        "That, with only Winograd's convolution": partial(in_parts, winograd, 1, 4),
        DEFAULT: partial(in_parts, ours, clips, frames - 1),
    }
    if backend := BACKENDS.get(device.type):
        contenders[COMPILED] = partial(in_parts, Compiled(ours, "float16", backend), clips, frames - 1)
        contenders[STOCK_COMPILED] = stock(compiles=True)
    return contenders


@torch.inference_mode()
def race(weights: Path, device_name: str, agreement: float, targets: Targets) -> bool:
    """Print the table, and return whether all agree with diffusers in float32."""
    device = torch.device(device_name)
    on_gpu = device.type == "cuda"
    video = torch.rand(SHAPE if on_gpu else TINY_SHAPE, device=device) * 2 - 1
    clips, frames = video.shape[:2]
    contenders = contenders_for(weights, device, clips, frames)

    def timed(name: str, precision: str = "float16" if on_gpu else "float32") -> tuple[float, dict]:
        # diffusers may search for cuDNN's best kernels, as an expert would let it. latentmill does not.
        torch.backends.cudnn.benchmark = name.startswith(STOCK) and precision == "float16"
        with computing_in(precision, device):
            started, mu = time.perf_counter(), contenders[name](video)
            wait_for(device)
            return time.perf_counter() - started, {"mu": mu.flatten(0, 1).float().cpu().numpy()}

    exact = timed(STOCK, "float32")[1]
    errors = {name: relative_error(timed(name)[1], exact) for name in contenders}  # this also compiles and warms up
    rates = {name: [] for name in contenders}
    for name in in_turn(list(contenders), ROUNDS if on_gpu else 1):
        rates[name].append(clips * frames / timed(name)[0])
    torch.backends.cudnn.benchmark = False
    rate = {name: statistics.median(own) for name, own in rates.items()}
    rows = [(name, spread(rates[name]), f"{rate[name] / rate[STOCK]:.2f}", f"{errors[name]:.2%}") for name in rates]
    print_table((f"Wan 2.1's encoder alone, {clips} clips of {frames}", "Frames/s", "Speed", "Error"), *rows)
    if on_gpu:
        targets.at_least("Our Wan encoder, compiled: over diffusers", rate[COMPILED] / rate[STOCK], 2.5)
        targets.at_least("The same, over diffusers compiled", rate[COMPILED] / rate[STOCK_COMPILED], 1.5)
    # Winograd's convolution is not used on a GPU. Its error is only shown.
    return all(error <= agreement for name, error in errors.items() if not (on_gpu and "Winograd" in name))
