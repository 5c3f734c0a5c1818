"""`latentmill.PoseDelta`: actions as the moves between poses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from latentmill.core.errors import JobError
from latentmill.training.arguments import check_choice
from latentmill.training.steps.rotations import FORMS, inverted

Rotation = Literal["euler_xyz", "rotvec", "quat_xyzw", "quat_wxyz", "rot6d", "rot6d_rows", "matrix"]


@dataclass(frozen=True)
class PoseDelta:
    """A function for `derive`. It maps the R poses of the column `field` to R - 1 moves.

    A pose is three channels of position, a `rotation`, and any further channels. A move is from the `previous` pose or
    from the one at the `start`, along the axes of the `gripper` in that pose or of the `world`. It has a translation,
    a rotation as `output`, and the later pose's further channels.
    """

    field: str
    rotation: Rotation
    frame: Literal["gripper", "world"] = "gripper"
    origin: Literal["previous", "start"] = "previous"
    output: Rotation = "rotvec"

    def __post_init__(self) -> None:
        check_choice("rotation", self.rotation, list(FORMS))
        check_choice("frame", self.frame, ("gripper", "world"))
        check_choice("origin", self.origin, ("previous", "start"))
        check_choice("output", self.output, list(FORMS))

    def __call__(self, columns: Mapping[str, Any]) -> np.ndarray:
        """Map poses [..., R, C] to moves [..., R - 1, C']. They are float32, unless the poses need float64."""
        poses = np.asarray(columns[self.field])
        positions, rotations, further = self._parts(poses, self.rotation, least_axes=2)
        earlier = slice(0, 1 if self.origin == "start" else -1)
        back = inverted(rotations[..., earlier, :, :])
        shifts = positions[..., 1:, :] - positions[..., earlier, :]
        if self.frame == "gripper":
            shifts, turns = _rotated(back, shifts), back @ rotations[..., 1:, :, :]
        else:
            turns = rotations[..., 1:, :, :] @ back
        moves = np.concatenate([shifts, FORMS[self.output].from_matrix(turns), further[..., 1:, :]], -1)
        return moves.astype(np.result_type(poses.dtype, np.float32))

    def inverse(self, moves: Any, start: Any) -> np.ndarray:
        """Return the poses [..., n, C] that the `moves` [..., n, C'] lead to from the pose `start` [..., C]."""
        moves, start = np.asarray(moves), np.asarray(start)
        shifts, turns, further = self._parts(moves, self.output, least_axes=2)
        position, rotation, _ = self._parts(start, self.rotation, least_axes=1)
        positions, rotations = np.empty_like(shifts), np.empty_like(turns)
        for row in range(moves.shape[-2]):
            shift, turn = shifts[..., row, :], turns[..., row, :, :]
            if self.frame == "gripper":
                reached = position + _rotated(rotation, shift), rotation @ turn
            else:
                reached = position + shift, turn @ rotation
            positions[..., row, :], rotations[..., row, :, :] = reached
            if self.origin == "previous":
                position, rotation = reached
        poses = np.concatenate([positions, FORMS[self.rotation].from_matrix(rotations), further], -1)
        return poses.astype(np.result_type(moves.dtype, start.dtype, np.float32))

    def _parts(self, values: np.ndarray, form: str, least_axes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The positions, the rotations as matrices, and the further channels, in float64."""
        end = 3 + FORMS[form].channels
        if values.ndim < least_axes or values.shape[-1] < end:
            raise JobError(
                f"A position and a rotation as {form!r} take {end} channels in each row, and `PoseDelta` of "
                f"`{self.field}` got the shape {values.shape}. Check `rotation`, or build the pose in a function."
            )
        positions, rotations, further = np.split(values.astype(np.float64), [3, end], -1)
        return positions, FORMS[form].to_matrix(rotations), further


def _rotated(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[..., None])[..., 0]
