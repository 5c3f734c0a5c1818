"""Putting the next version together from the receipts, and checking that it is whole and fits the schemas."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from latentmill.core.errors import BlockedError
from latentmill.core.messages import some
from latentmill.core.recipe import Recipe
from latentmill.core.report import DatasetReport, RunReport
from latentmill.filesystems.base import CONCURRENT_REQUESTS
from latentmill.pipeline.planning.extras import with_observed_extras
from latentmill.pipeline.planning.listing import recorded_settings
from latentmill.pipeline.planning.plan import DatasetPlan, Plan
from latentmill.pipeline.planning.watching import observed_recipe, unwatchable_warnings
from latentmill.pipeline.publishing import guards
from latentmill.pipeline.publishing.contents import Contents, next_table, touched_episodes
from latentmill.pipeline.publishing.embeddings import cut_warnings, next_embeddings, text_warnings
from latentmill.pipeline.publishing.gathering import Gathered, gather, standing_report
from latentmill.store import receipts
from latentmill.store.folder import Folder
from latentmill.store.queries import file_ends, is_among, records_at
from latentmill.store.records import Embeddings, Outcome
from latentmill.store.splicing import Spliced
from latentmill.store.stamps import StampTable
from latentmill.store.table import system_allocator
from latentmill.store.version import Version


@dataclass(frozen=True)
class Change:
    recipe: Recipe
    old: Contents
    new: Contents
    spliced: Spliced  # the whole episode table
    stamps: pa.Table
    gathered: Gathered
    embeddings: Embeddings
    is_new_version: bool  # if not, only stamps, failures or warnings have changed


@dataclass(frozen=True)
class Validated:
    """What `publish` takes. Nothing else can make a version."""

    plan: Plan
    name: str
    current: Version | None
    report: DatasetReport
    change: Change | None  # None if there is nothing to write


@system_allocator()
def validate(plan: Plan, name: str) -> Validated:
    """Raises BlockedError, which carries the dataset's report, if the version must not be published."""
    dataset = plan.datasets[name]
    current = Version.current(Folder(dataset.uri), dataset.base)
    report = standing_report(dataset, current)
    if current and dataset.is_idle and not plan.attempt:
        return Validated(plan, name, current, report, None)

    from latentmill.pipeline.publishing.layouts import reconcile_layouts  # imports pandera, which an idle run saves

    gathered = gather(plan, dataset, report)
    # Only the touched episodes are loaded, unless the others turn out to differ from the new majority.
    for touched in (touched_episodes(dataset, current, gathered.outcomes), None):
        old = Contents.of(current, touched)
        retried = _failed_by_force(plan, dataset, current, old, gathered.outcomes)
        kept = retried | _partly_expired(plan, dataset, current, old, gathered.outcomes)  # as they were published
        new = old.updated(dataset, (outcome for outcome in gathered.outcomes if outcome.episode not in kept))
        if reconcile_layouts(new):
            break
    report.deferred |= dict.fromkeys(retried, "failed when it was forced")
    keeper = "`missing: keep`" if plan.job.source.missing == "keep" else "The run"
    report.warnings += [f"{keeper} keeps episode {name} as it was published. {why}" for name, why in kept.items()]
    tried = _apply_lab_schema(plan, dataset, old, new) | {own.episode for own in gathered.outcomes if not own.left_out}
    report.reused = new.size - len(new.episodes.keys() & gathered.encoded)
    report.removed = len(old.episodes.keys() - new.episodes.keys() - new.failures.keys())
    report.failed = new.sorted_failures
    spliced = next_table(current, old, new)
    table = spliced.table
    try:
        recipe = observed_recipe(plan, name, gathered.receipts.values())
        report.warnings += unwatchable_warnings(dataset.recipe, recipe)
        recipe = with_observed_extras(recipe, plan, name, gathered.receipts.values())
        candidate = guards.NextVersion(plan.job, dataset, current, old, new, table)
        with guards.all_at_once(candidate, gathered.outcomes, len(tried), retried, report):
            embeddings = next_embeddings(plan, name, current, new, table)
            _check_whole(dataset, new, table, embeddings)
        report.warnings += [*text_warnings(dataset, table), *cut_warnings(dataset, current, embeddings)]
    except BlockedError as error:
        report.blocked, report.fixes = f"{dataset.uri} was not published: {error.cause}", list(error.fixes)
        raise BlockedError.of(RunReport({name: report}, 0)) from error.__cause__
    is_new_version = new.episodes != old.episodes or not dataset.carries_over
    is_new_version |= embeddings != (current.embeddings if current else {})
    if not (is_new_version or new != old or dataset.needs_refresh):
        return Validated(plan, name, current, report, None)
    behind = report.deferred.keys() | kept.keys()
    complete = {file: episodes for file, episodes in dataset.complete_files.items() if behind.isdisjoint(episodes)}
    stamps = (current.stamp_table if current else StampTable()).updated(old.stamps, new.stamps, complete)
    change = Change(recipe, old, new, spliced, stamps, gathered, embeddings, is_new_version)
    return Validated(plan, name, current, report, change)


