"""A whole run: plan, encode, validate and publish. A dataset whose race to publish was lost is planned again."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from latentmill.config.job import Job, Request
from latentmill.core.errors import BlockedError, DamageError, Error
from latentmill.core.report import NO_EPISODES, DatasetReport, Fix, RunReport
from latentmill.pipeline.planning.plan import DatasetPlan, Plan
from latentmill.pipeline.planning.planner import make_plan
from latentmill.pipeline.publishing.embeddings import missing_texts
from latentmill.pipeline.publishing.gathering import standing_report
from latentmill.pipeline.publishing.publish import publish
from latentmill.pipeline.publishing.validate import Validated, validate
from latentmill.store import log
from latentmill.store.folder import Folder, unique_name
from latentmill.store.version import Version

MOST_ATTEMPTS = 50


@dataclass(frozen=True)
class Stages:
    """The functions that do each stage. The Prefect flow passes the tasks that wrap these same functions."""

    encode: Callable[[Plan], list[str]]  # the frames, and then the plan of a text round. Returns its warnings
    plan: Callable[[Job, Request, str, int], Plan] = make_plan
    validate: Callable[[Plan, str], Validated] = validate
    publish: Callable[[Validated], DatasetReport] = publish


def run_job(job: Job, request: Request, stages: Stages, dry_run: bool = False) -> RunReport:
    """Raises BlockedError, which carries the report, if a check stopped a dataset from being published."""
    started, run = time.perf_counter(), unique_name()
    reports = _previews(stages.plan(job, request, run, 0)) if dry_run else _carry_out(job, request, run, stages)
    for own in reports.values() if request.episodes == () else ():
        own.warnings.insert(0, NO_EPISODES)
    report = RunReport({name: reports[name] for name in job.datasets}, round(time.perf_counter() - started, 3))
    if any(dataset.blocked for dataset in report.datasets.values()):
        raise BlockedError.of(report)
    return report


def _carry_out(job: Job, request: Request, run: str, stages: Stages) -> dict[str, DatasetReport]:
    reports: dict[str, DatasetReport] = {}
    plan = stages.plan(job, request, run, 0)
    first_recipes = {name: dataset.base_recipe for name, dataset in plan.datasets.items()}
    while True:
        try:
            warnings = stages.encode(plan) if plan.episodes else []
            plan = replace(plan, episodes=[], stamps={})  # publishing needs their memory
            if texts := missing_texts(plan):
                warnings += stages.encode(replace(plan, texts=texts))
            for name in plan.datasets:
                reports[name] = report = _validate_and_publish(plan, name, stages)
                report.warnings = list(dict.fromkeys([*report.warnings, *plan.warnings, *warnings]))
            return reports
        except (log.LostRaceError, DamageError):
            # A file that vanished during the run may also mean another writer, namely gc.
            unfinished = {name: spec for name, spec in plan.job.datasets.items() if name not in reports}
            moved = (log.has_moved(Folder(plan.datasets[name].uri), plan.datasets[name].base) for name in unfinished)
            if plan.attempt + 1 == MOST_ATTEMPTS or not any(moved):
                raise
        plan = stages.plan(job.model_copy(update={"datasets": unfinished}), request, run, plan.attempt + 1)
        for name, dataset in plan.datasets.items():
            if dataset.base_recipe not in (dataset.recipe.hash, first_recipes[name]):
                raise Error(
                    f"Another run published {dataset.uri} with another recipe meanwhile. Run again to replace it.",
                    fixes=[Fix("To publish under another name", "as_name")],
                )


def _validate_and_publish(plan: Plan, name: str, stages: Stages) -> DatasetReport:
    try:
        return stages.publish(stages.validate(plan, name))
    except BlockedError as error:  # the job's other datasets go on
        if error.report is None:
            raise
        return error.report.datasets[name]


def _previews(plan: Plan) -> dict[str, DatasetReport]:
    return {name: _preview(dataset) for name, dataset in plan.datasets.items()}


def _preview(dataset: DatasetPlan) -> DatasetReport:
    report = standing_report(dataset, Version.current(Folder(dataset.uri), dataset.base))
    report.planned = dataset.to_read | dict.fromkeys(dataset.adopted, "adopted from an unfinished run")
    report.planned |= dict.fromkeys(dataset.removed, "removed")
    if dataset.text_is_stale:
        report.planned["(text)"] = "the keys of a text field changed, or an embedding is damaged"
    return report
