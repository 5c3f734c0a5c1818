"""Running the schemas on measured facts, and turning what pandera raises into errors that name the check."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pandera.pandas as pa
from pandera.config import ValidationDepth, config_context
from pandera.errors import SchemaError, SchemaErrors

from latentmill.core.alignment import Alignment, Column
from latentmill.core.episode import role_of
from latentmill.core.errors import BlockedError, DamageError, EpisodeError
from latentmill.core.report import Fix
from latentmill.store.records import EpisodeRecord, Field
from latentmill.validation import schemas
from latentmill.validation.explanations import explain_column, explain_latents, explain_layout
from latentmill.validation.facts import ColumnFacts, EmbeddingFacts, FileFacts, LatentFacts, LayoutFacts, RecordFacts

F = TypeVar("F")  # a class of `facts.py`

Violation = tuple[F, str, SchemaError]  # a row of facts, the check that it fails, and what pandera raised


def failed_check(explanation: str, check: str, cause: SchemaError) -> EpisodeError:
    error = EpisodeError(f"{explanation} (failed check: {check}).", "validate")
    error.__cause__ = cause
    return error


def run_pandera(schema: Any, data: Any) -> list[SchemaError]:
    # The context overrides the PANDERA_* variables, which could otherwise switch checks off. It is per thread.
    with config_context(validation_enabled=True, validation_depth=ValidationDepth.SCHEMA_AND_DATA):
        try:
            schema.validate(data, lazy=True, inplace=True)
        except SchemaErrors as errors:
            return list(errors.schema_errors)
    return []


def violations(model: type[pa.DataFrameModel], facts: Sequence[F]) -> list[Violation[F]]:
    """The first check that each row fails, in the order in which the schema states them."""
    found: dict[int, Violation[F]] = {}
    for error in run_pandera(_schema(model), pd.DataFrame(facts)) if facts else ():
        if not isinstance(error.check_output, pd.Series):
            raise error  # the check itself is broken
        for row in np.flatnonzero(~error.check_output.to_numpy(bool)).tolist():
            found.setdefault(row, (facts[row], error.check.name, error))
    return list(found.values())


def checked_columns(arrays: Mapping[str, np.ndarray], frames: int, alignment: Alignment) -> dict[str, Column]:
    """Place an episode's columns among its `frames` source frames. Raises EpisodeError if one fails a check."""
    columns, facts, fitting = {}, [], alignment.fitting_rows(frames)
    for name, values in arrays.items():
        if (role := role_of(name)) == "column":
            columns[name] = alignment.place_carried(values, frames) if values.ndim else Column(values)
        else:
            fits = values.ndim and len(values) in fitting
            columns[name] = alignment.place(values, frames) if fits else Column(values)
        facts.append(ColumnFacts.of(name, role, columns[name], None if role == "column" else fitting))
    for row, check, error in _column_violations(tuple(facts)):
        explanation = explain_column(check, row, columns[row.name].values, frames, alignment)
        raise failed_check(f"{row.name}: {explanation}", check, error)
    return columns


def check_stored_column(name: str, column: Column) -> None:
    """Run the column checks that need no source."""
    for row, check, error in _column_violations((ColumnFacts.of(name, role_of(name), column, None),)):
        explanation = explain_column(check, row, column.values, len(column.values), Alignment())
        raise failed_check(f"{name}: {explanation}", check, error)


def check_latents(facts: Sequence[LatentFacts]) -> dict[str, EpisodeError]:
    """The first problem of each episode that has one."""
    errors: dict[str, EpisodeError] = {}
    for row, check, error in violations(schemas.Latents, facts):
        errors.setdefault(row.episode, failed_check(f"{row.output}: {explain_latents(check, row)}", check, error))
    return errors


def check_embeddings(facts: Sequence[EmbeddingFacts]) -> dict[str, str]:
    """The first problem of each task that has one."""
    problems = {}
    for row, check, _ in violations(schemas.TextEmbeddings, facts):
        found = f"has {row.non_finite}" if check == "finite" else f"is {row.tokens} x {row.width} of {row.dtype}"
        problems[row.task] = f"{found} (failed check: {check})"
    return problems


def check_layouts(facts: Sequence[LayoutFacts]) -> Iterator[tuple[str, LayoutFacts, EpisodeError]]:
    """Each failed check, with its row and its error."""
    for row, check, error in violations(schemas.Layouts, facts):
        yield check, row, failed_check(explain_layout(check, row), check, error)


def check_table(records: Sequence[EpisodeRecord], fields: Mapping[str, Field]) -> None:
    for row, check, error in violations(schemas.EpisodeTable, [RecordFacts.of(record, fields) for record in records]):
        fix = Fix("To encode it again", "force", True)
        raise BlockedError(f"episode {row.id} fails the table's check `{check}`.", fixes=[fix]) from error


def check_files(uri: str, facts: Sequence[FileFacts]) -> None:
    for (path, stored, needed), check, error in violations(schemas.ShardFiles, facts):
        raise DamageError(
            f"{uri}/{path} {f'has {stored:,} of its {needed:,} bytes' if stored else 'is missing'} (failed check: "
            f"{check}), so nothing was published. Run `latentmill verify {uri}`, and then the job again."
        ) from error


@lru_cache
def _schema(model: type[pa.DataFrameModel]) -> pa.DataFrameSchema:
    return model.to_schema()


@lru_cache(256)
def _column_violations(facts: tuple[ColumnFacts, ...]) -> list[Violation[ColumnFacts]]:
    """A call of pandera takes longer than reading a small episode, so its verdict on the same facts is kept."""
    return violations(schemas.Columns, facts)
