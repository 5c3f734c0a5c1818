"""The parent flow, which brings a job's datasets up to date, and the child flow, which encodes its shards.

Deployments store this module's name and the names of both flows' parameters, so after a change users must deploy again.
"""

from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from functools import partial
from typing import Annotated, Any, cast
from uuid import UUID

from prefect import flow, get_client, get_run_logger, runtime
from prefect.client.schemas import State
from prefect.settings import temporary_settings
from prefect.states import Failed
from pydantic import WithJsonSchema

from latentmill.config.job import Job, Request
from latentmill.core.errors import BlockedError, JobError
from latentmill.core.report import RunReport
from latentmill.fleet.dispatch import dispatch
from latentmill.fleet.pools import import_worker_modules
from latentmill.fleet.progress import Progress
from latentmill.fleet.work_queue import Assignment
from latentmill.flows import handover
from latentmill.flows.children import REFUSED, Children, has_child_deployments
from latentmill.flows.commands import Commands, with_failed
from latentmill.flows.display import Display, run_name
from latentmill.flows.guard import check_parameters
from latentmill.flows.progress_artifact import ProgressArtifact
from latentmill.flows.schedule_guard import Overlap
from latentmill.pipeline.planning.jobs import load_job
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.run import Stages, run_job
from latentmill.tasks import fixes_as_parameters, quoted
from latentmill.tasks.plan import plan
from latentmill.tasks.publish import publish
from latentmill.tasks.validate import validate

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
        force: Also encode episodes that have not changed.
        episodes: Look only at the episodes with these ids. The id (failed) stands for all that are failing.
        limit_episodes: Look only at this many episodes, from the first.
        dry_run: Say what would be encoded and why. Write nothing.
        overrides: Job keys to change for this run, as in {"checks.max_failed": "20%"}. Other latents need as_name.
        as_name: Publish under this name, beside the job's own dataset. It starts no training.
    """
    with fixes_as_parameters(), get_client(sync_client=True) as client:
        if force and episodes == []:  # the run form makes this easy to send, and it may be meant as none or as all
            raise JobError("`force` has nothing to encode, since `episodes` is empty. Name some, or set it to null.")
        loaded = load_job(job, overrides, as_name)
        request = Request.checked(force=force, episodes=with_failed(episodes, loaded), limit_episodes=limit_episodes)
        deployment = client.read_deployment(runtime.deployment.id) if runtime.deployment.id else None
        display = Display(client, loaded, Commands.for_run(deployment, runtime.flow_run.parameters), dry_run)
        run = partial(_run, loaded, request, dry_run, display)
        if deployment and has_child_deployments(client):
            check_parameters(client, deployment, loaded)
            with closing(Overlap(client)) as overlap:

                def fan_out(planned: Plan, observe: Callable[[Progress], None]) -> list[str]:
                    return dispatch(planned, Children(client, loaded.deploy.pools, overlap.trim), observe)

                with nullcontext() if dry_run or as_name else handover.around_run(loaded):
                    report = run(fan_out)
        else:
            report = run(_encode_here)
            if not as_name:
                handover.announce_published(report)
    return cast(RunReport, display.final_state(report))  # Prefect gives the caller the state's data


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
            with suppress(Exception):  # the work needs no server
                return not client.read_flow_run(parent).state.is_final()  # type: ignore[union-attr]
            return True

        try:
            with fixes_as_parameters():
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
    try:
        report = run_job(job, request, tasks, dry_run)
    except BaseException as error:  # a cancellation is no Exception
        if isinstance(error, BlockedError) and error.report:
            display.show_report(error.report)
        else:
            display.show_interruption()
        raise
    display.show_report(report)
    return report


def _encode_here(planned: Plan, observe: Callable[[Progress], None]) -> list[str]:
    from latentmill.fleet.supervisor import supervise
    from latentmill.tasks.encode_shard import run_encode_shard

    return supervise(planned, observe, run_encode_shard)


def encode_with_any_server(job: str) -> RunReport:
    """Run the flow in this process, on Prefect's embedded server if no other is configured."""
    # Prefect's own limit of 20 s is about what a first start takes.
    with temporary_settings({"server.ephemeral.enabled": True, "server.ephemeral.startup_timeout_seconds": 120}):
        return encode(job)
