"""What happens to a batch on the device: preprocessing, the model, and the cast to the stored dtype."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentmill.core.errors import (
    EpisodeError,
    Error,
    MachineError,
    MisfitError,
    ModelError,
    describe,
    raise_if_machine_fault,
)
from latentmill.core.precision import Precision
from latentmill.core.recipe import Recipe
from latentmill.encoders.encoder import Context, Encoder
from latentmill.encoders.runtime.batching import Batch, CameraStream
from latentmill.encoders.runtime.outputs import Computed
from latentmill.encoders.runtime.precision import computing_in
from latentmill.transforms.framing import Framing

Tensors = dict[str, Tensor]


class Forward:
    def __init__(self, encoder: Encoder, recipe: Recipe, device: torch.device) -> None:
        self.exported: dict[tuple[torch.Size, torch.dtype], Callable[..., Tensors]] = {}  # faster models, by input
        self.most_frames: int | None = None  # in one call of a frame model. Halved when memory runs out
        self.preprocessing = encoder.preprocessing(recipe)
        self._encoder, self._name, self._device = encoder, recipe.encoder, device

    def __call__(self, batch: Batch[Any], precision: Precision, dtype: str, frames: Tensor) -> Computed:
        """`frames` are the batch's chunks, joined. If the model fails on them, each stream is tried alone."""
        streams, sizes = list(batch.parts), batch.sizes
        if len(streams) > 1:
            try:
                outputs = self._encode(batch, streams[0], precision, frames)
                if all(x.shape[:1] == frames.shape[:1] for x in outputs.values()):
                    parts = zip(*(x.split(sizes) for x in outputs.values()), strict=True)
                    return [_cast(dict(zip(outputs, part, strict=True)), dtype) for part in parts]
            except EpisodeError:
                pass
        results: Computed = []
        for stream, own in zip(streams, frames.split(sizes), strict=True):
            try:
                results.append(_cast(self._encode(batch, stream, precision, own), dtype))
            except EpisodeError as error:
                error.__cause__ = error.__context__ = None  # tracebacks hold on to the tensors
                results.append(error.with_traceback(None))
        return results

    def transform(self, frames: Tensor, framing: Framing, start: int = 0) -> Tensor:
        """Map uint8 frames to the model's input: [B, 3, H, W], from 0 to 255. `start` is the number of the first."""
        pixels = self.preprocessing(frames, framing, start)
        if problem := self._encoder.size_problem(*pixels.shape[2:]):
            hint = " With `tile`, that is the size of the whole frame: divide it among the cameras."
            raise MisfitError(problem + hint * bool(framing.packed), "encode")
        return pixels

    def _encode(self, batch: Batch[Any], stream: CameraStream, precision: Precision, frames: Tensor) -> Tensors:
        try:
            if self._encoder.time_stride:
                return self._encode_video(stream, batch.start, precision, frames)
            outputs = self._encode_frames(stream.framing, precision, frames)
            if context := self._encoder.context:
                return self._encode_context(context, batch, stream, outputs["latents"])
            return outputs
        except Error:
            raise
        except Exception as error:
            raise self._classify(error, frames) from error

    def _encode_frames(self, framing: Framing, precision: Precision, frames: Tensor) -> Tensors:
        while True:
            size = min(len(frames), self.most_frames or len(frames))
            try:
                parts = [self._call_model(precision, self.transform(part, framing)) for part in frames.split(size)]
                return parts[0] if len(parts) == 1 else {name: torch.cat([p[name] for p in parts]) for name in parts[0]}
            except torch.OutOfMemoryError:
                if size == 1:
                    self.most_frames = None  # these frames are at fault, and not the batch size
                    raise
                self.most_frames = size // 2
            torch.cuda.empty_cache()  # after the handler, whose traceback holds on to the tensors

    def _encode_video(self, stream: CameraStream, start: int, precision: Precision, frames: Tensor) -> Tensors:
        try:
            return self._call_model(precision, self.transform(frames, stream.framing, start), stream.state)
        finally:
            if start + len(frames) >= stream.frames:
                stream.state.clear()  # it takes memory on the device

    def _encode_context(self, context: Context, batch: Batch[Any], stream: CameraStream, latents: Tensor) -> Tensors:
        columns = np.concatenate([_column(stream, *item) for item in context.widths.items()], 1, dtype=np.float32)
        beside = torch.from_numpy(columns[batch.start : batch.start + len(latents)]).to(latents.device)
        rows = torch.cat([latents.float(), beside], 1)
        size = len(rows) if rows.is_cuda else context.steps  # on a CPU, few enough windows to stay in the cache
        parts = []
        with computing_in("float32", self._device):
            for start in range(batch.history, len(rows), size):
                history = min(start, context.steps - 1)
                parts.append(context.model(rows[start - history : start + size], history))
        return {"latents": torch.cat(parts)}

    def _call_model(self, precision: Precision, pixels: Tensor, *state: Any) -> Tensors:
        with computing_in(precision, self._device):
            return self.exported.get((pixels.shape, pixels.dtype), self._encoder.model)(pixels, *state)

    def _classify(self, error: Exception, frames: Tensor) -> Error:
        """The episode is at fault only if the machine and the device still work."""
        what = f"The `{self._name}` encoder"
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            if not self._encoder.time_stride:
                return ModelError(f"{what} ran out of memory on one frame, on {self._device}. Set `resize`.")
            fix = "Lower `chunk_frames`, or set `clip`" if self._encoder.chunk_frames else "Set `clip`"
            return ModelError(f"{what} ran out of memory on {len(frames)} frames of video, on {self._device}. {fix}.")
        raise_if_machine_fault(error, f"Running the `{self._name}` encoder")
        failure = f"{what} failed on {self._device} for frames of shape {tuple(frames.shape)}: {describe(error)}."
        try:
            torch.zeros(1, device=self._device).item()
        except RuntimeError:
            return MachineError(f"{failure} The device no longer works. Check it, and run again.")
        return ModelError(f"{failure} Check that the model takes these frames.")


def _cast(outputs: Tensors, dtype: str) -> Tensors:
    stored = {name: x.to(getattr(torch, dtype)) if x.is_floating_point() else x for name, x in outputs.items()}
    return {name: torch.atleast_1d(x).contiguous() for name, x in stored.items()}


def _column(stream: CameraStream, name: str, width: int) -> np.ndarray:
    values = stream.columns.get(name)
    if values is None or values.ndim != 2 or len(values) != stream.frames or values.shape[1] < width:
        raise EpisodeError(
            f"The encoder needs `{name}`, with {width} or more values for each frame. "
            "Check `source.actions` and `source.columns`.",
            "encode",
        )
    return values[:, :width]
