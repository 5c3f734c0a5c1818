"""Warnings: what is valid in a version, and yet probably wrong. They need only its table and its manifest."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentmill.core.messages import count, some
from latentmill.core.statistics import is_constant
from latentmill.store.queries import has_field, some_of, starts_episode
from latentmill.store.records import Manifest

_SHOWN_GROUPS = 8
_NEGLIGIBLE_NOISE = 0.01  # of the deviation of `mu`


def warnings_of(table: pa.Table, manifest: Manifest) -> list[str]:
    is_first = starts_episode(table)
    used = [name for name in ("episode", "content", "unread", "black", "frozen") if name in table.column_names]
    episodes = table.select(used) if is_first.all() else table.select(used).filter(is_first)
    findings = (
        _unread(episodes),
        _not_causal(manifest),
        _narrow_posterior(manifest),
        _frozen_cameras(episodes),
        _duplicates(episodes),
        _constant_actions(manifest),
        _absent(table, is_first, manifest),
    )
    return [*manifest.source_warnings, *chain(*findings)]


def _unread(episodes: pa.Table) -> Iterator[str]:
    for note, ids in _by_item(episodes, "unread") if "unread" in episodes.column_names else ():
        yield f"{note}. That concerns {_counted(ids)}."


def _not_causal(manifest: Manifest) -> Iterator[str]:
    if manifest.recipe.causal is False:
        yield (
            "The encoder is not causal: a latent step depends on later frames, which leaks the future into a world "
            "model that is trained to predict them. For that, use a causal encoder such as Wan's VAE."
        )


def _narrow_posterior(manifest: Manifest) -> Iterator[str]:
    """Judged by the widest channel, at two deviations above its mean `logvar`."""
    shares = []
    for name, logvar in manifest.statistics.items():
        if name.startswith("logvar.") and manifest.fields[name].role == "latent":
            noise = np.exp((np.array(logvar.mean, float) + 2 * np.array(logvar.std, float)).clip(max=80) / 2)
            spread = np.array(manifest.statistics[name.replace("logvar", "mu", 1)].std, float)
            shares.append(float(noise.max() / max(np.sqrt(np.mean(spread**2)), 1e-12)))
    if shares and max(shares) < _NEGLIGIBLE_NOISE:
        yield (
            f"A draw from the posterior differs from `mu` by under {_NEGLIGIBLE_NOISE:.0%} of its deviation, so "
            "`logvar` buys nothing. `store_logvar: false` halves the latents' bytes, and encodes nothing."
        )


def _frozen_cameras(episodes: pa.Table) -> Iterator[str]:
    for column, finding in (("black", "is black"), ("frozen", "is frozen, for half of the time or more,")):
        for camera, ids in _by_item(episodes, column):
            yield f"The camera `{camera}` {finding} in {_counted(ids)}."


def _duplicates(episodes: pa.Table) -> Iterator[str]:
    counts = pc.value_counts(episodes["content"])
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if not len(repeated):
        return
    alike = (episodes["episode"].filter(pc.equal(episodes["content"], own)) for own in repeated[:_SHOWN_GROUPS])
    groups = [" = ".join(ids[:4].to_pylist() + ["..."] * (len(ids) > 4)) for ids in alike]
    shown = some(groups, _SHOWN_GROUPS, total=len(repeated))
    yield f"The frames of {count(len(episodes) - len(counts), 'episode')} duplicate another's: {shown}."


def _constant_actions(manifest: Manifest) -> Iterator[str]:
    for name, statistics in manifest.statistics.items():
        if manifest.fields[name].role == "actions" and statistics.count > 1:
            mean, std = np.array(statistics.mean, float), np.array(statistics.std, float)
            if columns := [f"{n} (always {mean[n]:.5g})" for n in np.flatnonzero(is_constant(mean, std))]:
                yield f"`{name}` is constant in {count(len(columns), 'column')}: {some(columns)}."


def _absent(table: pa.Table, is_first: np.ndarray, manifest: Manifest) -> Iterator[str]:
    for name in manifest.fields:
        if (is_lacking := is_first & ~has_field(table, name)).any():
            yield f"`{name}` is absent from {_counted(table['episode'].filter(is_lacking))}."


def _by_item(episodes: pa.Table, column: str) -> Iterator[tuple[str, pa.Array]]:
    """Each distinct item of a column of lists, with the episodes that list it."""
    lists = episodes[column]
    pairs = pa.table({"item": pc.list_flatten(lists), "id": episodes["episode"].take(pc.list_parent_indices(lists))})
    groups = pairs.group_by("item", use_threads=False).aggregate([("id", "list")])
    return ((item.as_py(), ids.values) for item, ids in zip(groups["item"], groups["id_list"], strict=True))


def _counted(ids: pa.Array | pa.ChunkedArray) -> str:
    return f"{count(len(ids), 'episode')}: {some_of(ids)}"
