"""The `plan` task."""

from prefect import task

from latentmill.config.job import Job, Request
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.planning.planner import make_plan
from latentmill.tasks import UNCACHED
from latentmill.tasks.wording import worded_for_prefect


@task(name="plan", task_run_name="plan", **UNCACHED)
def plan(job: Job, request: Request, run: str, attempt: int) -> Plan:
    """List the source, compare it with each dataset's current version, and decide which episodes to read."""
    with worded_for_prefect():
        return make_plan(job, request, run, attempt)
