"""`PoseDelta`, against SciPy."""

import itertools
import json
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import latentmill
from latentmill import PoseDelta

pytestmark = pytest.mark.filterwarnings("ignore:Gimbal lock")


def from_two_rows(values):
    return Rotation.from_matrix(np.stack([values[:, :3], values[:, 3:], np.cross(values[:, :3], values[:, 3:])], 1))


# How SciPy writes and reads each form.
FORMS = {
    "euler_xyz": (lambda r: r.as_euler("xyz"), lambda x: Rotation.from_euler("xyz", x)),
    "rotvec": (Rotation.as_rotvec, Rotation.from_rotvec),
    "quat_xyzw": (lambda r: r.as_quat(canonical=True), Rotation.from_quat),
    "quat_wxyz": (
        lambda r: r.as_quat(canonical=True)[:, [3, 0, 1, 2]],
        lambda x: Rotation.from_quat(x[:, [1, 2, 3, 0]]),
    ),
    "rot6d": (lambda r: r.inv().as_matrix()[:, :2].reshape(-1, 6), lambda x: from_two_rows(x).inv()),
    "rot6d_rows": (lambda r: r.as_matrix()[:, :2].reshape(-1, 6), from_two_rows),
    "matrix": (lambda r: r.as_matrix().reshape(-1, 9), lambda x: Rotation.from_matrix(x.reshape(-1, 3, 3))),
}
EDGES = [turn * np.pi + miss for turn in (-1, -0.5, 0, 0.5, 1) for miss in (-1e-3, -1e-6, -1e-9, 0, 1e-9, 1e-6, 1e-3)]
ANGLES = st.tuples(*[st.sampled_from(EDGES) | st.floats(-7, 7)] * 3)


def assert_same_rotations(found, expected):
    assert (found * expected.inv()).magnitude().max() < 1e-6


@pytest.mark.parametrize("rotation", FORMS)
@settings(max_examples=4)
@given(angles=st.lists(ANGLES, min_size=1, max_size=8), seed=st.integers(0, 99))
def test_moves_equal_scipy_s_and_lead_back_to_the_poses(rotation, angles, seed):
    random = np.random.default_rng(seed)
    # From no rotation, a move is the next rotation itself, so moves also reach ±π and gimbal lock.
    angles = [(0, 0, 0), *angles, (0, 0, 0), *random.choice(EDGES, (40, 3)), *random.uniform(-4, 4, (20, 3))]
    angles = np.roll(angles, -(seed % 2), 0)
    rotations, positions = Rotation.from_euler("xyz", angles), random.normal(size=(len(angles), 3))
    written = angles if rotation == "euler_xyz" else FORMS[rotation][0](rotations)
    if rotation.startswith("quat"):
        written = written * random.choice([-1, 1, -1.01], (len(angles), 1))
    poses = np.concatenate([positions, written, grippers := random.random((len(angles), 2))], 1)

    for frame, origin, output in itertools.product(["gripper", "world"], ["previous", "start"], FORMS):
        earlier = np.arange(len(poses) - 1) * (origin == "previous")
        back, shifts = rotations[earlier].inv(), positions[1:] - positions[earlier]
        shifts, turns = (
            (shifts, rotations[1:] * back) if frame == "world" else (back.apply(shifts), back * rotations[1:])
        )
        delta = PoseDelta("pose", rotation, frame, origin, output)
        [moves] = delta({"pose": poses[None]})
        write, read = FORMS[output]
        np.testing.assert_allclose(moves[:, [0, 1, 2, -2, -1]], np.hstack([shifts, grippers[1:]]), atol=1e-9)
        assert_same_rotations(read(moves[:, 3:-2]), turns)
        # Where a rotation can be written in two ways, rounding decides between them.
        euler = np.abs(turns.as_euler("xyz"))
        is_clear = (turns.magnitude() < np.pi - 1e-7) & (euler < np.pi * np.array([1, 0.5, 1]) - 1e-5).all(1)
        np.testing.assert_allclose(moves[is_clear, 3:-2], write(turns)[is_clear], atol=1e-8)

        [reached] = delta.inverse(moves[None], poses[None, 0])
        np.testing.assert_allclose(reached[:, [0, 1, 2, -2, -1]], poses[1:, [0, 1, 2, -2, -1]], atol=1e-5)
        assert_same_rotations(FORMS[rotation][1](reached[:, 3:-2]), rotations[1:])


def test_a_small_turn_across_the_seam_is_small():
    poses = np.array([[0, 0, 0, 0, 0, 3.1], [0, 0, 0, 0, 0, -3.1]], np.float32)
    moves = PoseDelta("pose", "euler_xyz")({"pose": poses})
    assert moves.dtype == np.float32
    np.testing.assert_allclose(moves, [[0, 0, 0, 0, 0, 2 * np.pi - 6.2]], atol=1e-6)


def test_it_is_made_of_plain_values():
    delta = PoseDelta("pose", "quat_wxyz", frame="world", origin="start", output="rot6d")
    assert PoseDelta(**json.loads(json.dumps(asdict(delta)))) == delta


def test_a_wrong_pose_is_refused():
    with pytest.raises(latentmill.Error, match="`rotation` cannot be 'quat'"):
        PoseDelta("pose", "quat")
    with pytest.raises(latentmill.Error, match="take 7 channels"):
        PoseDelta("pose", "quat_xyzw")({"pose": np.ones((1, 2, 6))})
    with pytest.raises(latentmill.Error, match="zeros in place of a rotation"):
        PoseDelta("pose", "quat_xyzw")({"pose": np.zeros((1, 2, 7))})
