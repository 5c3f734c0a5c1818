"""Laying resized cameras out as one frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from latentmill.core.errors import MisfitError

Sizes = Mapping[str, tuple[int, int]]  # the height and width of each camera


class Place(NamedTuple):
    camera: str
    top: int
    left: int


@dataclass(frozen=True)
class Tile:
    rows: Sequence[Sequence[str | None]]  # None is a black cell

    def lay_out(self, sizes: Sizes) -> tuple[tuple[int, int], list[Place]]:
        """The size of the whole frame, and where each camera lies. Black cells share what their row has left."""
        width = self._width(sizes)
        places, top = [], 0
        for row in self.rows:
            height, left = _row_height(row, sizes), 0
            spare = width - _cameras_width(row, sizes)
            if spare < 0 or (spare and None not in row):
                raise _width_misfit(row, sizes, width)
            for camera in row:
                if camera:
                    places.append(Place(camera, top, left))
                left += sizes[camera][1] if camera else spare // row.count(None)
            top += height
        return (top, width), places

    def _width(self, sizes: Sizes) -> int:
        """That of the first row with no black cell. If there is none, a black cell is as wide as a camera beside it."""
        if full := [row for row in self.rows if None not in row]:
            return _cameras_width(full[0], sizes)
        return max(sum(sizes[camera or next(filter(None, row))][1] for camera in row) for row in self.rows)


def _cameras_width(row: Sequence[str | None], sizes: Sizes) -> int:
    return sum(sizes[camera][1] for camera in row if camera)


def _row_height(row: Sequence[str | None], sizes: Sizes) -> int:
    first, *others = filter(None, row)
    for camera in others:
        if sizes[camera][0] != sizes[first][0]:
            raise MisfitError(
                f"`tile` puts {first} and {camera} in one row, but they are {sizes[first][0]} and {sizes[camera][0]} "
                f"pixels high. Set `cameras.{camera}.resize: {[sizes[first][0], sizes[camera][1]]}`."
            )
    return sizes[first][0]


def _width_misfit(row: Sequence[str | None], sizes: Sizes, width: int) -> MisfitError:
    cameras, own_width = list(filter(None, row)), _cameras_width(row, sizes)
    height = max(1, round(sizes[cameras[0]][0] * width / own_width))
    widths = [(width + index) // len(cameras) for index in range(len(cameras))]
    fixes = (f"`cameras.{camera}.resize: {[height, own]}`" for camera, own in zip(cameras, widths, strict=True))
    return MisfitError(
        f"The rows of `tile` differ in width: that of {', '.join(cameras)} has {own_width} pixels, and another has "
        f"{width}. Set {' and '.join(fixes)}."
    )
