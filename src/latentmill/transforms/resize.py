"""Resizing and normalising on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentmill.core.errors import JobError
from latentmill.core.recipe import Recipe
from latentmill.core.specs import CameraSpec, Fit, Kernel, NormalizeSpec, Steps
from latentmill.transforms.kernels import scale_exactly

Method = Literal["bilinear", "bicubic"]


@dataclass(frozen=True)
class Resize:
    size: tuple[int, int] | None = None  # height and width; None leaves the frames as they are
    fit: Fit = "crop"
    method: Method = "bilinear"
    before_crop: tuple[int, int] | None = None  # a larger size to scale to first, as DINOv2 does
    like_pillow: bool = True  # which made most models' training pictures; if not, plain interpolation of floats
    kernel: Kernel | None = None  # with this or `antialias`, the job chooses the arithmetic, and nothing is rounded
    antialias: bool | None = None
    then: Steps = ()  # further sizes. One number is the short side
    only_size: tuple[int, int] | None = None  # of a model that takes no other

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

    def overridden(self, keys: CameraSpec) -> "Resize":
        """With the keys of a dataset, or of one of its cameras, in place of its own values."""
        antialias = self.antialias if keys.antialias is None else keys.antialias
        resize = replace(self, kernel=keys.kernel or self.kernel, antialias=antialias, fit=keys.fit or self.fit)
        if keys.resize is None:
            return replace(resize, before_crop=None) if keys.fit else resize
        if keys.resize == "none":
            return replace(resize, size=None, then=(), before_crop=None)
        steps: Any = (keys.resize,) if isinstance(keys.resize[0], int) else keys.resize
        return replace(resize, size=steps[0], then=steps[1:], before_crop=None)

    def fixed(self, recipe: Recipe) -> "Resize":
        """For a model that takes only its own size."""
        resize = replace(self, only_size=self.size).overridden(recipe)
        if not recipe.named_cameras and resize.fixed_size != self.size:
            raise JobError(f"The `{recipe.encoder}` encoder takes only frames of {self.size}. Leave `resize` out.")
        return resize

    @property
    def needs_size(self) -> bool:
        """Whether it has settings that would have no effect without a `size`."""
        return self.kernel is not None or self.antialias is not None or self.fit in ("pad", "keep")

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        """The size of its result, if that is the same for all frames."""
        is_fixed = self.fit != "keep" or any(isinstance(step, tuple) for step in self.then)
        return self.size_of(*self.size) if self.size and is_fixed else None

    def size_of(self, height: int, width: int) -> tuple[int, int]:
        """The size of its result for frames of this size."""
        if self.size is None:
            return height, width
        size = self._scaled_size(self.size, height, width) if self.fit == "keep" else self.size
        return self._next_step().size_of(*size) if self.then else size

    def __call__(self, frames: Tensor) -> Tensor:
        """Map [B, 3, H, W] to [B, 3, h, w], both from 0 to 255."""
        if self.size is None:
            return frames
        scaled = self._scaled_size(self.size, *frames.shape[2:])
        if scaled != frames.shape[2:]:
            frames = self._scale(frames, scaled)
        (height, width), (rows, columns) = self.size, scaled
        if self.fit == "pad":
            top, left = (height - rows) // 2, (width - columns) // 2
            frames = F.pad(frames, (left, width - columns - left, top, height - rows - top))
        elif self.fit != "keep":
            # Of an odd margin, torchvision takes the even half, and the processors of transformers the smaller one.
            top, left = ((round if self._is_exact else int)(margin / 2) for margin in (rows - height, columns - width))
            frames = frames[:, :, top : top + height, left : left + width]
        return self._next_step()(frames) if self.then else frames

    @property
    def _is_exact(self) -> bool:
        return self.kernel is not None or self.antialias is not None

    def _scaled_size(self, size: tuple[int, int], height: int, width: int) -> tuple[int, int]:
        """Before any cropping or padding."""
        target = self.before_crop or size
        if self.fit == "stretch":
            return target
        is_wider = height * target[1] <= width * target[0]
        if is_wider != (self.fit == "pad"):
            return target[0], max(1, width * target[0] // height)
        return max(1, height * target[1] // width), target[1]

    def _scale(self, frames: Tensor, size: tuple[int, int]) -> Tensor:
        if self._is_exact:
            return scale_exactly(frames, size, self.kernel or self.method, self.antialias is not False)
        if not self.like_pillow:
            return F.interpolate(frames.float(), size, mode=self.method).clamp_(0, 255)
        if frames.is_floating_point():  # after `augment`
            return scale_exactly(frames, size, self.method, antialias=True).clamp_(0, 255)
        return (scale_bytes if frames.device.type == "cpu" else scale_floats)(frames, size, self.method)

    def _next_step(self) -> "Resize":
        step = self.then[0]
        if isinstance(step, int):
            return replace(self, size=(step, step), fit="keep", then=self.then[1:])
        return replace(self, size=step, fit="stretch", then=self.then[1:])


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

    @property
    def spec(self) -> NormalizeSpec:
        mean, std = (tuple((values.flatten().double() / 255).tolist()) for values in (self.mean, self.std))
        return NormalizeSpec(mean=mean, std=std)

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
