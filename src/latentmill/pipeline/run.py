"""A whole run: plan, encode, publish, and plan again for each dataset whose race was lost."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from latentmill.config.job import Job, Request
from latentmill.core.errors import BlockedError, DamageError, Error
from latentmill.core.report import DatasetReport, RunReport
from latentmill.pipeline.planning.plan import Plan, make_plan
from latentmill.pipeline.publishing.publish import publish, standing_report
from latentmill.store import log
from latentmill.store.folder import Folder, unique_name
from latentmill.store.version import Version

MOST_ATTEMPTS = 50


@dataclass(frozen=True)
class Steps:
    """The Prefect flow passes tasks that wrap these same functions."""

    encode: Callable[[Plan], list[str]]  # returns its warnings
    plan: Callable[[Job, Request, str, int], Plan] = make_plan
    publish: Callable[[Plan, str], DatasetReport] = publish


def run_job(job: Job, request: Request, steps: Steps, dry_run: bool = False) -> RunReport:
    """Raises BlockedError, which carries the report, if a check stopped a dataset from being published."""
    started, run = time.perf_counter(), unique_name()
    plan = steps.plan(job, request, run, 0)
    reports = {name: _preview(plan, name) for name in job.datasets} if dry_run else _carry_out(plan, steps)
    report = RunReport({name: reports[name] for name in job.datasets}, round(time.perf_counter() - started, 3))
    if blocked := [dataset.blocked for dataset in report.datasets.values() if dataset.blocked]:
        error = BlockedError(" ".join(blocked))
        error.report = report
        raise error
    return report


def _carry_out(first: Plan, steps: Steps) -> dict[str, DatasetReport]:
    reports: dict[str, DatasetReport] = {}
    plan = first
    while True:
        try:
            warnings = steps.encode(plan) if plan.episodes else []
            for name in plan.datasets:
                reports[name] = steps.publish(plan, name)
                reports[name].warnings += [*plan.warnings, *warnings]
            return reports
        except (log.LostRaceError, DamageError):
            # A file that vanished under the run is another way to learn of a writer, namely gc.
            unfinished = {name: spec for name, spec in plan.job.datasets.items() if name not in reports}
            moved = (log.has_moved(Folder(plan.datasets[name].uri), plan.datasets[name].base) for name in unfinished)
            if plan.attempt + 1 == MOST_ATTEMPTS or not any(moved):
                raise
        plan = steps.plan(
            plan.job.model_copy(update={"datasets": unfinished}), plan.request, plan.run, plan.attempt + 1
        )
        for name, dataset in plan.datasets.items():
            if dataset.base_recipe not in (dataset.recipe.hash, first.datasets[name].base_recipe):
                raise Error(
                    f"Another run published {dataset.uri} with another recipe meanwhile. Run again to replace it, "
                    "or publish under another name with --as NAME."
                )


def _preview(plan: Plan, name: str) -> DatasetReport:
    dataset = plan.datasets[name]
    report = standing_report(dataset, Version.current(Folder(dataset.uri), dataset.base))
    report.planned = dataset.to_read | dict.fromkeys(dataset.adopted, "adopted from an unfinished run")
    report.planned |= dict.fromkeys(dataset.removed, "removed")
    return report
