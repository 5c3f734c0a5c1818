"""Compare how well actions predict the change in latents, as stored and shifted by a few rows."""

from collections.abc import Sequence

import numpy as np

from latentmill.checking.alignment.correlation import MIN_TRANSITIONS, too_few
from latentmill.checking.alignment.signals import as_numbers
from latentmill.checking.sample import SampledEpisode, features, latent_names
from latentmill.core.alignment import Alignment

SHIFTS = (-3, -2, -1, 0, 1, 2, 3)  # the outer two cannot win, since nothing shows that they are a peak
FOLDS = 5
MIN_SHARE = 0.03  # the share of the change that the best shift must explain
MIN_LEAD = 1.5  # the factor by which it must beat the second best, which it must also beat in every fold
_STATE_SIZE, _ACTION_SIZE, _CHANGE_SIZE = 12, 8, 24


def regress(
    sample: Sequence[SampledEpisode], names: list[str], alignment: Alignment
) -> tuple[dict[int, float], int | None] | str:
    """Return the share of held-out error that the actions remove at each shift, and the shift that clearly wins.

    Without a result, return what is missing.
    """
    states, changes, actions = _transitions(sample, names, alignment)
    if len(states) < MIN_TRANSITIONS:
        return too_few(len(states))
    folds = _shares(states, changes, actions)
    shares = dict(zip(SHIFTS, folds.mean(1).round(3).tolist(), strict=True))
    second, first = np.argsort(folds.mean(1))[-2:]
    needed = max(MIN_SHARE, MIN_LEAD * folds[second].mean())
    is_clear = folds[first].mean() >= needed and (folds[first] > folds[second]).all()
    return shares, SHIFTS[first] if is_clear and 0 < first < len(SHIFTS) - 1 else None


def _transitions(sample: Sequence[SampledEpisode], names: list[str], alignment: Alignment) -> tuple[np.ndarray, ...]:
    """Return states [n, D], their changes, and actions [shifts, n, A] for transitions with rows at every shift."""
    cameras = zip(*(features(sample, name) for name in latent_names(sample[0].record)), strict=True)
    columns = zip(*(as_numbers([episode.fields[name] for episode in sample]) for name in names), strict=True)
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
    return (without - np.array(errors)) / (without + 1e-30)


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
