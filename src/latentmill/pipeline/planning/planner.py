"""Deciding what a run has to read, from listings and stamps alone. Writes nothing and loads no model."""

from functools import partial

from latentmill.config.job import DatasetSpec, Job, Request
from latentmill.core.errors import DamageError, JobError, MachineError
from latentmill.core.recipe import Recipe
from latentmill.core.report import Fix
from latentmill.core.uris import absolute
from latentmill.encoders.weights.files import Weights
from latentmill.encoders.weights.text_files import find_text
from latentmill.pipeline.planning.adopting import adopt
from latentmill.pipeline.planning.extras import plan_extras
from latentmill.pipeline.planning.jobs import dataset_uri, find_weights, lab_schema_hash, recipe_of
from latentmill.pipeline.planning.listing import Listing, selection_of
from latentmill.pipeline.planning.plan import DatasetPlan, Plan, TextPlan
from latentmill.pipeline.planning.watching import dependencies_of, next_recipe
from latentmill.store import log, receipts
from latentmill.store.folder import Folder
from latentmill.store.records import Entry, Manifest
from latentmill.store.stamps import EpisodeStatus, Stamp
from latentmill.store.table import system_allocator
from latentmill.store.version import Version


@system_allocator()
def make_plan(job: Job, request: Request, run: str, attempt: int = 0) -> Plan:
    while True:
        # Read the logs before listing the source. The next entry's writer then has a later listing than the last's.
        heads = {name: log.head(Folder(dataset_uri(job, name))) for name in job.datasets}
        try:
            return _plan_from(heads, job, request, run, attempt)
        except DamageError:
            if not any(log.has_moved(Folder(dataset_uri(job, name)), head) for name, head in heads.items()):
                raise


def _plan_from(heads: dict[str, Entry], job: Job, request: Request, run: str, attempt: int) -> Plan:
    listing, lab_schema = Listing(job.source), lab_schema_hash(job)
    datasets, settled, unsettled = {}, [], []
    is_forced = request.force and not request.narrowed
    for name, spec in job.datasets.items():
        log.check_features(Folder(dataset_uri(job, name)), heads[name])
        weights = find_weights(spec)
        current = Version.current(Folder(dataset_uri(job, name)), heads[name])
        if current and weights and not request.force:
            _check_same_commit(spec, weights, current)
        published, dependencies = current.manifest.recipe if current else None, dependencies_of(spec, job)
        recipe, inherited = next_recipe(recipe_of(spec, job, weights), published, dependencies, job, is_forced)
        plan = datasets[name] = DatasetPlan(
            dataset_uri(job, name), recipe, weights.origin if weights else None, heads[name]
        )
        plan.base_recipe, plan.inherited_files = published.hash if published else None, inherited
        plan_extras(plan, spec, job, published, is_forced)
        for field, keys in spec.texts.items():
            text = find_text(keys, recipe.dtype, field)
            plan.texts[field] = TextPlan(text.recipe, text.pinned)
        if current:
            listing.recorded_formats.add(current.manifest.source_format)
            plan.has_new_schema = current.manifest.lab_schema != lab_schema
            has_moved = current.manifest.source != absolute(job.source.path)
            plan.needs_refresh = plan.has_new_schema or has_moved or plan.recipe.facts != current.manifest.recipe.facts
            plan.text_is_stale = _is_text_stale(plan, current.manifest)
            plan.needs_refresh |= plan.text_is_stale or _has_new_notes(plan, spec, current.manifest)
        is_plain = not (request.force or request.narrowed or plan.base.needs_healing or plan.needs_refresh)
        if current and is_plain and plan.base_recipe == recipe.hash and _is_up_to_date(current, listing):
            plan.carries_over = True
            settled.append(current.manifest)
        else:
            unsettled.append((plan, current, spec))
    if unsettled:
        _skip_unchanged_groups(listing, [own[:2] for own in unsettled], request)
    for plan, current, spec in unsettled:
        _compare(plan, current, listing, request)
        if plan.to_read:
            adopt(plan, current, listing.stamps, spec, job, run if request.force else None)
    format = listing.format if unsettled else settled[0].source_format
    begin = partial(Plan, run, attempt, job, request, listing.hash_as(format), format, datasets=datasets)
    begin = partial(begin, lab_schema=lab_schema, commit=listing.commit)
    if not unsettled:
        return begin(settled[0].alignment, episodes=[], stamps={}, warnings=settled[0].source_warnings)
    if job.checks.lab_schema:
        from latentmill.validation.lab_schema import load_schema  # imports pandera, which an idle run saves

        load_schema(job.checks.lab_schema, job.folder)  # so that a mistake in it shows before any encoding
    needed = [ref for name, ref in listing.episodes.items() if any(name in plan.to_read for plan in datasets.values())]
    file_order = {uri: index for index, uri in enumerate(dict.fromkeys(ref.files[0].uri for ref in needed))}
    needed.sort(key=lambda ref: (file_order[ref.files[0].uri], ref.at))
    stamps = {ref.id: listing.stamps[ref.id] for ref in needed}
    return begin(listing.alignment, episodes=needed, stamps=stamps, warnings=listing.warnings)


def _check_same_commit(spec: DatasetSpec, weights: Weights, current: Version) -> None:
    """A commit on the Hub never changes. If its hash has, one of the two downloads lacked a file."""
    manifest = current.manifest
    named = (weights.origin, spec.encoder, getattr(spec, "subfolder", None))
    is_same = named == (manifest.weights, manifest.recipe.encoder, manifest.subfolder)
    if is_same and weights.is_from_hub and weights.sha256 != manifest.recipe.weights:
        raise MachineError(
            f"The Hugging Face cache has other files of {weights.origin} than {current.uri} was encoded with. Complete "
            "it with `hf download`.",
            fixes=[Fix("If it is complete, and everything should be encoded again", "force", True)],
        )


