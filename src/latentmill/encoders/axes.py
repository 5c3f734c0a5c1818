"""The `axes` of a user's model: the order in which it takes pixels, and what the axes of its outputs mean."""

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from latentmill.core.specs import Section

if TYPE_CHECKING:  # planning reads the axes, and imports no torch
    from torch import Tensor

_STORED_ORDER = "bthwnc"


def _check_input(axes: str) -> str:
    if "".join(sorted(axes)) not in ("bchw", "bchtw", "chtw"):
        raise ValueError("write b, c, h and w once each, as in bchw, and t too for a video model, as in bcthw")
    return axes


def _check_output(axes: Any) -> Any:
    for own in axes.values() if isinstance(axes, dict) and axes else [axes]:
        letters = re.sub("[()]", "", own) if isinstance(own, str) else ""
        if not letters or not re.fullmatch(r"([bthwnc]|\([bthwn]+\))+", own) or len(set(letters)) < len(letters):
            raise ValueError("write some of b, t, c, h, w and n, once each, as in bchw or b(thw)c")
        if ("h" in own) != ("w" in own) or any(len(set(group) & set("hwn")) == 3 for group in _groups(own)):
            raise ValueError("write h and w together, or n in their place")
        if any(len(group) > 1 and len(set(group) & set("hw")) == 1 for group in _groups(own)):
            raise ValueError("put h and w in the same parentheses")
    if isinstance(axes, dict) and len({"h" in own for own in axes.values()}) > 1:
        raise ValueError("all fields have h and w, or none has. Give the others a dataset of their own")
    return axes


class Axes(Section):
    input: Annotated[str, AfterValidator(_check_input)] | None = None
    output: Annotated[str | dict[str, str], BeforeValidator(_check_output)] | None = None  # for all fields, or each

    @property
    def outputs(self) -> list[str]:
        return list(self.output.values()) if isinstance(self.output, dict) else [self.output] if self.output else []


def arranged(pixels: "Tensor", axes: str) -> "Tensor":
    """View frames [B, 3, H, W] in the order of `axes`. With `t` there, they are one video."""
    if "b" in axes and "t" in axes:
        return pixels[None].permute(*map("btchw".index, axes))
    return pixels.permute(*map("bchw".index, axes.replace("t", "b")))


def as_steps(output: "Tensor", axes: str, sizes: Mapping[str, int], picture: tuple[int, int]) -> "Tensor":
    """View an output as [steps, h, w, n, c], less the axes that it lacks. Raises ValueError if `axes` do not fit.

    `sizes` are those that b and t must have. `picture` is the height and width of the model's input.
    """
    groups, found = _groups(axes), dict[str, int]()
    if len(groups) != output.ndim:
        raise ValueError(f"it has {output.ndim} axes, not {len(groups)}")
    for group, size in zip(groups, output.shape, strict=True):
        found |= _split(group, size, sizes, picture)
    for letter, size in sizes.items():
        if found.get(letter, 1) != size:
            raise ValueError(f"`{letter}` should have the size {size}")
    order = sorted(found, key=_STORED_ORDER.index)
    ordered = output.reshape(*found.values()).permute(*map(list(found).index, order))
    return ordered.reshape(math.prod(sizes.values()), *(found[letter] for letter in order if letter not in sizes))


def _groups(axes: str) -> list[str]:
    """The letters of each axis. Those in parentheses were flattened into one."""
    return [group.strip("()") for group in re.findall(r"\(\w+\)|\w", axes)]


def _split(group: str, size: int, sizes: Mapping[str, int], picture: tuple[int, int]) -> dict[str, int]:
    """The size of each letter of one axis. A flattened grid must have the picture's aspect ratio."""
    if len(group) == 1:
        return {group: size}
    rest = size // math.prod(sizes[letter] for letter in group if letter in sizes)
    height = math.isqrt(rest * picture[0] // picture[1])
    known = {"n": rest, "h": height, "w": height * picture[1] // picture[0], **sizes}
    if math.prod(known[letter] for letter in group) != size:
        raise ValueError(f"its axis of {size} does not divide into ({group})")
    return {letter: known[letter] for letter in group}
