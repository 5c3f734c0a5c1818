"""The `cosmos` layout: a folder of .pt files for each episode, numbered by position."""

from typing import Any

import numpy as np
import torch

from latentmill.exports.dataset import Dataset
from latentmill.exports.target import Target
from latentmill.store.records import EpisodeRecord


def write(dataset: Dataset, target: Target) -> None:
    latents = dataset.field("latents")
    dataset.require_no_gap()
    dataset.require_float16()
    alignment, stride = dataset.manifest.alignment, dataset.rows[0].time_stride
    if (alignment.frame_stride, alignment.rows_per_frame) != (1, 1):
        raise dataset.refusal("has one action for each encoded frame, unlike this dataset. Choose another")

    def save(name: str, value: Any) -> None:
        with target.open(name) as file:
            torch.save(value, file)

    def column(row: EpisodeRecord, name: str) -> Any:
        values = dataset.leaving(row, name)
        return values.tolist() if values.dtype.kind in "US" else torch.from_numpy(values.copy())

    for index, row in enumerate(dataset.rows):
        folder = f"episode_{index:05d}"
        values = dataset.read(row, "latents")
        # What the source lacks is left out: the zeros of the original would pass for real actions.
        actions = {name: column(row, name) for name, stored in row.slices.items() if stored.field.role == "actions"}
        if actions:
            keyed = {name.removeprefix("actions."): value for name, value in actions.items()}
            save(f"{folder}/actions.pt", actions.get("actions", keyed))
        if "rewards" in row.slices:
            save(f"{folder}/rewards.pt", column(row, "rewards"))
        save(f"{folder}/info.pt", {"num_frames": row.length, "num_latent_steps": len(values)})
        save(f"{folder}/latents.pt", torch.from_numpy(values.astype(np.float16)))  # last: readers take it for "done"
    metadata: dict[str, Any] = {
        "num_episodes": len(dataset.rows),
        "total_frames": dataset.manifest.frames,
        "total_latent_steps": sum(row.slices["steps"].rows for row in dataset.rows),
        "pool_tokens": dataset.manifest.recipe.options.get("pool_tokens"),
        "latent_dim": (latents.shape or (1,))[-1],
        "temporal_formula": f"T_lat = 1 + ceil((T - 1) / {stride})",
        "failed_episodes": [],
        "source_path": dataset.manifest.source,
    }
    save("metadata.pt", metadata)
