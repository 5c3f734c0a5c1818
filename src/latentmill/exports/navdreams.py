"""The `navdreams` layout: one .npz archive for each input archive, with encodings in place of its images."""

import posixpath
from itertools import groupby

import numpy as np

from latentmill.exports.exported import Dataset
from latentmill.exports.target import Target

_NAMES = {"e2e": "E2E", "vae": "N3D", "sequence": "sequenceN3D"}
_ENDING = "images_labels"


def write(dataset: Dataset, target: Target) -> None:
    recipe = dataset.manifest.recipe
    dataset.field("latents")
    if recipe.encoder != "navdreams" or recipe.clip:
        raise dataset.refusal("is for whole episodes from the `navdreams` encoder. Choose another layout")
    dataset.require_one_step_per_frame()
    dataset.require_no_gap()
    columns = [name for name, field in dataset.cache.fields.items() if field.role not in ("latent", "steps")]
    # The original script concatenates the encodings with the robot's state, which gives them the state's dtype.
    dtype = np.result_type(np.float32, dataset.field("robotstates").dtype)
    only_file = posixpath.splitext(posixpath.basename(dataset.manifest.source))[0]

    for archive, group in groupby(dataset.records, lambda record: posixpath.dirname(record.id) or only_file):
        records = list(group)
        if not archive.lower().endswith(_ENDING):
            raise dataset.refusal(f"names its files after inputs that end in {_ENDING}.npz. Choose another layout")
        dataset.require_numbered(records)
        arrays = {"encodings": np.concatenate([dataset.read(record, "latents") for record in records], dtype=dtype)}
        for name in columns:
            if any(name not in record.slices or record.slices[name].rows != record.length for record in records):
                raise dataset.refusal(f"needs `{name}` for every frame of {archive}. Choose another layout")
            arrays[name] = np.concatenate([dataset.read(record, name) for record in records])
        name = f"{archive[: -len(_ENDING)]}{_NAMES[recipe.options['output']]}encodings_labels.npz"
        with target.open(name) as file:
            np.savez_compressed(file, modelpath=np.array(dataset.manifest.weights), **arrays)  # type: ignore[arg-type]
