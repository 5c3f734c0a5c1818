"""The `cosmos` layout: a folder of .pt files for each episode, numbered by position."""

from typing import Any

import numpy as np
import torch

from latentmill.exports.exported import Dataset
from latentmill.exports.target import Target
from latentmill.store.records import EpisodeRecord


def write(dataset: Dataset, target: Target) -> None:
    latents = dataset.field("latents")
    dataset.require_no_gap()
    dataset.require_float16()
    alignment, stride = dataset.manifest.alignment, dataset.records[0].time_stride
    if (alignment.frame_stride, alignment.rows_per_frame) != (1, 1) or dataset.manifest.recipe.skips_or_repeats_frames:
        raise dataset.refusal("needs one action for each encoded frame. Choose another layout")

    def save(name: str, value: Any) -> None:
        with target.open(name) as file:
            torch.save(value, file)

    def column(record: EpisodeRecord, name: str) -> Any:
        values = dataset.read_leaving(record, name)
        return values.tolist() if values.dtype.kind in "US" else torch.from_numpy(values.copy())

    for index, record in enumerate(dataset.records):
        folder = f"episode_{index:05d}"
        values = dataset.read(record, "latents")
        # Missing actions get no file. The original script writes zeros, which would look like real actions.
        actions = {
            name: column(record, name) for name, stored in record.slices.items() if stored.field.role == "actions"
        }
        if actions:
            keyed = {name.removeprefix("actions."): value for name, value in actions.items()}
            save(f"{folder}/actions.pt", actions.get("actions", keyed))
        if "rewards" in record.slices:
            save(f"{folder}/rewards.pt", column(record, "rewards"))
        save(f"{folder}/info.pt", {"num_frames": record.length, "num_latent_steps": len(values)})
        # Written last, because readers take this file to mean that the episode is complete.
        save(f"{folder}/latents.pt", torch.from_numpy(values.astype(np.float16)))
    metadata: dict[str, Any] = {
        "num_episodes": len(dataset.records),
        "total_frames": dataset.manifest.frames,
        "total_latent_steps": sum(record.slices["steps"].rows for record in dataset.records),
        "pool_tokens": dataset.manifest.recipe.options.get("pool_tokens"),
        "latent_dim": (latents.shape or (1,))[-1],
        "temporal_formula": f"T_lat = 1 + ceil((T - 1) / {stride})",
        "failed_episodes": [],
        "source_path": dataset.manifest.source,
    }
    save("metadata.pt", metadata)
