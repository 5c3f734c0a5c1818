"""The pandera schemas that every episode, and then the episode table, must pass before anything is published."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pandera.pandas as pa
import xarray as xr
from pandera.config import ValidationDepth, config_context
from pandera.errors import SchemaError, SchemaErrors
from pandera.xarray import DataArraySchema

from latentmill.core.alignment import Alignment, Column, latent_steps
from latentmill.core.episode import role_of
from latentmill.core.errors import BlockedError, EpisodeError
from latentmill.store.records import Field, Row, Slice

Rule = Callable[..., str | None]  # takes the values and the facts about them, and says what is wrong


def latent_shape(values: np.ndarray, **_: Any) -> str | None:
    return None if values.ndim and values.size else f"has the shape {values.shape}, which holds nothing"


def latent_dtype(values: np.ndarray, dtype: str, **_: Any) -> str | None:
    is_right = values.dtype == dtype or values.dtype.kind in "iu"
    return None if is_right else f"is {values.dtype}, and neither {dtype} nor integer tokens"


def latent_length(values: np.ndarray, frames: int, time_stride: int, **_: Any) -> str | None:
    if len(values) == (expected := latent_steps(frames, time_stride)):
        return None
    return f"has {len(values)} steps, but {frames} frames at a time stride of {time_stride} make {expected}"


def posterior_pair(values: np.ndarray, partner: tuple[str, tuple[int, ...] | None] | None, **_: Any) -> str | None:
    if partner is None or partner[1] == values.shape:
        return None
    return f"has the shape {values.shape}, but `{partner[0]}` " + (f"has {partner[1]}" if partner[1] else "is missing")


def finite(values: np.ndarray, first_row: int = 0, dtype: str | None = None, **_: Any) -> str | None:
    if values.dtype == np.float16:
        # NumPy's own test widens each value first. Here it is enough that no exponent is all ones.
        is_finite = (values.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00
    else:
        is_finite = values.dtype.kind not in "fc" or np.isfinite(values).all()
    if is_finite:
        return None
    row = int(np.argwhere(~np.isfinite(values))[0, 0])
    where = f"in row {first_row + row} of {first_row + len(values)}"
    if np.isnan(values[row]).any():
        return f"NaN {where}"
    advice = ". Values beyond 65504 overflow float16: set `dtype: float32`" if dtype == "float16" else ""
    return f"infinity {where}{advice}"


def in_vocabulary(values: np.ndarray, vocabulary: int | None, **_: Any) -> str | None:
    if vocabulary is None or 0 <= values.min() <= values.max() < vocabulary:
        return None
    return f"runs from {values.min()} to {values.max()}, outside the vocabulary of {vocabulary}. Check the weights"


def column_type(values: np.ndarray, **_: Any) -> str | None:
    if values.ndim and (values.dtype.kind in "US" or (values.dtype.kind in "biuf" and values.itemsize <= 8)):
        return None
    return f"is {values.dtype} {values.shape}, not rows of numbers or text. Leave it out with `source.columns`"


def fitting_rate(rows: int, frames: int, alignment: Alignment) -> int | None:
    """The `rows_per_frame` under which the rows would fit, if they do not as it is."""
    rate = -(-rows // frames)
    fits = rate and rows in Alignment(rows_per_frame=rate).fitting_rows(frames)
    return rate if fits and rows not in alignment.fitting_rows(frames) else None


def rows_fit_frames(values: np.ndarray, frames: int, alignment: Alignment, **_: Any) -> str | None:
    if len(values) in (fitting := alignment.fitting_rows(frames)):
        return None
    advice = "Export the episode again, or list it under `source.exclude`"
    if rate := fitting_rate(len(values), frames, alignment):
        advice = f"If each frame has {rate} rows, set `source.rows_per_frame: {rate}`"
    return f"has {len(values)} rows for {frames} frames, which need {fitting[0]} to {fitting[-1]}. {advice}"


class Gate:
    """A pandera schema of named rules, whose first broken rule explains the failure."""

    def __init__(self, *rules: Rule) -> None:
        self.rules = {rule.__name__: rule for rule in rules}
        checks = [pa.Check(lambda a, rule=rule: not rule(a.values, **a.attrs), name=rule.__name__) for rule in rules]
        self._schema = DataArraySchema(nullable=True, checks=checks)  # `finite` looks for NaN, and for infinity too

    def check(self, name: str, values: np.ndarray, **facts: Any) -> None:
        if errors := _errors(self._schema, xr.DataArray(values, attrs=facts)):
            problem = self.rules[errors[0].check.name](values, **facts)
            raise EpisodeError(f"{name}: {problem}", "validate")


LATENTS = Gate(latent_shape, latent_dtype, latent_length, posterior_pair, finite, in_vocabulary)
COLUMN = Gate(column_type)
CONTROLS = Gate(column_type, rows_fit_frames, finite)
STORED_CONTROLS = Gate(column_type, finite)

TABLE = pa.DataFrameSchema(
    {
        "id": pa.Column(str, unique=True),
        "length": pa.Column(int, pa.Check.ge(1)),
        "has_every_latent": pa.Column(bool, pa.Check.eq(True)),
        "steps_follow_length": pa.Column(bool, pa.Check.eq(True)),
        "fields_agree": pa.Column(bool, pa.Check.eq(True)),
    },
    checks=pa.Check(lambda table: len(table) > 0, name="not_empty"),
)


def check_latents(
    outputs: Mapping[str, np.ndarray], frames: int, time_stride: int, dtype: str, vocabulary: int | None
) -> None:
    """One camera's outputs, after the cast to the stored dtype, where an overflow shows."""
    for name, values in outputs.items():
        other = {"mu": "logvar", "logvar": "mu"}.get(name)
        partner = other and (other, outputs[other].shape if other in outputs else None)
        LATENTS.check(
            name, values, frames=frames, time_stride=time_stride, dtype=dtype, partner=partner, vocabulary=vocabulary
        )


