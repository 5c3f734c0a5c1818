"""Trying a loaded model on a few real frames, to settle `precision: auto`, and whether to export or compile it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

import numpy as np
import torch

from latentmill.core.errors import EpisodeError
from latentmill.core.precision import DEFAULT_TOLERANCE, Precision, PrecisionTrial
from latentmill.encoders.runtime import compiling, onnx, precision
from latentmill.encoders.runtime.batching import Batch, CameraStream, FrameBatcher, VideoBatcher
from latentmill.encoders.runtime.blame import OutOfMemoryError
from latentmill.encoders.runtime.devices import describe_device, wait_for
from latentmill.encoders.runtime.executors import CpuExecutor
from latentmill.encoders.runtime.runner import Runner
from latentmill.transforms.framing import Framed

Arrays = dict[str, np.ndarray]

_LONG_ENOUGH_SECONDS = 0.25  # a call that takes this long is timed only once
# The probe's video may be longer than the job's clips, so a lack of memory is left for the run to find.
_FAILURES = (EpisodeError, OutOfMemoryError)


def calibrate(
    runner: Runner, sample: Callable[[], Sequence[Framed]], frames_to_come: int, may_compile: bool = False
) -> list[PrecisionTrial]:
    """Adjust the runner, and return the precisions that were tried. `sample` gives frames of several episodes."""
    encoder, recipe = runner.encoder, runner.recipe
    has_choice = recipe.precision == "auto" and not (encoder.vocabulary or encoder.context)
    candidates = precision.native_precisions(runner.device) if has_choice else []
    candidates = [name for name in candidates if name != "float16" or encoder.suits_float16]
    may_export = runner.device.type == "cpu" and encoder.suits_onnx and onnx.is_available()
    may_compile = may_compile and runner.device.type in compiling.BACKENDS
    if not (candidates or may_export or may_compile) or not (samples := sample()):
        return []

    def settle(samples: Sequence[Framed]) -> list[PrecisionTrial]:
        probe = _Probe(runner, samples)
        if trials := _trials(probe, candidates) if candidates else []:
            runner.precision = precision.choose(trials, recipe.tolerance or DEFAULT_TOLERANCE)
        if may_compile:
            with suppress(*_FAILURES):
                _try_compiling(probe, frames_to_come)
        elif may_export and runner.precision == "float32":
            _try_onnx(probe, frames_to_come)
        return trials

    try:
        return settle(samples)
    except _FAILURES:
        # The run will name the episodes that the model fails on. Go on with the others.
        samples = [chunk for chunk in samples if _Probe(runner, [chunk]).works()]
    with suppress(*_FAILURES):
        return settle(samples) if samples else []
    return []


class _Probe:
    def __init__(self, runner: Runner, samples: Sequence[Framed]) -> None:
        self.runner = runner
        self.frames = np.concatenate([sample.frames for sample in samples])
        self.framing = samples[0].framing
        self.batch_frames = 0  # of the largest batch in the last `encode`

    def encode(self, arithmetic: Precision, *videos: np.ndarray) -> Arrays:
        """In the batches that the run will use, and with float32 outputs."""
        batcher, batches = self.runner.batcher, list[Batch[CameraStream]]()
        for frames in videos:  # copied, since a model may write into its input
            batches += batcher.add(CameraStream(frames=len(frames), framing=self.framing), frames.copy())
        batches += batcher.flush()
        self.batch_frames = max(sum(batch.sizes) for batch in batches)
        parts = [part for batch in batches for part in self._run(batch, arithmetic)]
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

    def usual_work(self) -> list[np.ndarray]:
        """Videos of the sampled frames that make the run's usual batches: full ones, and chunks after the first."""
        batcher, clip, frame = self.runner.batcher, self.runner.recipe.clip, self.frames[0]
        if not isinstance(batcher, VideoBatcher):
            return [self.full_batch()]
        first, chunk = batcher.first_step_frames, batcher.chunk_size(frame, self.framing) or batcher.stride
        length = clip.frames if clip else first + 3 * chunk
        padded = length + (first - length) % batcher.stride
        clips = batcher.capacity(padded, frame, self.framing) if padded <= first + chunk else 1
        return np.split(self.frames[np.arange(clips * length) % len(self.frames)], clips)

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

    def _run(self, batch: Batch[CameraStream], arithmetic: Precision) -> Iterator[Arrays]:
        for outputs in self.runner.submit(batch, arithmetic).result():
            if isinstance(outputs, EpisodeError):
                raise outputs
            yield {name: output.values for name, output in outputs.items()}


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


def _try_compiling(probe: _Probe, frames_to_come: int) -> None:
    runner, arithmetic = probe.runner, probe.runner.precision
    probe.encode("float32", probe.frames[:1])  # the batch size depends on the size of the outputs
    videos = probe.usual_work()
    path = compiling.cache_path(runner.recipe.hash, arithmetic, describe_device(runner.device).partition(" ")[2])
    enough = compiling.SECONDS_THAT_REPAY_FROM_CACHE if path.exists() else compiling.SECONDS_THAT_REPAY
    if probe.seconds(arithmetic) * frames_to_come <= enough:
        return
    exact = probe.encode("float32", *videos)
    eager = exact if arithmetic == "float32" else probe.encode(arithmetic, *videos)
    compiling.load_cache(path)
    compiled = compiling.Compiled(runner.encoder.model, arithmetic, compiling.BACKENDS[runner.device.type])
    runner.forward.compiled = compiled
    try:
        found = probe.encode(arithmetic, *videos)
    finally:
        runner.forward.compiled, compiled.is_open = None, False
    if not compiled.shapes:
        return
    allowed = runner.recipe.tolerance or DEFAULT_TOLERANCE
    breaks_tolerance = runner.recipe.precision == "auto" and allowed < precision.relative_error(found, exact) < np.inf
    if breaks_tolerance or not compiling.agrees(found, eager, exact):
        compiling.give_up("its latents differ too much from those of the eager model")
        return
    compiling.save_cache(path)
    runner.forward.compiled = compiled
    if isinstance(runner.batcher, FrameBatcher | VideoBatcher):
        # The run's frames may be YUV, of which more would fit into a batch than was compiled for.
        runner.batcher.shrink(probe.batch_frames)
