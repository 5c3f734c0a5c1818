"""The `validate` task."""

from prefect import task

from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.publishing import validate as validating
from latentmill.pipeline.publishing.validate import Validated
from latentmill.tasks import UNCACHED, fixes_as_parameters


@task(name="validate", task_run_name="validate {dataset}", **UNCACHED)
def validate(plan: Plan, dataset: str) -> Validated:
    """Put the next version together from the receipts, and check that it is whole and fits the schemas."""
    with fixes_as_parameters():
        return validating.validate(plan, dataset)
