"""Number the windows. Each lies in a span of latent steps: a whole episode, or one of its `ranges`."""

from typing import NamedTuple

import numpy as np

from latentmill.training.batches import checked_indices


class Spans(NamedTuple):
    """A value for each span, sorted by episode and first step. Spans may overlap."""

    episodes: np.ndarray
    first: np.ndarray
    last: np.ndarray  # inclusive

    def where(self, mask: np.ndarray) -> "Spans":
        return Spans(*(values[mask] for values in self))


class Places(NamedTuple):
    """For each window of a batch: its episode, the step at which it starts, and the first and last step of its span."""

    episodes: np.ndarray
    starts: np.ndarray
    first: np.ndarray
    last: np.ndarray


class SpanIndex:
    """Its memory grows with the spans, and not with the windows. `counts` and `firsts` are by episode."""

    def __init__(
        self, spans: Spans, first_steps: np.ndarray, before: int, after: int, hop: int, starts: np.ndarray
    ) -> None:
        """A window reads `before` steps before its start, and `after` steps after it. Hops count from `first_steps`.

        `starts` [2, E] are the first and the last step of each episode at which one may start.
        """
        lowest = np.maximum(spans.first + before, starts[0, spans.episodes])
        highest = np.minimum(spans.last - after, starts[1, spans.episodes])
        # A window that fits in two spans belongs to the first.
        origins = spans.episodes << 32
        lowest[1:] = np.maximum(lowest[1:], np.maximum.accumulate(origins + highest)[:-1] + 1 - origins[1:])
        lowest += (first_steps[spans.episodes] + before - lowest) % hop  # ranges only remove windows, and move none
        counts = np.maximum(0, (highest - lowest) // hop + 1)
        self._spans, self._lowest, self._hop = spans, lowest, hop
        self._span_firsts = np.concatenate([[0], np.cumsum(counts)])
        self.firsts = self._span_firsts[np.searchsorted(spans.episodes, np.arange(len(first_steps) + 1))]
        self.counts = np.diff(self.firsts)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def locate(self, indices: np.ndarray) -> Places:
        wanted = checked_indices(indices, len(self))
        numbers = np.searchsorted(self._span_firsts, wanted, side="right") - 1
        episodes, first, last = self._spans.where(numbers)
        return Places(episodes, self._lowest[numbers] + (wanted - self._span_firsts[numbers]) * self._hop, first, last)
