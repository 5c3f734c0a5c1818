"""Load one root for `LatentSequenceDataset`: a folder of stacked .npy arrays, or a published dataset."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from latentmill.cache.cache import Cache
from latentmill.core.alignment import Alignment
from latentmill.core.errors import Error
from latentmill.core.messages import some
from latentmill.core.storage_spec import StorageSpec
from latentmill.core.uris import is_remote
from latentmill.filesystems import connect
from latentmill.store.version import Version, split_uri

EVENT_PADDLE = 4
_NAMES = ("mu", "logvar", "actions", "events", "states")


@dataclass
class Root:
    mu: np.ndarray  # float32 [E, T + 1, Z], like logvar
    logvar: np.ndarray
    actions: np.ndarray  # int64 [E, T]
    hit: np.ndarray  # float32 [E, T], like reward
    reward: np.ndarray
    state: np.ndarray  # float32 [E, T + 1, S]
    root: str


def load_root(root: str, latent_suffix: str | None) -> Root:
    suffix = (latent_suffix or "").strip().lstrip("_")
    mu, logvar, actions, events, states = (
        _from_cache(root, suffix) if _is_published(root) else _from_files(root, suffix)
    )
    episodes, steps = actions.shape
    if mu.shape[1] != steps + 1:
        raise AssertionError(f"{root}: mu has {mu.shape[1]} steps, and {steps + 1} are expected. Encode it again.")
    expected = {"mu": (episodes, steps + 1), "logvar": mu.shape, "events": actions.shape, "states": mu.shape[:2]}
    for (name, shape), values in zip(expected.items(), (mu, logvar, events, states), strict=True):
        if values.shape[: len(shape)] != shape:
            raise ValueError(f"{root}: {name} is {values.shape}, and should start with {shape}. Encode it again.")
    state = states.astype(np.float32)
    hit = (events & EVENT_PADDLE != 0).astype(np.float32)
    reward = 1 - np.abs(state[:, 1:, 0] - state[:, 1:, 4])
    return Root(mu.astype(np.float32), logvar.astype(np.float32), actions.astype(np.int64), hit, reward, state, root)


def load_meta(root: str, loaded: Root) -> Any:
    """Read the root's meta.json. A published dataset uses its source's, or just its sizes if that file is gone."""
    if not _is_published(root):
        return json.loads(Path(root, "meta.json").read_bytes())
    manifest = Version.named(root).manifest
    uri = f"{manifest.source}/meta.json"
    with suppress(FileNotFoundError, Error):
        return json.loads(connect(uri, StorageSpec.recorded_in(manifest.source_settings)).read(uri))
    return dict(zip(("episodes", "steps"), loaded.actions.shape, strict=True))


def _is_published(root: str) -> bool:
    is_plain = os.path.exists(os.path.join(root, "actions.npy"))
    return is_remote(root) or (not is_plain and os.path.isdir(os.path.join(split_uri(root)[0].uri, "versions")))


def _from_files(root: str, suffix: str) -> list[np.ndarray]:
    paths = [Path(root, f"{name}{'_' + suffix if suffix and name in _NAMES[:2] else ''}.npy") for name in _NAMES]
    if not paths[0].exists():
        raise FileNotFoundError(
            f"{paths[0]} does not exist. Build it with `latentmill run {root} --encoder gaussian --weights vae.pt "
            f"--to URI` and `latentmill export URI {root} --layout gaussian{' --suffix ' + suffix if suffix else ''}`, "
            "or pass that URI as the root."
        )
    return [np.load(path) for path in paths]


def _from_cache(uri: str, suffix: str) -> list[np.ndarray]:
    cache = Cache(version := Version.named(uri))
    if suffix:
        raise ValueError(f"{uri} is a published dataset, which has one set of latents. Leave `latent_suffix` out.")
    if absent := [name for name in _NAMES if name not in cache.fields]:
        raise FileNotFoundError(f"{cache.uri} has no {some(absent)}. Use `latentmill.Windows` for other fields.")
    if version.manifest.alignment != Alignment() or cache.episodes["length"].nunique() > 1:
        raise ValueError(
            f"{cache.uri} has episodes of several lengths, or another alignment. Use `latentmill.Windows`."
        )
    episodes = list(cache)
    mu, logvar, actions, events, states = (np.stack([episode[name] for episode in episodes]) for name in _NAMES)
    return [mu, logvar, actions[:, : mu.shape[1] - 1], events[:, : mu.shape[1] - 1], states]
