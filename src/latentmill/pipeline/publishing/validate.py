"""Putting the next version together from the receipts, and checking that it is whole and fits the schemas."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentmill.core.batches import in_batches
from latentmill.core.errors import BlockedError, EpisodeError
from latentmill.core.messages import natural_key, some
from latentmill.core.recipe import Recipe
from latentmill.core.report import DatasetReport, RunReport
from latentmill.filesystems.base import CONCURRENT_REQUESTS
from latentmill.pipeline.planning.extras import with_observed_extras
from latentmill.pipeline.planning.listing import recorded_settings
from latentmill.pipeline.planning.plan import DatasetPlan, Plan
from latentmill.pipeline.planning.watching import observed_recipe, unwatchable_warnings
from latentmill.pipeline.publishing import guards
from latentmill.pipeline.publishing.contents import Contents
from latentmill.pipeline.publishing.embeddings import cut_warnings, next_embeddings, text_warnings
from latentmill.pipeline.publishing.gathering import Gathered, gather, standing_report
from latentmill.store import receipts
from latentmill.store.folder import Folder
from latentmill.store.queries import file_ends, has_field, is_among, present, records_at, starts_episode
from latentmill.store.records import Embeddings
from latentmill.store.splicing import Spliced
from latentmill.store.stamps import StampTable
from latentmill.store.table import PYTHON_RECORDS, system_allocator
from latentmill.store.version import Version


@dataclass(frozen=True)
class Change:
    recipe: Recipe
    contents: Contents
    spliced: Spliced  # the whole episode table
    stamps: StampTable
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
    retried = _failed_by_force(plan, dataset, current, gathered)
    kept = retried | _partly_expired(plan, dataset, current, gathered)  # as they were published
    report.deferred |= dict.fromkeys(retried, "failed when it was forced")
    keeper = "`missing: keep`" if plan.job.source.missing == "keep" else "The run"
    report.warnings += [f"{keeper} keeps episode {name} as it was published. {why}" for name, why in kept.items()]
    new = Contents(current, dataset, gathered, kept)
    reconcile_layouts(new)
    if dataset.base_recipe == dataset.recipe.hash:
        new.keep_unchanged()
    tried = len(dataset.to_read) + len(dataset.adopted) - gathered.left_out.total()
    tried += _apply_lab_schema(plan, dataset, new)
    spliced = new.spliced()
    table = spliced.table
    report.reused = new.size - int((starts_episode(table) & is_among(table["episode"], gathered.encoded)).sum())
    report.removed = int((~is_among(new.left["episode"], new.failures)).sum())
    report.failed = new.sorted_failures
    try:
        recipe = observed_recipe(plan, name, gathered.findings.values())
        report.warnings += unwatchable_warnings(dataset.recipe, recipe)
        recipe = with_observed_extras(recipe, plan, name, gathered.findings.values())
        candidate = guards.NextVersion(plan.job, dataset, current, new, table)
        with guards.all_at_once(candidate, gathered, tried, retried, report):
            embeddings = next_embeddings(plan, name, current, new, table)
            _check_whole(dataset, new, table, embeddings)
        report.warnings += [*text_warnings(dataset, table), *cut_warnings(dataset, current, embeddings)]
    except BlockedError as error:
        report.blocked, report.fixes = f"{dataset.uri} was not published: {error.cause}", list(error.fixes)
        raise BlockedError.of(RunReport({name: report}, 0)) from error.__cause__
    is_new_version = bool(len(new.added)) or not (dataset.carries_over and new.stays.all())
    is_new_version |= embeddings != (current.embeddings if current else {})
    needs_writing = is_new_version or dataset.needs_refresh or new.failures != new.last_failures
    if not needs_writing and new.stamps.equals(new.last_stamps):
        return Validated(plan, name, current, report, None)
    behind = report.deferred.keys() | kept.keys()
    complete = {mark: episodes for mark, episodes in dataset.complete_groups.items() if behind.isdisjoint(episodes)}
    change = Change(recipe, new, spliced, new.stamps.marked(complete), gathered, embeddings, is_new_version)
    return Validated(plan, name, current, report, change)


def _failed_by_force(plan: Plan, dataset: DatasetPlan, current: Version | None, gathered: Gathered) -> dict[str, str]:
    """The sound episodes that failed only because they were forced. Each keeps its stamp, so a change is still seen."""
    if not (plan.request.force and current and dataset.carries_over):
        return {}
    failed, is_sound = {own.episode for own in gathered.failed}, receipts.soundness_check(current.folder, dataset.base)
    sound = {records[0].episode for records in current.each_episode(failed) if is_sound(records)}
    stamps = current.stamp_table.of(sound)
    return {
        own.episode: own.failure["reason"]
        for own in gathered.failed
        if own.failure and own.episode in sound and (own.model_failed or own.stamp == stamps[own.episode].hash)
    }


def _partly_expired(plan: Plan, dataset: DatasetPlan, current: Version | None, gathered: Gathered) -> dict[str, str]:
    """With `missing: keep`, the published episodes that now fail or lack a field, and why. Files expire one by one."""
    source = plan.job.source
    if not (source.missing == "keep" and current and dataset.carries_over) or dataset.base.needs_healing:
        return {}
    published = present(current.table["episode"], {own.episode for own in gathered.failed})
    kept = {own.episode: own.failure["reason"] for own in gathered.failed if own.failure and own.episode in published}
    if recorded_settings(source) != current.manifest.source_settings:
        return kept
    lost, table = defaultdict(list), current.table
    for layout, episodes in gathered.records.by_layout():
        for name in sorted(current.manifest.fields.keys() - dict(layout).keys()):
            for episode in present(table["episode"].filter(has_field(table, name)), episodes):
                lost[episode].append(name)
    return kept | {name: f"Its source no longer has {some(lost[name])}." for name in sorted(lost, key=natural_key)}


def _apply_lab_schema(plan: Plan, dataset: DatasetPlan, new: Contents) -> int:
    """Reject the episodes that break it. Return how many it looked at that the run has not read."""
    if not plan.job.checks.lab_schema:
        return 0
    from latentmill.validation.lab_schema import check_record, load_schema

    check = partial(check_record, load_schema(plan.job.checks.lab_schema, plan.job.folder), Folder(dataset.uri))
    errors: dict[str, EpisodeError] = {}
    unread: set[str] = set()
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
        for records in in_batches(new.records() if dataset.has_new_schema else new.added.records(), PYTHON_RECORDS):
            for record, error in zip(records, pool.map(check, records), strict=True):
                if record.episode not in dataset.to_read and record.episode not in dataset.adopted:
                    unread.add(record.episode)
                if error:
                    errors.setdefault(record.episode, error)
    new.reject(errors)
    return len(unread)


def _check_whole(dataset: DatasetPlan, new: Contents, table: pa.Table, embeddings: Embeddings) -> None:
    from latentmill.validation.checks import check_files, check_table
    from latentmill.validation.facts import FileFacts

    # The records that stay passed when they were published. A new one can only break them by having the same id.
    fields, ids = new.fields, pc.value_counts(table["id"].filter(is_among(table["id"], new.added.table["id"])))
    repeated = ids.field("values").filter(pc.greater(ids.field("counts"), 1))
    check_table(records_at(table, fields, np.flatnonzero(is_among(table["id"], repeated[:1]))), fields)
    for records in in_batches(new.added.records(), PYTHON_RECORDS):
        check_table(records, fields)
    sizes = receipts.shard_sizes(Folder(dataset.uri))
    needed = receipts.needed_sizes((), embeddings.values()) | file_ends(table, fields)
    check_files(dataset.uri, [FileFacts(path, sizes.get(path, 0), end) for path, end in needed.items()])
