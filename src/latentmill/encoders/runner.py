"""An encoder on a device: frames of many episodes in, each episode's arrays out."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from latentmill.core.errors import Error, MachineError, describe
from latentmill.core.job import Precision
from latentmill.core.recipe import Recipe
from latentmill.encoders import precision as precisions
from latentmill.encoders.device import Arrays, Lanes
from latentmill.encoders.encoder import Encoder

_CUDA_BATCH_FACTOR = 128  # a GPU's batch, in CPU cores' batches
_MOST_BATCH_BYTES = 128 * 2**20


@dataclass
class Batch:
    """Frames of one size, from any number of episodes."""

    capacity: int
    parts: list[np.ndarray] = field(default_factory=list)
    size: int = 0
    outputs: Future[Arrays] | None = None


class Track:
    """One camera of one episode, on its way through the model."""

    def __init__(self, runner: "Runner", camera: str) -> None:
        self._runner = runner
        self._camera = camera
        self._places: list[tuple[Batch, slice]] = []

    def feed(self, frames: np.ndarray) -> None:
        """Take the next frames, RGB uint8 [n, H, W, 3]."""
        while len(frames):
            batch, rows = self._runner.pack(self._camera, frames)
            self._places.append((batch, rows))
            frames = frames[rows.stop - rows.start :]

    def is_done(self) -> bool:
        return all(batch.outputs and batch.outputs.done() for batch, _ in reversed(self._places))

    def result(self) -> Arrays:
        """The outputs, [T, ...] in the stored dtype. The runner must have launched all of the frames."""
        parts = [(batch.outputs.result(), rows) for batch, rows in self._places if batch.outputs]
        return {name: np.concatenate([outputs[name][rows] for outputs, rows in parts]) for name in parts[0][0]}


class Runner:
    def __init__(self, encoder: Encoder, recipe: Recipe, device: torch.device, batch_size: int | None = None) -> None:
        self.encoder = encoder
        self.device = device
        self.precision: Precision = "float32" if recipe.precision == "auto" else recipe.precision
        precisions.check_native(self.precision, device)
        self._recipe = recipe
        self._batch_size = batch_size
        self._fits_memory: int | None = None
        self._filling: dict[str, Batch] = {}
        encoder.model.eval().to(device)
        self._lanes = Lanes(device, encoder.reentrant)
        self._cleanup = ExitStack()
        if device.type == "cuda":
            self._cleanup.enter_context(precisions.without_tf32())
        self._cleanup.callback(self._lanes.close)

    def calibrate(self, sample: Callable[[], np.ndarray | None]) -> None:
        """Settle `precision: auto`. `sample` gives real frames, and is called only where there is a choice."""
        candidates = precisions.native_precisions(self.device) if self._recipe.precision == "auto" else []
        if candidates and (frames := sample()) is not None:
            self.precision = precisions.choose(
                lambda precision: self._lanes.submit(partial(self._step, precision, "float32"), [frames]).result(),
                candidates,
            )

    def track(self, camera: str) -> Track:
        return Track(self, camera)

    def pack(self, camera: str, frames: np.ndarray) -> tuple[Batch, slice]:
        """Put as many of the frames as fit into the camera's batch, and return where they lie."""
        if camera in self._filling and self._filling[camera].parts[0].shape[1:] != frames.shape[1:]:
            self._launch(camera)
        if camera not in self._filling:
            self._filling[camera] = Batch(self._capacity(frames[0]))
        batch = self._filling[camera]
        batch.parts.append(frames[: batch.capacity - batch.size])
        rows = slice(batch.size, batch.size + len(batch.parts[-1]))
        batch.size = rows.stop
        if batch.size == batch.capacity:
            self._launch(camera)
        return batch, rows

    def flush(self) -> None:
        """Launch the batches that are not full."""
        for camera in list(self._filling):
            self._launch(camera)

    def close(self) -> None:
        self._cleanup.close()

    def _capacity(self, frame: np.ndarray) -> int:
        if self._batch_size:
            return self._batch_size
        height, width = self.encoder.resize.size or frame.shape[:2]
        factor = _CUDA_BATCH_FACTOR if self.device.type == "cuda" else self._lanes.threads
        return max(1, min(self.encoder.batch_pixels * factor // (height * width), _MOST_BATCH_BYTES // frame.nbytes))

    def _launch(self, camera: str) -> None:
        batch = self._filling.pop(camera)
        batch.outputs = self._lanes.submit(partial(self._step, self.precision, self._recipe.dtype), batch.parts)
        batch.parts = []

    def _step(self, precision: Precision, dtype: str, frames: Tensor) -> dict[str, Tensor]:
        """Encode uint8 [B, H, W, 3] on the device, in smaller parts for good once its memory has run out."""
        while True:
            size = min(len(frames), self._fits_memory or len(frames))
            try:
                parts = [self._forward(precision, dtype, part) for part in frames.split(size)]
                return parts[0] if len(parts) == 1 else {name: torch.cat([p[name] for p in parts]) for name in parts[0]}
            except torch.OutOfMemoryError:
                if size == 1:
                    raise MachineError(
                        f"{self.device} ran out of memory on a single frame. Free its memory, or set `resize`."
                    ) from None
                self._fits_memory = size // 2
            torch.cuda.empty_cache()  # here, since the traceback holds on to the tensors

    def _forward(self, precision: Precision, dtype: str, frames: Tensor) -> dict[str, Tensor]:
        try:
            resized = self.encoder.resize(frames.permute(0, 3, 1, 2))
            with precisions.computing_in(precision, self.device):
                outputs: dict[str, Tensor] = self.encoder.model(resized)
        except (Error, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise MachineError(
                f"The `{self._recipe.encoder}` encoder failed on {self.device} for frames of shape "
                f"{tuple(frames.shape)}: {describe(error)}. Check the device, and that the model takes that size."
            ) from error
        return {name: x.to(getattr(torch, dtype)) if x.is_floating_point() else x for name, x in outputs.items()}
