"""Noticing frames, and outputs, that do not change. On ordinary video each test ends at its first comparison."""

from collections.abc import Sequence

import numpy as np

from latentmill.core.hashing import hash_bytes, hash_json
from latentmill.store.records import EpisodeRecord

NOISE = 6  # levels by which a codec lets a still picture flicker
DARKEST = 10
FEWEST_FRAMES = 3  # of an episode that is still throughout
FEWEST_IN_TAIL = 20  # of one that stands still for its second half


class FrozenFrames:
    """One camera of one episode."""

    def __init__(self) -> None:
        self.is_black = True
        self._frames = self._tail = 0  # the tail shows the same picture as the last frame
        self._last: np.ndarray | None = None

    def add(self, frames: np.ndarray) -> None:
        """RGB uint8 [n, H, W, 3]."""
        self.is_black = self.is_black and frames[0, ::8].max() <= DARKEST and frames.max() <= DARKEST
        last = frames[-1]
        tail = next((n for n in range(1, len(frames)) if not _alike(frames[-1 - n], last)), len(frames))
        goes_on = tail == len(frames) and self._last is not None and _alike(self._last, last)
        self._frames, self._tail = self._frames + len(frames), tail + self._tail * goes_on
        self._last = self._last if goes_on else last.copy()

    @property
    def is_frozen(self) -> bool:
        is_whole = self._tail == self._frames >= FEWEST_FRAMES
        return not self.is_black and (is_whole or self._tail >= max(FEWEST_IN_TAIL, self._frames / 2))


def only_output(fields: Sequence[np.ndarray]) -> str | None:
    """A hash of the one step that all of an episode's steps are, if they are."""
    is_constant = all(np.array_equal(steps[0], steps[-1]) and (steps == steps[0]).all() for steps in fields)
    return hash_json([hash_bytes(steps[0]) for steps in fields]) if is_constant else None


def moves(row: EpisodeRecord) -> bool:
    """Whether the frames are known to differ, over more than one latent step."""
    cameras = {stored.field.camera for _, stored in row.latents()}
    return row.length >= FEWEST_FRAMES and not cameras <= {*row.frozen, *row.black}


def _alike(a: np.ndarray, b: np.ndarray) -> bool:
    return all((np.maximum(a[::n], b[::n]) - np.minimum(a[::n], b[::n])).max() <= NOISE for n in (16, 1))
