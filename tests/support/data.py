"""Drawn episodes, saved in the source formats."""

import h5py
import hdf5plugin
import numpy as np

COMPRESSIONS = {"blosc": dict(hdf5plugin.Blosc()), "gzip": {"compression": "gzip"}, "none": {}}


def draw(length, seed=0, size=(16, 16)):
    """Values stay below 255, which marks an episode for `models.faulty`."""
    random = np.random.default_rng([length, seed])
    return {
        "frames": random.integers(0, 255, (length, *size, 3), np.uint8),
        "actions": random.normal(size=(length, 2)).astype(np.float32),
        "state": random.normal(size=(length, 3)),
    }


def draw_many(*lengths, **options):
    return [draw(length, seed, **options) for seed, length in enumerate(lengths)]


def sums_of(frames):
    return frames.sum((1, 2)).astype(np.float32)


def write_hdf5(path, episodes, compression="none", chunk=4, order=None, gap=0):
    """`order` lists the episodes as they lie in the file, with `gap` unused rows after each."""
    order = range(len(episodes)) if order is None else order
    lengths = np.array([len(episode["frames"]) for episode in episodes], np.int32)
    offsets = np.zeros(len(episodes), np.int64)
    offsets[list(order)] = np.cumsum([0, *(lengths[index] + gap for index in order)])[:-1]
    with h5py.File(path, "w") as file:
        file["ep_len"], file["ep_offset"] = lengths, offsets
        for key, first in episodes[0].items():
            filler = np.ones((gap, *first.shape[1:]), first.dtype)
            values = np.concatenate([part for index in order for part in (episodes[index][key], filler)])
            layout = (
                {"chunks": (min(chunk, len(values)), *first.shape[1:]), **COMPRESSIONS[compression]} if chunk else {}
            )
            file.create_dataset({"frames": "pixels", "actions": "action"}.get(key, key), data=values, **layout)
    return path


def write_folder(folder, episode):
    folder.mkdir(parents=True, exist_ok=True)
    for key, values in episode.items():
        np.save(folder / f"{key}.npy", values)


def write_folders(root, episodes):
    for index, episode in enumerate(episodes):
        write_folder(root / f"ep_{index}", episode)
    return root


def flip_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
