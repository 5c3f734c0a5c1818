"""Handing new versions over to training."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prefect import get_client, get_run_logger, runtime
from prefect.client.schemas import FlowRun
from prefect.client.schemas.actions import ArtifactCreate

from latentmill.config.job import Job
from latentmill.core.errors import Error
from latentmill.core.report import RunReport
from latentmill.flows import markdown
from latentmill.pipeline.planning.jobs import dataset_uri
from latentmill.store.folder import Folder
from latentmill.store.marks import announce_newest
from latentmill.store.version import Version
from latentmill.tasks import quoted
from latentmill.tasks.announce import announce


@contextmanager
def around_run(job: Job) -> Iterator[None]:
    try:
        _hand_over(job)  # a version that a crashed run published, before this run supersedes it
    except Error as error:
        get_run_logger().warning("%s", error)
    try:
        yield
    except Error:
        with suppress(Error):
            _hand_over(job)  # the job's other datasets
        raise
    _hand_over(job)


def _hand_over(job: Job) -> None:
    """Announce each dataset's newest version and start its training, unless the log says that this was done."""
    errors = []
    for name in job.datasets:

        def tell(version: Version, name: str = name) -> None:
            if training := announce(quoted(version), name, job.deploy.then.get(name)):
                _link(training, version.uri)

        try:
            announce_newest(Folder(dataset_uri(job, name)), tell)
        except Error as error:
            errors.append(error.cause)
    if errors:
        raise Error(" ".join(errors))


def announce_published(report: RunReport) -> None:
    """Emit the events of a run with no deployment. Nothing is logged, so the deployed job still starts training."""
    for name, dataset in report.datasets.items():
        if dataset.published:
            announce(quoted(Version.named(dataset.uri)), name)


def _link(training: FlowRun, uri: str) -> None:
    """Link the two runs both ways. As a subflow, training would be cancelled with the run that started it."""
    own, version = runtime.flow_run, markdown.text(uri)
    links = [
        (own.id, "training-run", f"Started {markdown.run_link(training.name, training.id)} on {version}."),
        (training.id, "encoding-run", f"Started by {markdown.run_link(str(own.name), own.id)}, on {version}."),
    ]
    with get_client(sync_client=True) as client:
        for run, key, link in links:
            artifact = ArtifactCreate(key=key, type="markdown", description=version, data=link, flow_run_id=run)
            client.create_artifact(artifact)
