"""Sample a few episodes from across a version, so that a report takes the same time for any size of dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from latentmill.store.records import TEXT_DTYPES, EpisodeRecord
from latentmill.store.shards import read_slice
from latentmill.store.version import Version

T = TypeVar("T")

MAX_EPISODES = 64
MAX_BYTES = 256 * 2**20
MAX_STEPS = 500  # from the start of each episode
MAX_FEATURES = 512


@dataclass(frozen=True)
class SampledEpisode:
    record: EpisodeRecord
    fields: dict[str, np.ndarray]  # latents, steps and actions


def evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


def sample_of(version: Version) -> list[SampledEpisode]:
    size = sum(stored.size for _, stored in version.records[len(version.records) // 2].latents())
    return [
        _read(version, record)
        for record in evenly_spaced(version.records, max(2, min(MAX_EPISODES, MAX_BYTES // size)))
    ]


def features(sample: Sequence[SampledEpisode], name: str) -> list[np.ndarray]:
    """Flatten each episode's latents to float32 [steps, D], with a random projection that roughly keeps distances."""
    random, field = np.random.default_rng(0), sample[0].record.slices[name].field
    flat = [episode.fields[name].reshape(len(episode.fields[name]), -1) for episode in sample]
    if np.dtype(field.dtype).kind in "iu":  # token ids have no distance, so each gets a random vector
        codes = random.standard_normal((1024, 8), np.float32)
        flat = [codes[tokens.astype(np.int64) % len(codes)].reshape(len(tokens), -1) for tokens in flat]
    if (width := flat[0].shape[1]) <= MAX_FEATURES:
        return [values.astype(np.float32) for values in flat]
    signs = random.choice(np.array([-1, 1], np.float32), width)
    edges = np.arange(MAX_FEATURES) * width // MAX_FEATURES
    return [np.add.reduceat(values * signs, edges, axis=1) for values in flat]


def latent_names(record: EpisodeRecord) -> list[str]:
    """Return the names of the latent fields, without `logvar`."""
    return [name for name, _ in record.latents() if not name.startswith("logvar.")]


def _read(version: Version, record: EpisodeRecord) -> SampledEpisode:
    fields = {}
    for name, stored in record.slices.items():
        if stored.field.role in ("latent", "steps"):
            fields[name] = read_slice(version.folder, stored)[:MAX_STEPS].copy()
        elif stored.field.role == "actions" and stored.field.dtype not in TEXT_DTYPES and stored.size:
            fields[name] = read_slice(version.folder, stored)
    return SampledEpisode(record, fields)
