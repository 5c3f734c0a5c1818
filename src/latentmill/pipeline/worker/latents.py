"""One latent field of one episode as it arrives from the device: measured, and then kept or streamed to the store."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TYPE_CHECKING, cast

import numpy as np

from latentmill.core.episode import Role
from latentmill.core.hashing import Hasher, hash_bytes, raw_bytes
from latentmill.core.parts import Part
from latentmill.core.statistics import Moments, plain_moments
from latentmill.store.records import Field, Slice
from latentmill.store.streaming import StreamedFile
from latentmill.validation.measuring import MeasuredArray

if TYPE_CHECKING:
    from latentmill.encoders.encoder import Encoder
    from latentmill.encoders.runtime.outputs import Output

OpenFile = Callable[[str, np.dtype, tuple[int, ...]], StreamedFile]  # takes a tensor's name, dtype and shape

REDUCED_BYTES = 2**19  # of small outputs, gathered before they are reduced
COPIED_BYTES = 2**18


@dataclass
class _ClipLatents:
    measured: MeasuredArray
    expected_steps: int
    only_step: np.ndarray | None = None  # while all of its steps are the same
    kept: list[np.ndarray] = field(default_factory=list)  # if they are not streamed
    hasher: Hasher = field(default_factory=Hasher)  # if they are


class LatentField:
    """One output of the encoder for one camera, over all clips of the episode. They arrive in order."""

    def __init__(
        self,
        name: str,
        camera: str,
        first: np.ndarray,
        spans: Sequence[Sequence[int]],
        encoder: "Encoder",
        open: OpenFile | None,
        part: Part,
    ) -> None:
        """`first` are its first steps, which tell the shape and dtype."""
        stored, stride = encoder.as_stored(first[:1]), encoder.time_stride or 1
        grid = (first.shape[1], first.shape[2]) if encoder.grids else None
        self.name = f"{name}.{camera}"
        # A latent field has a row for each step. One with a row for each chosen frame is stored as a column.
        role: Role = "column" if part.frames else "latent"
        self.field = Field(role, stored.dtype.name, stored.shape[1:], camera, grid, encoder.vocabulary, part.made_by)
        self.clips = [
            _ClipLatents(
                MeasuredArray(len(span), stride, first.dtype, first.shape[1:], encoder.first_step_frames),
                encoder.steps_of(len(span)),
            )
            for span in spans
        ]
        self.moments: Moments | None = None
        self.waiting_bytes = 0
        steps = sum(clip.expected_steps for clip in self.clips)
        self.file = open(self.name, stored.dtype, (steps, *stored.shape[1:])) if open else None
        self._encoder = encoder
        self._waiting: list[tuple[int, Output[np.ndarray]]] = []  # each with the number of its clip

    def add(self, number: int, output: "Output[np.ndarray]") -> None:
        """Take the next steps of the clip with that number. Unless they are streamed, they only wait for `measure`."""
        if output.values.nbytes < COPIED_BYTES:
            # A small one lies among the model's freed activations, and would keep malloc from reusing their memory.
            output = replace(output, values=output.values.copy())
        self._waiting.append((number, output))
        self.waiting_bytes += output.values.nbytes
        if self.file and (output.moments is not None or self.waiting_bytes >= REDUCED_BYTES):
            self.measure()

    def measure(self) -> None:
        """Take the outputs that are waiting. Those that came without their statistics are reduced a few at a time."""
        waiting, self._waiting, self.waiting_bytes = self._waiting, [], 0
        for (number, needs_reducing, *_), run in groupby(waiting, _kind):
            outputs = [output for _, output in run]
            for output in _reduced(outputs, bool(self.field.grid)) if needs_reducing else outputs:
                self._take(self.clips[number], output.values, cast(np.ndarray, output.moments))

    def _take(self, clip: _ClipLatents, steps: np.ndarray, reduced: np.ndarray) -> None:
        is_first, (mean, variance, low, high) = not clip.measured.steps, reduced
        clip.measured.add(steps, low.min(initial=np.inf), high.max(initial=-np.inf))
        if clip.measured.other_step_shape or clip.measured.steps > clip.expected_steps or not mean.size:
            return  # these have no place in the file, and the schema will refuse the episode
        values = self._encoder.as_stored(steps)
        count = values.size // len(mean)
        moments = Moments(count, np.full(len(mean), float(count)), mean, variance, low, high)
        self.moments = moments if self.moments is None else self.moments + moments
        step = values[0].copy() if is_first else clip.only_step
        is_constant = step is not None and np.array_equal(step, values[-1]) and (values == step).all()
        clip.only_step = step if is_constant else None
        if self.file:
            clip.hasher.update(raw_bytes(values))
            self.file.append(values)
        else:
            clip.kept.append(values)

    def only_output(self, number: int) -> str | None:
        """The hash of a clip's step, if all of its steps are the same."""
        return None if (step := self.clips[number].only_step) is None else hash_bytes(np.asarray(step))

    def slices(self, file: StreamedFile) -> list[Slice]:
        """Where each clip's steps lie, if they were streamed."""
        step_bytes = np.dtype(self.field.dtype).itemsize * math.prod(self.field.shape)
        slices, start = [], 0
        for clip in self.clips:
            offset, steps = file.data_offset + start * step_bytes, clip.expected_steps
            checksum = clip.hasher.hexdigest()
            slices.append(Slice(self.field, file.path, offset, steps * step_bytes, start, steps, 0, checksum, None))
            start += steps
        return slices


def _kind(item: "tuple[int, Output[np.ndarray]]") -> tuple[int, bool, np.dtype, tuple[int, ...]]:
    number, output = item
    return number, output.moments is None, output.values.dtype, output.values.shape[1:]


def _reduced(outputs: "list[Output[np.ndarray]]", is_grid: bool) -> "Iterator[Output[np.ndarray]]":
    """Join small outputs to blocks that fit the processor's cache, and give each its statistics."""
    step = max(1, REDUCED_BYTES // max(1, *(output.values.nbytes for output in outputs)))
    for first in range(0, len(outputs), step):
        parts = [output.values for output in outputs[first : first + step]]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        as_stored = values.reshape(len(values), -1, *values.shape[3:]) if is_grid else values
        yield replace(outputs[first], values=values, moments=plain_moments(as_stored))
