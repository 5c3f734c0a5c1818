"""The `gaussian` layout: `mu.npy` and `logvar.npy`, stacked as the frames are."""

import json

import numpy as np

from latentmill.exports.dataset import Dataset
from latentmill.exports.target import Target


def write(dataset: Dataset, target: Target) -> None:
    row_shape = dataset.field("mu").shape
    dataset.require_a_row_per_frame()
    dataset.require_no_gap()
    if all(row.id.isdecimal() for row in dataset.rows):
        dataset.require_numbered(dataset.rows)
    if len(lengths := {row.length for row in dataset.rows}) > 1:
        raise dataset.refusal(f"stacks equal episodes, not of {min(lengths)} to {max(lengths)} frames. Choose another")
    shape = (len(dataset.rows), *lengths, *row_shape)
    for name in ("mu", "logvar"):
        target.write_npy(f"{name}.npy", shape, np.float32, (dataset.read(row, name) for row in dataset.rows))
    note = f"Exported by latentmill from {dataset.cache.uri}."
    meta = {"ckpt": dataset.manifest.weights, "z_dim": shape[-1], "shape": shape, "note": note}
    target.write_text("latent_meta.json", json.dumps(meta, indent=2))
