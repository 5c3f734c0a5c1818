"""Describe a version's recipe and fields, for `latentmill show` and the report."""

from collections import Counter
from typing import Any

import numpy as np

from latentmill.cache.cache import Cache
from latentmill.cache.pixel_lists import job_form, local_weights, model_input_of
from latentmill.core.errors import Error
from latentmill.core.messages import count, some
from latentmill.core.recipe import Extra
from latentmill.store.records import Manifest, Statistics, StoredText
from latentmill.store.version import Version
from latentmill.transforms.short_keys import pixel_steps


def facts(manifest: Manifest) -> list[tuple[str, str]]:
    recipe = manifest.recipe
    hidden = {"options", "weights", "revision", "files", "files_hash", "full_scaling", "model_input", "extra"}
    settings = recipe.model_dump(exclude_defaults=True, exclude=hidden)
    settings |= {key: value for key, value in recipe.options.items() if value is not None}
    return [
        ("published", f"{manifest.created:%Y-%m-%d %H:%M} UTC by latentmill {manifest.release}"),
        ("source", f"{manifest.source} (actions {manifest.alignment.direction})"),
        ("weights", f"{manifest.weights} ({recipe.weights[:12]})" if recipe.weights else "none"),
        ("recipe", f"{recipe.hash[:12]}: " + ", ".join(f"{key}={value}" for key, value in settings.items())),
        ("computed in", some(manifest.precisions)),
        *((text.recipe.key, _text_fact(text)) for text in manifest.texts.values()),
        *((f"extra.{name}", _extra_fact(extra)) for name, extra in (recipe.extra or {}).items()),
    ]


def used_transforms(manifest: Manifest) -> tuple[dict[str, Any], list[str]]:
    """Return the dataset keys that list each camera's transforms, and what those do not tell. Nothing is downloaded."""
    recipe = manifest.recipe
    try:
        own = model_input_of(manifest, local_weights(manifest))
    except Error as error:
        return {}, [f"The transforms are not known. {error}"]
    lists = pixel_steps(recipe, own)
    keys: dict[str, Any] = {"transforms": job_form(lists[None])}
    if recipe.special_cameras:
        cameras = recipe.named_cameras
        keys["cameras"] = {name: {"transforms": job_form(lists[name])} if name in lists else {} for name in cameras}
    has_processor = own.takes_bytes and recipe.encoder != "python"
    return keys, [
        "The model's own image processor runs after these. A job with `transforms` runs none."
    ] * has_processor


def _extra_fact(extra: Extra) -> str:
    recipe = extra.recipe
    settings = {"frames": list(extra.frames), "encoder": recipe.encoder} | recipe.options | recipe.frame_keys
    return f"{extra.weights or 'no weights'}: " + ", ".join(f"{k}={v}" for k, v in settings.items() if v is not None)


def _text_fact(text: StoredText) -> str:
    settings = text.recipe.model_dump(exclude={"revision", "weights", "tokenizer", "extra"}, exclude_none=True)
    settings["width"] = text.field.shape[0]
    return f"{text.weights} ({text.recipe.weights[:12]}): " + ", ".join(f"{k}={v}" for k, v in settings.items())


def field_table(version: Version) -> list[tuple[str, ...]]:
    """Return a header, and then a line for each field with its type and statistics."""
    lines: list[tuple[str, ...]] = [("field", "dtype", "row shape", "min", "max", "mean", "std", "NaN")]
    for name, (stored, field) in zip(Cache(version).fields, version.manifest.fields.items(), strict=True):
        lines.append((name, field.dtype, str(field.shape), *_overall(version.manifest.statistics.get(stored))))
    return lines


def unread_parts(version: Version) -> list[str]:
    """Return a sentence for each file, camera or column of the source that the version lacks."""
    has_notes = "unread" in version.table.column_names
    notes = Counter(version.table["unread"].combine_chunks().flatten().to_pylist() if has_notes else ())
    return [*version.manifest.source_warnings, *(f"{note} ({count(n, 'episode')})." for note, n in notes.items())]


def _overall(statistics: Statistics | None) -> tuple[str, str, str, str, str]:
    """Min, max, mean, standard deviation and NaN count over all of a field's channels."""
    if statistics is None:
        return "", "", "", "", ""
    weights = statistics.count - np.array(statistics.nan)
    if not weights.any():
        return "", "", "", "", f"{sum(statistics.nan):,}"
    parts = (statistics.min, statistics.max, statistics.mean, statistics.std)
    low, high, means, stds = (np.array(part, float)[weights > 0] for part in parts)
    mean = np.average(means, weights=weights[weights > 0])
    std = np.sqrt(np.average(stds**2 + (means - mean) ** 2, weights=weights[weights > 0]))
    return f"{low.min():.4g}", f"{high.max():.4g}", f"{mean:.4g}", f"{std:.4g}", f"{sum(statistics.nan):,}"
