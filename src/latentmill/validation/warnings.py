"""Warnings: what is valid in a version, and yet probably wrong. They need only its table and its manifest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from latentmill.core.statistics import is_constant
from latentmill.core.text import count, some
from latentmill.store.records import EpisodeRecord, Manifest
from latentmill.store.version import by_episode


def warnings_of(records: Sequence[EpisodeRecord], manifest: Manifest) -> list[str]:
    episodes = [clips[0] for clips in by_episode(records).values()]
    findings = (
        _not_causal(manifest),
        _frozen_cameras(episodes),
        _duplicates(episodes),
        _constant_actions(manifest),
        _absent(episodes, manifest),
    )
    return [*manifest.source_warnings, *_unread(episodes), *chain(*findings)]


def _unread(episodes: list[EpisodeRecord]) -> Iterator[str]:
    found = defaultdict(list)
    for record in episodes:
        for note in record.unread:
            found[note].append(record.episode)
    return (f"{note}. That concerns {count(len(ids), 'episode')}: {some(ids)}." for note, ids in found.items())


def _not_causal(manifest: Manifest) -> Iterator[str]:
    if manifest.recipe.causal is False:
        yield (
            "The encoder is not causal: a latent step depends on later frames, which leaks the future into a world "
            "model that is trained to predict them. For that, use a causal encoder such as Wan's VAE."
        )


def _frozen_cameras(episodes: list[EpisodeRecord]) -> Iterator[str]:
    found = defaultdict(list)
    for record in episodes:
        for camera in record.black:
            found[f"The camera `{camera}` is black"].append(record.episode)
        for camera in record.frozen:
            found[f"The camera `{camera}` is frozen, for half of the time or more,"].append(record.episode)
    return (f"{finding} in {count(len(ids), 'episode')}: {some(ids)}." for finding, ids in found.items())


def _duplicates(episodes: list[EpisodeRecord]) -> Iterator[str]:
    alike = defaultdict(list)
    for record in episodes:
        alike[record.content].append(record.episode)
    if groups := [" = ".join(ids[:4] + ["..."] * (len(ids) > 4)) for ids in alike.values() if len(ids) > 1]:
        yield f"The frames of {count(len(episodes) - len(alike), 'episode')} duplicate another's: {some(groups)}."


def _constant_actions(manifest: Manifest) -> Iterator[str]:
    for name, statistics in manifest.statistics.items():
        if manifest.fields[name].role == "actions" and statistics.count > 1:
            mean, std = np.array(statistics.mean, float), np.array(statistics.std, float)
            if columns := [f"{n} (always {mean[n]:.5g})" for n in np.flatnonzero(is_constant(mean, std))]:
                yield f"`{name}` is constant in {count(len(columns), 'column')}: {some(columns)}."


def _absent(episodes: list[EpisodeRecord], manifest: Manifest) -> Iterator[str]:
    for name in manifest.fields:
        if lacking := [record.episode for record in episodes if name not in record.slices]:
            yield f"`{name}` is absent from {count(len(lacking), 'episode')}: {some(lacking)}."
