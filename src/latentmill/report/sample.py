"""A few episodes from all over a version, so that looking at it takes as long whatever its size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from latentmill.store.records import TEXT_DTYPES, EpisodeRecord
from latentmill.store.shards import read_slice
from latentmill.store.version import Version

T = TypeVar("T")

MOST_EPISODES = 64
MOST_BYTES = 256 * 2**20
MOST_STEPS = 500  # from the start of each episode
MOST_FEATURES = 512


@dataclass(frozen=True)
class Sampled:
    row: EpisodeRecord
    fields: dict[str, np.ndarray]  # latents, steps and actions


def spread(items: Sequence[T], most: int) -> list[T]:
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


def sample_of(version: Version) -> list[Sampled]:
    size = sum(stored.size for _, stored in version.rows[len(version.rows) // 2].latents())
    return [_read(version, row) for row in spread(version.rows, max(2, min(MOST_EPISODES, MOST_BYTES // size)))]


def features(sample: Sequence[Sampled], name: str) -> list[np.ndarray]:
    """A latent field of each episode as float32 [steps, D], with distances roughly kept."""
    random, field = np.random.default_rng(0), sample[0].row.slices[name].field
    flat = [episode.fields[name].reshape(len(episode.fields[name]), -1) for episode in sample]
    if np.dtype(field.dtype).kind in "iu":  # a token's number says nothing, so each gets a random code
        codes = random.standard_normal((1024, 8), np.float32)
        flat = [codes[tokens.astype(np.int64) % len(codes)].reshape(len(tokens), -1) for tokens in flat]
    if (width := flat[0].shape[1]) <= MOST_FEATURES:
        return [values.astype(np.float32) for values in flat]
    signs = random.choice(np.array([-1, 1], np.float32), width)
    edges = np.arange(MOST_FEATURES) * width // MOST_FEATURES
    return [np.add.reduceat(values * signs, edges, axis=1) for values in flat]


def means_of(row: EpisodeRecord) -> list[str]:
    """The latent fields that say what a frame shows."""
    return [name for name, _ in row.latents() if not name.startswith("logvar.")]


def _read(version: Version, row: EpisodeRecord) -> Sampled:
    fields = {}
    for name, stored in row.slices.items():
        if stored.field.role in ("latent", "steps"):
            fields[name] = read_slice(version.folder, stored)[:MOST_STEPS].copy()
        elif stored.field.role == "actions" and stored.field.dtype not in TEXT_DTYPES and stored.size:
            fields[name] = read_slice(version.folder, stored)
    return Sampled(row, fields)
