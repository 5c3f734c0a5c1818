"""The three steps of a run, as tasks."""

from collections.abc import Sequence

from prefect import task
from prefect.cache_policies import NO_CACHE

from latentmill.core.episode import EpisodeRef
from latentmill.core.job import Job, Request
from latentmill.core.report import DatasetReport
from latentmill.pipeline import publish as publishing
from latentmill.pipeline.plan import Plan, make_plan
from latentmill.pipeline.worker import Worker

# The store is the only record of what is done, so Prefect keeps no results of its own.


@task(task_run_name="plan", cache_policy=NO_CACHE, persist_result=False)
def plan(job: Job, request: Request, run: str, attempt: int) -> Plan:
    return make_plan(job, request, run, attempt)


@task(task_run_name="encode {label}", cache_policy=NO_CACHE, persist_result=False)
def encode_shard(worker: Worker, episodes: Sequence[EpisodeRef], label: str) -> None:
    worker.encode(episodes)


@task(task_run_name="publish {name}", cache_policy=NO_CACHE, persist_result=False)
def publish(plan: Plan, name: str) -> DatasetReport:
    return publishing.publish(plan, name)
