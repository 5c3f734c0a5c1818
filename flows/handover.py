"""Handing new versions over to training."""

from latentmill.config.job import Job
from latentmill.core.errors import Error
from latentmill.core.report import RunReport
from latentmill.pipeline.planning.jobs import dataset_uri
from latentmill.store.announcements import announce_newest
from latentmill.store.folder import Folder
from latentmill.store.version import Version
from latentmill.tasks import quoted
from latentmill.tasks.announce import announce


def hand_over(job: Job) -> None:
    """Announce each dataset's newest version and start its training, unless the log says that this was done."""
    errors = []
    for name in job.datasets:

        def tell(version: Version, name: str = name) -> None:
            announce(quoted(version), name, job.deploy.then.get(name))

        try:
            announce_newest(Folder(dataset_uri(job, name)), tell)
        except Error as error:
            errors.append(str(error))
    if errors:
        raise Error(" ".join(errors))


def announce_published(report: RunReport) -> None:
    """For a run with no deployment. It starts no training and logs nothing, so the deployed job still hands over."""
    for name, dataset in report.datasets.items():
        if dataset.published:
            announce(quoted(Version.named(dataset.uri)), name)
