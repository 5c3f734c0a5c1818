"""The `navdreams` layout: for each input archive, one with the encodings in place of the images."""

import posixpath
from itertools import groupby

import numpy as np

from latentmill.exports.dataset import Dataset
from latentmill.exports.target import Target

_NAMES = {"e2e": "E2E", "vae": "N3D", "sequence": "sequenceN3D"}
_ENDING = "images_labels"


def write(dataset: Dataset, target: Target) -> None:
    recipe = dataset.manifest.recipe
    dataset.field("latents")
    if recipe.encoder != "navdreams" or recipe.clip:
        raise dataset.refusal("is for whole episodes from the `navdreams` encoder. Choose another")
    dataset.require_a_row_per_frame()
    dataset.require_no_gap()
    columns = [name for name, field in dataset.cache.fields.items() if field.role not in ("latent", "steps")]
    # The original joins the encodings with the robot's state, and so gives them its dtype.
    dtype = np.result_type(np.float32, dataset.field("robotstates").dtype)
    only_file = posixpath.splitext(posixpath.basename(dataset.manifest.source))[0]

    for archive, group in groupby(dataset.rows, lambda row: posixpath.dirname(row.id) or only_file):
        rows = list(group)
        if not archive.lower().endswith(_ENDING):
            raise dataset.refusal(f"names its files after inputs that end in {_ENDING}.npz. Choose another")
        dataset.require_numbered(rows)
        arrays = {"encodings": np.concatenate([dataset.read(row, "latents") for row in rows], dtype=dtype)}
        for name in columns:
            if any(name not in row.slices or row.slices[name].rows != row.length for row in rows):
                raise dataset.refusal(f"needs `{name}` for every frame of {archive}. Choose another")
            arrays[name] = np.concatenate([dataset.read(row, name) for row in rows])
        name = f"{archive[: -len(_ENDING)]}{_NAMES[recipe.options['output']]}encodings_labels.npz"
        with target.open(name) as file:
            np.savez_compressed(file, allow_pickle=False, modelpath=np.array(dataset.manifest.weights), **arrays)
