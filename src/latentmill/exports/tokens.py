"""The `tokens` layout: one stream of tokens, and the action that leads into each frame."""

import numpy as np

from latentmill.exports.dataset import Dataset
from latentmill.exports.target import Target


def write(dataset: Dataset, target: Target) -> None:
    tokens, actions = dataset.field("tokens"), dataset.field("actions")
    dataset.require_a_row_per_frame()
    dataset.require_no_gap()
    if dataset.manifest.alignment.direction != "arriving" or not actions.has_statistics:
        raise dataset.refusal("pairs each frame with the number of the action that led to it (`alignment: arriving`)")
    if short := [row.id for row in dataset.rows if row.slices["actions"].rows != row.length]:
        raise dataset.refusal(f"needs an action for every frame, and episode {short[0]} has none for its first")
    frames = dataset.manifest.frames
    for name, field, dtype in (("tokens", tokens, np.int64), ("actions", actions, actions.dtype)):
        episodes = (dataset.read(row, name) for row in dataset.rows)
        target.write_npy(f"{name}.npy", (frames, *field.shape), dtype, episodes)
