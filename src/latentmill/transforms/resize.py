"""Resizing and normalising on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentmill.core.errors import JobError
from latentmill.core.recipe import Recipe

Method = Literal["bilinear", "bicubic"]


@dataclass(frozen=True)
class Resize:
    size: tuple[int, int] | None = None  # height and width; None leaves the frames as they are
    fit: Literal["crop", "stretch"] = "crop"
    method: Method = "bilinear"
    before_crop: tuple[int, int] | None = None  # a larger size to scale to first, as DINOv2 does
    like_pillow: bool = True  # which made most models' training pictures; if not, plain interpolation of floats

    @classmethod
    def of_processor(cls, config: dict[str, Any], name: str) -> "Resize":
        """The resizing that a transformers `preprocessor_config.json` describes."""
        methods: dict[int, Method] = {2: "bilinear", 3: "bicubic"}
        method, size = methods.get(config.get("resample", 2)), _sides(config.get("size"))
        if not config.get("do_resize", True):
            return cls()
        if method is None or size is None:
            raise JobError(f"{name}: only a bilinear or bicubic resize to one `size` is supported. Change that file.")
        crop = _sides(config.get("crop_size")) if config.get("do_center_crop") else None
        keeps_aspect = "shortest_edge" in config["size"] if isinstance(config["size"], dict) else crop is not None
        if (share := config.get("crop_pct")) and size[0] < 384:  # ConvNeXt and ResNet
            return cls(size, "crop", method, (int(size[0] / share), int(size[1] / share)))
        return cls(crop or size, "crop" if keeps_aspect else "stretch", method, size)

    def overridden(self, recipe: Recipe) -> "Resize":
        """A model's own resizing, unless the job has `resize` or `fit`."""
        if recipe.resize == "none":
            return Resize()
        if recipe.resize is None and recipe.fit is None:
            return self
        return replace(self, size=recipe.resize or self.size, fit=recipe.fit or self.fit, before_crop=None)

    def fixed(self, recipe: Recipe) -> "Resize":
        """For a model that takes only its own size."""
        if recipe.resize not in (None, self.size):
            raise JobError(f"The `{recipe.encoder}` encoder takes only frames of {self.size}. Leave `resize` out.")
        return self.overridden(recipe)

    def __call__(self, frames: Tensor) -> Tensor:
        """Map uint8 [B, 3, H, W] to [B, 3, *size], from 0 to 255."""
        if self.size is None:
            return frames
        height, width = frames.shape[2:]
        cover = self.before_crop or self.size
        if self.fit == "stretch":
            scaled = cover
        elif height * cover[1] <= width * cover[0]:
            scaled = (cover[0], width * cover[0] // height)
        else:
            scaled = (height * cover[1] // width, cover[1])
        if scaled != (height, width) and not self.like_pillow:
            frames = F.interpolate(frames.float(), scaled, mode=self.method).clamp_(0, 255)
        elif scaled != (height, width):
            frames = (scale_bytes if frames.device.type == "cpu" else scale_floats)(frames, scaled, self.method)
        top, left = (scaled[0] - self.size[0]) // 2, (scaled[1] - self.size[1]) // 2
        return frames[:, :, top : top + self.size[0], left : left + self.size[1]]


class Normalise(nn.Module):
    def __init__(self, mean: Sequence[float], std: Sequence[float], top: float = 255) -> None:
        """`mean` and `std` apply to the pixels divided by `top`."""
        super().__init__()
        self.mean, self.std = (nn.Buffer(torch.tensor(values).view(-1, 1, 1).float() * top) for values in (mean, std))

    @classmethod
    def of_processor(cls, config: dict[str, Any]) -> "Normalise":
        top = 1 / config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
        if not config.get("do_normalize", True):
            return cls([0], [1], top)
        return cls(config.get("image_mean") or [0.5], config.get("image_std") or [0.5], top)

    def forward(self, frames: Tensor) -> Tensor:
        """Map RGB [B, 3, H, W], from 0 to 255, to float32."""
        return (frames - self.mean).div_(self.std)


def scale_bytes(frames: Tensor, size: tuple[int, int], method: Method) -> Tensor:
    return F.interpolate(frames, size, mode=method, antialias=True)


def scale_floats(frames: Tensor, size: tuple[int, int], method: Method) -> Tensor:
    """For devices with no uint8 kernel. Pillow scales the width, rounds, then scales the height."""
    values = frames.float()
    for step in ((frames.shape[2], size[1]), size):
        values = F.interpolate(values, step, mode=method, antialias=True).add_(0.5).floor_().clamp_(0, 255)
    return values.to(torch.uint8)


def _sides(size: Any) -> tuple[int, int] | None:
    if isinstance(size, dict):
        size = (size["height"], size["width"]) if size.get("height") else size.get("shortest_edge")
    return (size, size) if isinstance(size, int) else tuple(size) if size else None
