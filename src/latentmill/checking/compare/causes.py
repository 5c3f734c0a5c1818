"""Causes of a difference that the stored latents show without the model. None of them makes two things equal."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from latentmill.checking.compare.matching import Match, OurRows, best_match, percent, rms, their_steps
from latentmill.checking.compare.ours import Case, Ours
from latentmill.checking.compare.theirs import Given

_NORMAL_QUANTILES = {0.5: 0.674, 0.9: 1.645, 0.99: 2.576}  # of the absolute value
_FEWEST_TO_FIT = 16  # values in a channel
_GOOD_FIT = 0.005


def other_steps(ours: Ours, cases: Sequence[Case], key: str) -> str | None:
    """Whether their steps are ours, but shifted, fewer or more."""
    pairs = [(replace(ours.rows(case, key), clips=1), case.given[key]) for case in cases]
    unit = "frame" if cases[0].records[0].time_stride == 1 else "latent step"
    counts = their_steps(*pairs[0]), len(pairs[0][0].values)
    findings = {
        (0, 1): f"The latents agree as far as both go, but they have {counts[0]} steps, and the dataset {counts[1]}.",
        (1, 1): f"The latents are shifted by one {unit}: theirs are one later than the dataset's.",
        (-1, 1): f"The latents are shifted by one {unit}: theirs are one earlier than the dataset's.",
    } | {(0, stride): f"They take one {unit} in {stride}. See `source.frame_stride`." for stride in range(2, 9)}
    for (shift, stride), finding in findings.items():
        if all(_fits(ours, _match_moved(rows, given, shift, stride), given) for rows, given in pairs):
            return finding
    return None


def transposed(ours: Ours, case: Case, key: str) -> str | None:
    rows, given = ours.rows(case, key), case.given[key]
    if rows.grid:
        values = rows.values.reshape(len(rows.values), *rows.grid, -1).swapaxes(1, 2).reshape(rows.values.shape)
        if _fits(ours, best_match(replace(rows, values=values, grid=rows.grid[::-1]), given), given):
            return "Their grid is transposed: height and width are swapped."
    return None


def sampled(ours: Ours, case: Case, key: str, match: Match | None) -> str | None:
    if match and ours.stored_name(case, "logvar") and match.ours.shape == (rows := ours.rows(case, key)).values.shape:
        factor = (rows.scalings or {})[match.scaling].factor if match.scaling else 1
        deviations = np.exp(ours.rows(case, "logvar").values.astype(np.float32) / 2) * factor
        quantiles = np.quantile(np.abs(match.theirs - match.ours) / deviations, list(_NORMAL_QUANTILES))
        if np.allclose(quantiles, list(_NORMAL_QUANTILES.values()), rtol=0.1):
            return "Theirs look like a sample from the stored `mu` and `logvar`. Compare their mean, such as `mode()`."
    return None


def fitted(match: Match | None) -> str | None:
    """Whether a scale and an offset for each channel, fitted freely, would explain the difference."""
    if match is None or match.ours.dtype.kind != "f" or match.ours[..., 0].size < _FEWEST_TO_FIT:
        return None
    ours, theirs = (values.reshape(-1, values.shape[-1]).astype(float) for values in (match.ours, match.theirs))
    ours, theirs = ours - ours.mean(0), theirs - theirs.mean(0)
    factors = (ours * theirs).sum(0) / np.square(ours).sum(0).clip(1e-30)
    if (error := rms(theirs - ours * factors) / (rms(theirs) or 1)) > min(_GOOD_FIT, match.error / 10):
        return None
    low, high = f"{factors.min():.3g}", f"{factors.max():.3g}"
    return (
        f"A fitted scale ({low if low == high else f'{low} to {high}'}) and offset for each channel leave an error of "
        f"{percent(error)}. These are not the model's own constants, so see how they scale their latents."
    )


def _match_moved(rows: OurRows, given: Given, shift: int, stride: int) -> Match | None:
    steps = their_steps(rows, given)
    picks = [step for step in range(steps) if 0 <= step * stride + shift < len(rows.values)]
    if len(picks) < min(2, steps) or not picks:
        return None
    return best_match(replace(rows, values=rows.values[np.multiply(picks, stride) + shift]), given, steps, picks)


def _fits(ours: Ours, match: Match | None, given: Given) -> bool:
    return match is not None and match.excess <= ours.tolerance(given)
