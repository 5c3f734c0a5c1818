"""The alignment check: compare how well actions predict the change in latents, as stored and shifted by a few rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from latentmill.core.alignment import Alignment
from latentmill.core.text import count
from latentmill.report.sample import SampledEpisode, features, latent_names

SHIFTS = (-2, -1, 0, 1, 2)
MIN_TRANSITIONS = 100
FOLDS = 5
MIN_SHARE = 0.03  # the share of the change that the best shift must explain
MIN_LEAD = 1.5  # the factor by which it must beat the second best, which it must also beat in every fold
_STATE_SIZE, _ACTION_SIZE, _CHANGE_SIZE, _MAX_CLASSES = 12, 8, 24, 32


@dataclass(frozen=True)
class AlignmentCheck:
    verdict: str
    shares: dict[int, float]  # for each shift, the share of held-out error that adding the actions removes
    best: int | None = None  # the shift that clearly wins, if any


def check_alignment(sample: Sequence[SampledEpisode], alignment: Alignment) -> AlignmentCheck:
    names = [name for name, stored in sample[0].record.slices.items() if stored.field.role == "actions"]
    names = [name for name in names if all(name in episode.fields for episode in sample)]
    if not names:
        return AlignmentCheck("Cannot tell whether actions are aligned: there are none.", {})
    states, changes, actions = _transitions(sample, names, alignment)
    if len(states) < MIN_TRANSITIONS:
        return AlignmentCheck(f"Cannot tell whether actions are aligned from {count(len(states), 'transition')}.", {})
    folds = _shares(states, changes, actions)
    shares = dict(zip(SHIFTS, folds.mean(1).round(3).tolist(), strict=True))
    second, first = np.argsort(folds.mean(1))[-2:]
    lead, runner_up = folds[first].mean(), folds[second].mean()
    if lead < max(MIN_SHARE, MIN_LEAD * runner_up) or (folds[first] <= folds[second]).any():
        return AlignmentCheck(
            "Cannot tell whether actions are aligned: no shift clearly explains the latents best.", shares
        )
    if (best := SHIFTS[first]) == 0:
        return AlignmentCheck("The actions are aligned: as stored, they explain the change in latents best.", shares, 0)
    other = {("leaving", 1): "arriving", ("arriving", -1): "leaving"}.get((alignment.direction, best))
    advice = f"Try `source.alignment: {other}`" if other else "Check the recorder, or whether the robot lags"
    verdict = (
        f"The actions look {count(abs(best), 'row')} {'late' if best > 0 else 'early'}: at a shift of {best:+d} they "
        f"explain {shares[best]:.0%} of the change in latents, and as stored {max(shares[0], 0):.0%}. {advice}."
    )
    return AlignmentCheck(verdict, shares, best)


def _transitions(sample: Sequence[SampledEpisode], names: list[str], alignment: Alignment) -> tuple[np.ndarray, ...]:
    """Return states [n, D], their changes, and actions [shifts, n, A] for transitions with rows at every shift."""
    cameras = zip(*(features(sample, name) for name in latent_names(sample[0].record)), strict=True)
    columns = zip(*(_as_numbers([episode.fields[name] for episode in sample]) for name in names), strict=True)
    states, changes, actions = [], [], []
    for episode, latents, parts in zip(sample, map(np.hstack, cameras), columns, strict=True):
        steps = episode.fields["steps"]
        edges = steps + alignment.transition(0, 1).start
        starts, stops = (edge + np.array(SHIFTS)[:, None] for edge in (edges[:-1], edges[1:]))
        firsts = [episode.record.slices[name].first_row for name in names]
        last = min(first + len(part) for first, part in zip(firsts, parts, strict=True))
        fits = (starts[0] >= max(firsts)) & (stops[-1] <= last)
        starts, stops = starts[:, fits], stops[:, fits]
        sums = (np.vstack([0 * part[:1], part.cumsum(0)]) for part in parts)
        actions.append(np.concatenate([s[stops - f] - s[starts - f] for s, f in zip(sums, firsts, strict=True)], 2))
        states.append(latents[:-1][fits])
        changes.append(np.diff(latents, axis=0)[fits])
    return np.concatenate(states), np.concatenate(changes), np.concatenate(actions, axis=1)


def _as_numbers(episodes: list[np.ndarray]) -> list[np.ndarray]:
    flat = [values.reshape(len(values), -1) for values in episodes]
    classes = np.unique(np.concatenate(flat))
    if flat[0].dtype.kind in "iu" and flat[0].shape[1] == 1 and len(classes) <= _MAX_CLASSES:
        return [(values == classes).astype(float) for values in flat]
    return [values.astype(float) for values in flat]


def _shares(states: np.ndarray, changes: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Return the share of error that actions remove, as [shifts, folds].

    An action's effect on a latent depends on the state, so the regression also gets their products.
    """
    state = _principal_components(states, _STATE_SIZE)
    state /= state.std(0) + 1e-9
    targets = _principal_components(changes, _CHANGE_SIZE)
    # The baseline gets the state's own products, so that an action which only follows from the state gains nothing.
    known = np.hstack([state, _products(state[:, :6], state[:, :6])])
    without = _errors(known, targets)
    scaled = (actions - actions.mean((0, 1))) / (actions.std((0, 1)) + 1e-9)
    reduced = _principal_components(np.concatenate(scaled), _ACTION_SIZE).reshape(len(SHIFTS), len(states), -1)
    errors = [_errors(np.hstack([known, action, _products(action, state)]), targets) for action in reduced]
    return 1 - np.array(errors) / (without + 1e-30)


def _principal_components(values: np.ndarray, most: int) -> np.ndarray:
    """Project onto at most `most` principal components."""
    centred = values.astype(float) - values.mean(0, dtype=float)
    strengths, directions = np.linalg.eigh(centred.T @ centred)
    return centred @ directions[:, ::-1][:, : max(1, min(most, (strengths > 1e-9 * strengths[-1]).sum()))]


def _products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a[:, :, None] * b[:, None]).reshape(len(a), -1)


def _errors(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the cross-validated squared error of ridge regression on each fold, at the best of three penalties."""
    inputs = np.hstack([inputs, np.ones((len(inputs), 1))])
    gram, moments, errors = inputs.T @ inputs, inputs.T @ targets, []
    for held in np.array_split(np.arange(len(inputs)), FOLDS):
        x, y = inputs[held], targets[held]
        fits = (
            np.linalg.solve(gram - x.T @ x + ridge * np.eye(len(gram)), moments - x.T @ y) for ridge in (1, 30, 1000)
        )
        errors.append([np.square(x @ weights - y).sum() for weights in fits])
    return np.array(errors)[:, np.sum(errors, axis=0).argmin()]
