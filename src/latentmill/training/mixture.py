"""`latentmill.Mixture`: several `Windows` as one dataset, in chosen proportions."""

import warnings
from collections.abc import Sequence
from itertools import combinations
from typing import cast

import numpy as np

from latentmill.core.errors import JobError
from latentmill.core.hashing import hash_json
from latentmill.core.messages import count, some
from latentmill.training.arguments import check_choice, check_positive
from latentmill.training.batches import Batch, checked_indices
from latentmill.training.noise import Draws, SampledIndex
from latentmill.training.processor.processor import Processor
from latentmill.training.sampling.epochs import TrainingDataset
from latentmill.training.sampling.mixed_order import GOLDEN_RATIO, MixedOrder, spreading_strides
from latentmill.training.steps.batch_steps import UserTransform, normalizers
from latentmill.training.steps.expansion import channels_of
from latentmill.training.window_dataset import Windows
from latentmill.training.windows.combining import MAY_DIFFER_IN_MIXTURE, channel_order, check_same_encoder

_MAX_LENGTH = 2**31  # so that the product of two indices fits in 64 bits


class Mixture(TrainingDataset):
    """An epoch has `length` items, of which each dataset gets its share of `weights`. Items gain `dataset`, a position.

    By default every window comes once. A column that is wider in one dataset is padded, and gets `<field>_mask`.
    """

    def __init__(
        self,
        datasets: Sequence[Windows],
        weights: Sequence[float] | None = None,
        length: int | None = None,
        seed: int = 0,
    ) -> None:
        if not (isinstance(datasets, Sequence) and datasets and all(isinstance(own, Windows) for own in datasets)):
            raise JobError("Mixture takes a list of `latentmill.Windows`.")
        if len({type(own._framework) for own in datasets}) > 1:
            raise JobError("The datasets of a Mixture need the same `framework`.")
        for first, other in combinations(datasets, 2):
            _check_same_meaning(first, other)
        super().__init__(datasets[0]._framework, seed)
        self.datasets, sizes = list(datasets), [len(own) for own in datasets]
        check_positive(length=(length := sum(sizes) if length is None else length))
        if max(length, *sizes) > _MAX_LENGTH:
            raise JobError(f"A Mixture takes at most {_MAX_LENGTH:,} windows. Lower `length`, or raise `hop`.")
        self._firsts = _shares(sizes if weights is None else weights, len(sizes), length)
        self._first_windows = np.cumsum([0, *sizes])
        random = np.random.default_rng(self._noise.entropy)
        self._interleave, *self._shuffles = (_Permutation(size, random) for size in (length, *sizes))
        self._offset = random.random()
        examples = [own._load(np.zeros(1, np.int64), self._noise.draws(0)) for own in datasets]
        self._texts = [name for name in examples[0] if all(isinstance(own.get(name), list) for own in examples)]
        self._shapes, self._padded = self._common_shapes(examples)

    def processor(self, dataset: int, cache: int | None = None) -> Processor:
        """The processor of the part at this position. It pads columns as the mixture does."""
        check_choice("dataset", dataset, range(len(self.datasets)))
        return self.datasets[dataset]._processor(cache, {name: self._shapes[name][0][-1] for name in self._padded})

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __repr__(self) -> str:
        return f"<{count(len(self), 'window')} from {count(len(self.datasets), 'dataset')}>"

    def _windows_at(self, indices: Sequence[int], draws: Draws) -> np.ndarray:
        """Each item's window, counted through all datasets."""
        if hasattr(indices[0], "window"):
            return np.array([index.window for index in cast(Sequence[SampledIndex], indices)])
        slots = self._interleave(checked_indices(indices, len(self)))
        numbers, windows = np.searchsorted(self._firsts, slots, side="right") - 1, np.empty_like(slots)
        for number in np.unique(numbers).tolist():
            own, (first, stop) = numbers == number, self._firsts[number : number + 2].tolist()
            # Each epoch goes on where the last one stopped, so a large dataset with a small share is all seen in time.
            windows[own] = self._windows(number, slots[own] - first + draws.epoch * (stop - first))
        return windows + self._first_windows[numbers]

    def _load(self, windows: np.ndarray, draws: Draws) -> Batch:
        numbers = np.searchsorted(self._first_windows, windows, side="right") - 1
        zeros, convert = self._framework.zeros, self._framework.convert
        batch = {name: zeros((len(windows), *shape), like) for name, (shape, like) in self._shapes.items()}
        texts = {name: np.empty(len(windows), object) for name in self._texts}
        for number in np.unique(numbers).tolist():
            own = np.flatnonzero(numbers == number)
            part = self.datasets[number]._load(windows[own] - self._first_windows[number], draws)
            for name in texts:
                texts[name][own] = part.pop(name)
            for name in self._padded:
                if f"{name}_mask" not in part:
                    part[f"{name}_mask"] = convert(np.ones(part[name].shape, bool))
            for name, values in part.items():
                batch[name][(convert(own), *map(slice, values.shape[1:]))] = values
        return batch | {name: values.tolist() for name, values in texts.items()} | {"dataset": convert(numbers)}

    def _windows(self, number: int, taken: np.ndarray) -> np.ndarray:
        """The windows that a dataset gives after so many have been `taken` from it."""
        dataset, points = self.datasets[number], self._shuffles[number](taken)
        if dataset._weights is None:
            return points
        return dataset._weights.windows_at(points + (self._offset + taken // len(dataset) * GOLDEN_RATIO) % 1)

    def _order(self) -> MixedOrder:
        return MixedOrder([own._order() for own in self.datasets], np.diff(self._firsts), self._first_windows)

    def _common_shapes(self, examples: list[Batch]) -> tuple[dict[str, tuple[tuple[int, ...], object]], list[str]]:
        """Each key's shape in one item, with an example of its type. Also the columns that have to be padded."""
        shapes, padded = {}, []
        keys = dict.fromkeys(name for example in examples for name in example if name not in self._texts)
        for name in keys:
            found = [example[name] for example in examples if name in example]
            if any(isinstance(values, list) for values in found):
                raise JobError(f"`{name}` is text in only some datasets of the Mixture. Give them the same `metadata`.")
            own = [tuple(values.shape[1:]) for values in found]
            is_mask = name.endswith("_mask") and self._is_column(name.removesuffix("_mask"))
            if len(found) < len(examples) and not (is_mask or name.endswith("_is_pad")):
                raise JobError(
                    f"Only some datasets of the Mixture have `{name}`. Give them the same `fields` and `metadata`."
                )
            may_differ = is_mask or self._is_column(name)
            if len({shape[:-1] if may_differ else shape for shape in own}) > 1:
                raise JobError(f"The datasets of the Mixture differ in the shape of `{name}`: {own}. Make them equal.")
            if len(dtypes := {str(values.dtype) for values in found}) > 1:
                raise JobError(
                    f"The datasets of the Mixture differ in the dtype of `{name}`: {sorted(dtypes)}. Normalise it, or "
                    "convert it in a `transform`."
                )
            shapes[name] = max(own), found[0]
            if self._is_column(name) and (len(set(own)) > 1 or f"{name}_mask" in keys):
                padded.append(name)
        mask = self._framework.convert(np.zeros(0, bool))
        return shapes | {f"{name}_mask": (shapes[name][0], mask) for name in padded}, padded

    def _is_column(self, name: str) -> bool:
        """Whether it has channels in every dataset."""
        return all(channels_of(own._reader, own._steps, name) for own in self.datasets)


def _check_same_meaning(first: Windows, other: Windows) -> None:
    """Equal shapes are not enough: a number must mean the same whichever dataset it comes from."""
    versions = [own._reader.index.version for own in (first, other)]
    if any(field.series.field.role == "latent" for field in first._reader.fields.values()):
        check_same_encoder(versions[0], versions[1], MAY_DIFFER_IN_MIXTURE)
    uris = " and ".join(own.uri for own in versions)
    if _latent_scales(first) != _latent_scales(other):
        raise JobError(
            f"The Mixture's windows of {uris} scale their latents differently. Give all the same `scale`, or the same "
            "`normalize` and `stats` for the latents."
        )
    if first._tasks and other._tasks and first._tasks.recipe_hash != other._tasks.recipe_hash:
        raise JobError(f"{uris} differ in their `text` settings. Use one text encoder, or leave it out of `fields`.")
    for name in first._reader.fields.keys() & other._reader.fields.keys():
        names = [own._reader.index.channels(name) or [] for own in (first, other)]
        if channel_order(*names) is None:
            continue
        problem = f"{uris} have the channels of `{name}` in another order: {some(names[0])}, and {some(names[1])}."
        if not any(isinstance(step, UserTransform) for step in first._steps + other._steps):
            raise JobError(f"{problem} Give both caches to one `Windows`, which sorts them, or use a `transform`.")
        warnings.warn(f"{problem} Make sure that your `transform` sorts them.", stacklevel=3)


def _latent_scales(windows: Windows) -> set[str]:
    """The distinct constants of the latents that are scaled or normalised, whatever their cameras are called."""
    steps = normalizers(windows._steps).values()
    return {hash_json(step.stats) for step in steps if windows._reader.field(step.field).role == "latent"}


def _shares(weights: Sequence[float], datasets: int, length: int) -> np.ndarray:
    """The first slot of each dataset, and the end of the last."""
    shares = np.array(weights)
    shares = shares.astype(float) if shares.dtype.kind in "iuf" else np.zeros(0)
    if shares.shape != (datasets,) or not (np.isfinite(shares).all() and shares.min() >= 0 and shares.any()):
        raise JobError(f"`weights` cannot be {weights!r}. Give a number from 0 up for each of the {datasets} datasets.")
    firsts = np.rint(np.cumsum([0, *shares]) / shares.sum() * length).astype(np.int64)
    if len(starved := np.flatnonzero((np.diff(firsts) == 0) & (shares > 0))):
        raise JobError(f"Dataset {starved[0]} would get none of the {length:,} items. Raise `length` or its weight.")
    return firsts


class _Permutation:
    """Spreads neighbouring numbers evenly over range(size), and needs no table."""

    def __init__(self, size: int, random: np.random.Generator) -> None:
        self._size, self._shift = size, int(random.integers(size))
        [self._stride] = spreading_strides(np.array([size])).tolist()

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers % self._size * self._stride + self._shift) % self._size
