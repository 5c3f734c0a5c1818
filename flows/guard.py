"""Refusing a run whose parameters would replace a deployed dataset with another kind of latents."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import count

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowFilter
from prefect.client.schemas.responses import DeploymentResponse

from latentmill.config.job import Job
from latentmill.core.errors import Error, JobError
from latentmill.core.recipe import Recipe
from latentmill.core.report import Fix
from latentmill.core.uris import absolute
from latentmill.flows.children import PAGE
from latentmill.pipeline.planning.jobs import dataset_uri, find_weights, load_job, recipe_of
from latentmill.sources.tree import Tree

_READING_KEYS = ("path", "cameras", "actions", "alignment", "rows_per_frame")


def check_parameters(client: SyncPrefectClient, deployment: DeploymentResponse, job: Job) -> None:
    """Compare what `job` would publish with what the deployment that publishes to the same place does."""
    unchecked = {absolute(dataset_uri(job, name)): name for name in job.datasets}
    for owner, deployed in _deployed_jobs(client, deployment):
        for theirs in deployed.datasets:
            ours = unchecked.pop(absolute(uri := dataset_uri(deployed, theirs)), None)
            if ours and (differences := _differences(job, ours, deployed, theirs)):
                if "source.path" in differences:
                    Tree.scan(job.source)  # no other name would help a path that does not exist
                raise JobError(
                    f"These parameters change {', '.join(differences)}, and would replace {uri}, which encode/{owner} "
                    "publishes. If that is meant, change the job file and deploy it again.",
                    fixes=[Fix("To publish under another name", "as_name")],
                )
        if not unchecked:
            return


def _deployed_jobs(client: SyncPrefectClient, own: DeploymentResponse) -> Iterator[tuple[str, Job]]:
    """The run's own deployment comes first, so that an ordinary run looks at no other."""
    if "job" in own.parameters:
        yield own.name, load_job(own.parameters["job"])
    of_encode = FlowFilter.model_validate({"id": {"any_": [own.flow_id]}})
    for offset in count(0, PAGE):
        if not (page := client.read_deployments(flow_filter=of_encode, offset=offset, limit=PAGE)):
            return
        for other in page:
            with suppress(Error, KeyError):  # a job that cannot be loaded publishes nothing
                yield other.name, load_job(other.parameters["job"])


def _differences(job: Job, name: str, deployed: Job, deployed_name: str) -> list[str]:
    spec, deployed_spec = job.datasets[name], deployed.datasets[deployed_name]
    if (spec, job.source, job.folder) == (deployed_spec, deployed.source, deployed.folder):
        return []
    reading = [f"source.{key}" for key in _READING_KEYS if getattr(job.source, key) != getattr(deployed.source, key)]
    text = [key for key in ("text", "extra", "store_logvar") if getattr(spec, key) != getattr(deployed_spec, key)]
    text += ["clip"] * (spec.clip != deployed_spec.clip)
    return list(dict.fromkeys(_recipe(job, name).differences(_recipe(deployed, deployed_name)) + reading + text))


def _recipe(job: Job, name: str) -> Recipe:
    return recipe_of(job.datasets[name], job, find_weights(job.datasets[name]))
