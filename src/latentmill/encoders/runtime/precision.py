"""The precisions that a model can compute in, and choosing the fastest one whose error is small enough."""

import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from latentmill.core.errors import JobError
from latentmill.core.precision import LEAST_SPEEDUP, Precision, PrecisionTrial

HALF = ("float16", "bfloat16")
_CPU_FLAGS: dict[Precision, set[str]] = {
    "float16": {"avx512_fp16", "amx_fp16", "asimdhp"},
    "bfloat16": {"avx512_bf16", "amx_bf16", "bf16"},
}
_TF32_SWITCHES = threading.Lock()  # they hold for the whole process, in which several models may run


def native_precisions(device: torch.device) -> list[Precision]:
    """The reduced precisions that the hardware computes itself. Emulated ones are many times slower than float32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return ["tf32", "float16", "bfloat16"] if major >= 8 else ["float16"] if major >= 7 else []
    return [precision for precision, flags in _CPU_FLAGS.items() if flags & _cpu_flags()]


def check_native(precision: Precision, device: torch.device) -> None:
    """`tf32` only permits TF32, so hardware without it computes in float32."""
    if precision in HALF and precision not in native_precisions(device):
        raise JobError(
            f"`precision: {precision}` is not native to this {device.type.upper()}, where it would be many times "
            "slower than float32. Set `precision: auto`, or run on other hardware."
        )


def choose(trials: Sequence[PrecisionTrial], tolerance: float) -> Precision:
    """From the most exact to the least, take each one that is clearly faster and within the tolerance."""
    chosen: Precision = "float32"
    speedup = 1.0
    for trial in sorted(trials, key=lambda trial: trial["error"]):
        if trial["error"] <= tolerance and trial["speedup"] >= speedup * LEAST_SPEEDUP:
            chosen, speedup = trial["precision"], trial["speedup"]
    return chosen


def relative_error(outputs: Mapping[str, np.ndarray], exact: Mapping[str, np.ndarray]) -> float:
    """The RMS error over the RMS distance of the frames from their mean, for the worst output.

    Cosine similarity measures errors against the latents' own size. What all frames share would then hide them.
    """
    worst = 0.0
    for name, values in exact.items():
        if outputs[name].shape != values.shape:
            return np.inf
        values = values.astype(np.float64)
        error, variation = np.mean((outputs[name] - values) ** 2), np.mean(values.var(axis=0))
        worst = max(worst, float(np.sqrt(error / variation)) if variation > 0 and np.isfinite(error) else np.inf)
    return worst


@contextmanager
def computing_in(precision: Precision, device: torch.device) -> Iterator[None]:
    is_half = precision in HALF
    with (
        allowing_tf32(precision != "float32") if device.type == "cuda" else nullcontext(),
        torch.autocast(device.type, getattr(torch, precision) if is_half else None, enabled=is_half),
    ):
        yield


@contextmanager
def allowing_tf32(allowed: bool) -> Iterator[None]:
    """Sets `allow_tf32`. After setting the newer `fp32_precision`, a model that reads `allow_tf32` would raise."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    with _TF32_SWITCHES:
        before = _uses_tf32(matmul), _uses_tf32(getattr(cudnn, "conv", cudnn))
        matmul.allow_tf32 = cudnn.allow_tf32 = allowed
        try:
            yield
        finally:
            matmul.allow_tf32, cudnn.allow_tf32 = before


def _uses_tf32(switch: Any) -> bool:
    """Reads the newer setting where torch has it, since that works whichever of the two the caller has set."""
    newer = getattr(switch, "fp32_precision", None)
    return switch.allow_tf32 if newer is None else newer == "tf32"


@cache
def _cpu_flags() -> frozenset[str]:
    """As Linux lists them. Elsewhere the CPU computes in float32."""
    text = path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", text, re.MULTILINE)
    return frozenset(listed[1].split() if listed else ())
