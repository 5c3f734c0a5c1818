"""Datasets that the releases really wrote, each in a zip file with its source, its model and its job file.

`tests/data/write_samples.py` made them. This module imports no latentmill, so that it also runs under a release.
"""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

DATA = Path(__file__).parents[1] / "data"
# How the sample `clips_and_text` was read by its release.
WINDOWS = {
    "plain": {"length": 1, "sample": False},
    "offsets": {"offsets": {"latents": [-1, 0, 1], "actions": [0, 1]}, "pad": "repeat", "sample": False},
    "normalised": {
        "length": 2,
        "sample": False,
        "normalize": {"actions": "quantile", "state": "minmax"},
        "clamp": {"actions": 1},
        "pad_to": {"actions": 4},
        "scale": True,
        "layout": "cthw",
    },
}


def unpack(name, folder):
    """Returns the job file. The dataset is `out/set` beside it."""
    shutil.unpack_archive(DATA / f"{name}.zip", folder)
    if (folder / "vae").exists():
        write_weights(folder / "vae")
    return folder / "job.yaml"


def write_weights(folder):
    """A VAE is too large to store, so a sample lists its tensors' shapes. RandomState's numbers never change."""
    tensors = {}
    for name, shape in json.loads((folder.parent / "vae_shapes.json").read_text()).items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
        is_kernel = len(shape) > 1 and not name.endswith("gamma")
        tensors[name] = np.asarray(2 * noise / np.sqrt(np.prod(shape[1:])) if is_kernel else 1 + noise / 4, np.float32)
    safetensors.numpy.save_file(tensors, folder / "diffusion_pytorch_model.safetensors")


def values_in(cache, make_windows):
    """All that a program reads from the dataset, as arrays by name."""
    found = {f"episodes/{name}": np.array(column.tolist()) for name, column in cache.episodes.fillna("").items()}
    found |= {f"stats/{name}/{key}": value for name, own in cache.stats.items() for key, value in own.items()}
    for name in cache[0]:
        found[f"fields/{name}"] = np.concatenate([episode[name] for episode in cache])
    for title, arguments in WINDOWS.items():
        items = list(make_windows(cache, framework="numpy", **arguments))
        found |= {f"{title}/{key}": np.stack([item[key] for item in items]) for key in items[0]}
    return {name: np.asarray(values) for name, values in found.items()}
