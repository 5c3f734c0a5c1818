"""The columns of `cache.episodes` that the arguments of `Windows` name."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from latentmill.core.errors import JobError
from latentmill.core.messages import suggest

_OWN_COLUMNS = ("id", "length", "task", "split", "episode", "first_frame")


def read_columns(tables: Sequence[pa.Table], arguments: Mapping[str, str]) -> dict[str, np.ndarray]:
    """Each column as objects, for all records of the tables, with None where there is no value.

    `arguments` has the argument that names each column.
    """
    keys = {name: name.removeprefix("metadata.") for name in arguments if name not in _OWN_COLUMNS}
    columns: dict[str, list[Any]] = {name: [] for name in arguments}
    known = set(_OWN_COLUMNS)
    for table in tables:
        for name in arguments.keys() - keys.keys():
            columns[name] += table[name].to_pylist()
        texts = table["metadata"] if "metadata" in table.column_names else pa.chunked_array([pa.nulls(len(table))])
        for chunk in texts.chunks if keys else ():
            # One call for each chunk is several times as fast as one for each record.
            records = json.loads("[" + ",".join(text or "{}" for text in chunk.to_pylist()) + "]")
            known.update(*records)
            for name, key in keys.items():
                columns[name] += [record.get(key) for record in records]
    for name, key in keys.items():
        if key not in known:
            raise JobError(
                f"`{arguments[name]}` names `{name}`, which is not a column of `cache.episodes`. "
                + suggest(name, sorted(known))
            )
    return {
        name: np.fromiter((None if value == "" else value for value in values), object, len(values))
        for name, values in columns.items()
    }


def as_text(value: Any) -> str:
    """The same for 7, 7.0 and "7", since a table's column may change its type as rows are added."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


class MetadataColumn:
    """A column that comes with each window: numbers with NaN for no value, or else text with "" for none."""

    def __init__(self, values: np.ndarray, positions: np.ndarray) -> None:
        """The type follows from all `values`, so that it is the same whichever `positions` are chosen."""
        self._values: np.ndarray | pa.Array
        if (numbers := _as_numbers(values)) is not None:
            self._values = numbers[positions]
        else:  # in Arrow, since each forked worker would copy the pages of Python objects
            texts = ["" if value is None else as_text(value) for value in values[positions]]
            self._values = pa.array(texts, pa.large_string())

    def read(self, episodes: np.ndarray) -> np.ndarray | list[str]:
        if isinstance(self._values, np.ndarray):
            return self._values[episodes]
        return self._values.take(episodes).to_pylist()


def _as_numbers(values: np.ndarray) -> np.ndarray | None:
    """None unless all values are numbers, or lists of equally many."""
    has_value = np.array([value is not None for value in values])
    if not has_value.any() or any(isinstance(value, str) for value in values):
        return None
    with suppress(ValueError):  # lists of several lengths
        if (given := np.array(values[has_value].tolist())).dtype.kind in "bif":
            numbers = np.full((len(values), *given.shape[1:]), np.nan)
            numbers[has_value] = given
            return given if has_value.all() else numbers
    return None
