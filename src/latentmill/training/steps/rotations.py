"""Rotations in several forms, to matrices [..., 3, 3] and back. SciPy would be too large for the light install."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from latentmill.core.errors import JobError

_GIMBAL_LOCK = 1e-7  # the cosine of a pitch below which roll and yaw cannot be told apart


class Form(NamedTuple):
    channels: int
    to_matrix: Callable[[np.ndarray], np.ndarray]
    from_matrix: Callable[[np.ndarray], np.ndarray]


def inverted(matrices: np.ndarray) -> np.ndarray:
    return matrices.swapaxes(-1, -2)


def _matrix(*rows: list[np.ndarray]) -> np.ndarray:
    return np.stack([np.stack(row, -1) for row in rows], -2)


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    if (lengths == 0).any():
        raise JobError("A pose has zeros in place of a rotation. Check `rotation`, or leave those episodes out.")
    return vectors / lengths


def _from_quaternion(xyzw: np.ndarray) -> np.ndarray:
    x, y, z, w = np.moveaxis(_unit(xyzw), -1, 0)
    return 2 * _matrix(
        [0.5 - y * y - z * z, x * y - z * w, x * z + y * w],
        [x * y + z * w, 0.5 - x * x - z * z, y * z - x * w],
        [x * z - y * w, y * z + x * w, 0.5 - x * x - y * y],
    )


def _to_quaternion(matrices: np.ndarray) -> np.ndarray:
    """As x, y, z, w. Of a rotation's two quaternions, it is the one whose w is not negative."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = np.moveaxis(matrices, (-2, -1), (0, 1))
    # Each row is the quaternion times four times one of its own components. The largest is the most accurate.
    rows = _matrix(
        [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
        [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
        [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
        [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
    )
    largest = rows.diagonal(0, -2, -1).argmax(-1)
    xyzw = _unit(np.take_along_axis(rows, largest[..., None, None], -2)[..., 0, :])
    return np.where(xyzw[..., 3:] < 0, -xyzw, xyzw)


def _from_rotvec(vectors: np.ndarray) -> np.ndarray:
    half = np.linalg.norm(vectors, axis=-1, keepdims=True) / 2
    return _from_quaternion(np.concatenate([vectors * np.sinc(half / np.pi) / 2, np.cos(half)], -1))


def _to_rotvec(matrices: np.ndarray) -> np.ndarray:
    xyz, w = np.split(_to_quaternion(matrices), [3], -1)
    half = np.arctan2(np.linalg.norm(xyz, axis=-1, keepdims=True), w)
    return 2 * xyz / np.sinc(half / np.pi)


def _from_euler(angles: np.ndarray) -> np.ndarray:
    """About the fixed x axis, then y, then z."""
    (sin_x, sin_y, sin_z), (cos_x, cos_y, cos_z) = (np.moveaxis(own(angles), -1, 0) for own in (np.sin, np.cos))
    return _matrix(
        [cos_z * cos_y, cos_z * sin_y * sin_x - sin_z * cos_x, cos_z * sin_y * cos_x + sin_z * sin_x],
        [sin_z * cos_y, sin_z * sin_y * sin_x + cos_z * cos_x, sin_z * sin_y * cos_x - cos_z * sin_x],
        [-sin_y, cos_y * sin_x, cos_y * cos_x],
    )


def _to_euler(matrices: np.ndarray) -> np.ndarray:
    (xx, xy, xz), (yx, yy, yz), (zx, _, _) = np.moveaxis(matrices, (-2, -1), (0, 1))
    cos_y = np.hypot(xx, yx)
    z = np.where(cos_y < _GIMBAL_LOCK, 0, np.arctan2(yx, xx))
    # The roll is found with the yaw undone, so it makes up for the yaw's error near gimbal lock.
    x = np.arctan2(np.sin(z) * xz - np.cos(z) * yz, np.cos(z) * yy - np.sin(z) * xy)
    return np.stack([x, np.arctan2(-zx, cos_y), z], -1)


def _from_two_rows(values: np.ndarray) -> np.ndarray:
    """A model's output need not be orthonormal, so the second row is made so (Gram-Schmidt)."""
    first, second = _unit(values[..., :3]), values[..., 3:]
    second = _unit(second - first * (first * second).sum(-1, keepdims=True))
    return np.stack([first, second, np.cross(first, second)], -2)


def _flat(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(*rows.shape[:-2], rows.shape[-2] * 3)


FORMS = {
    "euler_xyz": Form(3, _from_euler, _to_euler),
    "rotvec": Form(3, _from_rotvec, _to_rotvec),
    "quat_xyzw": Form(4, _from_quaternion, _to_quaternion),
    "quat_wxyz": Form(4, lambda q: _from_quaternion(np.roll(q, -1, -1)), lambda m: np.roll(_to_quaternion(m), 1, -1)),
    "rot6d": Form(6, lambda values: inverted(_from_two_rows(values)), lambda m: _flat(inverted(m)[..., :2, :])),
    "rot6d_rows": Form(6, _from_two_rows, lambda m: _flat(m[..., :2, :])),
    "matrix": Form(9, lambda values: _from_two_rows(values[..., :6]), _flat),
}
