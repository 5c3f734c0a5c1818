"""Checks of single arguments."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np

from latentmill.core.errors import JobError
from latentmill.training.frameworks import NumPy

T = TypeVar("T")

_RESERVED_KEYS = re.compile(r"episode|start|steps|task_embedding|task_mask|latents(\..*)?")


def check_positive(**sizes: Any) -> None:
    for name, value in sizes.items():
        if not (isinstance(value, int | np.integer) and not isinstance(value, bool) and value >= 1):
            raise JobError(f"`{name}` cannot be {value!r}. Give a whole number from 1 up.")


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise JobError(f"`{name}` cannot be {value!r}. Choose from: {', '.join(map(repr, choices))}.")


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        check_choice(name, value, (True, False))


def check_probability(name: str, value: Any) -> None:
    if isinstance(value, bool) or not (isinstance(value, int | float | np.number) and 0 <= value <= 1):
        raise JobError(f"`{name}` cannot be {value!r}. Give a number from 0 to 1.")


def field_names(name: str, value: Any) -> list[str]:
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    if not all(isinstance(own, str) for own in names):
        raise JobError(f'`{name}` cannot be {value!r}. Give a list of fields, such as ["actions"].')
    return names


def column_name(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise JobError(f"`{name}` cannot be {value!r:.80}. Give the name of a column of `cache.episodes`.")
    return value


def check_new_keys(name: str, keys: Iterable[str], taken: Collection[str]) -> None:
    """Refuse the keys that an argument adds to a window, if a window has other things under them."""
    for key in keys:
        if not isinstance(key, str) or key in taken or _RESERVED_KEYS.fullmatch(key):
            raise JobError(f"`{name}` cannot add {key!r} to a window, which uses that key itself. Use another name.")


def by_field(name: str, value: Mapping[str, T] | None) -> Mapping[str, T]:
    if not isinstance(value, Mapping | None):
        raise JobError(f'`{name}` takes a dict by field, as in {name}={{"actions": {value!r}}}.')
    return value or {}


def whole_numbers(name: str, values: Any) -> np.ndarray:
    numbers = np.array(values)
    if numbers.ndim != 1 or not len(numbers) or numbers.dtype.kind not in "iu":
        raise JobError(f"`{name}` cannot be {values!r}. Give a list of whole numbers.")
    return numbers.astype(np.int64)


def framework_named(name: str) -> NumPy:
    check_choice("framework", name, ("torch", "numpy"))
    return NumPy() if name == "numpy" else _torch()


@cache
def _torch() -> NumPy:
    try:
        from latentmill.training.pytorch import Torch
    except ModuleNotFoundError as error:
        raise JobError(f'{error}. Install PyTorch, or pass `framework="numpy"`.') from None
    return Torch()
