"""The steps of a batch. They hold only plain values, arrays and the user's functions, and need no dataset to run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from latentmill.core.errors import JobError
from latentmill.core.messages import some
from latentmill.core.scaling import Scaling
from latentmill.training.arguments import framework_named
from latentmill.training.batches import Batch

Stats = dict[str, list[Any]]  # plain lists, which both JSON and `torch.save` accept


class BatchStep(Protocol):
    def __call__(self, batch: Batch) -> Batch:
        """Return the batch after this step. The dict and its arrays may be changed in place."""


@dataclass(frozen=True)
class Derive:
    """Compute a field from a dict of columns, each [B, R, ...], which the batch holds as `<field> columns`."""

    field: str
    function: Callable[[Mapping[str, np.ndarray]], Any]

    def __call__(self, batch: Batch) -> Batch:
        values = np.asarray(self.function(batch.pop(f"{self.field} columns")))
        return batch | {self.field: values.copy()}  # later steps write into it


@dataclass(frozen=True)
class Relative:
    """Subtract the field `origin` at each window's start, which the batch holds as `<field> origin`, [B, ...]."""

    field: str
    origin: str
    is_relative: np.ndarray  # for each channel
    turns: np.ndarray  # for each channel: the full turn of an angle, which takes the short way round, or else 0

    def __call__(self, batch: Batch) -> Batch:
        values = batch[self.field]
        moves = values - self._beside(values, batch.pop(f"{self.field} origin"))
        if self.turns.any():
            moves -= self.turns * np.rint(moves / np.where(self.turns, self.turns, np.inf))
        return batch | {self.field: moves}

    def undo(self, moves: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """An angle is not wrapped, so it lies within half a turn of its origin."""
        return moves + self._beside(moves, origin)

    def _beside(self, values: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """What is subtracted, with the axes of `values`."""
        origin = np.where(self.is_relative, origin, 0).astype(np.result_type(values.dtype, origin.dtype, np.float32))
        return np.expand_dims(origin, tuple(range(1, 1 + values.ndim - origin.ndim)))


@dataclass(frozen=True)
class NormalizeField:
    """Map values to (values - centre) / scale, as float32."""

    field: str
    shape: tuple[int, ...]  # of the field in a window of one step
    stats: Stats  # from which the constants were made
    centre: np.ndarray
    scale: np.ndarray

    def __call__(self, batch: Batch) -> Batch:
        values = batch[self.field]
        dtype = np.float32 if values.itemsize <= 4 else np.float64  # Unix times need float64
        values = values.astype(dtype, copy=False)
        # NumPy is slow over a short last axis, so the constants are first repeated to a whole window.
        window = values.shape[1:] if values[0].size < 2**16 else self.centre.shape
        values -= np.full(window, self.centre, dtype)
        values /= np.full(window, self.scale, dtype)
        return batch | {self.field: values.astype(np.float32, copy=False)}


@dataclass(frozen=True)
class ScaleLatents(NormalizeField):
    """Normalise by a VAE's constants. It multiplies, so that the result equals its diffusion pipeline's exactly."""

    def __call__(self, batch: Batch) -> Batch:
        # `centre` and `scale` are float64, so the VAE's float32 constants come back from them without any error.
        scaling = Scaling(self.centre.astype(np.float32), (1 / self.scale).astype(np.float32))
        return batch | {self.field: scaling.apply(batch[self.field])}


@dataclass(frozen=True)
class ClampField:
    field: str
    limit: float

    def __call__(self, batch: Batch) -> Batch:
        batch[self.field].clip(-self.limit, self.limit, out=batch[self.field])
        return batch


@dataclass(frozen=True)
class OneHot:
    field: str
    classes: int
    has_one_channel: bool  # if so, the classes replace that axis

    def __call__(self, batch: Batch) -> Batch:
        indices = batch[self.field][..., 0] if self.has_one_channel else batch[self.field]
        encoded = np.zeros((*indices.shape, self.classes), np.float32)
        encoded.reshape(-1)[np.arange(indices.size) * self.classes + indices.ravel()] = 1
        return batch | {self.field: encoded}

    def undo(self, scores: np.ndarray) -> np.ndarray:
        """The class with the highest score."""
        return scores.argmax(-1, keepdims=self.has_one_channel)


@dataclass(frozen=True)
class PadChannels:
    """Append zeros to the last axis, from `channels` up to `width`, and add `<field>_mask`."""

    field: str
    channels: int
    width: int

    def __call__(self, batch: Batch) -> Batch:
        values = batch[self.field]
        padded = np.zeros((*values.shape[:-1], self.width), values.dtype)
        padded[..., : self.channels] = values
        mask = np.tile(np.arange(self.width) < self.channels, values.size // self.channels)
        return batch | {self.field: padded, f"{self.field}_mask": mask.reshape(padded.shape)}

    def undo(self, values: Any) -> Any:
        return values[..., : self.channels]


@dataclass(frozen=True)
class GridLayout:
    """View [B, T, positions, C] with the `axes` after B, such as "cthw". A goal has no T, and its `axes` no "t"."""

    field: str
    grid: tuple[int, ...]
    axes: str

    def __call__(self, batch: Batch) -> Batch:
        values, stored = batch[self.field], "bthwc" if "t" in self.axes else "bhwc"
        values = values.reshape(*values.shape[: stored.index("h")], *self.grid, -1)
        return batch | {self.field: values.transpose(0, *map(stored.index, self.axes))}


@dataclass(frozen=True)
class JoinCameras:
    """Replace the fields `parts` by one `field`, and their `_is_pad` masks likewise."""

    field: str
    parts: tuple[str, ...]
    axis: int | None  # None stacks them on a new axis after B
    flatten: bool  # whether the joined [..., H, W, C] becomes [..., positions, C]

    def __call__(self, batch: Batch) -> Batch:
        parts = [batch.pop(name) if self.axis else batch.pop(name)[:, None] for name in self.parts]
        shape, axis = list(parts[0].shape), self.axis or 1
        shape[axis] *= len(parts)
        values = np.concatenate(parts, axis, out=np.empty(shape, parts[0].dtype))
        batch[self.field] = values.reshape(*shape[:-3], -1, shape[-1]) if self.flatten else values
        if masks := [batch.pop(f"{name}_is_pad") for name in self.parts if f"{name}_is_pad" in batch]:
            batch[f"{self.field}_is_pad"] = np.logical_or.reduce(masks)
        return batch


@dataclass(frozen=True)
class ToFramework:
    """Make each array contiguous, and a tensor if the framework is torch."""

    framework: str

    def __call__(self, batch: Batch) -> Batch:
        convert = framework_named(self.framework).convert
        for name in batch:  # in place, so that each copy can use the memory that the last one freed
            if not isinstance(batch[name], list):  # text stays a list, as a DataLoader gives it
                batch[name] = convert(np.ascontiguousarray(batch[name]))
        return batch


@dataclass(frozen=True)
class UserTransform:
    function: Callable[[Batch], Batch]

    def __call__(self, batch: Batch) -> Batch:
        if not isinstance(batch := self.function(batch), Mapping):
            raise JobError(f"`transform` returned {type(batch).__name__}. Return the batch, as a dict.")
        return batch


def normalizers(steps: Sequence[BatchStep]) -> dict[str, NormalizeField]:
    """The step that normalises or scales each field."""
    return {step.field: step for step in steps if isinstance(step, NormalizeField)}


def denormalize(steps: Sequence[BatchStep], name: str, values: Any) -> Any:
    """Undo the padding and the normalising of a field, for an array or a tensor on any device. It keeps its layout."""
    known, joins = normalizers(steps), [step for step in steps if isinstance(step, JoinCameras)]
    parts = next((join.parts for join in joins if join.field == name), (name,))
    if not set(parts) <= known.keys():
        raise JobError(f"`{name}` is not normalised. The normalised fields are: {some(known)}.")
    for step in steps:
        if isinstance(step, PadChannels) and step.field == name:
            values = step.undo(values)
    centre, scale = known[parts[0]].centre, known[parts[0]].scale
    arranging = [own for own in steps if isinstance(own, GridLayout | JoinCameras) and own.field in (name, *parts)]
    if arranging and (not joins or any(join.field == name for join in joins)):
        # The constants are laid out and joined like the values, as a batch of two windows.
        batch = {
            part: np.stack([np.full(known[part].shape, own) for own in (known[part].centre, known[part].scale)])
            for part in parts
        }
        for step in arranging:
            batch = step(batch)
        centre, scale = batch[name]
    if hasattr(values, "new_tensor"):
        return values * values.new_tensor(scale) + values.new_tensor(centre)
    return np.asarray(values) * scale + centre
