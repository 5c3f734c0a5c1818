"""Find the shift at which one signal follows another, by cross-correlating what is new in each.

A robot's signals are smooth, so they correlate almost equally at every shift. Each is therefore whitened first: only
the part that its own past does not predict is kept, and that part lines up at one shift.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from latentmill.checking.alignment.whitening import Whitening

MAX_SHIFT = 12
SHIFTS = tuple(range(-MAX_SHIFT, MAX_SHIFT + 1))
MIN_TRANSITIONS = 100
_CHANCE = 1e-3  # that any pair of unrelated columns passes as related
_MIN_LEAD, _WIDE_LEAD = 1.25, 2  # the factors by which the peak must beat other shifts
_MIN_ERRORS = 2  # and the standard errors
_MIN_ERRORS_ALONE, _MIN_SCORE = 2.5, 4  # for one episode's peak: the standard errors over other shifts, and over zero
_MIN_EARLY = 0.3  # the correlation that an early peak needs. Under it, sensor noise hides where a response starts


@dataclass(frozen=True)
class Profile:
    products: np.ndarray  # [shifts, transitions], whose mean is the correlation at each shift

    @property
    def correlations(self) -> dict[int, float]:
        return dict(zip(SHIFTS, self.products.mean(1).round(3).tolist(), strict=True))

    def clear_peak(self, usual: range) -> int | None:
        """Return the best shift, if it is clear whether it lies among the `usual` ones."""
        means = self.products.mean(1)
        peak = SHIFTS[means.argmax()]
        # A slow response peaks well after it starts. So the peak must rise steeply, and an early one needs a wide lead.
        lead, least = (_WIDE_LEAD, _MIN_EARLY) if peak < usual.start else (_MIN_LEAD, 0)
        rivals = [(shift, lead) for shift in SHIFTS if (shift in usual) != (peak in usual)]
        rivals += [(shift, _WIDE_LEAD) for shift in SHIFTS if shift >= peak + 2]
        is_strong = means.max() > max(least, -_MIN_LEAD * means.min())
        return peak if is_strong and all(self._beats(peak, *rival) for rival in rivals) else None

    def only_peak(self) -> int | None:
        """Return the best shift, if it is no accident and clearly beats every other, also its neighbours."""
        means = self.products.mean(1)
        at = int(means.argmax())
        errors = (self.products - self.products[at]).std(1) / np.sqrt(self.products.shape[1])
        later = np.arange(len(SHIFTS)) - at
        leads = np.where(np.abs(later) > 2, _WIDE_LEAD, _MIN_LEAD)
        # A real robot's response starts suddenly and fades slowly, so the two shifts before the peak may come close.
        margins = np.where(np.isin(later, (-2, -1)), 1, _MIN_ERRORS_ALONE) * errors
        beaten = means[at] > np.maximum(leads * means, means + margins)
        is_strong = means[at] > -_MIN_LEAD * means.min() and self.products[at].sum() > _MIN_SCORE * np.linalg.norm(
            self.products[at]
        )
        return SHIFTS[at] if is_strong and beaten.sum() == len(SHIFTS) - 1 and 0 < at < len(SHIFTS) - 1 else None

    def _beats(self, shift: int, other: int, factor: float) -> bool:
        own, rival = (self.products[SHIFTS.index(each)] for each in (shift, other))
        error = (own - rival).std() / np.sqrt(len(own))
        return bool(own.mean() > max(factor * rival.mean(), rival.mean() + _MIN_ERRORS * error))


def correlate(causes: Sequence[np.ndarray], effects: Sequence[np.ndarray], rate: int = 1) -> Profile | str:
    """Correlate row t of each episode's effects [T, B] with row t * rate + shift of its causes [rows, A].

    NaN marks a missing value. Each effect is paired with the cause that it follows best, if it follows any. Only a
    positive correlation counts: a negative one comes from a controller that corrects the state. Without a result,
    return what is missing.
    """
    causes = list(map(Whitening.fit(causes, rate), causes))
    effects = list(map(Whitening.fit(effects), effects))
    if isinstance(pairs := related_columns(causes, effects, rate), str):
        return pairs
    effect, products = np.nan_to_num(np.concatenate(effects)), []
    cause, rows = _at_each_shift(causes, effects, rate)
    for peak, best, column in pairs:
        x, y = cause[rows, best], effect[:, column]
        scale = np.sqrt(np.square(x[peak][y != 0]).sum() * np.square(y[x[peak] != 0]).sum()) / len(y)
        products.append(x * y / scale)
    return Profile(np.mean(products, axis=0))


def related_columns(
    causes: Sequence[np.ndarray], effects: Sequence[np.ndarray], rate: int = 1
) -> list[tuple[int, int, int]] | str:
    """Return pairs as (the peak's place in SHIFTS, cause, effect), the strongest first, or else what is missing."""
    effect = np.concatenate(effects)
    if (transitions := int(np.isfinite(effect).any(1).sum())) < MIN_TRANSITIONS:
        return too_few(transitions)
    effect = np.nan_to_num(effect)
    joined, rows = _at_each_shift(causes, effects, rate)
    shifted = (joined[own].T for own in rows)
    # Dividing by the products' own spread keeps a few jumps that happen to coincide from looking significant.
    scores = np.array([cause @ effect / np.sqrt(np.square(cause) @ np.square(effect) + 1e-30) for cause in shifted])
    needed = -NormalDist().inv_cdf(_CHANCE / scores.size)
    pairs, strengths = [], scores.max((0, 1))
    for column in np.argsort(-strengths)[: (strengths > needed).sum()]:
        peak, cause = divmod(int(scores[..., column].argmax()), scores.shape[1])
        pairs.append((peak, cause, int(column)))
    return (
        pairs or f"in {transitions:,} transitions, no sudden move in one shows in the other. It takes more such moves"
    )


def too_few(transitions: int) -> str:
    return f"it takes {MIN_TRANSITIONS} usable transitions, and the sample has {transitions}"


def rows_at(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return these rows, with NaN for those that do not exist."""
    padded = np.vstack([values, np.full((1, values.shape[1]), np.nan)])
    return padded[np.where((rows >= 0) & (rows < len(values)), rows, -1)]


def _at_each_shift(
    causes: Sequence[np.ndarray], effects: Sequence[np.ndarray], rate: int
) -> tuple[np.ndarray, np.ndarray]:
    """Join the causes, with zeros for what is missing. Also return each transition's row, as [shifts, transitions]."""
    rows, start = [], 0
    for cause, effect in zip(causes, effects, strict=True):
        own = rate * np.arange(len(effect)) + np.array(SHIFTS)[:, None]
        rows.append(np.where((own >= 0) & (own < len(cause)), start + own, -1))
        start += len(cause)
    return np.nan_to_num(np.vstack([*causes, np.zeros(causes[0].shape[1])])), np.hstack(rows)