def _is_text_stale(plan: DatasetPlan, manifest: Manifest) -> bool:
    planned, stored = ({name: own.recipe for name, own in texts.items()} for texts in (plan.texts, manifest.texts))
    return planned != stored or (bool(planned) and plan.base.needs_healing)


def _has_new_notes(plan: DatasetPlan, spec: DatasetSpec, manifest: Manifest) -> bool:
    """Whether a key differs that the manifest only records."""
    planned = {name: (own.spec.subfolder, own.spec.tokenizer) for name, own in plan.texts.items()}
    stored = {name: (own.subfolder, own.tokenizer) for name, own in manifest.texts.items()}
    return (spec.description, spec.license, planned) != (manifest.description, manifest.license, stored)


def _is_up_to_date(current: Version, listing: Listing) -> bool:
    """Another release tries the failed episodes again, since it may be able to read them."""
    manifest = current.manifest
    is_same = manifest.listing == listing.hash_as(manifest.source_format)
    return is_same and not (manifest.failures and current.stamp_table.failed_in_other_releases().any())


def _skip_unchanged_groups(
    listing: Listing, datasets: list[tuple[DatasetPlan, Version | None]], request: Request
) -> None:
    stamps = [
        current.stamp_table
        for plan, current in datasets
        if current and not (plan.base.needs_healing or _changed_settings(current.manifest, plan.recipe, listing))
    ]
    named = set(request.episodes or ())
    needs_every_group = request.limit_episodes or (request.force and not named)
    if len(stamps) == len(datasets) and not needs_every_group:
        listing.published, listing.wanted = stamps, named


def _compare(plan: DatasetPlan, current: Version | None, listing: Listing, request: Request) -> None:
    """Fill in the plan from how the source differs from the current version."""
    changes = _changed_settings(current.manifest, plan.recipe, listing) if current else []
    if changes and request.narrowed:
        raise JobError(
            f"{plan.uri} was published with other settings ({', '.join(changes)}), and a version cannot mix the two. "
            "Run on all episodes.",
            fixes=[Fix("To publish this trial under another name", "as_name")],
        )
    plan.carries_over = not changes
    known = current.stamp_table.outside(listing.skipped) if current else {}
    damaged = _damaged_episodes(current, plan.base) if current else set()

    def reason(episode: str) -> str | None:
        if (before := known.get(episode)) is None:
            return "new"
        if request.force or changes or episode in damaged:
            return "forced" if request.force else f"other {', '.join(changes)}" if changes else "damaged"
        if not before.is_current(listing.stamps[episode]):
            return "its files or the job's source keys changed"
        has_failed = before.status in (EpisodeStatus.FAILED, EpisodeStatus.PROVISIONAL)
        return "failed before" if has_failed and request.episodes is not None else None

    if not request.narrowed:
        _find_absent(plan, known, listing, damaged)
    else:  # it removes no published episode, but a repaired file is no longer listed under its own name
        failed = (own["episode"] for own in (current.manifest.failures if current else ()))
        plan.removed = [episode for episode in failed if episode in known and episode not in listing.episodes]
    ids = listing.narrowed(request, gone=plan.removed)
    reasons = {episode: why for episode in ids if (why := reason(episode))}
    if reasons or plan.removed or plan.has_new_schema:
        provisional = {episode for episode, stamp in known.items() if stamp.status is EpisodeStatus.PROVISIONAL}
        reasons |= {episode: "failed before" for episode in ids if episode in provisional}
    plan.deferred = {episode: "younger than `source.min_age`" for episode in reasons if episode in listing.too_young}
    plan.to_read = {episode: why for episode, why in reasons.items() if episode not in plan.deferred}
    if not request.narrowed:
        plan.complete_groups = {
            mark: own for mark, own in listing.groups.items() if plan.deferred.keys().isdisjoint(own)
        }
    plan.needs_refresh |= current is not None and current.manifest.source_warnings != listing.warnings


def _changed_settings(manifest: Manifest, recipe: Recipe, listing: Listing) -> list[str]:
    if recipe.hash != manifest.recipe.hash:
        return recipe.differences(manifest.recipe)
    changed = {
        "alignment": listing.alignment != manifest.alignment,
        "cameras or actions": selection_of(listing.spec) != manifest.selection,
    }
    return [name for name, is_changed in changed.items() if is_changed] + recipe.part_differences(manifest.recipe)


def _damaged_episodes(current: Version, entry: Entry) -> set[str]:
    if not entry.needs_healing:
        return set()
    is_sound = receipts.soundness_check(current.folder, entry)
    return {records[0].episode for records in current.each_episode() if not is_sound(records)}


def _find_absent(plan: DatasetPlan, known: dict[str, Stamp], listing: Listing, damaged: set[str]) -> None:
    for episode, stamp in known.items():
        # A file that is still being written is listed under its own name, in place of the episodes inside.
        if episode in listing.episodes or (plan.carries_over and episode.rpartition("/")[0] in listing.too_young):
            continue
        is_whole = episode not in damaged and stamp.status is EpisodeStatus.PUBLISHED
        is_kept = listing.spec.missing == "keep" and is_whole and listing.is_included(episode)
        (plan.expired if is_kept and plan.carries_over else plan.removed).append(episode)
        if is_kept and not plan.carries_over:
            plan.stranded.append(episode)
