"""Telling training of a new version."""

from functools import partial

from prefect import get_run_logger
from prefect.deployments import run_deployment
from prefect.events import emit_event
from prefect.exceptions import ObjectNotFound, PrefectHTTPStatusError

from latentmill.config.job import Job
from latentmill.core.errors import Error, describe
from latentmill.pipeline.planning.jobs import dataset_uri
from latentmill.store.announcements import announce_newest
from latentmill.store.folder import Folder
from latentmill.store.version import Version


def announce(job: Job) -> None:
    errors = []
    for name in job.datasets:
        try:
            announce_newest(Folder(dataset_uri(job, name)), partial(_tell, name, job.deploy.then.get(name)))
        except Error as error:
            errors.append(str(error))
    if errors:
        raise Error(" ".join(errors))


def _tell(name: str, then: str | None, version: Version) -> None:
    manifest = version.manifest
    if then:
        try:
            run_deployment(
                then,
                parameters={"uri": version.uri},
                flow_run_name=f"{name} v{manifest.version}",
                idempotency_key=manifest.commit,  # so an announcement that is repeated starts nothing
                as_subflow=False,
                timeout=0,
            )
        except (ObjectNotFound, PrefectHTTPStatusError) as error:
            cause = "there is no such deployment" if isinstance(error, ObjectNotFound) else describe(error)
            raise Error(
                f"{version.uri} is published, but `{then}` did not start: {cause}. Deploy it with a parameter `uri`. "
                "The next run then starts it."
            ) from None
        get_run_logger().info("Started %s on %s.", then, version.uri)
    emit_event(
        "latentmill.published",
        {"prefect.resource.id": f"latentmill.dataset.{name}", "prefect.resource.name": name},
        payload={"uri": version.uri, "version": manifest.version, "commit": manifest.commit},
    )
