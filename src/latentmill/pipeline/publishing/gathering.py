"""Reading what the workers did from their receipts."""

from dataclasses import dataclass

from latentmill.core.errors import DamageError
from latentmill.core.messages import some
from latentmill.core.report import DatasetReport, WorkerReport
from latentmill.pipeline.planning.plan import DatasetPlan, Plan
from latentmill.store import receipts
from latentmill.store.folder import Folder
from latentmill.store.records import Outcome, Receipt
from latentmill.store.version import Version


@dataclass(frozen=True)
class Gathered:
    receipts: dict[str, Receipt]  # those that the run wrote or could adopt, by path
    listed: set[str]  # the paths of all receipts
    outcomes: list[Outcome]  # one for each episode of the plan
    encoded: set[str]  # the episodes that the model encoded in this run


def standing_report(dataset: DatasetPlan, current: Version | None) -> DatasetReport:
    """The report of a run that changes nothing."""
    if current is None:
        return DatasetReport(dataset.uri, None, deferred=dict(dataset.deferred))
    failed, reused = current.manifest.failures, current.stamp_table.count_published()
    return DatasetReport(
        current.uri, dataset.base.current, reused=reused, failed=failed, deferred=dict(dataset.deferred)
    )


def gather(plan: Plan, dataset: DatasetPlan, report: DatasetReport) -> Gathered:
    """Read the run's receipts, and add the workers' totals to the report."""
    folder = Folder(dataset.uri)
    listed = folder.list("receipts")
    found = receipts.read_all(folder, {*dataset.receipts, *(p for p in listed if receipts.is_from(p, plan.run))})
    own = [receipt for receipt in found.values() if receipt.run == plan.run]
    encoded = {outcome.episode for receipt in own for outcome in receipt.outcomes if outcome.encoded_frames}
    report.encoded = len(encoded)
    report.texts = sum(len(receipt.embeddings) for receipt in own)
    for receipt in own:
        report.frames += sum(outcome.encoded_frames for outcome in receipt.outcomes)
        for stage, seconds in receipt.seconds.items():
            report.seconds[stage] = round(report.seconds.get(stage, 0) + seconds, 3)
        if receipt.worker and receipt.device and receipt.precision:
            worker = WorkerReport(device=receipt.device, precision=receipt.precision, trials=receipt.trials)
            report.workers[receipt.worker] = worker
    outcomes = _outcomes(plan, dataset, found)
    report.deferred |= {outcome.episode: "changed while it was read" for outcome in outcomes if outcome.stamp is None}
    return Gathered(found, set(listed), outcomes, encoded)


def _outcomes(plan: Plan, dataset: DatasetPlan, found: dict[str, Receipt]) -> list[Outcome]:
    outcomes = {
        outcome.episode: outcome
        for path, receipt in found.items()
        for outcome in receipt.outcomes
        if receipts.is_from(path, plan.run, plan.attempt) or dataset.adopted.get(outcome.episode) == path
    }
    is_sound = receipts.soundness_check(Folder(dataset.uri), dataset.base)
    wanted = [*dataset.to_read, *dataset.adopted]
    if lost := [episode for episode in wanted if episode not in outcomes or not is_sound(outcomes[episode].rows)]:
        raise DamageError(f"{dataset.uri} has no usable receipt for the episodes {some(lost)}. Run again.")
    return [outcomes[episode] for episode in wanted]
