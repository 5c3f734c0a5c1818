"""Score how odd an episode is. Each measure is divided by its limit, so 1 or more is odd, and the highest counts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from latentmill.checking.audit.idle import IdleFinder, runs
from latentmill.checking.audit.reading import WholeEpisode, WholeEpisodes
from latentmill.checking.audit.typical import Channels, TypicalCamera

# The limits, as multiples of what is typical.
_SPIKE, _FEEBLE = 5, 1 / 30  # an episode's largest change
_FAR_VALUES = 8  # a channel's scale
_FAR_PICTURE = 4  # a camera's scale
_FREEZE = 3  # an episode's longest freeze
_SHORTEST_FREEZE = 6  # latent steps
_FROZEN = 0.05  # of a camera's usual change


class Oddity(NamedTuple):
    score: float
    why: str


class OutlierScorer:
    def __init__(
        self,
        episodes: WholeEpisodes,
        channels: Channels,
        cameras: dict[str, TypicalCamera],
        sample: Sequence[WholeEpisode],
        idle: IdleFinder,
    ) -> None:
        self._channels, self._cameras = channels, cameras
        self._names, self._rate = episodes.channels, episodes.alignment.rows_per_frame
        self._is_scored = episodes.is_float & episodes.mask([*episodes.actions, *episodes.states])
        pauses = [(episode, idle.idle_rows(episode)) for episode in sample]
        self._freeze_limits = {}
        for name in cameras:
            usual = np.median([self._freeze(*pair, name)[0] for pair in pauses if name in pair[0].changes])
            self._freeze_limits[name] = max(_SHORTEST_FREEZE, _FREEZE * float(usual))

    def __call__(self, episode: WholeEpisode, is_idle: np.ndarray) -> Oddity:
        return max([Oddity(0, ""), *self._of_values(episode), *self._of_cameras(episode, is_idle)])

    def _of_values(self, episode: WholeEpisode) -> Iterator[Oddity]:
        values, typical = episode.values, self._channels
        if not self._is_scored.any():
            return
        is_known = ~np.isnan(values)
        counts = is_known.sum(0)
        means = np.where(is_known, values, 0).sum(0) / np.maximum(counts, 1)
        distances = np.abs(means - typical.centre) / typical.scale * (self._is_scored & (counts > 0))
        far = int(distances.argmax())
        spikes = _spikes(values) / typical.jump * self._is_scored
        row, channel = divmod(int(spikes.argmax()), spikes.shape[1])
        yield Oddity(
            spikes[row, channel] / _SPIKE,
            f"{self._name(episode, channel)} spikes to {values[row, channel]:.4g} at frame {row // self._rate}",
        )
        yield Oddity(
            distances[far] / _FAR_VALUES,
            f"{self._name(episode, far)} averages {means[far]:.4g}, and in most episodes {typical.centre[far]:.4g}",
        )
        changes = np.fmax.reduce(np.abs(values[1:] - values[:-1]), 0, initial=0) / typical.jump
        if np.isfinite(typical.jump[self._is_scored]).any() and (counts > 1).any():
            share = max(changes[self._is_scored].max(), 0.001)
            why = f"the robot hardly moves: no channel ever changes by more than {share:.1%} of what is usual"
            yield Oddity(_FEEBLE / share, why)

    def _of_cameras(self, episode: WholeEpisode, is_idle: np.ndarray) -> Iterator[Oddity]:
        for name, typical in self._cameras.items():
            if name not in episode.sketches or not typical.jump:
                continue
            steps, first, last = self._freeze(episode, is_idle, name)
            yield Oddity(steps / self._freeze_limits[name], f"camera {name} is frozen from frame {first} to {last}")
            distance = float(np.linalg.norm(episode.sketches[name].mean(0) - typical.centre)) / typical.scale
            yield Oddity(
                distance / _FAR_PICTURE,
                f"camera {name} shows another scene: its latents are {distance:.0f} times as far out as usual",
            )
            if len(changes := episode.changes[name]) > 2:
                there_and_back = np.fmax(np.minimum(changes[:-1], changes[1:]), 0)
                step = int(there_and_back.argmax())
                why = f"camera {name} jumps at frame {episode.frames[step]}"
                yield Oddity(there_and_back[step] / typical.jump / _SPIKE, why)

    def _freeze(self, episode: WholeEpisode, is_idle: np.ndarray, camera: str) -> tuple[int, int, int]:
        """Return the most steps in which the robot moves and the picture does not, and their first and last frame."""
        frames, changes = episode.frames, episode.changes[camera]
        is_frozen = changes <= _FROZEN * self._cameras[camera].change
        if not is_frozen.any():
            return 0, 0, 0
        is_missed = is_frozen & ~is_idle[frames * self._rate]
        return max(
            (int(is_missed[first:end].sum()), int(frames[max(first - 1, 0)]), int(frames[end - 1]))
            for first, end in runs(is_frozen | np.isnan(changes))
        )

    def _name(self, episode: WholeEpisode, channel: int) -> str:
        field, index = self._names[channel]
        names = episode.record.channels.get(field, [])
        return f"{field} channel {index}" + (f" ({names[index]})" if index < len(names) else "")


def _spikes(values: np.ndarray) -> np.ndarray:
    """Return how far each value lies beyond both values two rows away. A step, such as a gripper's, gives 0."""
    # The first and last row give 0 too: recorders often fill them with zeros.
    padded = np.concatenate([values[:1], values[:1], values, values[-1:], values[-1:]])
    before, after = padded[:-4], padded[4:]
    sizes = np.maximum(values - np.maximum(before, after), np.minimum(before, after) - values)
    # An angle near half a turn flips between its two ends.
    is_wrap = (np.abs(sizes - 2 * np.pi) < 0.3) & (np.abs(values) <= 2 * np.pi)
    return np.where((sizes > 0) & ~is_wrap, sizes, 0)
