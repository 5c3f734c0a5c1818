"""Find the shift at which one signal follows another, by cross-correlating what is new in each.

A robot's signals are smooth, so they correlate almost equally at every shift. Each is therefore whitened first: only
the part that its own past does not predict is kept, and that part lines up at one shift.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

SHIFTS = tuple(range(-5, 6))
MIN_TRANSITIONS = 100
_ORDER = 4  # how many earlier values predict the next one
_KEPT = 0.97  # the share of values that are no outliers
_CHANCE = 1e-3  # that any pair of unrelated columns passes as related
_MAX_AUTOCORRELATION = 0.3  # of a whitened column. One with more is periodic or too smooth to time anything
_MIN_LEAD, _WIDE_LEAD = 1.25, 2  # the factors by which the peak must beat other shifts
_MIN_ERRORS = 2  # and the standard errors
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
    causes, effects = _whitened(causes, rate), _whitened(effects, 1)
    effect = np.concatenate(effects)
    if (transitions := int(np.isfinite(effect).any(1).sum())) < MIN_TRANSITIONS:
        return too_few(transitions)
    effect = np.nan_to_num(effect)
    shifted = [
        np.concatenate([rows_at(own, rate * np.arange(len(e)) + shift) for own, e in zip(causes, effects, strict=True)])
        for shift in SHIFTS
    ]
    cause = np.nan_to_num(shifted)  # [shifts, transitions, A]
    # Dividing by the products' own spread keeps a few jumps that happen to coincide from looking significant.
    scores = (cause.swapaxes(1, 2) @ effect) / np.sqrt(np.square(cause).swapaxes(1, 2) @ np.square(effect) + 1e-30)
    needed = -NormalDist().inv_cdf(_CHANCE / scores.size)
    pairs = []
    for column in np.flatnonzero(scores.max((0, 1)) > needed):
        peak, best = np.unravel_index(scores[..., column].argmax(), scores.shape[:2])
        x, y = cause[:, :, best], effect[:, column]
        scale = np.sqrt(np.square(x[peak][y != 0]).sum() * np.square(y[x[peak] != 0]).sum()) / len(y)
        pairs.append(x * y / scale)
    if not pairs:
        return f"in {transitions:,} transitions, no sudden move in one shows in the other. It takes more such moves"
    return Profile(np.mean(pairs, axis=0))


def too_few(transitions: int) -> str:
    return f"it takes {MIN_TRANSITIONS} usable transitions, and the sample has {transitions}"


def rows_at(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return these rows, with NaN for those that do not exist."""
    padded = np.vstack([values, np.full((1, values.shape[1]), np.nan)])
    return padded[np.where((rows >= 0) & (rows < len(values)), rows, -1)]


def _whitened(episodes: Sequence[np.ndarray], stride: int) -> list[np.ndarray]:
    """Return each column's error under an autoregression on every `stride`-th earlier row."""
    lagged = np.concatenate(
        [np.stack([rows_at(e, np.arange(len(e)) - n * stride) for n in range(_ORDER + 1)], -1) for e in episodes]
    )
    errors = np.full(lagged.shape[:2], np.nan)
    for column in range(lagged.shape[1]):
        known = np.isfinite(lagged[:, column]).all(1)
        if known.sum() > 2 * _ORDER:
            errors[known, column] = _prediction_errors(lagged[known, column], stride)
    return np.split(errors, np.cumsum([len(episode) for episode in episodes])[:-1])


def _prediction_errors(lagged: np.ndarray, stride: int) -> np.ndarray:
    """`lagged` is [n, 1 + order]: each value, followed by those before it. A useless column gives zeros."""
    centred = lagged - lagged.mean(0)
    past = np.column_stack([centred[:, 1:], np.ones(len(lagged))])
    # The largest jumps are left out of the fit, and the largest errors are clipped, so that no reset or glitch decides.
    jumps = np.abs(np.diff(lagged)).max(1)
    calm = jumps <= np.quantile(jumps, _KEPT)
    errors = centred[:, 0] - past @ np.linalg.lstsq(past[calm], centred[calm, 0], rcond=None)[0]
    limit = np.quantile(np.abs(errors), _KEPT)
    if limit <= 1e-6 * np.abs(lagged).max():  # only rounding is left
        return np.zeros(len(errors))
    errors = errors.clip(-limit, limit)
    errors = (errors - errors.mean()) / errors.std()
    echoes = (errors[n:] @ errors[:-n] / len(errors) for n in range(stride, 2 * _ORDER * stride + 1, stride))
    return errors * (max(map(abs, echoes)) < _MAX_AUTOCORRELATION)
