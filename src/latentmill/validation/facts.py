"""The facts that the schemas judge. Each class is one row of a schema's table. Nothing here decides anything."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from latentmill.core.alignment import Column
from latentmill.core.episode import Role
from latentmill.core.text_recipe import TextRecipe
from latentmill.store.records import EpisodeRecord, Field


class ColumnFacts(NamedTuple):
    """Holds no length, so that all sound episodes of a source have the same facts."""

    name: str
    role: Role
    kind: str  # NumPy's letter for the dtype
    item_bytes: int
    axes: int
    missing_rows: int
    surplus_rows: int
    non_finite: str  # where the first NaN or infinity is, or empty
    has_numbers_as_text: bool

    @classmethod
    def of(cls, name: str, role: Role, column: Column, fitting_rows: range | None) -> "ColumnFacts":
        """`fitting_rows` are the numbers of rows that fit the episode's frames, or None if any number does."""
        values = column.values
        rows = len(values) if values.ndim else 0
        fitting = fitting_rows or range(rows, rows + 1)
        non_finite = "" if role == "column" else find_non_finite(values, column.first_row, column.first_row + rows)
        missing, surplus = max(0, fitting[0] - rows), max(0, rows - fitting[-1])
        is_text = values.dtype.kind in "US"
        has_numbers = is_text and role != "column" and any(map(is_number, np.unique(values)))
        item_bytes = 0 if is_text else values.itemsize
        return cls(name, role, values.dtype.kind, item_bytes, values.ndim, missing, surplus, non_finite, has_numbers)


class LatentFacts(NamedTuple):
    episode: str
    output: str
    frames: int
    time_stride: int
    first_step_frames: int
    steps: int
    shape: str
    step_values: int  # in one step
    other_step_shape: str  # if some steps have another shape or dtype than the first, else empty
    partner_shape: str  # that of `logvar` for `mu`, and the reverse. Empty if there is none
    dtype: str
    kind: str
    recipe_dtype: str
    non_finite: str
    lowest: float
    highest: float
    vocabulary: int  # 0 unless the latents are tokens


class EmbeddingFacts(NamedTuple):
    task: str
    axes: int
    tokens: int
    width: int
    fewest_tokens: int  # that the recipe allows
    most_tokens: int
    dtype: str
    recipe_dtype: str
    non_finite: str

    @classmethod
    def of(cls, task: str, values: np.ndarray, recipe: TextRecipe) -> "EmbeddingFacts":
        shape = values.ndim, len(values), values.shape[-1], recipe.fewest_rows, recipe.most_rows
        return cls(task, *shape, values.dtype.name, recipe.dtype, find_non_finite(values, 0, len(values)))


class LayoutFacts(NamedTuple):
    group: int
    name: str
    role: Role
    layout: str
    usual_layout: str  # that of most episodes
    latent_fields: str
    usual_latent_fields: str


class RecordFacts(NamedTuple):
    id: str
    frames: int
    time_stride: int
    first_step_frames: int
    fewest_steps: int  # among its latent fields and `steps`
    most_steps: int
    latent_fields: int
    missing_latent_fields: int
    differing_fields: int  # from the version's

    @classmethod
    def of(cls, record: EpisodeRecord, fields: Mapping[str, Field]) -> "RecordFacts":
        slices = record.slices
        steps = [stored.rows for stored in slices.values() if stored.field.role in ("latent", "steps")] or [0]
        latents = [name for name, field in fields.items() if field.role == "latent"]
        missing = sum(name not in slices for name in latents)
        differing = sum(fields.get(name) != stored.field for name, stored in slices.items())
        lengths = record.length, record.time_stride, record.first_step_frames, min(steps), max(steps)
        return cls(record.id, *lengths, len(latents), missing, differing)


class FileFacts(NamedTuple):
    path: str
    stored_bytes: int  # 0 if it is missing
    needed_bytes: int


def find_non_finite(values: np.ndarray, first_row: int, all_rows: int) -> str:
    """Say where the first NaN or infinity is, for values that start at `first_row` of `all_rows`."""
    if values.dtype.kind not in "fc" or not values.ndim or (is_finite := np.isfinite(values)).all():
        return ""
    row = int(np.argmin(is_finite.reshape(len(values), -1).all(1)))
    return f"{'NaN' if np.isnan(values[row]).any() else 'infinity'} in row {first_row + row} of {all_rows}"


def is_number(text: str | bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
