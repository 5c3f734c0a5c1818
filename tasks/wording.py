"""Wording errors for Prefect, which has parameters in place of flags, and shows states and logs as plain text."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from latentmill.core.errors import BlockedError, Error
from latentmill.core.report import Fix, by_purpose

ALL = "(all)"  # in `episodes`, so that `force` applies to the whole dataset
_CODE = re.compile(r"(?<![^\s(])`([^`|]+)`(?![^\s.,:;)'])")


def with_fixes(parameters: Mapping[str, Any], fixes: Iterable[Fix], new_name: str = "NAME") -> dict[str, Any]:
    """The flow's parameters with these fixes applied."""
    fixed = dict(parameters)
    for fix in fixes:
        if fix.is_job_key:
            fixed["overrides"] = (fixed.get("overrides") or {}) | {fix.key: fix.value}
        elif fix.key == "force":
            fixed |= {"force": True, "episodes": [ALL]}
            fixed.pop("limit_episodes", None)
        else:
            fixed["as_name"] = new_name
    return fixed


def as_parameters(fixes: Sequence[Fix]) -> Iterator[str]:
    for purpose, together in by_purpose(fixes).items():
        values = (
            f"`{json.dumps(value)}` in the parameter `{name}`" for name, value in with_fixes({}, together).items()
        )
        yield f"{purpose}, run with {' and '.join(values)}."


def split_code(words: str, names: Iterable[str] = ()) -> Iterator[tuple[str, bool]]:
    """Each part of a message, and whether it was in backticks. Those inside the `names` that it quotes stay."""
    kept = sorted((name for name in names if "`" in name and name in words), key=len, reverse=True)
    pieces = re.split(f"({'|'.join(map(re.escape, kept))})", words) if kept else [words]
    for index, piece in enumerate(pieces):
        parts = [piece] if index % 2 else _CODE.split(piece)
        yield from ((part, number % 2 == 1) for number, part in enumerate(parts))


def plain(words: str, names: Iterable[str] = ()) -> str:
    """Put quotes in place of a message's backticks. JSON gets none, so that it is easy to copy."""
    return "".join(f"“{part}”" if is_code and '"' not in part else part for part, is_code in split_code(words, names))


def for_prefect(error: Error) -> str:
    datasets = error.report.datasets.values() if isinstance(error, BlockedError) and error.report else ()
    names = (failure["episode"] for dataset in datasets for failure in dataset.failed)
    return plain(" ".join([error.cause, *as_parameters(error.fixes)]), names)


@contextmanager
def worded_for_prefect() -> Iterator[None]:
    """Prefect copies an error's message into the state and the log of the task or flow that raised it."""
    try:
        yield
    except Error as error:
        error.wording = for_prefect
        raise
