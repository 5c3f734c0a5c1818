"""The flow that brings a job's datasets up to date."""

from contextlib import closing
from typing import Any

from prefect import flow, get_run_logger
from prefect.utilities.annotations import quote

from latentmill.core.job import Request
from latentmill.core.report import RunReport
from latentmill.core.text import printable
from latentmill.pipeline.jobs import load_job
from latentmill.pipeline.plan import Plan
from latentmill.pipeline.run import Steps, run_job
from latentmill.pipeline.worker import Worker
from latentmill.tasks import steps

SHARD_FRAMES = 50_000
SHARD_EPISODES = 500


@flow(name="encode", persist_result=False)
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
    tasks = Steps(_encode_shards, steps.plan, lambda plan, name: steps.publish(_quoted(plan), name))
    report = run_job(load_job(job, overrides, as_name), request, tasks, dry_run)
    logger = get_run_logger()
    for dataset in report.datasets.values():
        logger.info("%s: %d encoded, %d reused", printable(dataset.uri), dataset.encoded, dataset.reused)
        for failure in dataset.failed:
            logger.warning("Episode %s failed: %s", printable(failure["episode"]), printable(failure["reason"]))
    return report


def _encode_shards(plan: Plan) -> None:
    with closing(Worker(plan)) as worker:
        for shard in plan.shards(SHARD_FRAMES, SHARD_EPISODES):
            steps.encode_shard(worker, _quoted(shard), f"episodes {shard[0].id} to {shard[-1].id}")


def _quoted(value: Any) -> Any:
    """Or Prefect would walk through every episode in search of futures."""
    return quote(value)
