"""The parent flow, which brings a job's datasets up to date, and the child flow, which encodes its shards.

Deployments store this module's name and the names of both flows' parameters, so after a change users must deploy again.
"""

from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from functools import partial
from typing import Annotated, Any, cast
from uuid import UUID

from prefect import flow, get_client, get_run_logger
from prefect.client.schemas import State
from prefect.exceptions import ObjectNotFound
from prefect.settings import temporary_settings
from prefect.states import Completed, Failed
from pydantic import WithJsonSchema

from latentmill.config.job import Job, Request
from latentmill.core.errors import JobError
from latentmill.core.report import NO_EPISODES, RunReport
from latentmill.fleet.dispatch import dispatch
from latentmill.fleet.pools import import_worker_modules
from latentmill.fleet.progress import Progress
from latentmill.fleet.work_queue import Assignment
from latentmill.flows import handover
from latentmill.flows.children import REFUSED, Children, has_child_deployments, own_deployment
from latentmill.flows.commands import Commands
from latentmill.flows.display import Display, run_name
from latentmill.flows.episode_request import request_for
from latentmill.flows.guard import check_parameters
from latentmill.flows.outages import if_server_answers, waiting_for_server
from latentmill.flows.progress_artifact import ProgressArtifact
from latentmill.flows.schedule_guard import Overlap
from latentmill.pipeline.planning.jobs import load_job
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.run import Stages, run_job
from latentmill.tasks import quoted
from latentmill.tasks.plan import plan
from latentmill.tasks.publish import publish
from latentmill.tasks.validate import validate
from latentmill.tasks.wording import worded_for_prefect

Encode = Callable[[Plan, Callable[[Progress], None]], list[str]]
# Prefect's form shows no input for "a dict or None", and a JSON editor for a parameter with no type.
Overrides = Annotated[dict[str, Any] | None, WithJsonSchema({})]


@flow(
    name="encode",
    flow_run_name=run_name,
    description="Encode what is new or changed, and publish it.",
    persist_result=False,
)
def encode(
    job: str | dict[str, Any],
    force: bool = False,
    episodes: list[str] | None = None,
    limit_episodes: int | None = None,
    dry_run: bool = False,
    overrides: Overrides = None,
    as_name: str | None = None,
) -> RunReport:
    """Encode what is new or changed, and publish it.

    Args:
        job: The job, or the path of its file. To change a key for one run, use overrides.
        force: Encode the named episodes even if they have not changed. For the whole dataset, name (all).
        episodes: Look only at the episodes with these ids. (failed) stands for the failing ones, and (all) for all.
        limit_episodes: Look only at this many episodes, from the first.
        dry_run: Say what would be encoded and why. Write nothing.
        overrides: Job keys to change for this run, as in {"checks.max_failed": "20%"}. Other latents need as_name.
        as_name: Publish under this name, beside the job's own dataset. It starts no training.
    """
    with worded_for_prefect(), waiting_for_server(), get_client(sync_client=True) as client:
        deployment = own_deployment(client)
        fleet = deployment if deployment and has_child_deployments(client, deployment.name) else None
        display = Display(client, Commands.for_run(deployment), dry_run)
        with display.showing_errors():
            loaded = load_job(job, overrides, as_name)
            if fleet:
                check_parameters(client, fleet, loaded)
            request = request_for(loaded, force, episodes, limit_episodes, dry_run)
            if episodes and request.episodes == ():
                return cast(RunReport, _nothing_is_failing(loaded, request))
            display.begin(loaded)
            run = partial(_run, loaded, request, dry_run, display)
            if fleet:
                with closing(Overlap(client)) as overlap:

                    def fan_out(planned: Plan, observe: Callable[[Progress], None]) -> list[str]:
                        children = Children(client, fleet.name, loaded.deploy.pools, overlap.trim)
                        return dispatch(planned, children, observe)

                    with nullcontext() if dry_run or as_name else handover.around_run(loaded):
                        report = run(fan_out)
            else:
                report = run(_encode_here)
                if not as_name:
                    handover.announce_published(report)
        return cast(RunReport, display.finish(report))  # Prefect gives the caller the state's data


@flow(name="encode-shards", persist_result=False)
def encode_shards(assignment: Assignment, parent: UUID) -> int | State[None]:
    """Encode shards on one GPU. The parent flow starts it.

    Args:
        assignment: Where the parent's work queue is.
        parent: The parent's flow run. Once that has ended, this one takes no more shards.
    """
    import_worker_modules()
    from latentmill.fleet.child import take_shards
    from latentmill.tasks.encode_shard import run_encode_shard

    with get_client(sync_client=True) as client:

        def is_parent_alive() -> bool:
            with suppress(ObjectNotFound), if_server_answers():  # the work needs no server
                return not client.read_flow_run(parent).state.is_final()  # type: ignore[union-attr]
            return True

        try:
            with worded_for_prefect():
                return take_shards(assignment, is_parent_alive, run_encode_shard)
        except JobError as error:
            get_run_logger().error("%s", error)
            return Failed(name=REFUSED, message=str(error))


def _run(job: Job, request: Request, dry_run: bool, display: Display, encode_plan: Encode) -> RunReport:
    def encode_with_progress(planned: Plan) -> list[str]:
        if planned.texts:
            return encode_plan(planned, lambda progress: None)
        with closing(ProgressArtifact(planned, display.failures)) as artifact:
            return encode_plan(planned, artifact.show)

    tasks = Stages(
        plan=lambda *arguments: plan(*map(quoted, arguments)),
        encode=encode_with_progress,
        validate=lambda planned, dataset: validate(quoted(planned), dataset),
        publish=lambda version: publish(quoted(version), version.name),
    )
    display.show_report(report := run_job(job, request, tasks, dry_run))
    return report


def _nothing_is_failing(job: Job, request: Request) -> State[RunReport]:
    report = run_job(job, request, Stages(lambda planned: []), dry_run=True)  # for the datasets' counts
    for dataset in report.datasets.values():
        dataset.warnings.remove(NO_EPISODES)
    return Completed(data=report, message="No episode is failing, so there was nothing to try again.")


def _encode_here(planned: Plan, observe: Callable[[Progress], None]) -> list[str]:
    from latentmill.fleet.supervisor import supervise
    from latentmill.tasks.encode_shard import run_encode_shard

    return supervise(planned, observe, run_encode_shard)


def encode_with_any_server(job: str) -> RunReport:
    """Run the flow in this process, on Prefect's embedded server if no other is configured."""
    # Prefect's own limit of 20 s is about what a first start takes.
    with temporary_settings({"server.ephemeral.enabled": True, "server.ephemeral.startup_timeout_seconds": 120}):
        return encode(job)
