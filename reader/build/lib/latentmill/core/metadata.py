"""Episode metadata: convert it to JSON values, and match it against `source.where`."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

MAX_VALUE_BYTES = 64 * 2**10  # every reader loads the metadata of all episodes
_BOOLEANS = {"true": 1, "yes": 1, "false": 0, "no": 0}


def storable(metadata: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the metadata as JSON values, and the reason for each key that is left out."""
    values, unread = {}, {}
    for key, value in metadata.items():
        try:
            converted = _as_json(value)
        except TypeError as error:
            unread[key] = f"It is metadata of type {error}, which is not supported. Store it as numbers or text."
            continue
        if len(json.dumps(converted)) > MAX_VALUE_BYTES:
            unread[key] = f"It is metadata of more than {MAX_VALUE_BYTES // 1024} KiB."
        else:
            values[_as_json(str(key))] = converted
    return values, unread


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {_as_json(str(key)): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, str):  # a lone surrogate could not be written
        value = value.encode(errors="backslashreplace")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(type(value).__name__)


def matches(metadata: Mapping[str, Any], where: Mapping[str, Sequence[str]]) -> bool:
    """Whether each key of `where` has one of its allowed values. A list matches if one of its items does."""
    return all(any(_equals(metadata.get(key), text) for text in allowed) for key, allowed in where.items())


def _equals(value: Any, text: str) -> bool:
    """A job's values are text, which takes the type of the value that it is compared with."""
    if isinstance(value, list):
        return any(_equals(item, text) for item in value)
    if isinstance(value, int | float):
        for number in (int, float):
            with suppress(ValueError):
                return bool(value == number(_BOOLEANS.get(text.lower(), text)))
    return bool(value == text)
