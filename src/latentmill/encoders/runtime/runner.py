"""An encoder on a device: frames of many episodes in, each episode's arrays out."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentmill.core.errors import Error, MachineError, describe
from latentmill.core.recipe import Recipe
from latentmill.core.specs import Precision
from latentmill.encoders.encoder import Context, Encoder
from latentmill.encoders.runtime import onnx
from latentmill.encoders.runtime import precision as precisions
from latentmill.encoders.runtime.device import Arrays, Lanes
from latentmill.encoders.runtime.packing import Packer
from latentmill.encoders.runtime.tracks import ContextTrack, FrameTrack, Track, VideoTrack

_CUDA_BATCH_FACTOR = 128  # a GPU's batch, in CPU cores' batches


class Runner:
    def __init__(
        self,
        encoder: Encoder,
        recipe: Recipe,
        device: torch.device,
        batch_size: int | None = None,
        one_lane: bool = False,
    ) -> None:
        """For a video model that streams, `batch_size` is the frames in a chunk. `one_lane` suits a few frames."""
        self.encoder = encoder
        self.device = device
        self.owns_frames = False  # whether nothing else reads what it is fed, so that a model may write into that
        self._wanted = "float32" if encoder.vocabulary else recipe.precision  # rounding would change tokens
        self.precision: Precision = "float32" if self._wanted == "auto" else self._wanted
        precisions.check_native(self.precision, device)
        self._recipe = recipe
        self._batch_size = batch_size
        self._fits_memory: int | None = None
        self._faster: dict[torch.Size, Callable[..., dict[str, Tensor]]] = {}  # stand-ins for the model, by batch
        for module in (encoder.model, *([encoder.context.model] if encoder.context else [])):
            module.eval().to(device)
        self._lanes = Lanes(device, encoder.reentrant, in_order=one_lane or encoder.time_stride is not None)
        self._batch_factor = _CUDA_BATCH_FACTOR if device.type == "cuda" else self._lanes.threads
        self._packer = Packer(self._launch, batch_size, encoder.batch_pixels * self._batch_factor, encoder.resize.size)
        self._cleanup = ExitStack()
        if device.type == "cuda":
            self._cleanup.enter_context(precisions.without_tf32())
        self._cleanup.callback(self._lanes.close)

    def calibrate(self, sample: Callable[[], np.ndarray | None], frames_to_come: int = 0) -> None:
        """Settle `precision: auto` and the runtime. `sample` gives real frames, if there is a choice."""
        candidates = precisions.native_precisions(self.device) if self._wanted == "auto" else []
        may_export = self.device.type == "cpu" and self.encoder.suits_onnx and onnx.is_installed()
        if not (candidates or may_export) or (frames := sample()) is None:
            return
        if candidates:
            self.precision = precisions.choose(partial(self._try, frames), candidates)
        if may_export and self.precision == "float32":
            self._try_onnx(frames, frames_to_come)

    def track(self, frames: int, columns: Mapping[str, np.ndarray]) -> Track:
        """Start on `frames` frames. `columns` has a row for each, of the columns that the encoder reads."""
        encoder = self.encoder
        if encoder.time_stride:
            step = partial(self._video_step, self.precision, self._recipe.dtype, {})
            chunk = encoder.chunk_frames and (self._batch_size or encoder.chunk_frames)
            return VideoTrack(lambda part: self._lanes.submit(step, [part]), frames, encoder.time_stride, chunk)
        track = FrameTrack(self._packer.pack)
        if not (context := encoder.context):
            return track
        rows = self._batch_size or context.steps * self._batch_factor
        return ContextTrack(track, columns, context.widths, context.steps, rows, partial(self._start_context, context))

    def flush(self) -> None:
        """Launch the batches that are not full."""
        self._packer.flush()

    def close(self) -> None:
        self._cleanup.close()

    def _try(self, frames: np.ndarray, precision: Precision) -> Arrays:
        step = partial(self._batch_step, precision, "float32")
        if stride := self.encoder.time_stride:
            step = partial(self._video_step, precision, "float32", {})
            frames = frames[: (len(frames) - 1) // stride * stride + 1]
        return self._lanes.submit(step, [frames]).result()

    def _try_onnx(self, frames: np.ndarray, frames_to_come: int) -> None:
        size = self._packer.capacity(frames[0])
        batch = frames[np.linspace(0, len(frames) - 1, size).astype(int)]
        started, exact = time.perf_counter(), self._try(batch, "float32")

        def is_long() -> bool:
            seconds_per_frame = (time.perf_counter() - started) / size / self._lanes.count
            return seconds_per_frame * frames_to_come > onnx.SECONDS_THAT_REPAY_AN_EXPORT

        example = self.encoder.resize(torch.from_numpy(batch).permute(0, 3, 1, 2))
        forward = onnx.exported(self.encoder.model, example, self._recipe.hash, self._lanes.threads, is_long)
        if forward and onnx.agrees(forward(example), exact):
            self._faster[example.shape] = forward

    def _launch(self, parts: Sequence[np.ndarray]) -> Future[Arrays]:
        dtype = "float32" if self.encoder.context else self._recipe.dtype
        return self._lanes.submit(partial(self._batch_step, self.precision, dtype), parts, self.owns_frames)

    def _batch_step(self, precision: Precision, dtype: str, frames: Tensor) -> dict[str, Tensor]:
        """Encode uint8 [B, H, W, 3] on the device, in smaller parts for good once its memory has run out."""
        while True:
            size = min(len(frames), self._fits_memory or len(frames))
            try:
                started = time.perf_counter()
                pieces = frames.split(size) if size < len(frames) else [frames]
                parts = [self._forward(precision, dtype, piece) for piece in pieces]
                if not (frames.is_cuda or self._faster):
                    self._packer.took(len(frames), time.perf_counter() - started)
                return parts[0] if len(parts) == 1 else {name: torch.cat([p[name] for p in parts]) for name in parts[0]}
            except torch.OutOfMemoryError:
                if size == 1:
                    raise self._out_of_memory("one frame. Free its memory, or set `resize`") from None
                self._fits_memory = size // 2
            torch.cuda.empty_cache()  # here, since the traceback holds on to the tensors

    def _video_step(self, precision: Precision, dtype: str, state: dict[Any, Any], frames: Tensor) -> dict[str, Tensor]:
        try:
            return self._forward(precision, dtype, frames, state)
        except torch.OutOfMemoryError:
            advice = "Lower `chunk_frames`, or set `clip`" if self.encoder.chunk_frames else "Set `clip`"
            raise self._out_of_memory(f"{len(frames)} frames of video. {advice}") from None

    def _start_context(self, context: Context, rows: np.ndarray, history: int) -> Future[Arrays]:
        dtype = getattr(torch, self._recipe.dtype)
        return self._lanes.start(lambda inputs: {"latents": context.model(inputs, history).to(dtype)}, [rows])

    def _forward(self, precision: Precision, dtype: str, frames: Tensor, *state: Any) -> dict[str, Tensor]:
        try:
            resized = self.encoder.resize(frames.permute(0, 3, 1, 2))
            with precisions.computing_in(precision, self.device):
                outputs: dict[str, Tensor] = self._faster.get(resized.shape, self.encoder.model)(resized, *state)
        except (Error, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise MachineError(
                f"The `{self._recipe.encoder}` encoder failed on {self.device} for frames of shape "
                f"{tuple(frames.shape)}: {describe(error)}. Check the device, and that the model takes that size."
            ) from error
        return {name: x.to(getattr(torch, dtype)) if x.is_floating_point() else x for name, x in outputs.items()}

    def _out_of_memory(self, on_what: str) -> MachineError:
        return MachineError(f"{self.device} ran out of memory on {on_what}.")
