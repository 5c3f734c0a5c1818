"""The `gaussian` layout: `mu.npy` and `logvar.npy`, each of shape [episodes, frames, z_dim]."""

import json

import numpy as np

from latentmill.exports.exported import Dataset
from latentmill.exports.target import Target


def write(dataset: Dataset, target: Target) -> None:
    row_shape = dataset.field("mu").shape
    dataset.require_one_step_per_frame()
    dataset.require_no_gap()
    if all(record.id.isdecimal() for record in dataset.records):
        dataset.require_numbered(dataset.records)
    if len(lengths := {record.length for record in dataset.records}) > 1:
        raise dataset.refusal(
            f"needs episodes of one length, not {min(lengths)} to {max(lengths)}. Choose another layout"
        )
    shape = (len(dataset.records), *lengths, *row_shape)
    for name in ("mu", "logvar"):
        target.write_npy(f"{name}.npy", shape, np.float32, (dataset.read(record, name) for record in dataset.records))
    note = f"Exported by latentmill from {dataset.cache.uri}."
    meta = {"ckpt": dataset.manifest.weights, "z_dim": shape[-1], "shape": shape, "note": note}
    target.write_text("latent_meta.json", json.dumps(meta, indent=2))
