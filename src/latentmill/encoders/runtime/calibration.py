"""Trying a loaded model on a few real frames, to settle `precision: auto` and whether to use ONNX Runtime."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

import numpy as np
import torch

from latentmill.core.errors import EpisodeError
from latentmill.core.precision import DEFAULT_TOLERANCE, Precision, PrecisionTrial
from latentmill.encoders.runtime import onnx, precision
from latentmill.encoders.runtime.batching import Batch, CameraStream, FrameBatcher, VideoBatcher
from latentmill.encoders.runtime.blame import OutOfMemoryError
from latentmill.encoders.runtime.devices import wait_for
from latentmill.encoders.runtime.executors import CpuExecutor
from latentmill.encoders.runtime.runner import Runner
from latentmill.transforms.framing import Framed

Arrays = dict[str, np.ndarray]

_LONG_ENOUGH_SECONDS = 0.25  # a call that takes this long is timed only once
# The probe's video may be longer than the job's clips, so a lack of memory is left for the run to find.
_FAILURES = (EpisodeError, OutOfMemoryError)


def calibrate(runner: Runner, sample: Callable[[], Sequence[Framed]], frames_to_come: int) -> list[PrecisionTrial]:
    """Adjust the runner, and return the precisions that were tried. `sample` gives frames of several episodes."""
    encoder, recipe = runner.encoder, runner.recipe
    has_choice = recipe.precision == "auto" and not (encoder.vocabulary or encoder.context)
    candidates = precision.native_precisions(runner.device) if has_choice else []
    candidates = [name for name in candidates if name != "float16" or encoder.suits_float16]
    may_export = runner.device.type == "cpu" and encoder.suits_onnx and onnx.is_installed()
    if not (candidates or may_export) or not (samples := sample()):
        return []
    try:
        return _calibrate(_Probe(runner, samples), candidates, may_export, frames_to_come)
    except _FAILURES:
        # The run will name the episodes that the model fails on. Go on with the others.
        samples = [chunk for chunk in samples if _Probe(runner, [chunk]).works()]
    with suppress(*_FAILURES):
        return _calibrate(_Probe(runner, samples), candidates, may_export, frames_to_come) if samples else []
    return []


class _Probe:
    def __init__(self, runner: Runner, samples: Sequence[Framed]) -> None:
        self.runner = runner
        self.frames = np.concatenate([sample.frames for sample in samples])
        self.framing = samples[0].framing

    def encode(self, arithmetic: Precision, frames: np.ndarray) -> Arrays:
        """In the batches that the run will use, and with float32 outputs. A video model takes them as one video."""
        batcher, stream = self.runner.batcher, CameraStream(frames=len(frames), framing=self.framing)
        batches = [*batcher.add(stream, frames.copy()), *batcher.flush()]  # a model may write into its input
        parts = [self._run(batch, arithmetic) for batch in batches]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def works(self) -> bool:
        with suppress(*_FAILURES):
            return bool(self.encode("float32", self.frames))
        return False

    def full_batch(self) -> np.ndarray:
        """The sampled frames, repeated or thinned to the size of a real batch. A GPU times a small one wrongly."""
        batcher, size = self.runner.batcher, len(self.frames)
        if isinstance(batcher, FrameBatcher):
            size = batcher.capacity(self.frames[0], self.framing)
        elif isinstance(batcher, VideoBatcher) and (chunk := batcher.chunk_size(self.frames[0], self.framing)):
            size = min(size, chunk + 1)
        return self.frames[np.linspace(0, len(self.frames) - 1, size).astype(int)]

    def seconds(self, arithmetic: Precision) -> float:
        """What the model alone takes for a frame. The best of a few calls, since the first also chooses kernels."""
        frames, times, device = self.full_batch(), list[float](), self.runner.device

        @contextmanager
        def stopwatch() -> Iterator[None]:
            wait_for(device)
            started = time.perf_counter()
            yield
            wait_for(device)
            times[-1] += time.perf_counter() - started

        self.runner.forward.stopwatch = stopwatch
        try:
            while len(times) < 3 and (sum(times) < _LONG_ENOUGH_SECONDS or device.type == "cuda"):
                times.append(0)
                self.encode(arithmetic, frames)
        finally:
            self.runner.forward.stopwatch = nullcontext
        return min(times) / len(frames)

    def _run(self, batch: Batch[CameraStream], arithmetic: Precision) -> Arrays:
        [outputs] = self.runner.submit(batch, arithmetic).result()
        if isinstance(outputs, EpisodeError):
            raise outputs
        return {name: output.values for name, output in outputs.items()}


def _calibrate(probe: _Probe, candidates: list[Precision], may_export: bool, to_come: int) -> list[PrecisionTrial]:
    runner = probe.runner
    trials = _trials(probe, candidates) if candidates else []
    if trials:
        runner.precision = precision.choose(trials, runner.recipe.tolerance or DEFAULT_TOLERANCE)
    if may_export and runner.precision == "float32":
        _try_onnx(probe, to_come)
    return trials


def _trials(probe: _Probe, candidates: list[Precision]) -> list[PrecisionTrial]:
    exact = probe.encode("float32", probe.frames)
    if any(values.dtype.kind != "f" for values in exact.values()):
        return []  # a token is either right or wrong
    errors: dict[Precision, float] = {}
    for candidate in candidates:
        with suppress(*_FAILURES):  # not every model runs under autocast
            errors[candidate] = precision.relative_error(probe.encode(candidate, probe.frames), exact)
    # With no error at all, the model has ignored the setting.
    if not (errors := {name: error for name, error in errors.items() if 0 < error < np.inf}):
        return []
    seconds = probe.seconds("float32")
    return [
        PrecisionTrial(precision=name, error=errors[name], speedup=seconds / probe.seconds(name)) for name in errors
    ]


def _try_onnx(probe: _Probe, frames_to_come: int) -> None:
    runner = probe.runner
    if not isinstance(executor := runner.executor, CpuExecutor):
        return
    probe.encode("float32", probe.frames[:1])  # the batch size depends on the size of the outputs
    frames = probe.full_batch()
    started, exact = time.perf_counter(), probe.encode("float32", frames)
    job_seconds = (time.perf_counter() - started) / len(frames) / executor.threads * frames_to_come
    example = runner.forward.transform(torch.from_numpy(frames), probe.framing)
    forward = onnx.exported(runner.encoder.model, example, runner.recipe.hash, executor.cores_each, job_seconds)
    if forward and onnx.agrees(forward(example), exact):
        runner.forward.exported[example.shape, example.dtype] = forward
