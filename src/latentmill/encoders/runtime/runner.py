"""An encoder that is loaded on a device: its batcher, its executor and its precision."""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentmill.core.errors import EpisodeError, MachineError, MisfitError, ModelError, describe
from latentmill.core.precision import Precision
from latentmill.core.recipe import Recipe
from latentmill.encoders.encoder import Encoder
from latentmill.encoders.runtime import precision as precisions
from latentmill.encoders.runtime.batching import (
    Batch,
    Batcher,
    CameraStream,
    ContextBatcher,
    FrameBatcher,
    VideoBatcher,
)
from latentmill.encoders.runtime.blame import FREE_THE_DEVICE
from latentmill.encoders.runtime.cuda import CudaExecutor
from latentmill.encoders.runtime.devices import free_bytes, move_attributes
from latentmill.encoders.runtime.executors import CpuExecutor, Executor
from latentmill.encoders.runtime.forward import Forward
from latentmill.encoders.runtime.outputs import Computed, Results
from latentmill.transforms.framing import Framing

_CORES_PER_GPU = 128  # a GPU's batch is as large as that of so many CPU cores
_GPU_CHUNK_FRAMES, _GPU_CLIPS = 64, 64  # at most
_MOST_VIDEO_BYTES = 32 * 2**30  # keeps each of Wan's tensors within cuDNN's 32-bit indices


