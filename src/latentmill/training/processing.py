"""Turn the arguments of `Windows` into operations on a batch, and refuse those that cannot apply."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from latentmill.core.errors import JobError
from latentmill.core.hashing import hash_json
from latentmill.core.messages import some
from latentmill.core.scaling import Scaling
from latentmill.store.records import Field
from latentmill.training import operations
from latentmill.training.angles import found_turns, named_turns
from latentmill.training.arguments import check_choice, check_positive, field_names, whole_numbers
from latentmill.training.batches import Batch
from latentmill.training.fields import FieldSelection
from latentmill.training.grids import Arrangement
from latentmill.training.index import EpisodeIndex
from latentmill.training.normalising import METHODS, Normaliser, channel_axis_of, undo
from latentmill.training.reader import WindowReader
from latentmill.training.statistics import Statistics

T = TypeVar("T")


class Processing:
    """Each method adds the operations of one argument, if it is given. They run in the order of the calls."""

    def __init__(self, index: EpisodeIndex, selection: FieldSelection, reader: WindowReader) -> None:
        self._index, self._selection, self._reader = index, selection, reader
        self.operations: list[Callable[[Batch], None]] = []
        self.normalisers: dict[str, Normaliser] = {}
        self._relative: dict[str, operations.Difference] = {}
        self._classes: dict[str, int] = {}
        self._padded: dict[str, int] = {}  # each padded field's own width
        self._arrangement: Arrangement | None = None

    def origins(self, relative: Mapping[str, str] | None) -> dict[str, str]:
        """Let the reader read the field that is subtracted from each relative field."""
        for name, origin in (origins := self._selection.each("relative", relative)).items():
            field, other = self._field(name), self._index.field(origin)
            if "latent" in (field.role, other.role):
                raise JobError(f"`relative` takes columns such as actions, and not `{name}` and `{origin}`.")
            if field.shape != other.shape:
                raise JobError(
                    f"`relative` needs equal widths, but a row of `{name}` is {field.shape}, and one of `{origin}` is "
                    f"{other.shape}. Subtract the channels that correspond in a `transform`."
                )
            self._reader.add_origin(name, origin)
        return origins

    def relative(
        self,
        origins: Mapping[str, str],
        absolute: Mapping[str, Sequence[int]] | None,
        angles: Mapping[str, Mapping[int, float]] | None,
    ) -> None:
        kept = self._refining("absolute", absolute, "relative", origins)
        named = self._refining("angles", angles, "relative", origins)
        for name, origin in origins.items():
            is_relative = np.ones(self._field(name).shape[-1:], bool)
            if name in kept:
                channels, width = whole_numbers("absolute", kept[name]), is_relative.size
                if channels.min() < -width or channels.max() >= width:
                    raise JobError(f"`absolute` names the channels {channels.tolist()}, and `{name}` has {width}.")
                is_relative.reshape(-1)[channels] = False
            if name in named:
                turns = named_turns(name, named[name], is_relative.size)
            else:
                fields = {origin: self._reader.origins[name], name: self._reader.fields[name]}
                turns = found_turns(self._index, fields, (name, origin), is_relative)
            self._relative[name] = operations.Difference(is_relative, turns.reshape(is_relative.shape) * is_relative)
            self.operations.append(partial(operations.make_relative, name, self._relative[name]))

    def scale(self, scale: bool) -> None:
        if scale and not self._selection.latents:
            raise JobError("`scale` applies to `latents`, which are not among the `fields`.")
        for name in self._selection.names if scale else ():
            if name.partition(".")[0] in ("latents", "condition") and (field := self._field(name)).role == "latent":
                scaling = Scaling.of(self._index.parts[0].version.manifest.recipe, field.grid)
                mean, std = scaling.mean.astype(float), 1 / scaling.factor.astype(float)
                self.normalisers[name] = Normaliser({"mean": mean.tolist(), "std": std.tolist()}, mean, std)
                self._apply(name, scaling.apply)

    def normalize(
        self,
        normalize: Sequence[str] | Mapping[str, str],
        stats: Mapping[str, Mapping[str, Any]] | None,
        channel_axis: Mapping[str, int] | None,
        measured: Statistics,
    ) -> None:
        """Without `stats`, they are `measured`."""
        if not isinstance(normalize, Mapping):
            normalize = dict.fromkeys(field_names("normalize", normalize), "zscore")
        methods = self._selection.each("normalize", normalize)
        axes = self._refining("channel_axis", channel_axis, "normalize", methods)
        if stats and not (methods or self.normalisers):
            raise JobError("`stats` has no effect without `normalize`. Name the fields to normalise there.")
        recipe = self._index.parts[0].version.manifest.recipe
        for name, method in methods.items():
            check_choice(f"normalize[{name!r}]", method, list(METHODS))
            if name in self.normalisers:
                raise JobError(f"`scale` already normalises `{name}`. Leave it out of `normalize`.")
            stored = self._selection.stored(name)
            axis = channel_axis_of(name, self._field(name), axes.get(name), recipe)
            if stats is None:
                own = measured.of(stored, method, self._relative.get(name), axis)
            else:
                own = stats.get(name) or stats.get(stored, {})
            self.normalisers[name] = Normaliser.of(name, method, own, self._field(name).shape, axis)
            self._apply(name, self.normalisers[name])

    def clamp(self, clamp: Mapping[str, float] | None) -> None:
        for name, limit in self._selection.each("clamp", clamp).items():
            if not (isinstance(limit, int | float | np.number) and limit > 0):
                raise JobError(f"`clamp` cannot be {limit!r} for `{name}`. Give one number above 0.")
            if self._is_integer(name):
                raise JobError(f"`clamp` needs floats or a normalised field, which `{name}` is not.")
            self._apply(name, partial(operations.clamp, float(limit)))

    def one_hot(self, one_hot: int | Mapping[str, int] | None) -> None:
        classes = one_hot if isinstance(one_hot, Mapping | None) else {"actions": one_hot}
        self._classes = self._selection.each("one_hot", classes)
        for name, number in self._classes.items():
            check_positive(one_hot=number)
            if not self._is_integer(name):
                raise JobError(f"`one_hot` needs integers that are not normalised, which `{name}` is not.")
            for cache in self._index.caches:
                low, high = cache.stats[name]["min"].min(), cache.stats[name]["max"].max()
                if low < 0 or high >= number:
                    raise JobError(
                        f"`{name}` runs from {low:g} to {high:g} in {cache.uri}, outside `one_hot`'s 0 to {number - 1}."
                    )
            self._apply(name, partial(operations.one_hot, number, self._field(name).shape == (1,)))

    def pad_to(self, pad_to: Mapping[str, int] | None) -> None:
        for name, width in self._selection.each("pad_to", pad_to).items():
            check_positive(pad_to=width)
            if (own := self.width(name)) is None:
                raise JobError(f"`pad_to` needs a column with a vector in each row, which `{name}` is not.")
            if own > width:
                raise JobError(f"`pad_to` cannot be {width} for `{name}`, which has {own} channels.")
            self._padded[name] = own
            self.operations.append(partial(operations.pad_channels, name, width))

    def arrange(self, layout: str | None, join_cameras: str | None) -> None:
        sources = {name: name for name in self._selection.names} | self._reader.goals
        fields = {name: field for name, own in sources.items() if (field := self._field(own)).role == "latent"}
        arrangement = Arrangement(fields, self._reader.goals, self._index.caches[0].cameras, layout, join_cameras)
        if arrangement.groups:
            self._arrangement = arrangement
            self.operations.append(arrangement)

    def width(self, name: str) -> int | None:
        """The channels of a column before any padding. None for any other key, or if a row is a single number."""
        if name not in self._selection.names or (field := self._field(name)).role == "latent":
            return None
        return self._classes.get(name) or (field.shape[-1] if field.shape else None)

    def latent_scales(self) -> set[str]:
        """The distinct constants of the latents that are scaled or normalised, whatever their cameras are called."""
        latents = (own for name, own in self.normalisers.items() if self._field(name).role == "latent")
        return {hash_json(own.stats) for own in latents}

    def denormalize(self, name: str, values: Any) -> Any:
        groups = self._arrangement.groups if self._arrangement else {}
        names = [self._reader.goals.get(own, own) for own in groups.get(name, [name])]
        if not set(names) <= self.normalisers.keys():
            raise JobError(f"`{name}` is not normalised. The normalised fields are: {some(self.normalisers)}.")
        if name in self._padded:
            values = values[..., : self._padded[name]]
        constants = [(self.normalisers[own].centre, self.normalisers[own].scale) for own in names]
        if not (self._arrangement and name in groups):
            return undo(values, *constants[0])
        shape = (1, 1, *self._field(names[0]).shape)
        parts = ([np.full(shape, own) for own in of_cameras] for of_cameras in zip(*constants, strict=True))
        return undo(values, *(self._arrangement.arrange(name, own)[0] for own in parts))

    def _refining(
        self, argument: str, values: Mapping[str, T] | None, other: str, names: Collection[str]
    ) -> dict[str, T]:
        """The values of an argument that only applies to the fields which another one `names`."""
        if unused := (found := self._selection.each(argument, values)).keys() - set(names):
            raise JobError(
                f"`{argument}` names `{min(unused)}`, which is not in `{other}`. Add it there, or leave it out."
            )
        return found

    def _apply(self, name: str, function: Callable[[np.ndarray], np.ndarray]) -> None:
        """A goal is treated like the latents."""
        keys = [name, *(goal for goal, own in self._reader.goals.items() if own == name)]
        self.operations += [partial(operations.apply, key, function) for key in keys]

    def _field(self, name: str) -> Field:
        return self._reader.fields[self._selection.stored(name)].series.field

    def _is_integer(self, name: str) -> bool:
        return np.dtype(self._field(name).dtype).kind in "biu" and name not in (*self.normalisers, *self._relative)
