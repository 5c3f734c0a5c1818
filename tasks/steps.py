"""The steps of a run, as tasks."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State
from prefect.states import Failed

from latentmill.config.job import Job, Request
from latentmill.core.report import DatasetReport
from latentmill.core.text import printable
from latentmill.fleet.shards import Shard, label
from latentmill.pipeline.planning.plan import Plan, make_plan
from latentmill.pipeline.publishing import publish as publishing

if TYPE_CHECKING:
    from latentmill.pipeline.encoding.worker import Worker

# The store is the only record of what is done, so Prefect keeps no results of its own. Arguments are bound before
# Prefect sees them, or it would walk through every episode in search of futures.


@task(name="step", task_run_name="{name}", cache_policy=NO_CACHE, persist_result=False)
def _step(name: str, work: Callable[[], Any]) -> Any:
    return work()


def plan(job: Job, request: Request, run: str, attempt: int) -> Plan:
    return _step("plan", lambda: make_plan(job, request, run, attempt))


def encode_shard(worker: "Worker", shard: Shard) -> None:
    _step(f"encode {printable(label(shard))}", lambda: worker.encode(shard))


def publish(plan: Plan, name: str) -> DatasetReport:
    return _step(f"publish {name}", lambda: publishing.publish(plan, name))


@task(name="failed episode", task_run_name="episode {episode}", cache_policy=NO_CACHE, persist_result=False)
def failed_episode(episode: str, reason: str) -> State[None]:
    """Leaves a failed task run under the episode's own name, which is where people look in the UI."""
    return Failed(message=reason)