class Runner:
    def __init__(
        self,
        encoder: Encoder,
        recipe: Recipe,
        device: torch.device,
        batch_size: int | None = None,
        *,
        in_parallel: bool = True,
        may_overwrite: bool = False,
    ) -> None:
        """For a video model that streams, `batch_size` bounds a chunk's frames. The flags are `CpuExecutor`'s."""
        self.encoder, self.recipe, self.device = encoder, recipe, device
        # Rounding would change tokens.
        self.precision: Precision = "float32" if encoder.vocabulary or recipe.precision == "auto" else recipe.precision
        precisions.check_native(self.precision, device)
        if self.precision not in precisions.native_precisions(device):
            self.precision = "float32"
        self._load()
        self._encoding = threading.Lock()
        self.forward = Forward(encoder, recipe, device)
        self.executor: Executor
        if device.type == "cuda":
            self.executor, cores = CudaExecutor(encoder.grids, device), _CORES_PER_GPU
        else:
            in_parallel = in_parallel and encoder.reentrant and not encoder.time_stride
            self.executor = CpuExecutor(encoder.grids, in_parallel, may_overwrite)
            cores = self.executor.cores_each
        self.batcher = self._make_batcher(batch_size, encoder.batch_pixels * cores)

    def submit(self, batch: Batch[Any], trial: Precision | None = None) -> Future[Results[np.ndarray]]:
        """Takes the chunks out of the batch. With `trial`, compute in that precision and give float32 outputs."""
        precision, dtype = (trial, "float32") if trial else (self.precision, self.recipe.dtype)
        return self.executor.submit(partial(self._compute, batch, precision, dtype, bool(trial)), batch.take_chunks())

    def encode(
        self, frames: np.ndarray, columns: Mapping[str, np.ndarray], framing: Framing | None = None
    ) -> dict[str, np.ndarray]:
        """Map one video, RGB uint8 [T, H, W, 3] unless `framing` says otherwise, to its outputs, a batch at a time."""
        stream = CameraStream(frames=len(frames), framing=framing or Framing(), columns=columns)
        parts = []
        with self._encoding:  # the batcher would mix the frames of two callers
            for batch in chain(self.batcher.add(stream, frames), self.batcher.flush()):
                [outputs] = self.submit(batch).result()
                if isinstance(outputs, EpisodeError):
                    raise outputs
                parts.append(outputs)
        return {name: np.concatenate([part[name].values for part in parts]) for name in parts[0]}

    def check_fit(self, frames: np.ndarray, framing: Framing) -> None:
        """Raises MisfitError if the pixel keys, or the model, cannot take frames like these.

        The model is run only where nothing else can tell: if the job describes it, or has a `call` transform.
        """
        encoder, clip = self.encoder, self.recipe.clip
        if self.recipe.describes_model or encoder.input.functions:
            two_steps = encoder.first_step_frames + (encoder.time_stride or 1)
            length = clip.frames if clip and encoder.time_stride else two_steps
            try:
                self.encode(frames[:1].repeat(length, 0), {}, framing)
            except ModelError as error:
                keys = "`method`, `axes`, `clip` and `transforms`" if self.recipe.describes_model else "each `call`"
                raise MisfitError(f"{error} Also check {keys}.") from None
        self.forward.transform(torch.tensor(frames[:1]), framing)

    def share_cores(self) -> None:
        """Decode processes run beside the model from now on."""
        if isinstance(self.executor, CpuExecutor):
            self.executor.yields_cores = True

    def close(self) -> None:
        self.executor.close()

    def _load(self) -> None:
        encoder, device = self.encoder, self.device
        try:
            torch.zeros(1, device=device)  # starts CUDA, which needs memory too
            for module in (encoder.model, *([encoder.context.model] if encoder.context else [])):
                module.eval().to(device)
            if self.recipe.encoder == "python":
                move_attributes(encoder.model, device)
        except RuntimeError as error:
            problem = "does not fit in the memory of" if isinstance(error, torch.OutOfMemoryError) else "cannot move to"
            raise MachineError(
                f"The `{self.recipe.encoder}` encoder {problem} {device}: {describe(error)}. {FREE_THE_DEVICE}, or "
                "choose another device."
            ) from error

    def _make_batcher(self, batch_size: int | None, pixels: int) -> Batcher:
        encoder = self.encoder
        if encoder.time_stride:
            return self._make_video_batcher(encoder.time_stride, batch_size, pixels)
        if encoder.context:
            height, width = encoder.input.size or (1, 1)
            self.forward.most_frames = batch_size or max(1, pixels // (height * width))
            return ContextBatcher(encoder.context.steps - 1)
        return FrameBatcher(batch_size, pixels, self.forward.preprocessing.fixed_size())

    def _make_video_batcher(self, stride: int, batch_size: int | None, most_pixels: int) -> VideoBatcher:
        """Only a GPU gains from long chunks, or from several clips at once."""
        encoder, on_gpu, peak_bytes = self.encoder, self.device.type == "cuda", self.encoder.peak_bytes
        # The other half is for the frames, the state of waiting streams, and the convolutions' workspace.
        most_bytes = min(free_bytes(self.device) // 2, _MOST_VIDEO_BYTES) if peak_bytes else 0

        @cache
        def fits(clips: int, frames: int, pixels: int) -> bool:
            if peak_bytes:
                return peak_bytes(clips, frames, pixels) <= most_bytes
            return clips == 1 or clips * frames * pixels <= most_pixels

        return VideoBatcher(
            stride,
            encoder.chunk_frames and (batch_size or (_GPU_CHUNK_FRAMES if on_gpu else encoder.chunk_frames)),
            encoder.first_step_frames,
            _GPU_CLIPS if on_gpu and encoder.joins_clips else 1,
            fits,
            self.forward.preprocessing.fixed_size(),
        )

    def _compute(self, batch: Batch[Any], precision: Precision, dtype: str, is_trial: bool, frames: Tensor) -> Computed:
        started = time.perf_counter()
        results = self.forward(batch, precision, dtype, is_trial, frames)
        if self.forward.most_frames and isinstance(self.batcher, FrameBatcher):
            self.batcher.shrink(self.forward.most_frames)
        if self.forward.video.most_frames and isinstance(self.batcher, VideoBatcher):
            self.batcher.shrink(self.forward.video.most_frames)
        size = sum(output.nbytes for own in results if isinstance(own, dict) for output in own.values())
        if size and isinstance(self.batcher, FrameBatcher) and not (self.forward.exported or self.forward.compiled):
            # Those take one batch size. A GPU has only queued the work by now, so its time says nothing.
            self.batcher.learn(len(frames), size, None if self.device.type == "cuda" else time.perf_counter() - started)
        return results
