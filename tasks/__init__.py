"""What a run does, as Prefect tasks: plan, encode-shard, validate, publish and announce.

The store is the only record of what is done, so no task caches or persists its result. Arrays never pass through them.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from prefect.cache_policies import NO_CACHE
from prefect.utilities.annotations import quote

from latentmill.core.errors import Error
from latentmill.core.report import Fix

T = TypeVar("T")

UNCACHED: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}


def quoted(argument: T) -> T:
    """Keep Prefect from searching a large argument for futures, which would walk through every episode."""
    return cast(T, quote(argument))


def as_parameter(fix: Fix) -> str:
    """A flow has parameters in place of the command line's flags."""
    if fix.is_job_key:
        return f"{fix.purpose}, run with `{json.dumps({fix.key: fix.value})}` in the parameter `overrides`."
    return f"{fix.purpose}, run with the parameter `{fix.key}`."


@contextmanager
def fixes_as_parameters() -> Iterator[None]:
    """Prefect copies an error's message into the state and the log of the task or flow that raised it."""
    try:
        yield
    except Error as error:
        error.wording = as_parameter
        raise
