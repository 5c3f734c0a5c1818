"""Import a library that only some formats need, or ask for the extra that installs it."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from latentmill.core.errors import JobError


def require(module: str, extra: str, reading: str) -> Any:
    """Import `module`. Call this where it is used and never in `recognises`, which runs for every source."""
    if find_spec(package := module.partition(".")[0]) is None:
        raise JobError(
            f"Reading {reading} needs the module `{package}`, which is not installed. "
            f"Install latentmill with its `{extra}` extra: pip install '.[{extra}]'"
        )
    return import_module(module)
