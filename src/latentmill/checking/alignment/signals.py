"""Turn a sample's actions, state and frames into the arrays that the alignment check correlates."""

from collections.abc import Iterable, Sequence

import numpy as np

from latentmill.checking.alignment.correlation import rows_at
from latentmill.checking.sample import SampledEpisode

MAX_ROWS = 20_000  # of all episodes together, each from its start
MAX_COLUMNS = 96
_MAX_CLASSES = 32
_SMOOTHER = 0.8  # an action that is merely late also gets a little smoother without the state
_MOTION_SIDE = 96  # about how many pixels of a frame's short side are compared


def as_numbers(episodes: list[np.ndarray]) -> list[np.ndarray]:
    """Flatten each episode's rows to float [rows, n]. A discrete action becomes one-hot."""
    flat = [values.reshape(len(values), -1) for values in episodes]
    classes = np.unique(np.concatenate(flat))
    if flat[0].dtype.kind in "iu" and flat[0].shape[1] == 1 and len(classes) <= _MAX_CLASSES:
        return [(values == classes).astype(float) for values in flat]
    return [values.astype(float) for values in flat]


def side_by_side(sample: Sequence[SampledEpisode], names: Sequence[str]) -> list[np.ndarray]:
    """Join these fields to one array [rows, n] for each episode. It starts at row 0, and has NaN for absent rows."""
    most = MAX_ROWS // len(sample)
    numbers = {name: as_numbers([episode.fields[name][:most] for episode in sample]) for name in names}
    joined = []
    for index, episode in enumerate(sample):
        parts = [(numbers[name][index], episode.record.slices[name].first_row) for name in names]
        rows = np.arange(max(first + len(values) for values, first in parts))
        joined.append(np.hstack([rows_at(values, rows - first) for values, first in parts])[:, :MAX_COLUMNS])
    return [np.where(np.isfinite(values), values, np.nan) for values in joined]


def without_feedback(actions: list[np.ndarray], states: list[np.ndarray]) -> list[np.ndarray]:
    """Subtract the state from any action column that was computed as "the current state plus a step".

    Such a column repeats the sensor's noise in its own row, which would look like an action that came too late. It
    shows by getting much smoother when that state column is subtracted.
    """
    states = [rows_at(state, np.arange(len(action))) for action, state in zip(actions, states, strict=True)]
    rough = np.concatenate([np.diff(np.hstack(pair), 2, axis=0) for pair in zip(actions, states, strict=True)])
    action_noise, state_noise = np.split(np.nan_to_num(rough), [actions[0].shape[1]], axis=1)
    actions = [action.copy() for action in actions]
    for column, noise in enumerate(action_noise.T):
        left = np.abs(noise[:, None] - state_noise).sum(0)
        if 1e-3 * np.abs(noise).sum() < left.min() < _SMOOTHER * np.abs(noise).sum():  # a plain copy is no command
            for action, state in zip(actions, states, strict=True):
                action[:, column] -= state[:, left.argmin()]
    return actions


def speeds(values: np.ndarray, rows: int) -> np.ndarray:
    """Return how far the values move from each row to the one `rows` later: in all, and then in each column."""
    return _sizes(rows_at(values, np.arange(len(values)) + rows) - values)


def command_speeds(actions: np.ndarray, rows: int) -> np.ndarray:
    """The same for actions, read both as velocities and as positions to go to."""
    numbers = np.arange(len(actions))
    travelled = np.sum([rows_at(actions, numbers + later) for later in range(rows)], axis=0)
    return np.hstack([_sizes(travelled), rows_at(speeds(actions, rows), numbers - 1)])


def _sizes(values: np.ndarray) -> np.ndarray:
    return np.column_stack([np.linalg.norm(values, axis=1), np.abs(values)])


def motion(frames: Iterable[np.ndarray]) -> np.ndarray:
    """Return the RMS change from each RGB uint8 frame [H, W, 3] to the next."""
    changes, last = [], None
    for frame in frames:
        step = max(1, min(frame.shape[:2]) // _MOTION_SIDE)
        small = frame[::step, ::step].astype(np.float32)
        if last is not None:
            changes.append(np.sqrt(np.square(small - last).mean()))
        last = small
    return np.array(changes, float)
