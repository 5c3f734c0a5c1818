"""Our Wan encoder against stock diffusers on a CPU, at the real width with random weights, in float32.

Ours gets a clip in chunks, as in a run on a CPU. diffusers cuts it into chunks by itself.

python -m benchmarks.encoders.wan
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common.measure import CORES, Targets, in_turn, print_table, spread
from latentmill.encoders.models.wan.loading import CHUNK_FRAMES
from latentmill.encoders.models.wan.network import WanEncoder
from latentmill.encoders.weights.checkpoint import Checkpoint

VERSIONS = {
    "2.1": {},
    "2.2": {"base_dim": 160, "z_dim": 48, "is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12},
}
SPEED_TARGETS = {17: 1.5, 5: 1.6}  # by the frames in a clip
MEMORY_SIDE, MEMORY_CHUNK, MEMORY_LENGTHS = 32, 16, (33, 129)

Encode = Callable[[Tensor], Tensor]


def with_diffusers(vae: AutoencoderKLWan, video: Tensor) -> Tensor:
    return vae.encode(video.transpose(1, 2).contiguous()).latent_dist.parameters.movedim(1, -1)


def with_ours(encoder: WanEncoder, winograd: bool | None, video: Tensor) -> Tensor:
    encoder.use_winograd(winograd)
    state: dict[str, Tensor] = {}
    chunks = video.tensor_split(list(range(1 + CHUNK_FRAMES, video.shape[1], CHUNK_FRAMES)), dim=1)
    return torch.cat([torch.cat(list(encoder(chunk, state).values()), dim=-1) for chunk in chunks], dim=1)


def random_video(frames: int, side: int) -> Tensor:
    return torch.rand(1, frames, 3, side, side) * 2 - 1


def timed(function: Callable[[], Tensor]) -> tuple[float, Tensor]:
    # With one thread, processor time gives the same figure, and other programs disturb it less.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start, result = clock(), function()
    return clock() - start, result


def matrix_multiply_limit() -> float:
    """FLOPs a second."""
    matrix = torch.randn(2048, 2048)
    return 2 * len(matrix) ** 3 / min(timed(lambda: matrix @ matrix)[0] for _ in range(5))


def count_flops(encode: Encode, video: Tensor) -> int:
    with FakeTensorMode(allow_non_fake_inputs=True) as fake, FlopCounterMode(display=False) as counter:
        encode(fake.from_tensor(video))
    return counter.get_total_flops()


def streaming_peak(encoder: WanEncoder, frames: int) -> int:
    """The most bytes that torch's allocator held at once, with the convolutions' workspace."""
    state: dict[str, Tensor] = {}
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        for length in [1 + MEMORY_CHUNK] + [MEMORY_CHUNK] * (frames // MEMORY_CHUNK - 1):
            encoder(random_video(length, MEMORY_SIDE), state)
        state.clear()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def race(contenders: dict[str, Encode], video: Tensor, rounds: int, limit: float, targets: Targets) -> None:
    frames, seconds, outputs = video.shape[1], {name: [] for name in contenders}, {}
    for name in in_turn(list(contenders), rounds):
        elapsed, outputs[name] = timed(partial(contenders[name], video))
        seconds[name].append(elapsed)
    median = {name: statistics.median(times) for name, times in seconds.items()}
    flops = {name: count_flops(encode, video) for name, encode in contenders.items()}
    errors = {name: (output - outputs["diffusers"]).abs().max().item() for name, output in outputs.items()}
    rows = [
        (
            name,
            spread(seconds[name], 2),
            f"{median['diffusers'] / median[name]:.2f}",
            f"{flops[name] / 1e9:,.0f}",
            f"{1 - flops[name] / flops['diffusers']:.0%}",
            f"{flops[name] / median[name] / limit:.2f}",
            f"{errors[name]:.0e}",
        )
        for name in contenders
    ]
    print_table((f"{frames} frames", "Seconds", "Speed", "GFLOP", "Saved", "Share of the limit", "Error"), *rows)
    speed = median["diffusers"] / median["latentmill"]
    targets.at_least(f"{frames} frames: speed against diffusers", speed, SPEED_TARGETS[frames])
    targets.at_most(f"{frames} frames: largest error, in millionths", max(errors.values()) * 1e6, 100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--version", choices=VERSIONS, default="2.1")
    parser.add_argument("--side", type=int, default=128, help="the frames' height and width")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=CORES)
    parser.add_argument("--direct", action="store_true", help="also time it without Winograd's convolution")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)

    vae = AutoencoderKLWan(decoder_base_dim=8, **VERSIONS[options.version]).eval()
    encoder = WanEncoder(Checkpoint(vae.state_dict(), "random weights", "wan"))
    contenders = {"diffusers": partial(with_diffusers, vae), "latentmill": partial(with_ours, encoder, None)}
    if options.direct:
        contenders["without Winograd"] = partial(with_ours, encoder, False)
    for encode in contenders.values():
        encode(random_video(5, 32))
    limit, targets = matrix_multiply_limit(), Targets()
    print(f"Wan {options.version} at {options.side} x {options.side}. Matrices multiply at {limit / 1e9:.0f} GFLOP/s.")
    for frames in SPEED_TARGETS:
        race(contenders, random_video(frames, options.side), options.rounds, limit, targets)

    encoder.use_winograd(None)
    peaks = [streaming_peak(encoder, frames) for frames in MEMORY_LENGTHS]
    estimate = encoder.peak_bytes(1, 1 + MEMORY_CHUNK, MEMORY_SIDE**2)
    rows = [(n, f"{peak / 1e6:.1f}", f"{estimate / 1e6:.1f}") for n, peak in zip(MEMORY_LENGTHS, peaks, strict=True)]
    print_table((f"Frames of {MEMORY_SIDE} x {MEMORY_SIDE}", "Peak MB", "Estimated"), *rows)
    targets.at_most("Peak memory, long episode against short", peaks[1] / peaks[0], 1.05)
    targets.finish()


if __name__ == "__main__":
    main()
