"""The `validate` task."""

from prefect import task

from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.publishing import validate as validating
from latentmill.pipeline.publishing.validate import Validated
from latentmill.tasks import UNCACHED
from latentmill.tasks.wording import worded_for_prefect


@task(name="validate", task_run_name="validate {dataset}", **UNCACHED)
def validate(plan: Plan, dataset: str) -> Validated:
    """Put the next version together from the receipts, and check that it is whole and fits the schemas."""
    with worded_for_prefect():
        return validating.validate(plan, dataset)