def checked_columns(arrays: Mapping[str, np.ndarray], frames: int, alignment: Alignment) -> dict[str, Column]:
    """An episode's columns, with actions and rewards in their place among the source's `frames` frames."""
    columns = {}
    for name, values in arrays.items():
        if role_of(name) == "column":
            if column_type(values):  # any values may be carried, so pandera's fixed cost is only paid for a refusal
                COLUMN.check(name, values)
            columns[name] = alignment.place_carried(values, frames)
            continue
        fits = values.ndim and len(values) in alignment.fitting_rows(frames)
        columns[name] = column = alignment.place(values, frames) if fits else Column(values)
        CONTROLS.check(name, column.values, frames=frames, alignment=alignment, first_row=column.first_row)
    return columns


def check_stored(name: str, values: np.ndarray, stored: Slice, row: Row) -> None:
    """What can be checked again without the source."""
    if (field := stored.field).role == "latent":
        facts = {"frames": row.length, "time_stride": row.time_stride, "partner": None}
        LATENTS.check(name, values, dtype=field.dtype, vocabulary=field.vocabulary, **facts)
    elif field.role in ("actions", "rewards"):
        STORED_CONTROLS.check(name, values, first_row=stored.first_row)


def check_table(rows: Sequence[Row], fields: Mapping[str, Field]) -> None:
    latents = {name for name, field in fields.items() if field.role == "latent"}

    def follows_length(row: Row) -> bool:
        steps = {stored.rows for stored in row.slices.values() if stored.field.role in ("latent", "steps")}
        return steps == {latent_steps(row.length, row.time_stride)}

    table = {
        "id": pd.Series([row.id for row in rows], dtype=str),
        "length": np.array([row.length for row in rows], np.int64),
        "has_every_latent": np.array([bool(latents) and latents <= row.slices.keys() for row in rows], bool),
        "steps_follow_length": np.array([follows_length(row) for row in rows], bool),
        "fields_agree": np.array([all(fields.get(n) == s.field for n, s in row.slices.items()) for row in rows], bool),
    }
    if errors := _errors(TABLE, pd.DataFrame(table)):
        error = errors[0]
        if error.schema is TABLE or not rows:
            raise BlockedError("it would have no episodes")
        episode = rows[int(error.failure_cases["index"].iloc[0])].id
        raise BlockedError(f"episode {episode} fails the table's check of `{error.schema.name}`. Run with --force")


def _errors(schema: Any, data: Any) -> list[SchemaError]:
    # The context overrides the PANDERA_* variables, which would otherwise switch checks off. It is per thread.
    with config_context(validation_enabled=True, validation_depth=ValidationDepth.SCHEMA_AND_DATA):
        try:
            schema.validate(data, lazy=True)
        except SchemaErrors as errors:
            return list(errors.schema_errors)
    return []
