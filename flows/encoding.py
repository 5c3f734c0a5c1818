"""The parent flow, which brings a job's datasets up to date, and the child flow, which encodes its shards.

Deployments store this module's name and the names of both flows' parameters, so none of them may change.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any
from uuid import UUID

from prefect import flow, get_client, get_run_logger

from latentmill.config.job import Job, Request
from latentmill.core.errors import BlockedError, Error
from latentmill.core.report import RunReport
from latentmill.fleet.dispatch import dispatch
from latentmill.fleet.shards import cut
from latentmill.fleet.startup import import_worker_modules
from latentmill.fleet.work_queue import Assignment
from latentmill.flows import display, handover
from latentmill.flows.children import Children, has_child_deployments
from latentmill.flows.overlap import Overlap
from latentmill.pipeline.planning.jobs import check_same_settings, load_job
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.run import Stages, run_job
from latentmill.tasks import quoted
from latentmill.tasks.plan import plan
from latentmill.tasks.publish import publish
from latentmill.tasks.validate import validate


@flow(name="encode", flow_run_name=display.run_name, persist_result=False)
def encode(
    job: str | dict[str, Any],
    force: bool = False,
    episodes: list[str] | None = None,
    limit_episodes: int | None = None,
    dry_run: bool = False,
    overrides: dict[str, Any] | None = None,
    as_name: str | None = None,
) -> RunReport:
    """Encode what is new or changed, and publish it. The parameters are those of `latentmill.run`."""
    request = Request.checked(force=force, episodes=episodes, limit_episodes=limit_episodes)
    loaded = load_job(job, overrides, as_name)
    with get_client(sync_client=True) as client:
        if not has_child_deployments(client):
            report = _run(loaded, request, dry_run, _encode_here)
            if not as_name:
                handover.announce_published(report)
            return report
        if overrides:
            check_same_settings(load_job(job), loaded)
        with closing(Overlap(client)) as overlap:

            def fan_out(planned: Plan) -> list[str]:
                children = Children(client, loaded.deploy.pools, overlap.trim)
                if planned.texts:
                    return dispatch(planned, children, lambda finished: None)
                return dispatch(planned, children, display.Progress(planned).show_finished)

            if dry_run or as_name:
                return _run(loaded, request, dry_run, fan_out)
            return _run_and_hand_over(loaded, request, fan_out)


@flow(name="encode-shards", persist_result=False)
def encode_shards(ticket: Assignment, parent: UUID) -> int:
    """Started by the parent flow, on one GPU."""
    import_worker_modules()
    from latentmill.fleet.child import take_shards
    from latentmill.tasks.encode_shard import run_encode_shard

    with get_client(sync_client=True) as client:

        def is_parent_alive() -> bool:
            with suppress(Exception):  # the work needs no server
                return not client.read_flow_run(parent).state.is_final()  # type: ignore[union-attr]
            return True

        return take_shards(ticket, is_parent_alive, run_encode_shard)


def _run(job: Job, request: Request, dry_run: bool, encode_plan: Callable[[Plan], list[str]]) -> RunReport:
    tasks = Stages(
        plan=lambda *arguments: plan(*map(quoted, arguments)),
        encode=encode_plan,
        validate=lambda planned, dataset: validate(quoted(planned), dataset),
        publish=lambda version: publish(quoted(version), version.name),
    )
    try:
        report = run_job(job, request, tasks, dry_run)
    except BlockedError as error:
        if error.report:
            display.show_report(error.report)
        raise
    display.show_report(report, dry_run)
    return report


def _run_and_hand_over(job: Job, request: Request, fan_out: Callable[[Plan], list[str]]) -> RunReport:
    try:
        handover.hand_over(job)  # a version that a crashed run published, before this run supersedes it
    except Error as error:
        get_run_logger().warning("%s", error)
    try:
        report = _run(job, request, False, fan_out)
    except Error:
        with suppress(Error):
            handover.hand_over(job)  # the job's other datasets
        raise
    handover.hand_over(job)
    return report


def _encode_here(planned: Plan) -> list[str]:
    from latentmill.fleet.child import worker_for
    from latentmill.tasks.encode_shard import run_encode_shard

    with closing(worker_for(planned)) as worker:
        for shard in cut(planned, slots=1):
            run_encode_shard(worker, shard)
    return []
