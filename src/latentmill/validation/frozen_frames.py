"""Noticing a camera that is black or frozen. On ordinary video each test ends at its first comparison."""

import numpy as np

from latentmill.core.episode import FrameChunk
from latentmill.store.records import EpisodeRecord

NOISE = 6  # levels by which a codec lets a still picture flicker
DARKEST = 10
FEWEST_FRAMES = 3  # for an episode to count as frozen throughout
FEWEST_IN_TAIL = 20  # for it to count as frozen in its second half


class FrozenFrames:
    """Watches one camera of one episode."""

    def __init__(self) -> None:
        self.is_black = True
        self._frames = self._tail = 0  # the tail is the last frames, as far as they show the same picture
        self._last: np.ndarray | None = None

    def add(self, chunk: FrameChunk) -> None:
        """Take the next frames, as RGB or as YUV planes."""
        frames, last = chunk.frames, chunk.frames[-1]
        self.is_black = self.is_black and _is_black(chunk)
        tail = next((n for n in range(1, len(frames)) if not _alike(frames[-1 - n], last)), len(frames))
        goes_on = tail == len(frames) and self._last is not None and _alike(self._last, last)
        self._frames, self._tail = self._frames + len(frames), tail + self._tail * goes_on
        self._last = self._last if goes_on else last.copy()

    @property
    def is_frozen(self) -> bool:
        is_whole = self._tail == self._frames >= FEWEST_FRAMES
        return not self.is_black and (is_whole or self._tail >= max(FEWEST_IN_TAIL, self._frames / 2))


def has_motion(record: EpisodeRecord) -> bool:
    """Whether its frames are known to differ from one another."""
    cameras = {stored.field.camera for _, stored in record.latents()}
    return record.length >= FEWEST_FRAMES and not cameras <= {*record.frozen, *record.black}


def _is_black(chunk: FrameChunk) -> bool:
    frames, brightest = chunk.frames, DARKEST
    if chunk.yuv:  # its luma is enough
        frames, brightest = frames[:, : frames.shape[1] * 2 // 3], DARKEST + (0 if chunk.yuv.full_range else 16)
    return bool(frames[0, ::8].max() <= brightest and frames.max() <= brightest)


def _alike(a: np.ndarray, b: np.ndarray) -> bool:
    return all((np.maximum(a[::n], b[::n]) - np.minimum(a[::n], b[::n])).max() <= NOISE for n in (16, 1))
