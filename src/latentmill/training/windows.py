"""`latentmill.Windows`: a PyTorch dataset of fixed-length windows of latents and actions."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Sampler

from latentmill.core.errors import JobError
from latentmill.core.statistics import Moments
from latentmill.core.text import count, some
from latentmill.reading.cache import Cache
from latentmill.training.batches import BatchedDataset, Tensors, WindowIndex
from latentmill.training.fields import FieldSelection
from latentmill.training.index import EpisodeIndex
from latentmill.training.noise import Noise
from latentmill.training.normalising import Normaliser, merged, published_moments
from latentmill.training.sampler import ShardSampler


class Windows(BatchedDataset):
    """A map-style PyTorch dataset of windows. Each has `length` consecutive transitions of one episode.

    A window has `length` + 1 rows of each latent field and per-frame column, `length` rows of actions and other
    per-transition columns, and its `episode` (a position in `episode_ids`) and `start`. See `docs/training.md`.
    """

    def __init__(
        self,
        cache: Cache | Sequence[Cache],
        length: int = 16,
        hop: int = 1,
        frameskip: int = 1,
        fields: Sequence[str] | None = None,
        episodes: Sequence[str | int] | None = None,
        split: Literal["train", "val"] | None = None,
        val_fraction: float = 0.1,
        normalize: Sequence[str] = (),
        stats: Mapping[str, Mapping[str, Any]] | None = None,
        one_hot: int | Mapping[str, int] | None = None,
        sample: bool = True,
        seed: int | None = None,
    ) -> None:
        caches = list(cache) if isinstance(cache, Sequence) else [cache]
        _check(caches, split, val_fraction, length=length, hop=hop, frameskip=frameskip)
        index = EpisodeIndex(caches, [episodes] if isinstance(episodes, str) else episodes)
        transitions = index.transitions()
        is_validation = index.is_validation(val_fraction) if split else np.zeros(len(transitions), bool)
        is_chosen = is_validation if split == "val" else ~is_validation
        self._index = WindowIndex(np.where(is_chosen, transitions, -1), length * frameskip, hop)
        self.episode_ids = index.ids
        self.too_short: list[str] = index.column("id")[is_chosen & (self._index.counts == 0)].tolist()
        self._report_short(transitions[is_chosen], length * frameskip)

        self._selection = selection = FieldSelection(index, self._index.counts > 0, fields, normalize, one_hot, sample)
        self._series = {name: index.series(name, kind, length, frameskip) for name, kind in selection.kinds.items()}
        self._positions, self._maps, self._noise = index.positions, index.maps, Noise(seed)
        files = (series.file[self._index.counts > 0] for series in self._series.values())
        self._maps.fetch_if_they_fit({number for numbers in files for number in np.unique(numbers).tolist()})

        self._normalisers = {}
        for name, stored in selection.normalised.items():
            if stats is not None:
                own = stats.get(name) or stats.get(stored, {})
            else:
                own = self._training_stats(stored, ~is_validation) if split else _published(caches, stored)
            self._normalisers[name] = Normaliser(name, own, self._series[stored].field.shape)

    @property
    def stats(self) -> dict[str, dict[str, list[float]]]:
        """The `mean` and `std` of each normalised field. Save them with a model: they change with each version."""
        return {name: dict(normaliser.stats) for name, normaliser in self._normalisers.items()}

    def denormalize(self, name: str, values: Any) -> Any:
        """Undo the normalisation of the field `name`, for a tensor or an array."""
        if name not in self._normalisers:
            raise JobError(f"`{name}` is not normalised. The normalised fields are: {some(self._normalisers)}.")
        return self._normalisers[name].inverse(values)

    def set_epoch(self, epoch: int) -> None:
        """Seed the draws and the order of `sampler()` for this epoch, so that a resumed run repeats them."""
        self._noise.set_epoch(epoch)

    def sampler(self) -> Sampler[int]:
        """Return a sampler of this rank's windows, for a dataset that is larger than the disk cache."""
        return ShardSampler(self._index, self._series.values(), self._maps, self._noise)

    def __repr__(self) -> str:
        episodes = count(int(np.count_nonzero(self._index.counts)), "episode")
        return f"<{count(len(self), 'window')} in {episodes}, with {len(self.too_short):,} more too short>"

    def _gather(self, episodes: np.ndarray, starts: np.ndarray) -> Tensors:
        stored = {
            name: _tensor(s.gather(self._maps, episodes, starts), s.field.role) for name, s in self._series.items()
        }
        for name, (mu, logvar) in self._selection.drawn.items():
            if logvar:
                std = (stored[logvar] / 2).exp_()
                stored[name] = self._noise.normal(std.shape).mul_(std).add_(stored[mu])
            else:
                stored[name] = stored[mu].clone()
        batch = {name: stored[name] for name in self._selection.names}
        for name, normaliser in self._normalisers.items():
            batch[name] = normaliser(batch[name])
        for name, classes in self._selection.one_hot.items():
            indices = batch[name].squeeze(-1) if self._series[name].field.shape == (1,) else batch[name]
            batch[name] = torch.zeros(*indices.shape, classes, dtype=torch.float32, device="cpu")
            batch[name].scatter_(-1, indices.long().unsqueeze(-1), 1)
        return batch | {"episode": torch.from_numpy(self._positions[episodes]), "start": torch.from_numpy(starts)}

    def _training_stats(self, name: str, is_training: np.ndarray) -> dict[str, list[float]]:
        series = self._series[name]
        if not len(episodes := np.flatnonzero(is_training & (series.file >= 0))):
            raise JobError("The training split is empty, so there are no statistics to normalise by. Pass `stats`.")
        return merged(map(Moments.of, series.all_rows(self._maps, episodes)))

    def _report_short(self, transitions: np.ndarray, needed: int) -> None:
        if not len(transitions):
            raise JobError("No episode is chosen. Check `episodes`, or change `val_fraction` if a split is empty.")
        if not len(self):
            raise JobError(
                f"A window spans {needed} transitions, and the longest episode has {transitions.max()}. Lower `length`."
            )
        if self.too_short:
            message = f"{len(self.too_short):,} of {count(len(transitions), 'episode')} are too short for a window"
            warnings.warn(f"{message}: {some(self.too_short)}.", stacklevel=3)


def _check(caches: Sequence[Any], split: str | None, val_fraction: float, **sizes: int) -> None:
    if not (caches and all(isinstance(cache, Cache) for cache in caches)):
        raise JobError("Windows takes what `latentmill.open` returns, or a list of those.")
    for name, value in sizes.items():
        if not (isinstance(value, int | np.integer) and value >= 1):
            raise JobError(f"`{name}` cannot be {value!r}. Give a whole number from 1 up.")
    if split not in (None, "train", "val") or not 0 <= val_fraction <= 1:
        raise JobError(
            f'`split` is "train", "val" or None, and `val_fraction` 0 to 1; not {split!r} and {val_fraction}.'
        )


def _published(caches: Sequence[Cache], name: str) -> dict[str, list[float]]:
    return merged(published_moments(cache.stats[name]) for cache in caches)


def _tensor(values: np.ndarray, role: str) -> Tensor:
    """Convert latents to float32 and tokens to int64. Columns keep their dtype, unless torch cannot compute with it."""
    if values.dtype.kind == "u" and values.itemsize > 1:
        values = values.astype(np.int64)
    tensor = torch.from_numpy(values)
    return tensor if role != "latent" else tensor.float() if tensor.is_floating_point() else tensor.long()
