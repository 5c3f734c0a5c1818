"""The `publish` task."""

from prefect import task

from latentmill.core.report import DatasetReport
from latentmill.pipeline.publishing import publish as publishing
from latentmill.pipeline.publishing.validate import Validated
from latentmill.tasks import UNCACHED
from latentmill.tasks.wording import worded_for_prefect


@task(name="publish", task_run_name="publish {dataset}", **UNCACHED)
def publish(version: Validated, dataset: str) -> DatasetReport:
    """Write the version's tables and manifest, and then the log entry that makes it exist."""
    with worded_for_prefect():
        return publishing.publish(version)
