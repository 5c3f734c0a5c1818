"""Find an episode's instruction among its columns and metadata, by the names that datasets give it."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from latentmill.sources.damage import ColumnError

_NAMES = (
    "task",
    "texts",
    "language_instruction",
    "instruction",
    "mission",
    "task_description",
    "language_raw",
)
_QUALIFIER = re.compile("[^./]+(?=language_instruction$)")  # as in natural_language_instruction
_FEWEST_CODES = 16  # a narrower row of small integers is no padded text


def instruction_keys(keys: Iterable[str]) -> list[str]:
    """The keys that are named like an instruction, in any case: the least nested first, then in the order of names."""
    paths = {key: re.split("[./]", _QUALIFIER.sub("", key.lower().strip("/"))) for key in keys}
    found = (key for key, path in paths.items() if path[-1] in _NAMES)
    return sorted(found, key=lambda key: (len(paths[key]), _NAMES.index(paths[key][-1])))


def task_in(columns: Iterable[str], read: Callable[[str], Any], metadata: Mapping[str, Any]) -> str | None:
    """The first instruction that holds text.

    A column gives its distinct texts, in order. A list in the metadata holds wordings of one task, and gives its first.
    """
    for key in instruction_keys(dict.fromkeys([*columns, *metadata])):
        with suppress(ColumnError):
            if texts := _texts(metadata[key] if key in metadata else read(key)):
                return texts[0] if key in metadata or key == "texts" else "; ".join(texts)
    return None


def _texts(values: Any) -> list[str]:
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        values = _from_character_codes(values)
    if isinstance(values, np.ndarray):
        values = values.ravel().tolist() if values.dtype.kind in "USO" else []
    items = values if isinstance(values, list | tuple) else [values]
    texts = (item.decode(errors="backslashreplace") if isinstance(item, bytes) else item for item in items)
    return list(dict.fromkeys(text for text in texts if isinstance(text, str) and text.strip()))


def _from_character_codes(rows: np.ndarray) -> list[str]:
    """Language Table stores UTF-8 as integers, padded with zeros. Token ids and one-hot rows are no such text."""
    if rows.ndim == 2 and rows.shape[1] >= _FEWEST_CODES:
        with suppress(ValueError):
            texts = [bytes(row).rstrip(b"\0").decode() for row in dict.fromkeys(map(tuple, rows.tolist()))]
            return texts if all(map(str.isprintable, texts)) else []
    return []
