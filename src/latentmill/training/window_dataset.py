"""`latentmill.Windows`: a dataset of fixed-length windows of latents and actions."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, Literal

import numpy as np

from latentmill.cache.cache import Cache, is_video
from latentmill.core.errors import JobError
from latentmill.core.messages import count, some
from latentmill.training.arguments import (
    by_field,
    check_flags,
    check_new_keys,
    column_name,
    field_names,
    framework_named,
)
from latentmill.training.batches import Batch
from latentmill.training.noise import Draws
from latentmill.training.processor.processor import Processor
from latentmill.training.processor.recording import record
from latentmill.training.sampling.epochs import TrainingDataset
from latentmill.training.sampling.orders import ShardOrder
from latentmill.training.sampling.weights import WindowWeights, checked_weights
from latentmill.training.steps.batch_steps import Stats, denormalize, normalizers
from latentmill.training.steps.expansion import add_derived, expand
from latentmill.training.steps.training_statistics import TrainingStatistics
from latentmill.training.windows.choosing import OWN_SPLITS, positions_of, split_episodes
from latentmill.training.windows.episode_metadata import MetadataColumn, read_columns
from latentmill.training.windows.fields import FieldSelection, WindowShape
from latentmill.training.windows.frame_ranges import frame_ranges
from latentmill.training.windows.index import EpisodeIndex
from latentmill.training.windows.window_reader import TaskReader, WindowReader

# Nothing tells whether the episodes were chosen for training or for validation.
_OWN_SCALE = (
    "`normalize` uses the statistics of the chosen `episodes` alone. For a validation set, pass the training windows' "
    '`stats`. For a training set, pass `stats="own"`.'
)


class Windows(TrainingDataset):
    """A map-style dataset of windows. Each has `length` consecutive transitions of one episode, 16 by default.

    A window has `length` + 1 rows of each latent field and per-frame column, `length` rows of actions and other
    per-transition columns, and its `episode` (a position in `episode_ids`) and `start`. See `docs/training.md`.

    A video model's latents have seen the frames before their window, so a window is not what that model gives for the
    same frames as a clip. If they have also seen the frames after it, `allow_non_causal` must be set.
    """

    def __init__(
        self,
        cache: Cache | Sequence[Cache],
        length: int | None = None,
        hop: int = 1,
        frameskip: int = 1,
        fields: Sequence[str] | None = None,
        episodes: Iterable[str | int | bool] | None = None,
        split: str | None = None,
        val_fraction: float | None = None,
        normalize: Sequence[str] | Mapping[str, str] = (),
        stats: Mapping[str, Mapping[str, Any]] | Literal["own"] | None = None,
        one_hot: int | Mapping[str, int] | None = None,
        sample: bool | None = None,
        seed: int | None = None,
        *,
        rename: Mapping[str, str] | None = None,
        split_by: str | None = None,
        ranges: str | Mapping[str, str | Sequence[tuple[int, int]]] | None = None,
        weights: str | None = None,
        metadata: Sequence[str] = (),
        offsets: Mapping[str, Iterable[int]] | None = None,
        pad: Literal["repeat"] | None = None,
        goal: tuple[int, int] | None = None,
        derive: Mapping[str, Callable[[Mapping[str, np.ndarray]], Any]] | None = None,
        relative: Mapping[str, str] | None = None,
        absolute: Mapping[str, Sequence[int]] | None = None,
        angles: Mapping[str, Mapping[int, float]] | None = None,
        scale: bool = False,
        channel_axis: Mapping[str, int] | None = None,
        clamp: Mapping[str, float] | None = None,
        pad_to: Mapping[str, int] | None = None,
        layout: Literal["cthw", "tchw", "thwc"] | None = None,
        join_cameras: Literal["width", "height", "stack"] | None = None,
        task_dropout: float = 0.0,
        transform: Callable[[Batch], Batch] | None = None,
        framework: Literal["torch", "numpy"] = "torch",
        allow_non_causal: bool = False,
    ) -> None:
        caches = list(cache) if isinstance(cache, Sequence) else [cache]
        if not (caches and all(isinstance(own, Cache) for own in caches)):
            raise JobError("Windows takes what `latentmill.open` returns, or a list of those.")
        if not (transform is None or callable(transform)):
            raise JobError("`transform` must be a function that takes a batch and returns one.")
        if not (stats is None or isinstance(stats, Mapping) or stats == "own"):
            raise JobError('`stats` takes the `stats` of other windows or of a cache, or "own".')
        check_flags(sample=True if sample is None else sample, scale=scale, allow_non_causal=allow_non_causal)
        fields = None if fields is None else field_names("fields", fields)
        metadata = field_names("metadata", metadata)
        super().__init__(framework_named(framework), seed)

        shape = WindowShape(length, hop, frameskip, offsets, pad)
        positions = positions_of(episodes, [own.episode_ids for own in caches])
        index = EpisodeIndex(caches, positions, self._framework, by_field("rename", rename))
        columns = _named_columns(index, split_by, ranges, weights, metadata)
        groups = None if split_by is None or split_by in OWN_SPLITS else columns[split_by]
        is_chosen, is_training = split_episodes(index, split, split_by, val_fraction, groups)
        if not is_chosen.any():
            raise JobError("No episode is chosen. Check `episodes`, and `val_fraction` or `split_by` for a split.")
        selection = FieldSelection(index, is_chosen, fields, shape, sample, list(by_field("derive", derive)))
        given = columns[ranges][index.positions] if isinstance(ranges, str) else ranges
        frames = None if given is None else frame_ranges(index, given)
        self._reader = reader = WindowReader(index, selection, shape, goal, frames)
        latents = [name for name, field in index.fields.items() if field.role == "latent"]
        check_new_keys("derive", selection.derived, [*latents, *reader.goals])
        check_new_keys("metadata", metadata, [*selection.names, *selection.derived, *reader.goals])
        self._metadata = {name: MetadataColumn(columns[name], index.positions) for name in metadata}
        self._tasks = TaskReader.of(index, fields, task_dropout)
        self._frameskip = frameskip
        _check_any_fits(reader, is_chosen)
        add_derived(reader, derive)
        self._index = reader.windows(is_chosen)
        if not len(self):
            raise JobError(
                "`derive` reads a column that has no row at an episode's first or last frame, and every window needs "
                'that row. Lower `length`, or pass `pad="repeat"`.'
            )
        is_used = self._index.counts > 0
        self.episode_ids: list[str] = index.column("id")[is_used].tolist()
        self._episode_numbers = is_used.cumsum() - 1
        is_short = (reader.transitions < reader.least_transitions) | (reader.starts[0] > reader.starts[1])
        self.too_short: list[str] = index.column("id")[is_chosen & is_short].tolist()
        if self.too_short:
            message = f"{len(self.too_short):,} of {count(is_chosen.sum(), 'episode')} are too short for a window"
            warnings.warn(f"{message}: {some(self.too_short)}.", stacklevel=2)
        _check_context(reader, self._index.counts, allow_non_causal)
        self._weights: WindowWeights | None = None
        if weights is not None:
            by_episode = checked_weights(weights, columns[weights][index.positions], index.column("id"), is_used)
            self._weights, is_training = WindowWeights(by_episode, self._index.firsts), is_training & (by_episode != 0)

        self._steps = expand(
            reader,
            TrainingStatistics(reader, is_training, is_split=split is not None),
            relative=relative,
            absolute=absolute,
            angles=angles,
            scale=scale,
            normalize=normalize,
            stats=None if isinstance(stats, str) else stats,
            channel_axis=channel_axis,
            clamp=clamp,
            one_hot=one_hot,
            pad_to=pad_to,
            layout=layout,
            join_cameras=join_cameras,
            framework=framework,
            transform=transform,
        )
        if normalize and stats is None and split is None and not index.is_whole:
            warnings.warn(_OWN_SCALE, stacklevel=2)

    @property
    def stats(self) -> dict[str, Stats]:
        """The constants of each normalised or scaled field. Save them with a model: they change with each version."""
        steps = normalizers(self._steps).items()
        return {name: deepcopy(step.stats) for name, step in steps if name not in self._reader.goals}

    def denormalize(self, name: str, values: Any) -> Any:
        """Undo `normalize` or `scale`, and `pad_to`, for a tensor or an array shaped like the field `name`."""
        return denormalize(self._steps, name, values)

    def processor(self, cache: int | None = None) -> Processor:
        """What prepares new frames, instructions and states as these windows do, with no dataset. See `docs/robot.md`.

        `cache` is a position in a list of caches. It is needed only if they were encoded with different settings.
        """
        return self._processor(cache, {})

    def _processor(self, cache: int | None, widths: Mapping[str, int]) -> Processor:
        """`widths` are those to which a Mixture pads columns."""
        texts = self._tasks.fields if self._tasks else []
        return Processor(record(self._reader, self._steps, texts, self._frameskip, cache, widths))

    def __len__(self) -> int:
        return len(self._index)

    def __repr__(self) -> str:
        episodes = count(len(self.episode_ids), "episode")
        return f"<{count(len(self), 'window')} in {episodes}, with {len(self.too_short):,} more too short>"

    def _load(self, indices: np.ndarray, draws: Draws) -> Batch:
        places = self._index.locate(indices)
        batch, episodes = self._reader.read(places, draws), places.episodes
        if self._tasks:
            batch |= self._tasks.read(episodes, draws)
        batch |= {name: column.read(episodes) for name, column in self._metadata.items()}
        batch |= {"episode": self._episode_numbers[episodes], "start": places.starts}
        for step in self._steps:
            batch = step(batch)
        return batch

    def _order(self) -> ShardOrder:
        return ShardOrder(self._index, self._reader.series, self._reader.index.maps, self._weights)


def _check_any_fits(reader: WindowReader, is_chosen: np.ndarray) -> None:
    if len(reader.windows(is_chosen)):
        return
    span, longest = f"A window spans {reader.least_transitions} transitions", reader.transitions[is_chosen].max()
    if longest < reader.least_transitions:
        raise JobError(
            f'{span}, and the longest episode has {longest}. Lower `length` or `offsets`, or pass `pad="repeat"`.'
        )
    raise JobError(
        f"{span}, and none lies inside `ranges`, which count source frames. Lower `length` or `hop`, or pass "
        '`pad="repeat"`.'
    )


def _named_columns(
    index: EpisodeIndex, split_by: Any, ranges: Any, weights: Any, metadata: Sequence[str]
) -> dict[str, np.ndarray]:
    """The columns of `cache.episodes` that these arguments name, for the whole versions."""
    arguments = {
        "split_by": None if split_by in OWN_SPLITS else split_by,
        "ranges": None if isinstance(ranges, Mapping) else ranges,
        "weights": weights,
    }
    named = {column_name(argument, value): argument for argument, value in arguments.items() if value is not None}
    return read_columns([part.version.table for part in index.parts], dict.fromkeys(metadata, "metadata") | named)


def _check_context(reader: WindowReader, windows: np.ndarray, allow_non_causal: bool) -> None:
    """Refuse or warn if a video model's latents have seen frames outside their window. `windows` is per episode."""
    index = reader.index
    timed = [own for own in reader.fields.values() if own.series.field.role == "latent" and own.kind == "steps"]
    if not timed:
        return
    # A window that holds all steps of its clip is what the model gives for those frames.
    steps = min(len(np.unique(own.offsets)) for own in timed)
    is_used = windows > 0
    is_cut = (windows > 1) | (is_used & (index.transitions >= steps))
    for number, part in enumerate(index.parts):
        uri, causal, own = part.cache.uri, part.cache.recipe["causal"], index.cache_numbers == number
        if causal is False and not allow_non_causal and is_used[own].any():
            problem = f"The encoder of {uri} is not causal: each latent has seen later frames of its episode or clip"
            if is_cut[own].any():
                raise JobError(
                    f"{problem}, also past the window's end. Encode with `each_frame: true`, or with a `clip` as long "
                    "as a window. To train on these latents anyway, pass `allow_non_causal=True`."
                )
            warnings.warn(f"{problem}. Pass `allow_non_causal=True` if that is intended.", stacklevel=3)
        elif causal is not False and is_video(part.version) and is_cut[own].any():
            unprobed = " No probe has shown that it is causal, so it may have seen later frames too." * (not causal)
            warnings.warn(
                f"{uri} comes from a video model. A window that starts after step 0 has seen earlier frames, so it is "
                f"not what that model gives for the same frames as a clip.{unprobed} To train on clips, encode with a "
                "`clip` as long as a window.",
                stacklevel=3,
            )
