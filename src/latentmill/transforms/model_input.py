"""What a model takes, unless the job says otherwise."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from latentmill.core.errors import JobError
from latentmill.core.specs import Fit
from latentmill.transforms.pixel_steps import Normalize, Sides

Mode = Literal["bilinear", "bicubic"]

CENTRED = Normalize((0.5,), (0.5,))  # from -1 to 1
IMAGENET = Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclass(frozen=True)
class ModelInput:
    size: Sides | None = None  # None leaves the frames as they are
    normalize: Normalize | None = None  # None for floats from 0 to 1
    fit: Fit = "crop"
    mode: Mode = "bilinear"
    before_crop: Sides | None = None  # a larger size to scale to first, as DINOv2 does
    like_pillow: bool = True  # which made most models' training pictures. If not, plain interpolation of floats
    is_only_size: bool = False
    takes_bytes: bool = False
    functions: Mapping[str, Callable[..., Any]] = field(
        default_factory=dict, compare=False
    )  # of each `call`, if loaded

    @classmethod
    def of_processor(cls, config: dict[str, Any], name: str) -> "ModelInput":
        """What a transformers `preprocessor_config.json` describes."""
        modes: dict[int, Mode] = {2: "bilinear", 3: "bicubic"}
        mode, size, normalize = modes.get(config.get("resample", 2)), _sides(config.get("size")), normalize_of(config)
        if not config.get("do_resize", True):
            return cls(None, normalize)
        if mode is None or size is None:
            raise JobError(f"{name}: only a bilinear or bicubic resize to one `size` is supported. Change that file.")
        crop = _sides(config.get("crop_size")) if config.get("do_center_crop") else None
        keeps_aspect = "shortest_edge" in config["size"] if isinstance(config["size"], dict) else crop is not None
        if (share := config.get("crop_pct")) and size[0] < 384:  # ConvNeXt and ResNet
            return cls(size, normalize, "crop", mode, (int(size[0] / share), int(size[1] / share)))
        return cls(crop or size, normalize, "crop" if keeps_aspect else "stretch", mode, size)


VAE_INPUT = ModelInput(normalize=CENTRED, mode="bicubic")


def normalize_of(config: dict[str, Any]) -> Normalize:
    """A processor's rescaling and normalising, as one step."""
    white = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    mean, std = (config.get(key) or [0.5] for key in ("image_mean", "image_std"))
    if not config.get("do_normalize", True):
        mean, std = [0], [1]
    return Normalize(*(tuple(value / white for value in values) for values in (mean, std)))


def _sides(size: Any) -> Sides | None:
    if isinstance(size, dict):
        size = (size["height"], size["width"]) if size.get("height") else size.get("shortest_edge")
    return (size, size) if isinstance(size, int) else tuple(size) if size else None
