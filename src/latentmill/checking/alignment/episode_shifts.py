"""Find the shift of each episode's actions against its state.

A sample shows which state follows which action. One episode then shows after how many rows, and all episodes together
show how much of that is the robot's own delay.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from latentmill.checking.alignment.correlation import MAX_SHIFT, SHIFTS, Profile, related_columns
from latentmill.checking.alignment.signals import without_feedback
from latentmill.checking.alignment.whitening import Whitening

EXACT = 0.9  # only a simulator's state correlates so well with its actions, and a simulator has no delay
_DELAYS = (0, -1)  # the peaks of aligned episodes
_MAX_WAVERING = 0.2  # the share of episodes whose peak may lie a row beside the usual one


class Peak(NamedTuple):
    shift: int  # with the robot's delay
    correlation: float


@dataclass(frozen=True)
class Timer:
    """Actions are [rows, A] and states [rows, S], with NaN where missing. Action t leads from row t to the next."""

    actions: Whitening
    states: Whitening
    causes: list[int]  # columns of the actions, and the column of the state that follows each
    effects: list[int]

    @classmethod
    def fit(cls, actions: list[np.ndarray], states: list[np.ndarray]) -> "Timer | str":
        """Without a result, return what is missing."""
        # An action that was computed from the state holds the state's own noise, which would make a second peak.
        corrected = np.concatenate(without_feedback(actions, states))
        is_own = np.isclose(np.concatenate(actions), corrected, rtol=0, atol=0, equal_nan=True).all(0)
        of_actions, of_states = Whitening.fit(actions), Whitening.fit(states)
        pairs = related_columns([of_actions(own) * is_own for own in actions], [of_states(own)[1:] for own in states])
        if isinstance(pairs, str):
            return pairs
        pairs = [pair for pair in pairs if pair[0] == pairs[0][0]]  # a pair with another delay would blur the peak
        return cls(of_actions, of_states, [pair[1] for pair in pairs], [pair[2] for pair in pairs])

    def peak(self, actions: np.ndarray, state: np.ndarray) -> Peak | None:
        effect = self.states(state)[1:, self.effects]
        cause = np.zeros((len(effect) + 2 * MAX_SHIFT, len(self.causes)))
        known = self.actions(actions)[: len(effect) + MAX_SHIFT, self.causes]
        cause[MAX_SHIFT : MAX_SHIFT + len(known)] = known
        cause[np.isnan(cause)], effect[np.isnan(effect)] = 0, 0
        if not (scale := np.linalg.norm(cause) * np.linalg.norm(effect)):
            return None
        products = np.einsum("tps,tp->st", sliding_window_view(cause, len(SHIFTS), 0), effect) * (len(effect) / scale)
        shift = Profile(products).only_peak()
        return None if shift is None else Peak(shift, float(products[SHIFTS.index(shift)].mean()))


def shifts_of(peaks: Sequence[Peak | None]) -> list[int | None]:
    """Return the rows by which each episode's actions are late, or None where that cannot be told."""
    found = [peak for peak in peaks if peak]
    counts = Counter(peak.shift for peak in found)
    is_exact = bool(found) and median(peak.correlation for peak in found) >= EXACT
    delay = max(_DELAYS, key=counts.__getitem__)
    # Without aligned episodes to compare with, a real robot's delay and a shift look the same.
    may_be_slow = any(shift < min(_DELAYS) and number > counts[delay] for shift, number in counts.items())
    if not is_exact and (may_be_slow or not counts[delay]):
        return [None] * len(peaks)
    # A real robot may also respond a row sooner or later than it usually does, but never before its command.
    doubtful = set() if is_exact else {shift for shift in (delay - 1, delay + 1) if shift <= 0}
    if sum(counts[shift] for shift in doubtful) > _MAX_WAVERING * len(found):
        doubtful = set(counts) - {delay}
    return [peak.shift - delay if peak and peak.shift not in doubtful else None for peak in peaks]