def _failed_by_force(
    plan: Plan, dataset: DatasetPlan, current: Version | None, old: Contents, outcomes: list[Outcome]
) -> dict[str, str]:
    """The sound episodes that failed only because they were forced. Each keeps its stamp, so a change is still seen."""
    if not (plan.request.force and current and dataset.carries_over):
        return {}
    is_sound = receipts.soundness_check(current.folder, dataset.base)
    return {
        own.episode: own.failure["reason"]
        for own in outcomes
        if own.failure and own.episode in old.episodes and is_sound(old.episodes[own.episode])
        if own.model_failed or own.stamp == old.stamps[own.episode].hash
    }


def _partly_expired(
    plan: Plan, dataset: DatasetPlan, current: Version | None, old: Contents, outcomes: list[Outcome]
) -> dict[str, str]:
    """With `missing: keep`, the published episodes that now fail or lack a field, and why. Files expire one by one."""
    source = plan.job.source
    if not (source.missing == "keep" and current and dataset.carries_over) or dataset.base.needs_healing:
        return {}
    is_same_job = recorded_settings(source) == current.manifest.source_settings
    kept = {}
    for outcome in (own for own in outcomes if own.episode in old.episodes and not own.left_out):
        if outcome.failure:
            kept[outcome.episode] = outcome.failure["reason"]
        elif is_same_job and (lost := old.episodes[outcome.episode][0].slices.keys() - outcome.rows[0].slices.keys()):
            kept[outcome.episode] = f"Its source no longer has {some(sorted(lost))}."
    return kept


def _apply_lab_schema(plan: Plan, dataset: DatasetPlan, old: Contents, new: Contents) -> set[str]:
    """Reject the episodes that break it. Returns those that it looked at."""
    if not plan.job.checks.lab_schema:
        return set()
    from latentmill.validation.lab_schema import check_record, load_schema

    check = partial(check_record, load_schema(plan.job.checks.lab_schema, plan.job.folder), Folder(dataset.uri))
    passed = {} if dataset.has_new_schema else old.episodes
    records = [record for name, own in new.episodes.items() if own != passed.get(name) for record in own]
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        for record, error in zip(records, pool.map(check, records), strict=True):
            if error:
                new.reject(record.episode, error)
    return {record.episode for record in records}


def _check_whole(dataset: DatasetPlan, new: Contents, table: pa.Table, embeddings: Embeddings) -> None:
    from latentmill.validation.checks import check_files, check_table
    from latentmill.validation.facts import FileFacts

    # The untouched records passed when they were published. A new one can only break them by having the same id.
    records, fields = new.records, new.fields
    is_rival = is_among(table["id"], [record.id for record in records]) & ~is_among(table["episode"], new.episodes)
    check_table(records_at(table, fields, np.flatnonzero(is_rival)) + records, fields)
    sizes = receipts.shard_sizes(Folder(dataset.uri))
    needed = receipts.needed_sizes((), embeddings.values()) | file_ends(table, fields)
    check_files(dataset.uri, [FileFacts(path, sizes.get(path, 0), end) for path, end in needed.items()])
