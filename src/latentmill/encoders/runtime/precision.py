"""Choosing the arithmetic: the fastest whose error is small next to the variation between frames."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch

from latentmill.core.errors import JobError
from latentmill.core.specs import Precision
from latentmill.encoders.runtime.device import Arrays

MAX_ERROR = 0.01


def native_precisions(device: torch.device) -> list[Precision]:
    """The reduced precisions that the hardware computes itself. Emulated ones are many times slower than float32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        half, brain = major >= 7, major >= 8
    else:
        has = torch.cpu.get_capabilities().get
        half = bool(has("avx512_fp16") or has("amx_fp16") or has("fp16_arith"))
        brain = bool(has("avx512_bf16") or has("amx_bf16") or has("bf16"))
    offered: dict[Precision, bool] = {"float16": half, "bfloat16": brain}
    return [precision for precision, is_native in offered.items() if is_native]


def check_native(precision: Precision, device: torch.device) -> None:
    if precision != "float32" and precision not in native_precisions(device):
        raise JobError(
            f"`precision: {precision}` is not native to this {device.type.upper()}, where it would be many times "
            "slower than float32. Set `precision: auto`, or run on other hardware."
        )


def choose(encode: Callable[[Precision], Arrays], candidates: Sequence[Precision]) -> Precision:
    """`encode` runs the model on the same few real frames each time."""
    exact = encode("float32")
    if any(values.dtype.kind != "f" for values in exact.values()):
        return "float32"  # a token has no small error
    good = [precision for precision in candidates if relative_error(encode(precision), exact) <= MAX_ERROR]
    if not good:
        return "float32"

    def seconds(precision: Precision) -> float:
        start = time.perf_counter()
        encode(precision)
        return time.perf_counter() - start

    return min(["float32", *good], key=lambda precision: min(seconds(precision), seconds(precision)))


def relative_error(outputs: Arrays, exact: Arrays) -> float:
    """The RMS error over the RMS distance of the frames from their mean, for the worst field.

    Measured against the latents' own size, as cosine similarity does, errors hide behind what all frames share.
    """
    worst = 0.0
    for name, values in exact.items():
        values = values.astype(np.float64)
        error, variation = np.mean((outputs[name] - values) ** 2), np.mean(values.var(axis=0))
        worst = max(worst, float(np.sqrt(error / variation)) if variation > 0 and np.isfinite(error) else np.inf)
    return worst


def computing_in(precision: Precision, device: torch.device) -> AbstractContextManager[object]:
    if precision == "float32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, getattr(torch, precision))


@contextmanager
def without_tf32() -> Iterator[None]:
    """By default CUDA convolutions keep only 10 bits of a float32's mantissa."""
    settings = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
    before = [setting.fp32_precision for setting in settings]
    for setting in settings:
        setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        for setting, value in zip(settings, before, strict=True):
            setting.fp32_precision = value
