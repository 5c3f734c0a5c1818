"""From the bytes that reach the device to the model's input: colours, each camera's steps, and tiling."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile

import torch
from torch import Tensor

from latentmill.core.errors import MisfitError
from latentmill.core.specs import MAX_FRAME_SIDE, FrameSpec
from latentmill.transforms import short_keys
from latentmill.transforms.augment import View
from latentmill.transforms.framing import Framing, Packed
from latentmill.transforms.model_input import ModelInput
from latentmill.transforms.pixel_steps import (
    Call,
    CenterCrop,
    Clamp,
    Crop,
    Normalize,
    Pad,
    PixelSteps,
    Resize,
    Round,
    Sides,
    as_bytes,
    as_floats,
    run,
)
from latentmill.transforms.tile import Tile
from latentmill.transforms.yuv import yuv_to_rgb

_SIZING = (Crop, Resize, CenterCrop, Pad, Clamp, Round)


@dataclass(frozen=True)
class Preprocessing:
    steps: Mapping[str | None, PixelSteps]  # by camera, and under None for those that have no list of their own
    tile: Tile | None
    gives_bytes: bool

    @classmethod
    def of(cls, spec: FrameSpec, model: ModelInput) -> "Preprocessing":
        return cls(short_keys.pixel_steps(spec, model), Tile(spec.tile) if spec.tile else None, model.takes_bytes)

    def __call__(self, frames: Tensor, framing: Framing, start: int = 0) -> Tensor:
        """Map uint8 frames to the model's input, [B, 3, H, W]. `start` is the number of the first."""
        if framing.only_first:
            first = self(frames[:1], replace(framing, only_first=False))
            pixels = first.new_zeros((len(frames), *first.shape[1:]))
            if not start:
                pixels[:1] = first
            return pixels
        if self.tile:
            return self._tiled(self.tile, frames, framing)
        return self._camera(frames, Packed(framing.camera, frames.shape[1:], framing.yuv), framing)

    def _camera(self, frames: Tensor, camera: Packed, framing: Framing) -> Tensor:
        """One camera's way from its decoded frames to the model."""
        pixels = (yuv_to_rgb(frames, camera.yuv) if camera.yuv else frames).permute(0, 3, 1, 2)
        steps, sizing = self._steps(camera.name), self.sizing(camera.name)
        if framing.is_resized:  # a decode process has run the first steps
            steps = steps[len(sizing) :]
        elif framing.augment:  # a view is a window of what a first `crop` leaves
            crops = int(bool(steps) and isinstance(steps[0], Crop))
            steps = (*steps[:crops], View(framing.augment, sizing[crops:]), *steps[len(sizing) :])
        return self._finish(run(steps, pixels))

    def sizing(self, camera: str | None) -> PixelSteps:
        """A camera's first steps, which only crop and resize. A decode process can run them."""
        return tuple(takewhile(lambda step: isinstance(step, _SIZING), self._steps(camera)))

    @property
    def changes_size(self) -> bool:
        return any(map(self.sizing, self.steps))

    def for_decoders(self) -> "Preprocessing":
        """Only the steps that a decode process runs, so that none of the user's code is sent there."""
        return replace(self, steps={camera: self.sizing(camera) for camera in self.steps})

    def normalizing(self, camera: str | None) -> tuple[Normalize, ...]:
        return tuple(step for step in self._steps(camera) if isinstance(step, Normalize))

    def for_viewing(self) -> "Preprocessing":
        """The same, with bytes that show the model's input as a picture. A `call` that was not imported is skipped."""

        def is_shown(step: object) -> bool:
            return type(step) not in (Normalize, Call)

        steps = {camera: tuple(filter(is_shown, own)) for camera, own in self.steps.items()}
        return replace(self, steps=steps, gives_bytes=True)

    def fixed_size(self) -> Sides | None:
        """The size of the model's input for most cameras, if it does not depend on the source."""
        if not self.tile:
            return _fixed_size(self._steps(None))
        cameras = {camera for row in self.tile.rows for camera in row if camera}
        sizes = {camera: size for camera in cameras if (size := _fixed_size(self._steps(camera)))}
        with suppress(MisfitError):  # the first frames will show it
            return self.tile.lay_out(sizes)[0] if sizes.keys() == cameras else None
        return None

    def _steps(self, camera: str | None) -> PixelSteps:
        return self.steps.get(camera, self.steps[None])

    def _finish(self, pixels: Tensor) -> Tensor:
        return as_bytes(pixels) if self.gives_bytes else as_floats(pixels)

    def _tiled(self, tile: Tile, frames: Tensor, framing: Framing) -> Tensor:
        parts = frames.split([math.prod(camera.shape) for camera in framing.packed], dim=1)
        cameras = {
            str(camera.name): self._camera(part.reshape(-1, *camera.shape), camera, framing)
            for camera, part in zip(framing.packed, parts, strict=True)
        }
        size, places = tile.lay_out({camera: (x.shape[2], x.shape[3]) for camera, x in cameras.items()})
        black = torch.zeros((len(frames), 3, *size), dtype=torch.uint8, device=frames.device)
        whole = self._finish(run(self.normalizing(None), black))
        for camera, top, left in places:
            height, width = cameras[camera].shape[2:]
            whole[:, :, top : top + height, left : left + width] = cameras[camera]
        return whole


def _fixed_size(steps: PixelSteps) -> Sides | None:
    """The size that the steps give both a wide and a tall picture. An empty batch shows it at no cost."""
    # A user's function may not take an empty batch, and may return any size. So only the steps after it count.
    steps = tuple(takewhile(lambda step: not isinstance(step, Call), reversed(steps)))[::-1]
    long, short = MAX_FRAME_SIDE, MAX_FRAME_SIDE // 2
    with suppress(MisfitError):
        wide, tall = (run(steps, torch.empty(0, 3, *size)).shape for size in ((short, long), (long, short)))
        return (wide[2], wide[3]) if wide == tall else None
    return None
