"""Running a video model on a batch of clips, so that each gets the result that it would get alone."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentmill.core.errors import EpisodeError
from latentmill.core.precision import Precision
from latentmill.encoders.encoder import Encoder
from latentmill.encoders.runtime.batching import CameraStream
from latentmill.encoders.runtime.blame import Blame, CaughtError, without_traceback
from latentmill.encoders.runtime.outputs import Computed, Tensors, rows_not_finite
from latentmill.transforms.framing import Framing

State = dict[Any, Tensor]


class _Clip(NamedTuple):
    """A whole clip, or its next chunk."""

    frames: Tensor
    framing: Framing
    start: int
    state: State  # before these frames
    goes_on: bool


class _Encoded(NamedTuple):
    outputs: Tensors
    state: State


class VideoForward:
    def __init__(
        self,
        encoder: Encoder,
        blame: Blame,
        to_pixels: Callable[[Tensor, Framing, int], Tensor],
        run_model: Callable[[Precision, Tensor, State], Tensors],
    ) -> None:
        self.most_frames: int | None = None  # of all clips in one call, once a larger call has failed
        self._encoder, self._blame, self._to_pixels, self._run_model = encoder, blame, to_pixels, run_model

    def __call__(
        self, streams: Sequence[CameraStream], start: int, precision: Precision, mends: bool, frames: Tensor
    ) -> Computed:
        """`frames` has equally many of each stream. A stream's state moves on only if its frames succeed."""
        clips = [
            _Clip(own, stream.framing, start, stream.state, start + len(own) < stream.frames)
            for stream, own in zip(streams, frames.chunk(len(streams)), strict=True)
        ]
        results = self._encode(clips, precision, mends)
        for stream, clip, result in zip(streams, clips, results, strict=True):
            if isinstance(result, _Encoded) or not clip.goes_on:
                stream.state.clear()
                stream.state.update(result.state if isinstance(result, _Encoded) else {})
        return [result.outputs if isinstance(result, _Encoded) else result for result in results]

    def _encode(self, clips: list[_Clip], precision: Precision, mends: bool) -> list[_Encoded | EpisodeError]:
        """After any failure the work is tried in halves. The smaller size is kept if both succeed."""
        first = clips[0]
        if any(_shapes(clip.state) != _shapes(first.state) for clip in clips[1:]):  # an earlier chunk has failed
            return [result for clip in clips for result in self._encode([clip], precision, mends)]
        # A model's state may grow with the video, so the earlier frames count too.
        kind, size = (precision, first.framing.camera), (first.start + len(first.frames)) * first.frames[:1].numel()
        try:
            attempt = self._blame.attempt(partial(self._call, clips, precision, mends))
        except EpisodeError as error:
            if len(clips) == 1:
                return [without_traceback(error)]
            attempt = CaughtError(str(error), is_memory=False)
        if not isinstance(attempt, CaughtError):
            self._blame.note_size(kind, size)
            if not first.start:
                self._blame.note_control(partial(self._control, first.framing, precision), first.frames)
            return [
                own or self._encode([clip], "float32", mends=False)[0] for clip, own in zip(clips, attempt, strict=True)
            ]
        if half := len(clips) // 2:
            results = self._encode(clips[:half], precision, mends) + self._encode(clips[half:], precision, mends)
            smaller = (len(clips) - half) * len(first.frames)
        elif cut := self._middle(first):
            results, smaller = [self._in_two(first, cut, precision, mends)], max(cut, len(first.frames) - cut)
        elif isinstance(blamed := self._blame.error_for(attempt, first.frames, kind, size), EpisodeError):
            return [blamed]
        else:
            raise blamed
        if all(isinstance(result, _Encoded) for result in results):
            self.most_frames = min(smaller, self.most_frames or smaller)
        return results

    def _middle(self, clip: _Clip) -> int:
        """Where to cut a chunk between two steps. 0 if it cannot be cut."""
        if not (self._encoder.chunk_frames and (stride := self._encoder.time_stride)):
            return 0
        leading = 0 if clip.start else self._encoder.first_step_frames
        steps = (len(clip.frames) - leading) // stride
        return leading + steps // 2 * stride if steps > 1 else 0

    def _in_two(self, clip: _Clip, cut: int, precision: Precision, mends: bool) -> _Encoded | EpisodeError:
        [early] = self._encode([clip._replace(frames=clip.frames[:cut], goes_on=True)], precision, mends)
        if isinstance(early, EpisodeError):
            return early
        rest = clip._replace(frames=clip.frames[cut:], start=clip.start + cut, state=early.state)
        [late] = self._encode([rest], precision, mends)
        if isinstance(late, EpisodeError):
            return late
        return _Encoded({name: torch.cat([x, late.outputs[name]]) for name, x in early.outputs.items()}, late.state)

    def _call(self, clips: list[_Clip], precision: Precision, mends: bool) -> list[_Encoded | None]:
        """One call of the model. With `mends`, a clip that overflows gets None."""
        pixels = _joined([self._to_pixels(clip.frames, clip.framing, clip.start)[None] for clip in clips])
        state = {key: _joined([clip.state[key] for clip in clips]) for key in clips[0].state}
        outputs = self._run_model(precision, pixels, state)
        overflowed = rows_not_finite(outputs, pixels.device) if mends else []

        def own(row: int) -> _Encoded:
            kept = state if clips[row].goes_on else {}
            if len(clips) > 1:  # copies, since a view would keep the other clips' state in memory
                kept = {key: x[row : row + 1].clone() for key, x in kept.items()}
            return _Encoded({name: x[row] for name, x in outputs.items()}, kept)

        return [None if row in overflowed else own(row) for row in range(len(clips))]

    def _control(self, framing: Framing, precision: Precision, frames: Tensor) -> object:
        return self._call([_Clip(frames, framing, 0, {}, goes_on=False)], precision, mends=False)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _shapes(state: State) -> dict[Any, torch.Size]:
    return {key: x.shape for key, x in state.items()}
