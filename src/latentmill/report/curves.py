"""An episode's actions and state, as the points that the player draws."""

from dataclasses import dataclass

import numpy as np

from latentmill.checking.audit.reading import WholeEpisode, WholeEpisodes
from latentmill.store.records import Manifest

MAX_LINES = 32  # of one column
_FEWEST_POINTS = 50  # of a line


@dataclass(frozen=True)
class CurveLine:
    name: str
    rows: list[int]  # source rows, ascending
    values: list[float | None]  # None starts a stretch in which nothing is stored
    low: float  # its scale: most of the dataset's values, so that a channel which rests looks flat, and all of its own
    high: float


@dataclass(frozen=True)
class Plot:
    name: str
    channels: int
    lines: list[CurveLine]
    is_thinned: bool


def plots_of(manifest: Manifest, episodes: WholeEpisodes, episode: WholeEpisode, most_points: int) -> list[Plot]:
    columns = {name: episode.values[:, place] for name, place in episodes.places.items()}
    lines = sum(min(values.shape[1], MAX_LINES) for values in columns.values())
    most = max(_FEWEST_POINTS, most_points // max(lines, 1))
    plots = (_plot(manifest, name, values, episode, most) for name, values in columns.items())
    return [plot for plot in plots if plot.lines]


def _plot(manifest: Manifest, name: str, values: np.ndarray, episode: WholeEpisode, most: int) -> Plot:
    names, statistics = episode.record.channels.get(name, []), manifest.statistics[name]
    stored = episode.record.slices.get(name)
    gap = manifest.alignment.rows_per_frame if stored and stored.follows == "frames" else 1
    lines, is_thinned = [], False
    for index, own in enumerate(values.T[:MAX_LINES]):
        if not len(rows := np.flatnonzero(np.isfinite(own))):
            continue
        breaks = rows[np.diff(rows, append=np.inf) > gap] + gap
        if len(rows) > most:
            rows, is_thinned = _extremes(own, rows, most), True
        points = dict.fromkeys(breaks[-most:].tolist()) | {int(row): _rounded(own[row]) for row in rows}
        usual = [each[index % len(each)] for each in (statistics.q01, statistics.q99) if each]
        bounds = [own[rows].min(), own[rows].max(), *(value for value in usual if value is not None)]
        label, order = names[index] if index < len(names) else f"channel {index}", sorted(points)
        lines.append(
            CurveLine(label, order, [points[row] for row in order], _rounded(min(bounds)), _rounded(max(bounds)))
        )
    return Plot(name, values.shape[1], lines, is_thinned)


def _extremes(values: np.ndarray, rows: np.ndarray, most: int) -> np.ndarray:
    """Keep the lowest and the highest of each stretch, so that a spike stays."""
    stretches = np.array_split(rows, most // 2 - 1)
    kept = [own[pick(values[own])] for own in stretches for pick in (np.argmin, np.argmax)]
    return np.unique([rows[0], *kept, rows[-1]])


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")
