"""Find the frames in which the robot does something."""

from dataclasses import dataclass

import numpy as np

from latentmill.checking.audit.reading import WholeEpisode, WholeEpisodes
from latentmill.checking.audit.typical import Channels, TypicalCamera, held

Ranges = list[tuple[int, int]]  # the end is exclusive

# A channel stands still while it stays in a band as wide as its noise, but within these multiples of its speed.
_NARROWEST, _WIDEST = 0.1, 0.6
_NOISE_BAND = 6  # deviations
_STILL_PICTURE = 0.5  # of a camera's usual change


@dataclass(frozen=True)
class IdleRule:
    """Lengths are in source rows. openpi's rule for DROID is `IdleRule((velocity,), 0.001, 7, 16, 10)`."""

    fields: tuple[str, ...] = ()  # the columns that must stand still. By default the actions and the state
    change: float | None = None  # a row is idle if each channel differs by less from the row before
    rows: int = 7  # shorter pauses stay active
    min_active: int = 2  # shorter ranges are dropped
    cut_end: int = 0  # taken from the end of each range that is left


class IdleFinder:
    def __init__(
        self, rule: IdleRule, episodes: WholeEpisodes, channels: Channels, cameras: dict[str, TypicalCamera]
    ) -> None:
        self.fields = list(rule.fields or [*episodes.actions, *episodes.states])
        self._rule, self._rate = rule, episodes.alignment.rows_per_frame
        self._watched = episodes.mask(self.fields) & ~(channels.is_noise & (rule.change is None))
        band = np.clip(_NOISE_BAND * channels.noise, _NARROWEST * channels.speed, _WIDEST * channels.speed)
        self._band = np.where(episodes.is_float, band, 0)[self._watched]
        # A constant command may be a velocity. Without a state, only the picture shows whether the robot moves.
        self.cameras = {} if episodes.states or rule.fields or rule.change is not None else cameras

    def idle_rows(self, episode: WholeEpisode) -> np.ndarray:
        """Return whether each source row belongs to a pause. The row at which the robot arrives does not."""
        is_idle = np.zeros(len(episode.values), bool)
        values = episode.values[:, self._watched]
        stored = np.flatnonzero(np.isfinite(values).any(1))
        if len(stored) > self._rule.rows:
            for first, end in runs(self._is_still(held(values[stored]))):
                if end - first >= self._rule.rows and self._looks_still(episode, stored[first], stored[end]):
                    is_idle[stored[first] + 1 : stored[end] + 1] = True
        if len(stored) and is_idle[stored[-1]]:  # the last frame may have no action
            is_idle[stored[-1] : stored[-1] + self._rate + 1] = True
        return is_idle

    def active(self, is_idle: np.ndarray) -> Ranges:
        """Return the source frames that lie at the rows which the rule keeps."""
        rule = self._rule
        kept = [(first, end - rule.cut_end) for first, end in runs(~is_idle) if end - first >= rule.min_active]
        frames = [(-(-first // self._rate), -(-end // self._rate)) for first, end in kept]
        return [(first, end) for first, end in frames if first < end]

    def _is_still(self, values: np.ndarray) -> np.ndarray:
        """Return whether nothing changes, from each row to the next."""
        changes, rows = np.abs(values[1:] - values[:-1]), self._rule.rows
        if self._rule.change is not None:
            return ~(changes >= self._rule.change).any(1)
        is_still = ~(changes > self._band).any(1)
        if is_still.sum() < rows:
            return is_still
        # Small changes that add up are a slow move, so a whole window must stay within the band.
        low = high = values[rows:]
        for start in range(rows):
            low, high = np.fmin(low, values[start : start - rows]), np.fmax(high, values[start : start - rows])
        return np.convolve(~(high - low > self._band).any(1), np.ones(rows)) > 0

    def _looks_still(self, episode: WholeEpisode, first_row: int, last_row: int) -> bool:
        first, end = np.searchsorted(episode.frames * self._rate, [first_row, last_row + 1])
        for name in self.cameras.keys() & episode.changes.keys():
            changes = episode.changes[name][first + 1 : end]
            known = changes[np.isfinite(changes)]
            if not len(known) or np.median(known) > _STILL_PICTURE * self.cameras[name].change:
                return False
        return True


def runs(flags: np.ndarray) -> Ranges:
    padded = np.concatenate([[False], flags, [False]])
    edges = np.flatnonzero(padded[1:] != padded[:-1]).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
