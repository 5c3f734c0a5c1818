"""Replacements for latent-physics-wm's `seq_data.py`, with its names and arguments. See `docs/migrating.md`."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from latentmill.training.batches import Batch, BatchedDataset, WindowIndex
from latentmill.training.noise import Noise
from latentmill.training.pytorch import Torch
from latentmill.training.roots import load_meta, load_root

N_ACTIONS = 3
_KEYS = ("z", "a", "a_idx", "z_next", "hit", "reward", "state", "state_in")
PathLike = str | os.PathLike[str]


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
        self.eps = [load_root(root, latent_suffix) for root in self.roots]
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
    loaded = load_root(os.fspath(root), latent_suffix)
    arrays = {name: values for name, values in vars(loaded).items() if name != "root"}
    return arrays | {"meta": load_meta(os.fspath(root), loaded)}
