"""Outliving an outage of Prefect's server. A run waits for each call that it needs, and skips those that it repeats.

Prefect's client does the waiting. It tries again only once it has had an answer, so a run makes all its calls with the
one client that `get_client(sync_client=True)` gives it. `runtime.deployment` would make a new one.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from httpx import HTTPError
from prefect.context import SettingsContext, get_settings_context

from latentmill.core.errors import MachineError, describe

RETRIES = 9  # the waits double from 2 s, and add up to 17 minutes
STATUSES = {500, 504}  # from a server without its database, and from a proxy. Prefect itself retries 502 and 503
# For the calls that Prefect makes around a flow's function, such as the one that sets its final state.
ENVIRONMENT = {
    "PREFECT_CLIENT_MAX_RETRIES": str(RETRIES),
    "PREFECT_CLIENT_RETRY_EXTRA_CODES": ",".join(map(str, sorted(STATUSES))),
}


@contextmanager
def waiting_for_server() -> Iterator[None]:
    own = get_settings_context().settings.client
    statuses = cast(set[int], own.retry_extra_codes) | STATUSES
    try:
        with _client_settings(max_retries=max(own.max_retries, RETRIES), retry_extra_codes=statuses):
            yield
    except HTTPError as error:
        raise MachineError(
            f"A call to Prefect's server failed: {describe(error)}. The finished work is saved. Check the server, and "
            "run again."
        ) from error


@contextmanager
def if_server_answers() -> Iterator[None]:
    """Leave the block at the first call that fails, so that the work goes on while the server is away."""
    with suppress(HTTPError), _client_settings(max_retries=0):
        yield


def _client_settings(**changes: Any) -> SettingsContext:
    """Prefect's `temporary_settings` validates every setting again, which is too slow for each poll."""
    now = get_settings_context()
    settings = now.settings.model_copy(update={"client": now.settings.client.model_copy(update=changes)})
    return SettingsContext(profile=now.profile, settings=settings)
