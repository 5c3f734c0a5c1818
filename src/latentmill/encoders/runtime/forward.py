"""What happens to a batch on the device: preprocessing, the model, and the cast to the stored dtype."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentmill.core.errors import EpisodeError, MisfitError
from latentmill.core.precision import Precision
from latentmill.core.recipe import Recipe
from latentmill.encoders.encoder import Context, Encoder
from latentmill.encoders.runtime.batching import Batch, CameraStream
from latentmill.encoders.runtime.blame import Blame, CaughtError, without_traceback
from latentmill.encoders.runtime.compiling import Compiled
from latentmill.encoders.runtime.outputs import Computed, Tensors, rows_not_finite, where_it_fits
from latentmill.encoders.runtime.precision import HALF, computing_in
from latentmill.encoders.runtime.video_forward import VideoForward
from latentmill.transforms.framing import Framing
from latentmill.transforms.preprocessing import Preprocessing


class Forward:
    """Frames and outputs are on the device, or on the host where the device had no room for a whole batch."""

    def __init__(self, encoder: Encoder, recipe: Recipe, device: torch.device) -> None:
        self.exported: dict[tuple[torch.Size, torch.dtype], Callable[..., Tensors]] = {}  # faster models, by input
        self.compiled: Compiled | None = None
        self.most_frames: int | None = None  # in one call of a frame model. Halved when a larger call fails
        self.stopwatch: Callable[[], AbstractContextManager[None]] = nullcontext  # around each call of the model
        self.preprocessing = Preprocessing.of(recipe, encoder.input)
        self._encoder, self._device = encoder, device
        self._blame = Blame(encoder, recipe.encoder, device)
        self.video = VideoForward(encoder, self._blame, self._to_pixels, self._run_model)

    def __call__(self, batch: Batch[Any], precision: Precision, dtype: str, is_trial: bool, frames: Tensor) -> Computed:
        """`frames` are the batch's chunks, joined. If the model fails on them, each stream is tried alone.

        What overflows in 16 bits is computed again in float32, except in a trial, which should show it.
        """
        streams, sizes, mends = list(batch.parts), batch.sizes, precision in HALF and not is_trial
        if self._encoder.time_stride:
            clips = self.video(streams, batch.start, precision, mends, frames)
            return [own if isinstance(own, EpisodeError) else _cast(own, dtype) for own in clips]
        encode = partial(self._encode, batch, precision, mends)
        if len(streams) > 1:
            try:
                outputs = encode(streams[0], frames)
                if all(x.shape[:1] == frames.shape[:1] for x in outputs.values()):
                    parts = zip(*(x.split(sizes) for x in outputs.values()), strict=True)
                    return [_cast(dict(zip(outputs, part, strict=True)), dtype) for part in parts]
            except EpisodeError:
                pass
        results: Computed = []
        for stream, own in zip(streams, frames.split(sizes), strict=True):
            try:
                results.append(_cast(encode(stream, own), dtype))
            except EpisodeError as error:
                results.append(without_traceback(error))
        return results

    def transform(self, frames: Tensor, framing: Framing, start: int = 0) -> Tensor:
        """Map uint8 frames to the model's input, [B, 3, H, W]. `start` is the number of the first."""
        with computing_in("float32", frames.device):  # some kernels resize by a matrix product, which TF32 would round
            pixels = self.preprocessing(frames, framing, start)
        if problem := self._encoder.size_problem(*pixels.shape[2:]):
            hint = " With `tile`, that is the size of the whole frame: divide it among the cameras."
            raise MisfitError(problem + hint * bool(framing.packed), "encode")
        return pixels

    def _encode(
        self, batch: Batch[Any], precision: Precision, mends: bool, stream: CameraStream, frames: Tensor
    ) -> Tensors:
        outputs = self._encode_frames(stream.framing, precision, mends, frames)
        if context := self._encoder.context:
            outputs_or_failure = self._blame.attempt(
                partial(self._encode_context, context, batch, stream, outputs["latents"])
            )
            if isinstance(outputs_or_failure, CaughtError):
                raise self._blame.error_for(outputs_or_failure, frames, (precision, stream.framing.camera), 0)
            return outputs_or_failure
        return outputs

    def _encode_frames(self, framing: Framing, precision: Precision, mends: bool, frames: Tensor) -> Tensors:
        """After any failure the frames are tried in halves. The smaller size is kept if it succeeds."""
        encode, kind = partial(self._encode_part, framing, precision, mends), (precision, framing.camera)
        size = first_size = min(len(frames), self.most_frames or len(frames))
        while isinstance(outputs := self._blame.attempt(partial(self._in_parts, encode, frames, size)), CaughtError):
            if size == 1:
                raise self._blame.error_for(outputs, frames, kind, frames[:1].numel())
            size //= 2
        if size < first_size:
            self.most_frames = size
        self._blame.note_size(kind, (part := frames[:size]).numel())
        self._blame.note_control(encode, part)
        return outputs

    def _in_parts(self, encode: Callable[[Tensor], Tensors], frames: Tensor, size: int) -> Tensors:
        if size == len(frames):
            return encode(frames)
        # Outputs that gathered on the device would undo what smaller parts gain. A context model's are small.
        place = self._device if self._encoder.context else torch.device("cpu")
        parts = [{name: x.to(place) for name, x in encode(part).items()} for part in frames.split(size)]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _encode_part(self, framing: Framing, precision: Precision, mends: bool, frames: Tensor) -> Tensors:
        outputs = self._call_model(framing, precision, frames)
        has_rows = all(x.shape[:1] == frames.shape[:1] for x in outputs.values())  # if not, the schemas refuse them
        if not (mends and has_rows and (rows := rows_not_finite(outputs, self._device))):
            return outputs
        # The other frames keep their values, so that no result depends on its neighbours in the batch.
        for name, exact in self._call_model(framing, "float32", torch.stack([frames[row] for row in rows])).items():
            outputs[name] = outputs[name].to(exact.dtype, copy=True)
            outputs[name][torch.tensor(rows, device=exact.device)] = exact
        return outputs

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

    def _call_model(self, framing: Framing, precision: Precision, frames: Tensor) -> Tensors:
        return self._run_model(precision, self._to_pixels(frames, framing))

    def _to_pixels(self, frames: Tensor, framing: Framing, start: int = 0) -> Tensor:
        return self.transform(frames.to(self._device), framing, start)

    def _run_model(self, precision: Precision, pixels: Tensor, *state: Any) -> Tensors:
        model = self.compiled if self.compiled and self.compiled.precision == precision else self._encoder.model
        with computing_in(precision, self._device), self.stopwatch():
            return self.exported.get((pixels.shape, pixels.dtype), model)(pixels, *state)


def _cast(outputs: Tensors, dtype: str) -> Tensors:
    def cast(x: Tensor) -> Tensor:
        return torch.atleast_1d(x.to(getattr(torch, dtype)) if x.is_floating_point() else x).contiguous()

    return {name: where_it_fits(cast, x) for name, x in outputs.items()}


def _column(stream: CameraStream, name: str, width: int) -> np.ndarray:
    values = stream.columns.get(name)
    if values is None or values.ndim != 2 or len(values) != stream.frames or values.shape[1] < width:
        raise EpisodeError(
            f"The encoder needs `{name}`, with {width} or more values for each frame. "
            "Check `source.actions` and `source.columns`.",
            "encode",
        )
    return values[:, :width]
