"""Resizing on the device, with the results of Pillow, which made the pictures that models were trained on."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from latentmill.core.errors import JobError
from latentmill.core.recipe import Recipe

Method = Literal["bilinear", "bicubic"]


@dataclass(frozen=True)
class Resize:
    size: tuple[int, int] | None = None  # height and width; None leaves the frames as they are
    fit: Literal["crop", "stretch"] = "crop"
    method: Method = "bilinear"
    before_crop: tuple[int, int] | None = None  # a larger size to scale to first, as DINOv2 does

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
        return cls(crop or size, "crop" if keeps_aspect else "stretch", method, size)

    def overridden(self, recipe: Recipe) -> "Resize":
        """A model's own resizing, unless the job has `resize` or `fit`."""
        if recipe.resize == "none":
            return Resize()
        if recipe.resize is None and recipe.fit is None:
            return self
        return replace(self, size=recipe.resize or self.size, fit=recipe.fit or "crop", before_crop=None)

    def __call__(self, frames: Tensor) -> Tensor:
        """Map uint8 [B, 3, H, W] to uint8 [B, 3, *size]."""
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
        if scaled != (height, width):
            frames = (scale_bytes if frames.device.type == "cpu" else scale_floats)(frames, scaled, self.method)
        top, left = (scaled[0] - self.size[0]) // 2, (scaled[1] - self.size[1]) // 2
        return frames[:, :, top : top + self.size[0], left : left + self.size[1]]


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
