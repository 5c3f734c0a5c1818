"""The `lewm` layout: all episodes end to end, with an action for every frame."""

import json

import numpy as np

from latentmill.exports.exported import Dataset
from latentmill.exports.target import Target
from latentmill.store.records import EpisodeRecord


def write(dataset: Dataset, target: Target) -> None:
    latents, actions = dataset.field("latents"), dataset.field("actions")
    dataset.require_one_step_per_frame()
    dataset.require_no_gap()
    dataset.require_float16()
    if not actions.has_statistics or len(actions.shape) > 1:
        raise dataset.refusal("needs each action to be a vector of numbers. Choose them with `source.actions`")
    statistics = dataset.cache.stats["actions"]
    mean, std = statistics["mean"].reshape(-1), statistics["std"].reshape(-1)

    def leaving_actions(record: EpisodeRecord) -> np.ndarray:
        """Return the action taken at each frame. If the last frame has none, the layout uses the mean action."""
        known = dataset.read_leaving(record, "actions").reshape(-1, len(mean))
        return np.concatenate([known, np.tile(mean, (record.length - len(known), 1))])

    lengths = np.array([record.length for record in dataset.records])
    frames = int(lengths.sum())
    episodes = (dataset.read(record, "latents") for record in dataset.records)
    target.write_npy("latents.npy", (frames, *latents.shape), np.float16, episodes)
    target.write_npy("actions.npy", (frames, len(mean)), np.float32, map(leaving_actions, dataset.records))
    target.write_npy("ep_len.npy", lengths.shape, np.int64, [lengths])
    target.write_npy("ep_offset.npy", lengths.shape, np.int64, [lengths.cumsum() - lengths])
    summary = {
        "action_mean": mean.tolist(),
        "action_std": std.tolist(),
        "latent_dim": (latents.shape or (1,))[-1],
        "n_frames": frames,
        "n_episodes": len(lengths),
    }
    target.write_text("stats.json", json.dumps(summary, indent=2))
