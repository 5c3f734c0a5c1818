"""The `tokens` layout: one stream of tokens, and the action that leads into each frame."""

import numpy as np

from latentmill.exports.exported import Dataset
from latentmill.exports.target import Target


def write(dataset: Dataset, target: Target) -> None:
    tokens, actions = dataset.field("tokens"), dataset.field("actions")
    dataset.require_one_step_per_frame()
    dataset.require_no_gap()
    if dataset.manifest.alignment.direction != "arriving" or not actions.has_statistics:
        raise dataset.refusal("needs numeric actions that lead into each frame (`alignment: arriving`)")
    if short := [record.id for record in dataset.records if record.slices["actions"].rows != record.length]:
        raise dataset.refusal(f"needs an action for every frame, and episode {short[0]} has none for its first")
    frames = dataset.manifest.frames
    for name, field, dtype in (("tokens", tokens, np.int64), ("actions", actions, actions.dtype)):
        episodes = (dataset.read(record, name) for record in dataset.records)
        target.write_npy(f"{name}.npy", (frames, *field.shape), dtype, episodes)
