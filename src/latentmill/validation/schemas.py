"""The pandera schemas that every shard, and then the episode table, must pass before anything is published."""

from collections.abc import Mapping, Sequence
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
from latentmill.core.errors import BlockedError, EpisodeError, MachineError
from latentmill.store.records import EpisodeRecord, Field, Slice
from latentmill.validation.rules import (
    Rule,
    column_type,
    finite,
    in_vocabulary,
    latent_dtype,
    latent_length,
    latent_shape,
    posterior_pair,
    rows_fit_frames,
)


class Gate:
    """A pandera schema of named rules, whose first broken rule explains the failure."""

    def __init__(self, *rules: Rule) -> None:
        self.rules = {rule.__name__: rule for rule in rules}
        # One check for all, since pandera's cost for each is far above a rule's own.
        check = pa.Check(lambda array: not self._problem(array.values, array.attrs), name=", ".join(self.rules))
        self._schema = DataArraySchema(nullable=True, checks=check)  # `finite` looks for NaN, and for infinity too

    def check(self, name: str, values: np.ndarray, **facts: Any) -> None:
        if _errors(self._schema, xr.DataArray(values, attrs=facts)):
            raise EpisodeError(f"{name}: {self._problem(values, facts)}", "validate")

    def screen(self, name: str, values: np.ndarray, **facts: Any) -> None:
        """For one episode. A call of pandera takes as long as reading it, so pandera gets its whole shard instead."""
        if problem := self._problem(values, facts):
            raise EpisodeError(f"{name}: {problem}", "validate")

    def _problem(self, values: np.ndarray, facts: Mapping[str, Any]) -> str | None:
        return next(filter(None, (rule(values, **facts) for rule in self.rules.values())), None)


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
        LATENTS.screen(
            name, values, frames=frames, time_stride=time_stride, dtype=dtype, partner=partner, vocabulary=vocabulary
        )


def checked_columns(arrays: Mapping[str, np.ndarray], frames: int, alignment: Alignment) -> dict[str, Column]:
    """An episode's columns, with actions and rewards in their place among the source's `frames` frames."""
    columns = {}
    for name, values in arrays.items():
        if role_of(name) == "column":
            COLUMN.screen(name, values)
            columns[name] = alignment.place_carried(values, frames)
            continue
        fits = values.ndim and len(values) in alignment.fitting_rows(frames)
        columns[name] = column = alignment.place(values, frames) if fits else Column(values)
        CONTROLS.screen(name, column.values, frames=frames, alignment=alignment, first_row=column.first_row)
    return columns


def check_shard(name: str, values: np.ndarray, field: Field) -> None:
    """The rows of all of a shard's episodes, just before they are written. The table's check has their lengths."""
    try:
        _check_values(name, values, field, len(values), 1, 0)
    except EpisodeError as error:
        raise MachineError(f"A shard changed after its episodes were checked: {error}. Run again.") from None


def check_stored(name: str, values: np.ndarray, stored: Slice, row: EpisodeRecord) -> None:
    """What can be checked again without the source."""
    _check_values(name, values, stored.field, row.length, row.time_stride, stored.first_row)


def _check_values(name: str, values: np.ndarray, field: Field, frames: int, time_stride: int, first_row: int) -> None:
    if field.role == "latent":
        facts = {"frames": frames, "time_stride": time_stride, "partner": None}
        LATENTS.check(name, values, dtype=field.dtype, vocabulary=field.vocabulary, **facts)
    elif field.role in ("actions", "rewards"):
        STORED_CONTROLS.check(name, values, first_row=first_row)


def check_table(rows: Sequence[EpisodeRecord], fields: Mapping[str, Field]) -> None:
    latents = {name for name, field in fields.items() if field.role == "latent"}

    def follows_length(row: EpisodeRecord) -> bool:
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
