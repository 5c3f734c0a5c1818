"""The parent flow, which brings a job's datasets up to date, and the child flow, which encodes its shards."""

from contextlib import closing, suppress
from typing import Any
from uuid import UUID

from prefect import flow, get_client, get_run_logger

from latentmill.config.job import Job, Request
from latentmill.core.errors import BlockedError, Error
from latentmill.core.report import RunReport
from latentmill.fleet.dispatch import dispatch
from latentmill.fleet.shards import cut
from latentmill.fleet.startup import import_for_good
from latentmill.fleet.work_queue import Assignment
from latentmill.flows import display, handover
from latentmill.flows.children import Children
from latentmill.flows.overlap import Overlap
from latentmill.pipeline.planning.jobs import check_same_settings, load_job
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.run import Steps, run_job
from latentmill.tasks import steps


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
    if not display.is_deployed():
        return _run(loaded, request, dry_run, Steps(_encode_here, steps.plan, steps.publish))
    if overrides:
        check_same_settings(load_job(job), loaded)
    with get_client(sync_client=True) as client, closing(Overlap(client)) as overlap:

        def fan_out(plan: Plan) -> list[str]:
            progress = display.Progress(plan)
            return dispatch(plan, Children(client, loaded.deploy.pools, overlap.trim), progress.show_finished)

        fleet = Steps(fan_out, steps.plan, steps.publish)
        if dry_run or as_name:
            return _run(loaded, request, dry_run, fleet)
        return _run_and_announce(loaded, request, fleet)


@flow(name="encode-shards", persist_result=False)
def encode_shards(ticket: Assignment, parent: UUID) -> int:
    """Started by the parent flow, on one GPU."""
    import_for_good()
    from latentmill.fleet.child import take_shards

    with get_client(sync_client=True) as client:

        def is_wanted() -> bool:
            with suppress(Exception):  # the work needs no server
                return not client.read_flow_run(parent).state.is_final()  # type: ignore[union-attr]
            return True

        return take_shards(ticket, is_wanted, steps.encode_shard)


def _run_and_announce(job: Job, request: Request, fleet: Steps) -> RunReport:
    try:
        handover.announce(job)  # what a parent that died had published, before this run supersedes it
    except Error as error:
        get_run_logger().warning("%s", error)
    try:
        report = _run(job, request, False, fleet)
    except Error:
        with suppress(Error):
            handover.announce(job)  # the job's other datasets
        raise
    handover.announce(job)
    return report


def _run(job: Job, request: Request, dry_run: bool, tasks: Steps) -> RunReport:
    try:
        report = run_job(job, request, tasks, dry_run)
    except BlockedError as error:
        if error.report:
            display.show_report(error.report)
        raise
    display.show_report(report, dry_run)
    return report


def _encode_here(plan: Plan) -> list[str]:
    from latentmill.pipeline.encoding.worker import Worker

    with closing(Worker(plan)) as worker:
        for shard in cut(plan, slots=1):
            steps.encode_shard(worker, shard)
    return []
