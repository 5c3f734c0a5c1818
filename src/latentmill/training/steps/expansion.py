"""Expand the arguments of `Windows` into the list of steps, and refuse those that cannot apply."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentmill.core.errors import JobError
from latentmill.core.messages import some
from latentmill.core.scaling import Scaling
from latentmill.store.records import Field
from latentmill.training.arguments import check_choice, check_positive, field_names, whole_numbers
from latentmill.training.steps import batch_steps as steps
from latentmill.training.steps.angles import found_turns, named_turns
from latentmill.training.steps.batch_steps import BatchStep
from latentmill.training.steps.training_statistics import METHODS, TrainingStatistics, channel_axis_of, constants
from latentmill.training.windows.window_reader import WindowReader


def add_derived(reader: WindowReader, derive: Mapping[str, Any] | None) -> None:
    """Call it before the windows are counted, since the columns that a function reads can leave some out."""
    for name, function in reader.selection.each("derive", derive).items():
        if not callable(function):
            raise JobError(f"`derive` cannot be {function!r} for `{name}`. Give a function of a dict of columns.")
        reader.add_derived(name, function)


def expand(reader: WindowReader, statistics: TrainingStatistics, **arguments: Any) -> list[BatchStep]:
    """Return the steps that a batch of `reader` goes through, in the order of BATCH_STEPS."""
    context = StepContext(reader, statistics, arguments, [])
    for name, origin in context.each("relative").items():
        if origin in reader.derived:
            raise JobError(f"`relative` takes stored fields, and `{origin}` is derived. Subtract it in `derive`.")
        _check_origin(name, reader.field(name), origin, reader.index.field(origin))
        reader.add_origin(name, origin)
    reader.fetch_files()  # now that all fields are known, and before statistics read them
    for make_steps in BATCH_STEPS.values():
        context.steps.extend(make_steps(context))
    return context.steps


@dataclass(frozen=True)
class StepContext:
    """What a row of BATCH_STEPS makes its steps from."""

    reader: WindowReader
    statistics: TrainingStatistics
    arguments: Mapping[str, Any]
    steps: list[BatchStep]  # those of the earlier rows

    def each(self, argument: str) -> dict[str, Any]:
        return self.reader.selection.each(argument, self.arguments[argument])

    def refining(self, argument: str, other: str, names: Collection[str]) -> dict[str, Any]:
        """Like `each`, for an argument that applies only to the fields `names` of the argument `other`."""
        if unused := (found := self.each(argument)).keys() - set(names):
            raise JobError(
                f"`{argument}` names `{min(unused)}`, which is not in `{other}`. Add it there, or leave it out."
            )
        return found

    def with_goal(self, name: str) -> dict[str, tuple[int, ...]]:
        """The field and its goal, which gets the same steps. Each has its shape in a window of one step."""
        row = self.reader.field(name).shape
        return {name: (1, *row)} | {goal: row for goal, own in self.reader.goals.items() if own == name}

    def is_integer(self, name: str) -> bool:
        floats = [step.field for step in self.steps if isinstance(step, steps.Relative | steps.NormalizeField)]
        return np.dtype(self.reader.field(name).dtype).kind in "biu" and name not in floats


def channels_of(reader: WindowReader, listed: Sequence[BatchStep], name: str) -> int | None:
    """The channels of a column before any padding. None for any other key, or if a row is a single number."""
    if name not in (*reader.selection.names, *reader.derived) or (field := reader.field(name)).role == "latent":
        return None
    classes = (step.classes for step in listed if isinstance(step, steps.OneHot) and step.field == name)
    return next(classes, field.shape[-1] if field.shape else None)


def _check_origin(name: str, field: Field, origin: str, other: Field) -> None:
    if "latent" in (field.role, other.role):
        raise JobError(f"`relative` takes columns such as actions, and not `{name}` and `{origin}`.")
    if field.shape != other.shape:
        raise JobError(
            f"`relative` needs equal widths, but a row of `{name}` is {field.shape}, and one of `{origin}` is "
            f"{other.shape}. Subtract the channels that correspond in a `transform`."
        )


def _derive(context: StepContext) -> Iterator[BatchStep]:
    return (steps.Derive(name, own.function) for name, own in context.reader.derived.items())


def _relative(context: StepContext) -> Iterator[BatchStep]:
    origins = context.each("relative")
    absolute, angles = (context.refining(argument, "relative", origins) for argument in ("absolute", "angles"))
    for name, origin in origins.items():
        is_relative = np.ones(context.reader.field(name).shape[-1:], bool)
        if name in absolute:
            channels, width = whole_numbers("absolute", absolute[name]), is_relative.size
            if channels.min() < -width or channels.max() >= width:
                raise JobError(f"`absolute` names the channels {channels.tolist()}, and `{name}` has {width}.")
            is_relative.reshape(-1)[channels] = False
        if name in angles:
            turns = named_turns(name, angles[name], is_relative.size)
        else:
            turns = found_turns(context.reader, name, origin, is_relative)
        yield steps.Relative(name, origin, is_relative, turns.reshape(is_relative.shape) * is_relative)


def _scale(context: StepContext) -> Iterator[BatchStep]:
    reader = context.reader
    if not context.arguments["scale"]:
        return
    if not reader.selection.latents:
        raise JobError("`scale` applies to `latents`, which are not among the `fields`.")
    for name in reader.selection.names:
        if name.partition(".")[0] in ("latents", "condition") and (field := reader.field(name)).role == "latent":
            scaling = Scaling.of(reader.index.version.manifest.recipe, field.grid)
            mean, std = scaling.mean.astype(float), 1 / scaling.factor.astype(float)
            for key, shape in context.with_goal(name).items():
                yield steps.ScaleLatents(key, shape, {"mean": mean.tolist(), "std": std.tolist()}, mean, std)


def _normalize(context: StepContext) -> Iterator[BatchStep]:
    reader, methods, given = context.reader, context.arguments["normalize"], context.arguments["stats"]
    if not isinstance(methods, Mapping):
        methods = dict.fromkeys(field_names("normalize", methods), "zscore")
    methods, scaled = reader.selection.each("normalize", methods), steps.normalizers(context.steps)
    axes = context.refining("channel_axis", "normalize", methods)
    computed = {step.field: step for step in context.steps if isinstance(step, steps.Derive | steps.Relative)}
    if given and not (methods or scaled):
        raise JobError("`stats` has no effect without `normalize`. Name the fields to normalise there.")
    for name, method in methods.items():
        check_choice(f"normalize[{name!r}]", method, list(METHODS))
        if name in scaled:
            raise JobError(f"`scale` already normalises `{name}`. Leave it out of `normalize`.")
        field, stored = reader.field(name), reader.selection.stored(name)
        axis = channel_axis_of(name, field, axes.get(name), reader.index.version.manifest.recipe)
        if given is None:
            stats = context.statistics.of(stored, method, computed.get(name), axis)
        else:
            stats = given.get(name) or given.get(stored, {})
        for key, shape in context.with_goal(name).items():
            yield steps.NormalizeField(key, shape, *constants(name, method, stats, field.shape, axis))


def _clamp(context: StepContext) -> Iterator[BatchStep]:
    for name, limit in context.each("clamp").items():
        if not (isinstance(limit, int | float | np.number) and limit > 0):
            raise JobError(f"`clamp` cannot be {limit!r} for `{name}`. Give one number above 0.")
        if context.is_integer(name):
            raise JobError(f"`clamp` needs floats or a normalised field, which `{name}` is not.")
        yield from (steps.ClampField(key, float(limit)) for key in context.with_goal(name))


def _one_hot(context: StepContext) -> Iterator[BatchStep]:
    reader, given = context.reader, context.arguments["one_hot"]
    by_field = given if isinstance(given, Mapping | None) else {"actions": given}
    for name, classes in reader.selection.each("one_hot", by_field).items():
        check_positive(one_hot=classes)
        if not context.is_integer(name):
            raise JobError(f"`one_hot` needs integers that are not normalised, which `{name}` is not.")
        for part in reader.index.parts:
            cache, low, high = part.cache, part.stats(name)["min"].min(), part.stats(name)["max"].max()
            if low < 0 or high >= classes:
                raise JobError(
                    f"`{name}` runs from {low:g} to {high:g} in {cache.uri}, outside `one_hot`'s 0 to {classes - 1}."
                )
        for key in context.with_goal(name):
            yield steps.OneHot(key, int(classes), has_one_channel=reader.field(name).shape == (1,))


def _pad(context: StepContext) -> Iterator[BatchStep]:
    for name, width in context.each("pad_to").items():
        check_positive(pad_to=width)
        if (channels := channels_of(context.reader, context.steps, name)) is None:
            raise JobError(f"`pad_to` needs a column with a vector in each row, which `{name}` is not.")
        if channels > width:
            raise JobError(f"`pad_to` cannot be {width} for `{name}`, which has {channels} channels.")
        yield steps.PadChannels(name, channels, int(width))


def _layout(context: StepContext) -> Iterator[BatchStep]:
    """Cameras that are joined by a side need their grids too, even without a `layout`."""
    layout, join = context.arguments["layout"], context.arguments["join_cameras"]
    check_choice("layout", layout, ("cthw", "tchw", "thwc", None))
    if layout is None and join not in ("height", "width"):
        return
    for name, field in _latent_fields(context.reader).items():
        if field.grid is None or len(field.shape) != 2:
            raise JobError(
                f"`{name}` has rows of shape {field.shape}, not a grid of vectors. It takes no `layout`, and can "
                'only be joined with "stack".'
            )
        axes = layout or "thwc"
        yield steps.GridLayout(name, field.grid, axes.replace("t", "") if name in context.reader.goals else axes)


def _join(context: StepContext) -> Iterator[BatchStep]:
    check_choice("join_cameras", join := context.arguments["join_cameras"], ("width", "height", "stack", None))
    if join is None:
        return
    axes = {step.field: step.axes for step in context.steps if isinstance(step, steps.GridLayout)}
    groups: dict[str, dict[str, Field]] = defaultdict(dict)
    for name, field in _latent_fields(context.reader).items():
        groups[name.removesuffix(f".{field.camera}")][name] = field
    for joined, fields in groups.items():
        parts = tuple(fields)
        if join != "stack" and len(parts) < 2:
            cameras = some(context.reader.index.caches[0].cameras)
            raise JobError(f"`join_cameras` needs several cameras of `{parts[0]}`. The dataset has: {cameras}.")
        if len({(field.grid, field.shape) for field in fields.values()}) > 1:
            grids = ", ".join(f"`{name}` is {field.grid or field.shape}" for name, field in fields.items())
            raise JobError(f"`join_cameras` needs equal grids, but {grids}. Join them in a `transform`.")
        axis = None if join == "stack" else 1 + axes[parts[0]].index(join[0])
        yield steps.JoinCameras(joined, parts, axis, flatten=axis is not None and context.arguments["layout"] is None)


def _latent_fields(reader: WindowReader) -> dict[str, Field]:
    fields = {name: reader.field(name) for name in [*reader.selection.names, *reader.goals]}
    if not (latents := {name: field for name, field in fields.items() if field.role == "latent"}):
        raise JobError("`layout` and `join_cameras` arrange latents, and `fields` has none.")
    return latents


# Each row returns its steps, or none if its arguments are not given. They run in this order.
BATCH_STEPS: dict[str, Callable[[StepContext], Iterable[BatchStep]]] = {
    "derive": _derive,
    "relative": _relative,
    "scale": _scale,
    "normalize": _normalize,
    "clamp": _clamp,
    "one-hot": _one_hot,
    "pad": _pad,
    "layout": _layout,
    "join": _join,
    "framework": lambda context: [steps.ToFramework(context.arguments["framework"])],
    "transform": lambda context: [steps.UserTransform(own)] if (own := context.arguments["transform"]) else [],
}
