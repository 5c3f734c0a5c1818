"""Apply `source.shift_actions`: number the action rows anew, and invent none."""

from collections.abc import Mapping
from typing import Any

from latentmill.config.job import SourceSpec
from latentmill.core.alignment import Column
from latentmill.core.episode import role_of
from latentmill.core.errors import EpisodeError
from latentmill.core.messages import suggest


def with_shifted_actions(
    columns: dict[str, Column], frames: int, metadata: Mapping[str, Any], spec: SourceSpec
) -> dict[str, Column]:
    """Row t gets the action of row t + n. Actions that land outside the `frames` are dropped.

    The rows at the other end have no action, which the column's `first_row` and length tell.
    """
    if not (shift := _shift_of(spec.shift_actions, metadata)):
        return columns
    end = frames * spec.rows_per_frame
    return {name: _shifted(own, shift, end) if role_of(name) == "actions" else own for name, own in columns.items()}


def _shifted(column: Column, shift: int, end: int) -> Column:
    first = column.first_row - shift
    values = column.values[max(-first, 0) : max(end - first, 0)]
    if len(column.values) and not len(values):
        raise EpisodeError(
            f"`source.shift_actions` moves its actions by {shift} rows, which leaves none of the {len(column.values)}. "
            "Correct the shift, or list the episode under `source.exclude`."
        )
    return Column(values, max(first, 0), column.follows)


def _shift_of(setting: int | str | None, metadata: Mapping[str, Any]) -> int:
    """An episode with an empty cell in the named column is not shifted."""
    if isinstance(setting, str) and setting not in metadata:
        raise EpisodeError(
            f"`source.shift_actions` names `{setting}`, which its metadata lacks. {suggest(setting, metadata)}"
        )
    value = metadata[setting] if isinstance(setting, str) else setting
    if value is None:
        return 0
    if isinstance(value, bool) or not isinstance(value, int | float) or not float(value).is_integer():
        raise EpisodeError(
            f"`source.shift_actions` names `{setting}`, which is {value!r:.40} here. Write only whole numbers in that "
            "column, or leave a cell empty."
        )
    return int(value)
