"""Reading what the workers did from their receipts, a few at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from latentmill.core.errors import DamageError
from latentmill.core.messages import natural_key, some
from latentmill.core.report import DatasetReport, WorkerReport
from latentmill.pipeline.planning.plan import DatasetPlan, Plan
from latentmill.pipeline.publishing.record_table import RecordTable
from latentmill.store import receipts
from latentmill.store.folder import Folder
from latentmill.store.records import EpisodeRecord, Outcome, Receipt
from latentmill.store.stamps import EpisodeStatus, Stamp, StampTable
from latentmill.store.table import PYTHON_RECORDS
from latentmill.store.version import Version


@dataclass
class Gathered:
    """Only failures stay Python objects. An episode that changed while it was read has no records and no stamp."""

    listed: set[str]  # the paths of all receipts
    # Of the receipts that the run wrote or could adopt:
    contents: dict[str, list[str]] = field(default_factory=dict)  # those of each one's episodes, by its path
    findings: dict[str, Receipt] = field(default_factory=dict)  # the distinct things that they say about the models
    encoded: set[str] = field(default_factory=set)  # the episodes that the model encoded in this run
    # Of the plan's episodes:
    records: RecordTable = field(default_factory=RecordTable)
    stamps: StampTable = field(default_factory=StampTable)
    failed: list[Outcome] = field(default_factory=list)
    left_out: Counter[frozenset[str]] = field(default_factory=Counter)  # by the keys of `source.where` that they lack
    has_any_encoded: bool = False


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
    gathered = Gathered(set(Folder(dataset.uri).list("receipts")))
    gathered.records.add(_records(_outcomes(plan, dataset, gathered, report), gathered, report))
    gathered.failed.sort(key=lambda outcome: natural_key(outcome.episode))
    report.encoded = len(gathered.encoded)
    return gathered


def _outcomes(plan: Plan, dataset: DatasetPlan, gathered: Gathered, report: DatasetReport) -> Iterator[Outcome]:
    """One for each episode of the plan."""
    folder, waiting = Folder(dataset.uri), {*dataset.to_read, *dataset.adopted}
    is_sound = receipts.soundness_check(folder, dataset.base)
    paths = {*dataset.receipts, *(path for path in gathered.listed if receipts.is_from(path, plan.run))}
    for path, receipt in receipts.read_each(folder, paths):
        gathered.contents[path] = [outcome.rows[0].content for outcome in receipt.outcomes if outcome.rows]
        if (findings := receipts.findings_of(receipt)) not in gathered.findings:
            gathered.findings[findings] = Receipt.model_validate_json(findings)
        if receipt.run == plan.run:
            gathered.encoded.update(outcome.episode for outcome in receipt.outcomes if outcome.encoded_frames)
            _add_totals(report, receipt)
        for outcome in receipt.outcomes:
            is_meant = receipts.is_from(path, plan.run, plan.attempt) or dataset.adopted.get(outcome.episode) == path
            if is_meant and outcome.episode in waiting and is_sound(outcome.rows):
                waiting.remove(outcome.episode)
                yield outcome
    if waiting:
        lost = some(sorted(waiting, key=natural_key))
        raise DamageError(f"{dataset.uri} has no usable receipt for the episodes {lost}. Run again.")


def _records(outcomes: Iterable[Outcome], gathered: Gathered, report: DatasetReport) -> Iterator[EpisodeRecord]:
    """Yield the outcomes' records, and note all else that they say."""
    tables, stamps = [], {}
    for outcome in outcomes:
        gathered.has_any_encoded |= bool(outcome.encoded_frames)
        if outcome.failure:
            gathered.failed.append(outcome)
        elif outcome.left_out:
            gathered.left_out[frozenset(outcome.missing_keys)] += 1
        if outcome.stamp is None:
            report.deferred[outcome.episode] = "changed while it was read"
            continue
        yield from outcome.rows
        stamps[outcome.episode] = Stamp.of(outcome.stamp, _status_of(outcome))
        if len(stamps) == PYTHON_RECORDS:
            tables.append(StampTable.holding(stamps).table)
            stamps = {}
    gathered.stamps = StampTable(pa.concat_tables([*tables, StampTable.holding(stamps).table]))


def _status_of(outcome: Outcome) -> EpisodeStatus:
    if outcome.failure:
        return EpisodeStatus.PROVISIONAL if outcome.model_failed else EpisodeStatus.FAILED
    return EpisodeStatus.LEFT_OUT if outcome.left_out else EpisodeStatus.PUBLISHED


def _add_totals(report: DatasetReport, receipt: Receipt) -> None:
    report.texts += len(receipt.embeddings)
    report.frames += sum(outcome.encoded_frames for outcome in receipt.outcomes)
    for stage, seconds in receipt.seconds.items():
        report.seconds[stage] = round(report.seconds.get(stage, 0) + seconds, 3)
    if receipt.worker and receipt.device and receipt.precision:
        worker = WorkerReport(device=receipt.device, precision=receipt.precision, trials=receipt.trials)
        report.workers[receipt.worker] = worker
