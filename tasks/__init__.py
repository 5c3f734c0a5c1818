"""What a run does, as Prefect tasks: plan, encode-shard, validate, publish and announce.

The store is the only record of what is done, so no task caches or persists its result. Arrays never pass through them.
"""

from typing import Any, TypeVar, cast

from prefect.cache_policies import NO_CACHE
from prefect.utilities.annotations import quote

T = TypeVar("T")

UNCACHED: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}


def quoted(argument: T) -> T:
    """Keep Prefect from searching a large argument for futures, which would walk through every episode."""
    return cast(T, quote(argument))
