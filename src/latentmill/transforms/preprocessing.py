"""From the bytes that reach the device to the model's input: colours, crop, augment, resize, tile and normalize."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from latentmill.core.episode import Yuv
from latentmill.core.errors import JobError, MisfitError
from latentmill.core.specs import CameraSpec, FrameSpec, NormalizeSpec
from latentmill.transforms.augment import Augment
from latentmill.transforms.crop import Crop
from latentmill.transforms.framing import Framing
from latentmill.transforms.kernels import scale_exactly
from latentmill.transforms.resize import Resize
from latentmill.transforms.tile import Tile
from latentmill.transforms.yuv import yuv_to_rgb

UNIT_RANGE = NormalizeSpec(mean=(0, 0, 0), std=(1, 1, 1))


@dataclass(frozen=True)
class Renormalise:
    """Changes pixels so that the model's `own` normalisation turns them into what `wanted` gives."""

    wanted: NormalizeSpec
    own: NormalizeSpec

    def __call__(self, frames: Tensor) -> Tensor:
        mean, std, own_mean, own_std = (
            _levels(values, frames.device)
            for values in (self.wanted.mean, self.wanted.std, self.own.mean, self.own.std)
        )
        return (frames - mean).mul_(own_std / std).add_(own_mean)


@dataclass(frozen=True)
class CameraTransform:
    crop: Crop | None
    resize: Resize
    renormalise: Renormalise | None

    def __call__(self, frames: Tensor, yuv: Yuv | None, framing: Framing) -> Tensor:
        """Map uint8 YUV planes or RGB [B, H, W, 3] to [B, 3, h, w]."""
        pixels = (yuv_to_rgb(frames, yuv) if yuv else frames).permute(0, 3, 1, 2)
        pixels = pixels if framing.is_resized else self._resized(pixels, framing.augment)
        return self.renormalise(pixels) if self.renormalise else pixels

    def on_host(self, frames: np.ndarray) -> np.ndarray:
        """Crop and resize RGB uint8 [B, H, W, 3] to [B, h, w, 3]. The result is float32 unless the resize rounds."""
        pixels = torch.from_numpy(np.require(frames, requirements="W")).permute(0, 3, 1, 2)
        return self._resized(pixels, None).permute(0, 2, 3, 1).numpy()

    def _resized(self, frames: Tensor, augment: Augment | None) -> Tensor:
        frames = self.crop(frames) if self.crop else frames
        pixels = self.resize(augment(frames) if augment else frames)
        if augment and pixels.shape[2:] != (size := self.resize.size_of(*frames.shape[2:])):
            pixels = scale_exactly(pixels, size, "bilinear", antialias=True)  # all views have one size
        return pixels


class Preprocessing:
    def __init__(self, spec: FrameSpec, resize: Resize, own: NormalizeSpec | None = UNIT_RANGE) -> None:
        """`resize` has the dataset's keys already. `own` is the model's normalisation, or None if it takes bytes."""
        self._own, self._tile = own, Tile(spec.tile) if spec.tile else None
        self._usual = self._transform(spec, resize, CameraTransform(None, resize, None))
        self._special = {
            camera: self._transform(keys, resize.overridden(keys), self._usual)
            for camera, keys in spec.special_cameras.items()
        }
        resizes = [each.resize for each in (self._usual, *self._special.values())]
        if not any(each.size for each in resizes) and any(each.needs_size for each in resizes):
            raise JobError(
                "`kernel`, `antialias`, `fit: pad` and `fit: keep` need a size, and this model has none of its own. "
                "Add one, such as `resize: [256, 256]`."
            )

    def __call__(self, frames: Tensor, framing: Framing, start: int = 0) -> Tensor:
        """Map uint8 frames to [B, 3, H, W], where 0 is black and 255 is white. `start` is the number of the first."""
        if framing.only_first:
            first = self(frames[:1], replace(framing, only_first=False))
            zero = _levels((self._own or UNIT_RANGE).mean, frames.device)
            pixels = zero.expand(len(frames), *first.shape[1:]).clone()
            if not start:
                pixels[:1] = first
        elif self._tile:
            pixels = self._tiled(self._tile, frames, framing)
        else:
            pixels = self._of(framing.camera)(frames, framing.yuv, framing)
        return pixels if self._own else as_bytes(pixels)

    @property
    def changes_size(self) -> bool:
        return any(map(self.resizing, (None, *self._special)))

    def resizing(self, camera: str | None) -> CameraTransform | None:
        """The part of a camera's transform that a decode process can do, if there is any."""
        own = self._of(camera)
        return replace(own, renormalise=None) if own.crop or own.resize.size else None

    def fixed_size(self) -> tuple[int, int] | None:
        """The size of the model's input for most cameras, if it does not depend on the source."""
        if not self._tile:
            return self._usual.resize.fixed_size
        cameras = [camera for row in self._tile.rows for camera in row if camera]
        sizes = {camera: size for camera in cameras if (size := self._of(camera).resize.fixed_size)}
        with suppress(MisfitError):  # the first frames will show it
            return self._tile.lay_out(sizes)[0] if sizes.keys() == set(cameras) else None
        return None

    def _of(self, camera: str | None) -> CameraTransform:
        return self._special.get(camera or "", self._usual)

    def _tiled(self, tile: Tile, frames: Tensor, framing: Framing) -> Tensor:
        parts = frames.split([math.prod(part.shape) for part in framing.packed], dim=1)
        cameras = {
            camera: self._of(camera)(part.reshape(-1, *shape), yuv, framing)
            for (camera, shape, yuv), part in zip(framing.packed, parts, strict=True)
        }
        size, places = tile.lay_out({camera: (x.shape[2], x.shape[3]) for camera, x in cameras.items()})
        whole = torch.zeros((len(frames), 3, *size), device=frames.device)
        whole = self._usual.renormalise(whole) if self._usual.renormalise else whole
        for camera, top, left in places:
            height, width = cameras[camera].shape[2:]
            whole[:, :, top : top + height, left : left + width] = cameras[camera]
        return whole

    def _transform(self, keys: CameraSpec, resize: Resize, inherited: CameraTransform) -> CameraTransform:
        if keys.normalize and not self._own:
            raise JobError(
                "`normalize` does not fit a model that takes bytes and normalises them itself. Leave `normalize` out, "
                "or use a `python` encoder with `input: float`."
            )
        renormalise = Renormalise(keys.normalize, self._own) if keys.normalize and self._own else None
        return CameraTransform(
            Crop(*keys.crop) if keys.crop else inherited.crop, resize, renormalise or inherited.renormalise
        )


def as_bytes(pixels: Tensor) -> Tensor:
    return pixels.round().clamp_(0, 255).to(torch.uint8) if pixels.is_floating_point() else pixels


@lru_cache(64)
def _levels(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Map a value for each channel from 0..1 to 0..255, as [3, 1, 1]."""
    return torch.tensor([255 * value for value in values], dtype=torch.float32, device=device).view(-1, 1, 1)
