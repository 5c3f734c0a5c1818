"""The last step: build a version from the current one and the receipts, check it whole, and log it."""

from latentmill.config.job import Checks, allowance
from latentmill.core.errors import BlockedError, DamageError
from latentmill.core.report import DatasetReport
from latentmill.core.text import count, some
from latentmill.pipeline.planning.plan import DatasetPlan, Plan
from latentmill.pipeline.publishing.commit import Commit
from latentmill.pipeline.publishing.contents import Contents
from latentmill.store import receipts
from latentmill.store.folder import Folder
from latentmill.store.records import Outcome, Receipt
from latentmill.store.version import Version
from latentmill.validation.frozen_frames import moves
from latentmill.validation.warnings import warnings_of


def standing_report(dataset: DatasetPlan, current: Version | None) -> DatasetReport:
    """The report of a run that changes nothing."""
    if current is None:
        return DatasetReport(dataset.uri, None, deferred=dict(dataset.deferred))
    failed = current.manifest.failures
    reused = len(current.stamps) - len(failed)
    return DatasetReport(
        current.uri, dataset.base.current, reused=reused, failed=failed, deferred=dict(dataset.deferred)
    )


def publish(plan: Plan, name: str) -> DatasetReport:
    """Raises LostRaceError if the log has moved since the plan. A failed check is reported as `blocked`."""
    dataset = plan.datasets[name]
    folder = Folder(dataset.uri)
    current = Version.current(folder, dataset.base)
    report = standing_report(dataset, current)
    is_idle = current and dataset.carries_over and not (dataset.to_read or dataset.adopted or dataset.removed)
    if is_idle and not plan.attempt:
        return report

    listed = folder.list("receipts")
    found = receipts.read_all(folder, {*dataset.receipts, *(p for p in listed if receipts.is_from(p, plan.run))})
    own = [outcome for receipt in found.values() if receipt.run == plan.run for outcome in receipt.outcomes]
    encoded = {outcome.episode for outcome in own if outcome.encoded_frames}
    report.encoded, report.frames = len(encoded), sum(outcome.encoded_frames for outcome in own)
    for receipt in found.values():
        for stage, seconds in receipt.seconds.items() if receipt.run == plan.run else ():
            report.seconds[stage] = round(report.seconds.get(stage, 0) + seconds, 3)
    outcomes = _outcomes(plan, dataset, found)
    report.deferred |= {outcome.episode: "changed while it was read" for outcome in outcomes if outcome.stamp is None}

    old = Contents.of(current)
    new = old.updated(dataset, outcomes)
    removed = [episode for episode in old.episodes if episode not in new.stamps]
    report.reused, report.removed = len(new.episodes.keys() - encoded), len(removed)
    report.failed = list(new.failures.values())
    try:
        _check_failures(plan.job.checks, old, new, tried=len(outcomes))
        _check_removals(plan.job.checks, old, new, removed)
        _check_table(new, report)
        _check_encoder(old, new)
    except BlockedError as error:
        report.blocked = f"{dataset.uri} was not published: {error}."
        return report
    if new != old or not dataset.carries_over:
        is_new = new.episodes != old.episodes or not dataset.carries_over
        is_complete = not (plan.request.narrowed or report.deferred)
        version = Commit(plan, name, folder, current, new, found, set(listed)).write(is_new, is_complete)
        report.uri, report.version, report.published = version.uri, version.manifest.version, is_new
        report.warnings = warnings_of(new.rows, version.manifest)
    return report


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


def _check_failures(checks: Checks, old: Contents, new: Contents, tried: int) -> None:
    fresh = [failure for episode, failure in new.failures.items() if episode not in old.failures]
    if len(fresh) > (allowed := allowance(checks.max_failed, tried)):
        raise BlockedError(
            f"{len(fresh):,} of {count(tried, 'episode')} failed, and `checks.max_failed` allows {allowed:,}. Mend or "
            "exclude them, or publish the others with --set checks.max_failed=100%. "
            f"The first is episode {fresh[0]['episode']}: {fresh[0]['reason'].rstrip('.')}"
        )


def _check_removals(checks: Checks, old: Contents, new: Contents, removed: list[str]) -> None:
    arrived = {rows[0].content for episode, rows in new.episodes.items() if episode not in old.episodes}
    lost = [episode for episode in removed if old.episodes[episode][0].content not in arrived]  # not just renamed
    if len(lost) > (allowed := allowance(checks.max_removed, len(old.episodes))):
        raise BlockedError(
            f"{len(lost):,} of its {count(len(old.episodes), 'episode')} would be removed ({some(lost, 5)}), and "
            f"`checks.max_removed` allows {allowed:,}. Check that the whole source is there. If the removal is meant, "
            "run once with --set checks.max_removed=100%"
        )


def _check_encoder(old: Contents, new: Contents) -> None:
    published = {next(row.latents())[1].file for row in old.rows}
    rows = [row for row in new.rows if next(row.latents())[1].file not in published]
    outputs = {row.only_output for row in rows}
    if len(outputs) == 1 and None not in outputs and any(map(moves, rows)):
        raise BlockedError(
            f"the encoder gave one and the same output for all {count(sum(row.length for row in rows), 'frame')} of "
            "this run, though they differ. Check its weights, and that it expects pixels in the range that it gets"
        )


def _check_table(new: Contents, report: DatasetReport) -> None:
    from latentmill.validation.schemas import check_table  # pandera takes a second to import, which an idle run saves

    try:
        check_table(new.rows, new.fields)
    except BlockedError as error:
        causes = [(failure["episode"], failure["reason"]) for failure in report.failed] + list(report.deferred.items())
        if new.episodes or not causes:
            raise
        raise BlockedError(f"{error}. Episode {causes[0][0]}: {causes[0][1].rstrip('.')}") from None
