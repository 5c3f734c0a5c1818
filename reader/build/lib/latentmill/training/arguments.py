"""Checks of single arguments."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from latentmill.core.errors import JobError

T = TypeVar("T")


def check_positive(**sizes: Any) -> None:
    for name, value in sizes.items():
        if not (isinstance(value, int | np.integer) and value >= 1):
            raise JobError(f"`{name}` cannot be {value!r}. Give a whole number from 1 up.")


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise JobError(f"`{name}` cannot be {value!r}. Choose from: {', '.join(map(repr, choices))}.")


def by_field(name: str, value: Mapping[str, T] | None) -> Mapping[str, T]:
    if not isinstance(value, Mapping | None):
        raise JobError(f'`{name}` takes a dict by field, as in {name}={{"actions": {value!r}}}.')
    return value or {}


def whole_numbers(name: str, values: Any) -> np.ndarray:
    numbers = np.array(values)
    if numbers.ndim != 1 or not len(numbers) or numbers.dtype.kind not in "iu":
        raise JobError(f"`{name}` cannot be {values!r}. Give a list of whole numbers.")
    return numbers.astype(np.int64)
