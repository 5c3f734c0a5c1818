"""Running the flow in this process, on Prefect's embedded server when no other is configured."""

import os

from prefect.settings import temporary_settings

from latentmill.core.report import RunReport
from latentmill.flows.encoding import encode


def encode_here(job: str) -> RunReport:
    # The embedded server is a child process, which reads this. Nobody asked it to report usage.
    os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
    # Prefect's own limit of 20 s is about what a first start takes.
    with temporary_settings({"server.ephemeral.enabled": True, "server.ephemeral.startup_timeout_seconds": 120}):
        return encode(job)
