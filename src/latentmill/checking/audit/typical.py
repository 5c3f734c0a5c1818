"""What a dataset's episodes are usually like. Every threshold of the audit is a multiple of one of these figures."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from latentmill.checking.audit.reading import WholeEpisode, WholeEpisodes
from latentmill.checking.sample import evenly_spaced

_MOST_EPISODES, _FEWEST_EPISODES = 256, 16
_MOST_BYTES = 2**30
_SMALLEST_SHARE = 0.3  # of its column's median, so that a channel that hardly moves does not magnify its noise


@dataclass(frozen=True)
class Channels:
    """Each is an array over the channels, and a median over episodes."""

    centre: np.ndarray  # of an episode's values
    scale: np.ndarray  # their deviation within an episode, or that of the centres if it is more. Never 0
    speed: np.ndarray  # the RMS change from row to row, in the episodes where there is any
    jump: np.ndarray  # an episode's largest change, as the upper quartile. Never 0
    noise: np.ndarray  # the deviation of the sensor's noise, at most
    is_noise: np.ndarray  # whether it only jitters, while others of its column go somewhere


@dataclass(frozen=True)
class TypicalCamera:
    """Medians over episodes, as distances between sketches."""

    centre: np.ndarray  # of an episode's mean sketch
    scale: float  # the distance of that mean from the centre, or of a step from that mean if it is more
    change: float  # the mean change from step to step
    jump: float  # an episode's largest change


def sample_from(episodes: WholeEpisodes) -> list[WholeEpisode]:
    record = episodes.first_record(len(episodes) // 2)
    affordable = _MOST_BYTES // sum(stored.size for stored in record.slices.values())
    places = evenly_spaced(range(len(episodes)), max(_FEWEST_EPISODES, min(_MOST_EPISODES, affordable)))
    return [episodes[place] for place in places]


def typical_channels(sample: Sequence[WholeEpisode], episodes: WholeEpisodes) -> Channels:
    def each(measure: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return np.array([measure(_stored_rows(episode.values)) for episode in sample])

    def at_least_a_share(sizes: np.ndarray) -> np.ndarray:
        sizes = np.nan_to_num(sizes)
        for place in episodes.places.values():
            moving = sizes[place][sizes[place] > 0]
            sizes[place] = np.maximum(sizes[place], _SMALLEST_SHARE * np.median(moving) if len(moving) else np.inf)
        return sizes

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # an episode may lack a column
        centres, deviations = each(lambda x: np.nanmean(x, 0)), each(lambda x: np.nanstd(x, 0))
        speeds = each(lambda x: np.sqrt(np.nanmean(np.square(np.diff(x, axis=0)), 0)))
        jumps = each(lambda x: np.fmax.reduce(np.abs(np.diff(x, axis=0)), 0, initial=0))
        # For white noise, the median size of a second difference is 1.65 deviations.
        noise = _median(each(lambda x: np.nanmedian(np.abs(np.diff(x, 2, axis=0)), 0))) / 1.65
        centre, deviation = _median(centres), _median(np.where(deviations > 0, deviations, np.nan))
        speed = _median(np.where(speeds > 0, speeds, np.nan))
        jump = np.nanquantile(np.where(jumps > 0, jumps, np.nan), 0.75, axis=0, method="lower")
        scale = np.maximum(deviation, 1.48 * _median(np.abs(centres - centre)))
    jitters = (speed > deviation) & episodes.is_float  # for white noise it is 1.41 deviations
    is_noise = np.zeros(len(speed), bool)
    for place in episodes.places.values():
        travel = np.where(jitters[place], 0, deviation[place]).max()
        is_noise[place] = jitters[place] & (deviation[place] < 0.1 * travel)
    return Channels(centre, at_least_a_share(scale), speed, at_least_a_share(jump), noise, is_noise)


def typical_cameras(sample: Sequence[WholeEpisode]) -> dict[str, TypicalCamera]:
    cameras = {}
    for name in dict.fromkeys(name for episode in sample for name in episode.sketches):
        seen = [episode for episode in sample if name in episode.sketches]
        means = np.array([episode.sketches[name].mean(0) for episode in seen])
        centre = np.median(means, 0)
        within = np.median([spread(episode.sketches[name]) for episode in seen])
        between = np.median(np.linalg.norm(means - centre, axis=1))
        changes = [known for e in seen if len(known := e.changes[name][np.isfinite(e.changes[name])])] or [np.zeros(1)]
        change, jump = (float(np.median(list(map(measure, changes)))) for measure in (np.mean, np.max))
        cameras[name] = TypicalCamera(centre, float(max(within, between)), change, jump)
    return cameras


def spread(sketches: np.ndarray) -> float:
    """The RMS distance of the steps from their mean."""
    return float(np.linalg.norm(sketches - sketches.mean(0)) / np.sqrt(len(sketches)))


def held(values: np.ndarray) -> np.ndarray:
    """Fill each gap with the value before it. Only a gap at the start stays NaN."""
    if not (is_missing := np.isnan(values)).any():
        return values
    rows = np.maximum.accumulate(np.where(is_missing, 0, np.arange(len(values))[:, None]))
    return np.take_along_axis(values, rows, 0)


def _stored_rows(values: np.ndarray) -> np.ndarray:
    return held(values[np.isfinite(values).any(1)])


def _median(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.nanmedian(values, 0))
