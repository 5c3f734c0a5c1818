"""The parts of a job that shape the latents, and are therefore stored in a dataset's recipe."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt

MAX_FRAME_SIDE = 16_384


class Section(BaseModel):
    """A part of the job file. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_size(value: Any) -> Any:
    if str(value).lower() == "none":
        return "none"
    sides = as_list(value)
    if len(sides) not in (1, 2) or not all(str(side).isdecimal() and 0 < int(side) <= MAX_FRAME_SIDE for side in sides):
        raise ValueError(f"write [height, width], each from 1 to {MAX_FRAME_SIDE}, or `none`")
    return int(sides[0]), int(sides[-1])


Size = Annotated[tuple[int, int] | Literal["none"], BeforeValidator(_as_size)]
Direction = Literal["leaving", "arriving"]


class PixelSpec(Section):
    """How to interpret the source's pixel values, where its files do not say."""

    range: Annotated[Literal[1, 255], BeforeValidator(lambda value: float(str(value)))] | None = None
    channels: Literal["first", "last"] | None = None
    order: Literal["rgb", "bgr"] = "rgb"
    flip: Literal["none", "vertical", "horizontal", "both"] = "none"


class ClipSpec(Section):
    frames: PositiveInt
    hop: PositiveInt | None = None
