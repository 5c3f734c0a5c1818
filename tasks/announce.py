"""The `announce` task."""

from typing import cast

from prefect import get_run_logger, task
from prefect.client.schemas import FlowRun
from prefect.deployments import run_deployment
from prefect.events import emit_event
from prefect.exceptions import ObjectNotFound, PrefectHTTPStatusError

from latentmill.core.errors import Error, describe
from latentmill.store.version import Version
from latentmill.tasks import UNCACHED
from latentmill.tasks.wording import worded_for_prefect


@task(name="announce", task_run_name="announce {dataset}", **UNCACHED)
def announce(version: Version, dataset: str, training: str | None = None) -> FlowRun | None:
    """Start the `training` deployment on a new version, emit `latentmill.published`, and return the training run."""
    manifest, run = version.manifest, None
    if training:
        try:
            run = run_deployment(
                training,
                parameters={"uri": version.uri},
                flow_run_name=f"{dataset} v{manifest.version}",
                idempotency_key=manifest.commit,  # so that a repeated announcement starts nothing
                as_subflow=False,
                timeout=0,
            )
        except (ObjectNotFound, PrefectHTTPStatusError) as error:
            cause = "there is no such deployment" if isinstance(error, ObjectNotFound) else describe(error)
            with worded_for_prefect():
                raise Error(
                    f"{version.uri} is published, but `{training}` did not start: {cause}. Check that it is deployed "
                    "with a parameter `uri`. The next run then starts it."
                ) from None
        get_run_logger().info("Started %s on %s.", training, version.uri)
    emit_event(
        "latentmill.published",
        {"prefect.resource.id": f"latentmill.dataset.{dataset}", "prefect.resource.name": dataset},
        payload={"uri": version.uri, "version": manifest.version, "commit": manifest.commit},
    )
    return cast(FlowRun | None, run)
