"""The parts of a job that shape the latents, and are therefore stored in a dataset's recipe."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
)

MAX_FRAME_SIDE = 16_384


class Section(BaseModel):
    """A part of the job file. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def as_sides(value: Any, others: str = "") -> tuple[int, int]:
    sides = as_list(value)
    if len(sides) not in (1, 2) or not all(str(side).isdecimal() and 0 < int(side) <= MAX_FRAME_SIDE for side in sides):
        raise ValueError(f"write [height, width], each from 1 to {MAX_FRAME_SIDE}{others}")
    return int(sides[0]), int(sides[-1])


def _as_size(value: Any) -> Any:
    """One number is a square. In a later step, to which `fit` does not apply, it stays a number: the short side."""
    if str(value).lower() == "none":
        return "none"
    if not any(isinstance(step, list | tuple) for step in as_list(value)):
        return as_sides(value, ", a list of such sizes, or `none`")
    first, *later = value
    steps = [as_sides(step) if isinstance(step, list | tuple) else as_sides(step)[0] for step in later]
    return (as_sides(first), *steps) if steps else as_sides(first)


def _as_box(value: Any) -> Any:
    if len(as_list(value)) != 4:
        raise ValueError("write [top, left, height, width]")
    return value


def _as_channels(value: Any) -> Any:
    if len(values := as_list(value)) not in (1, 3):
        raise ValueError("write one number, or one each for red, green and blue")
    return list(values) * (3 // len(values))


def _as_camera_specs(value: Any) -> Any:
    if isinstance(value, dict):
        return {camera: {} if keys is None else keys for camera, keys in value.items()}
    return {str(camera): {} for camera in as_list(value)}


def _as_rows(value: Any) -> Any:
    if not all(isinstance(row, list | tuple) and any(row) for row in as_list(value) or [None]):
        raise ValueError("write a list of rows, each with a camera or more, such as [[high], [left, right]]")
    return value


def _none_if(default: Any) -> AfterValidator:
    """A key at its default is None, and so stays out of the recipe's hash."""
    return AfterValidator(lambda value: None if value == default else value)


Steps = tuple[tuple[int, int] | int, ...]
Size = Annotated[tuple[int, int] | Literal["none"] | Steps, BeforeValidator(_as_size)]
Box = Annotated[tuple[NonNegativeInt, NonNegativeInt, PositiveInt, PositiveInt], BeforeValidator(_as_box)]
Means = Annotated[tuple[FiniteFloat, ...], BeforeValidator(_as_channels)]
Deviations = Annotated[tuple[Annotated[FiniteFloat, Field(gt=0)], ...], BeforeValidator(_as_channels)]
Fit = Literal["crop", "stretch", "pad", "keep"]
Kernel = Literal["bilinear", "bicubic", "nearest", "lanczos", "area"]
Direction = Literal["leaving", "arriving"]


class PixelSpec(Section):
    """How to interpret the source's pixel values, where its files do not say."""

    range: Annotated[PositiveInt, BeforeValidator(lambda value: float(str(value)))] | None = None  # what is white
    channels: Literal["first", "last"] | None = None
    order: Literal["rgb", "bgr"] = "rgb"
    flip: Literal["none", "vertical", "horizontal", "both"] = "none"


class ClipSpec(Section):
    frames: PositiveInt
    hop: PositiveInt | None = None
    stride: Annotated[PositiveInt | None, _none_if(1)] = None
    count: PositiveInt | None = None
    last: Annotated[Literal["keep", "drop", "pad"] | None, _none_if("keep")] = None
    starts: PositiveInt | None = None

    @field_validator("starts")
    @classmethod
    def _alone_places_clips(cls, starts: int | None, info: ValidationInfo) -> int | None:
        if starts and (other := next((key for key in ("hop", "count") if info.data.get(key)), None)):
            raise ValueError(f"`starts` and `{other}` both choose the clips. Leave one out")
        return starts

    @model_serializer(mode="wrap")
    def _without_unset(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Earlier releases refuse a stored clip with any key but `frames` and `hop`."""
        return {key: value for key, value in serialize(self).items() if value is not None or key == "hop"}


class SegmentSpec(Section):
    key: str  # in the episode's metadata
    start: str = "start_frame"
    end: str = "end_frame"
    text: str | None = None  # None for `action_text`, or else `text`


class NormalizeSpec(Section):
    """For values from 0 to 1."""

    mean: Means
    std: Deviations


class AugmentSpec(Section):
    views: PositiveInt
    crop: Annotated[float, Field(gt=0, le=1)] = 1.0
    color: Annotated[float, Field(ge=0, le=1)] = 0.0


class CameraSpec(Section):
    """The pixel keys, which a dataset has for all of its cameras, and each camera may have for itself."""

    crop: Box | None = None
    resize: Size | None = None
    fit: Fit | None = None
    kernel: Kernel | None = None
    antialias: bool | None = None
    normalize: NormalizeSpec | None = None
    transforms: tuple[JsonValue, ...] | None = None  # in place of the keys above. `transforms.listed` reads them


class FrameSpec(CameraSpec):
    """All keys of a dataset that decide what its model sees. Each is None by default."""

    cameras: Annotated[dict[str, CameraSpec], BeforeValidator(_as_camera_specs), Field(min_length=1)] | None = None
    tile: Annotated[tuple[tuple[str | None, ...], ...], BeforeValidator(_as_rows)] | None = None
    augment: AugmentSpec | None = None
    segments: Annotated[SegmentSpec, BeforeValidator(lambda v: {"key": v} if isinstance(v, str) else v)] | None = None
    clip: ClipSpec | None = None
    each_frame: Annotated[bool | None, _none_if(False)] = None
    condition: Literal["first_frame", "frame"] | None = None

    @field_validator("tile")
    @classmethod
    def _tiles_every_camera(cls, rows: Any, info: ValidationInfo) -> Any:
        for camera in (info.data.get("cameras") or ()) if rows else ():
            if not any(camera in row for row in rows):
                raise ValueError(f"it lacks `{camera}`. Add that camera to a row, or remove it from `cameras`")
        return rows

    @field_validator("augment")
    @classmethod
    def _changes_something(cls, augment: AugmentSpec | None) -> AugmentSpec | None:
        if augment and (augment.crop, augment.color) == (1, 0):
            raise ValueError("its views would all be the same. Add `crop: 0.9` or `color: 0.2`")
        return augment

    @property
    def named_cameras(self) -> list[str]:
        """Those that the dataset encodes. Empty for all of the source's."""
        tiled = (camera for row in self.tile or () for camera in row if camera)
        return list(dict.fromkeys(tiled) or self.cameras or ())

    @property
    def special_cameras(self) -> dict[str, CameraSpec]:
        """Those with pixel keys of their own."""
        return {camera: keys for camera, keys in (self.cameras or {}).items() if keys.model_dump(exclude_none=True)}

    @property
    def frame_keys(self) -> dict[str, Any]:
        return self.model_dump(include=set(FrameSpec.model_fields), exclude_none=True)
