"""The demo's episodes: a disc that its actions move across a plain table, towards a square."""

import io
from collections.abc import Sequence

import h5py
import numpy as np


def draw_episodes(lengths: Sequence[int], side: int = 96, seed: int = 0) -> bytes:
    """A flat HDF5 file with `pixels`, `action` and `state`. Each episode's last action is NaN, as in PushT."""
    random = np.random.default_rng(seed)
    rows, columns = np.mgrid[:side, :side] / side
    pixels, actions, states = [], [], []
    for length in lengths:
        position, goal = random.uniform(0.15, 0.85, (2, 2))
        for step in range(length):
            frame = np.full((side, side, 3), 245, np.uint8)
            frame[np.maximum(abs(columns - goal[0]), abs(rows - goal[1])) < 0.1] = (120, 200, 130)
            frame[np.hypot(columns - position[0], rows - position[1]) < 0.07] = (60, 100, 220)
            action = 0.1 * (goal - position) + random.normal(0, 0.04, 2)
            pixels.append(frame)
            states.append([*position, *goal])
            actions.append(action if step < length - 1 else np.full(2, np.nan))
            position = position + action
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.create_dataset(
            "pixels", data=np.stack(pixels), chunks=(min(32, len(pixels)), side, side, 3), compression=4
        )
        file["action"], file["state"] = np.array(actions, np.float32), np.array(states, np.float32)
        file["ep_len"], file["ep_offset"] = lengths, np.cumsum(lengths) - lengths
    return buffer.getvalue()
