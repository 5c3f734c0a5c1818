"""Running the flow in this process, on Prefect's embedded server when no other is configured."""

from prefect.settings import temporary_settings

from latentmill.core.report import RunReport
from latentmill.flows.encoding import encode


def encode_here(job: str) -> RunReport:
    # Prefect's own limit of 20 s is about what a first start takes.
    with temporary_settings({"server.ephemeral.enabled": True, "server.ephemeral.startup_timeout_seconds": 120}):
        return encode(job)
