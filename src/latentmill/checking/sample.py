"""Sample a few episodes from across a version, so that a report takes the same time for any size of dataset."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentmill.store.queries import records_at
from latentmill.store.records import TEXT_DTYPES, EpisodeRecord, Field, Slice
from latentmill.store.shards import read_slice
from latentmill.store.version import Version

T = TypeVar("T")

MAX_EPISODES = 64
MAX_BYTES = 256 * 2**20
MAX_STEPS = 500  # from the start of each episode
MAX_FEATURES = 512
MAX_STATE_VALUES = 128  # in one row of a state column
_STATE = re.compile(r"state|proprio|joint|eef|(?<![a-z])q?pos(e|ition)?(?![a-z])")
_NOT_STATE = re.compile(r"action|command|cmd|target|goal|desired|leader|next|prev|last")


@dataclass(frozen=True)
class SampledEpisode:
    record: EpisodeRecord
    fields: dict[str, np.ndarray]  # latents, steps, actions and state


def evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


def sample_of(version: Version) -> list[SampledEpisode]:
    """Augmented views are left out: they repeat an episode's actions, and their frames are not the source's."""
    table, fields = version.table, version.manifest.fields
    positions = np.flatnonzero(is_original(table))
    [middle] = records_at(table, fields, positions[[len(positions) // 2]])
    size = sum(stored.size for _, stored in middle.latents())
    chosen = evenly_spaced(positions.tolist(), max(2, min(MAX_EPISODES, MAX_BYTES // size)))
    return [_read(version, record, state_names(fields)) for record in records_at(table, fields, np.array(chosen))]


def is_original(table: pa.Table) -> np.ndarray:
    """For each record, whether it is no augmented view. A view's id adds a `~` to its episode's."""
    return pc.equal(*(pc.count_substring(table[name], "~") for name in ("id", "episode"))).to_numpy()


def state_names(fields: Mapping[str, Field]) -> list[str]:
    """Return the columns whose names say that they hold the robot's measured state."""
    names = [
        name
        for name, field in fields.items()
        if field.role == "column" and field.dtype.startswith("float") and 0 < np.prod(field.shape) <= MAX_STATE_VALUES
        if _STATE.search(name.lower()) and not _NOT_STATE.search(name.lower())
    ]
    # Observations are taken with the frames. A simulator's `states` beside them may be from another moment.
    return [name for name in names if name.startswith("obs")] or names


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
    """Return the name of each camera's first latent field, which is `mu` for a VAE."""
    first: dict[str | None, str] = {}
    for name, stored in record.latents():
        if not name.startswith(("logvar.", "condition.")):
            first.setdefault(stored.field.camera, name)
    return list(first.values())


def _read(version: Version, record: EpisodeRecord, states: list[str]) -> SampledEpisode:
    fields = {}
    for name, stored in record.slices.items():
        if stored.field.role in ("latent", "steps"):
            fields[name] = read_slice(version.folder, stored)[:MAX_STEPS].copy()
        elif (stored.field.role == "actions" or name in states) and stored.follows and _holds_numbers(stored):
            fields[name] = read_slice(version.folder, stored)
    return SampledEpisode(record, fields)


def _holds_numbers(stored: Slice) -> bool:
    return stored.field.dtype not in TEXT_DTYPES and stored.size > 0
