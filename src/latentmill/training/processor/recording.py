"""Take a processor's settings from a `Windows`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from latentmill.cache.used_models import UsedModel, UsedTextModel
from latentmill.core.errors import JobError
from latentmill.core.messages import some
from latentmill.store.records import Field
from latentmill.training.arguments import check_choice
from latentmill.training.processor.settings import Settings
from latentmill.training.steps.batch_steps import BatchStep, Derive, PadChannels, ToFramework, UserTransform
from latentmill.training.steps.expansion import channels_of
from latentmill.training.steps.pose_delta import PoseDelta
from latentmill.training.windows.combining import pace
from latentmill.training.windows.index import CacheEpisodes
from latentmill.training.windows.window_reader import WindowReader


def record(
    reader: WindowReader,
    steps: Sequence[BatchStep],
    texts: Sequence[str],
    frameskip: int,
    cache: int | None,
    widths: Mapping[str, int],
) -> Settings:
    part = _chosen(reader.index.parts, cache)
    manifest, recipe = part.version.manifest, part.version.manifest.recipe
    stored = {
        key: reader.selection.stored(reader.goals.get(key, key)) for key in (*reader.selection.names, *reader.goals)
    }
    fields = {key: _as_read(reader, part, name) for key, name in stored.items() if key != "steps"}
    code = [step for step in steps if isinstance(step, Derive) and type(step.function) is not PoseDelta]
    saved = [step for step in steps if not (isinstance(step, ToFramework | UserTransform) or step in code)]
    saved = [step for step in saved if not (isinstance(step, PadChannels) and step.field in widths)]
    saved += [PadChannels(name, channels_of(reader, steps, name) or 0, width) for name, width in widths.items()]
    return Settings(
        dataset=part.cache.uri,
        frame_stride=None if recipe.fps else recipe.frame_stride * ((recipe.clip and recipe.clip.stride) or 1),
        fps=pace(part.version)[0],
        frameskip=frameskip,
        framework=next(step.framework for step in steps if isinstance(step, ToFramework)),
        model=UsedModel.of(manifest),
        recipe_hash=recipe.hash,
        texts={name: UsedTextModel.model_validate(manifest.texts[name], from_attributes=True) for name in texts},
        fields=fields | {name: own.field for name, own in reader.derived.items()},
        outputs={key: stored[key].removesuffix(f".{own.camera}") for key, own in fields.items() if own.camera},
        goals=list(reader.goals),
        channels={key: names for key in fields if (names := reader.index.channels(stored[key]))},
        renamed={new: old for new, old in zip(part.fields, part.cache.fields, strict=True) if new != old},
        functions={step.field: _name(step.function) for step in code},
        transform=next((_name(step.function) for step in steps if isinstance(step, UserTransform)), None),
        steps=saved,
    )


def _chosen(parts: Sequence[CacheEpisodes], cache: int | None) -> CacheEpisodes:
    check_choice("cache", cache, [None, *range(len(parts))])
    first, *others = (part.version.manifest.recipe for part in parts)
    if cache is None and (differing := sorted({key for own in others for key in own.differences(first)})):
        raise JobError(
            f"The caches differ in their {some(differing)}. Give `processor` the argument `cache`, with the "
            "position of the cache that was recorded as your robot records."
        )
    return parts[cache or 0]


def _as_read(reader: WindowReader, part: CacheEpisodes, name: str) -> Field:
    """The stored field, with the dtype that it has in a batch."""
    return replace(part.fields[name], dtype=reader.fields[name].series.dtype.name)


def _name(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)
