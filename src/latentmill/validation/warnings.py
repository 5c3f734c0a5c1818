"""What is valid in a version, and yet probably wrong. It takes only the table and the statistics."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from latentmill.core.statistics import is_constant
from latentmill.core.text import count, some
from latentmill.store.records import EpisodeRecord, Manifest
from latentmill.store.version import by_episode


def warnings_of(rows: Sequence[EpisodeRecord], manifest: Manifest) -> list[str]:
    episodes = [clips[0] for clips in by_episode(rows).values()]
    return [*_still(episodes), *_duplicates(episodes), *_constant_actions(manifest), *_absent(episodes, manifest)]


def _still(episodes: list[EpisodeRecord]) -> Iterator[str]:
    found = defaultdict(list)
    for row in episodes:
        for camera in row.black:
            found[f"The camera `{camera}` is black"].append(row.episode)
        for camera in row.frozen:
            found[f"The camera `{camera}` is frozen, for half of the time or more,"].append(row.episode)
    return (f"{finding} in {count(len(ids), 'episode')}: {some(ids)}." for finding, ids in found.items())


def _duplicates(episodes: list[EpisodeRecord]) -> Iterator[str]:
    alike = defaultdict(list)
    for row in episodes:
        alike[row.content].append(row.episode)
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
        if lacking := [row.episode for row in episodes if name not in row.slices]:
            yield f"`{name}` is absent from {count(len(lacking), 'episode')}: {some(lacking)}."
