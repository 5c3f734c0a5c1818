"""Replacements for latent-physics-wm's `seq_data.py`, with its names and arguments. See `docs/migrating.md`."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from latentmill.cache.cache import Cache
from latentmill.core.alignment import Alignment
from latentmill.core.errors import Error
from latentmill.core.messages import some
from latentmill.core.storage_spec import StorageSpec
from latentmill.core.uris import is_remote
from latentmill.filesystems import connect
from latentmill.store.version import Version, split_uri
from latentmill.training.batches import Batch, BatchedDataset, WindowIndex
from latentmill.training.noise import Noise
from latentmill.training.pytorch import Torch

N_ACTIONS = 3
_KEYS = ("z", "a", "a_idx", "z_next", "hit", "reward", "state", "state_in")
PathLike = str | os.PathLike[str]
EVENT_PADDLE = 4
_NAMES = ("mu", "logvar", "actions", "events", "states")


@dataclass
class Root:
    """A folder of stacked .npy arrays, or a published dataset, in memory."""

    mu: np.ndarray  # float32 [E, T + 1, Z], like logvar
    logvar: np.ndarray
    actions: np.ndarray  # int64 [E, T]
    hit: np.ndarray  # float32 [E, T], like reward
    reward: np.ndarray
    state: np.ndarray  # float32 [E, T + 1, S]
    root: str


class LatentSequenceDataset(BatchedDataset, Dataset[Batch]):
    def __init__(
        self,
        roots: PathLike | Sequence[PathLike],
        seq_len: int = 32,
        stride: int = 1,
        use_mean: bool = False,
        seed: int | None = None,
        latent_suffix: str | None = "",
        frame_targets: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        self.roots = [os.fspath(root) for root in ([roots] if isinstance(roots, str | os.PathLike) else roots)]
        self.seq_len, self.use_mean, self.latent_suffix = int(seq_len), bool(use_mean), latent_suffix
        if stride < 1 or self.seq_len < 1:
            raise ValueError(f"`seq_len` and `stride` must be 1 or more, not {seq_len} and {stride}.")
        self.eps = [_load_root(root, latent_suffix) for root in self.roots]
        if len(widths := {root.mu.shape[2] for root in self.eps}) != 1:
            raise ValueError(f"The roots must share one z_dim, and have {sorted(widths)}.")
        if len(state_widths := {root.state.shape[2] for root in self.eps}) > 1:
            raise ValueError(f"The roots' states differ in their widths: {sorted(state_widths)}.")
        self.z_dim: int = widths.pop()
        for root in self.eps:
            if (steps := root.actions.shape[1]) < self.seq_len:
                raise ValueError(f"{root.root} has T={steps}, which is less than seq_len={self.seq_len}.")
        self.frame_targets = {name: self._target(name, arrays) for name, arrays in (frame_targets or {}).items()}
        self._firsts = np.cumsum([0, *(len(root.actions) for root in self.eps)])
        transitions = np.concatenate([np.full(*root.actions.shape) for root in self.eps])
        self._index, self._noise = WindowIndex(transitions, self.seq_len, int(stride)), Noise(seed, Torch())

    @cached_property
    def index_arr(self) -> np.ndarray:
        """int64 [n, 3]: each window's root, episode and t0."""
        episodes, starts = self._index.locate(np.arange(len(self)))
        return np.stack([*self._in_roots(episodes), starts], axis=1)

    @cached_property
    def index(self) -> list[tuple[int, ...]]:
        return list(map(tuple, self.index_arr.tolist()))

    def n_transitions(self) -> int:
        return sum(root.actions.size for root in self.eps)

    def hit_rate(self) -> float:
        return sum(np.count_nonzero(root.hit) for root in self.eps) / max(self.n_transitions(), 1)

    def pos_weight(self) -> float:
        return (1 - self.hit_rate()) / max(self.hit_rate(), 1e-8)

    def _target(self, name: str, arrays: Sequence[Any]) -> list[np.ndarray]:
        if name in _KEYS:
            raise ValueError(f"frame_targets cannot be named {name!r}, a key that every item has already.")
        if len(arrays) != len(self.eps):
            raise ValueError(f"frame_targets[{name!r}] has {len(arrays)} arrays for {len(self.eps)} roots.")
        for array, root in zip(arrays, self.eps, strict=True):
            if tuple(np.shape(array)[:2]) != root.mu.shape[:2]:
                raise ValueError(
                    f"frame_targets[{name!r}] is {np.shape(array)}, and should start with {root.mu.shape[:2]}."
                )
        return [np.asarray(array, np.float32) for array in arrays]

    def _in_roots(self, episodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        roots = np.searchsorted(self._firsts, episodes, side="right") - 1
        return roots, episodes - self._firsts[roots]

    def __len__(self) -> int:
        return len(self._index)

    def _batch(self, indices: Sequence[int]) -> Batch:
        episodes, starts = self._index.locate(indices)
        roots, episodes = self._in_roots(episodes)

        def rows(arrays: str | list[np.ndarray], count: int, shift: int = 0) -> np.ndarray:
            arrays = [getattr(root, arrays) for root in self.eps] if isinstance(arrays, str) else arrays
            values = np.empty((len(roots), count, *arrays[0].shape[2:]), arrays[0].dtype)
            for number, array in enumerate(arrays):
                own, windows = roots == number, np.lib.stride_tricks.sliding_window_view(array, count, axis=1)
                values[own] = np.moveaxis(windows, -1, 2)[episodes[own], starts[own] + shift]
            return values

        length = self.seq_len
        z, actions = rows("mu", length + 1), rows("actions", length)
        if not self.use_mean:
            z += self._noise.generator().standard_normal(z.shape).astype(np.float32) * np.exp(
                rows("logvar", length + 1) / 2
            )
        if actions.min() < 0 or actions.max() >= N_ACTIONS:
            raise IndexError(f"Actions run from {actions.min()} to {actions.max()}, outside 0 to {N_ACTIONS - 1}.")
        one_hot = np.eye(N_ACTIONS, dtype=np.float32)[actions]
        values = (z[:, :-1].copy(), one_hot, actions, z[:, 1:].copy(), rows("hit", length), rows("reward", length))
        batch = dict(zip(_KEYS, (*values, rows("state", length, 1), rows("state", length)), strict=True))
        batch |= {name: rows(arrays, length, 1) for name, arrays in self.frame_targets.items()}
        return {name: torch.from_numpy(array) for name, array in batch.items()}


def make_seq_loader(
    roots: PathLike | Sequence[PathLike],
    seq_len: int = 32,
    batch_size: int = 64,
    shuffle: bool = True,
    stride: int = 1,
    use_mean: bool = False,
    seed: int | None = None,
    num_workers: int = 0,
    latent_suffix: str | None = "",
    frame_targets: Mapping[str, Sequence[Any]] | None = None,
) -> DataLoader[Batch]:
    dataset = LatentSequenceDataset(roots, seq_len, stride, use_mean, seed, latent_suffix, frame_targets)
    return DataLoader(dataset, batch_size, shuffle, num_workers=num_workers)


def episode_arrays(root: PathLike, latent_suffix: str | None = "") -> dict[str, Any]:
    loaded = _load_root(os.fspath(root), latent_suffix)
    arrays = {name: values for name, values in vars(loaded).items() if name != "root"}
    return arrays | {"meta": _load_meta(os.fspath(root), loaded)}


def _load_root(root: str, latent_suffix: str | None) -> Root:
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


def _load_meta(root: str, loaded: Root) -> Any:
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
    is_shifted = version.manifest.source_settings.get("shift_actions")
    if version.manifest.alignment != Alignment() or is_shifted or cache.episodes["length"].nunique() > 1:
        raise ValueError(
            f"{cache.uri} has episodes of several lengths, or another alignment. Use `latentmill.Windows`."
        )
    episodes = list(cache)
    mu, logvar, actions, events, states = (np.stack([episode[name] for episode in episodes]) for name in _NAMES)
    return [mu, logvar, actions[:, : mu.shape[1] - 1], events[:, : mu.shape[1] - 1], states]
