"""Deciding what a run has to read, from listings and stamps alone. Writes nothing and loads no model."""

from dataclasses import dataclass, field
from functools import partial

from latentmill.config.job import Job, Request
from latentmill.core import RELEASE
from latentmill.core.alignment import Alignment
from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import DamageError, JobError
from latentmill.core.recipe import Recipe
from latentmill.pipeline.planning.jobs import dataset_uri, find_weights, recipe_of
from latentmill.pipeline.planning.listing import Choice, Listing, selection_of
from latentmill.store import log, receipts
from latentmill.store.folder import Folder
from latentmill.store.records import Entry, Manifest
from latentmill.store.version import Version, by_episode

MISFIT = "misfit"  # the stamp of an episode that failed only by differing from the others
_FAILED = " failed in "


@dataclass
class DatasetPlan:
    uri: str
    recipe: Recipe
    weights: str | None  # pinned, so that every worker finds the same
    base: Entry  # the log's head when the source was listed
    base_recipe: str | None = None
    carries_over: bool = False  # whether the current version's episodes can stand beside new ones, unread
    to_read: dict[str, str] = field(default_factory=dict)  # episodes to read, and why
    adopted: dict[str, str] = field(default_factory=dict)  # episodes that an unpublished receipt has, and which
    receipts: list[str] = field(default_factory=list)  # the unpublished receipts that workers may build on
    deferred: dict[str, str] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    expired: list[str] = field(default_factory=list)  # gone from the source, and kept by `missing: keep`


@dataclass
class Plan:
    run: str
    attempt: int  # counts the races that the run has lost
    job: Job
    request: Request
    listing: str  # its hash
    format: str
    alignment: Alignment
    datasets: dict[str, DatasetPlan]
    episodes: list[EpisodeRef]  # all that some dataset has to read, in the order in which they are stored
    stamps: dict[str, str]  # of those episodes
    warnings: list[str] = field(default_factory=list)  # about the source

    def costs(self) -> dict[str, int]:
        """Each episode's share of the work: frames where the listing knows them all, or else bytes of its files."""
        if all(ref.frames is not None or ref.problem for ref in self.episodes):
            return {ref.id: ref.frames or 1 for ref in self.episodes}
        return {ref.id: sum(file.size for file in ref.files) or 1 for ref in self.episodes}


def make_plan(job: Job, request: Request, run: str, attempt: int = 0) -> Plan:
    while True:
        # The logs come first. Whoever writes the next entry has then listed the source later than the last writer.
        heads = {name: log.head(Folder(dataset_uri(job, name))) for name in job.datasets}
        try:
            return _plan_from(heads, job, request, run, attempt)
        except DamageError:
            if not any(log.has_moved(Folder(dataset_uri(job, name)), head) for name, head in heads.items()):
                raise


def _plan_from(heads: dict[str, Entry], job: Job, request: Request, run: str, attempt: int) -> Plan:
    listing = Listing(job.source)
    datasets, settled = {}, []
    for name, spec in job.datasets.items():
        weights = find_weights(spec)
        recipe = recipe_of(spec, job, weights)
        plan = datasets[name] = DatasetPlan(
            dataset_uri(job, name), recipe, weights.origin if weights else None, heads[name]
        )
        current = Version.current(Folder(plan.uri), plan.base)
        plan.base_recipe = current.manifest.recipe.hash if current else None
        is_plain = not (request.force or request.narrowed or plan.base.needs_healing)
        if current and is_plain and (plan.base_recipe, current.manifest.listing) == (recipe.hash, listing.hash):
            plan.carries_over = True
            settled.append(current.manifest)
        else:
            _compare(plan, current, listing, request, run)
    begin = partial(Plan, run, attempt, job, request, listing.hash, datasets=datasets)
    if len(settled) == len(datasets):
        return begin(settled[0].source_format, settled[0].alignment, episodes=[], stamps={})
    needed = [ref for name, ref in listing.episodes.items() if any(name in plan.to_read for plan in datasets.values())]
    file_order = {uri: index for index, uri in enumerate(dict.fromkeys(ref.files[0].uri for ref in needed))}
    needed.sort(key=lambda ref: (file_order[ref.files[0].uri], ref.at))
    stamps = {ref.id: listing.stamps[ref.id] for ref in needed}
    return begin(listing.format, listing.alignment, episodes=needed, stamps=stamps, warnings=listing.warnings)


def failure_stamp(stamp: str) -> str:
    """A newer release may be able to read what this one could not."""
    return stamp + _FAILED + RELEASE


def _compare(plan: DatasetPlan, current: Version | None, listing: Listing, request: Request, run: str) -> None:
    """Fill in the plan from how the source differs from the current version."""
    changes = _changed_settings(current.manifest, plan.recipe, listing) if current else []
    if changes and request.narrowed:
        raise JobError(
            f"{plan.uri} was published with other settings ({', '.join(changes)}), and a version cannot mix the two. "
            "Publish this trial under another name with --as NAME, or run on all episodes."
        )
    plan.carries_over = not changes
    known = current.stamps if current else {}
    damaged = _damaged_episodes(current, plan.base) if current else set()

    def reason(episode: str) -> str | None:
        before, now = known.get(episode), listing.stamps[episode]
        if before is None:
            return "new"
        if request.force or changes or episode in damaged:
            return "forced" if request.force else f"other {', '.join(changes)}" if changes else "damaged"
        if before in (failure_stamp(now), MISFIT):
            return "failed before" if request.episodes is not None else None
        return None if before == now else "its files or the job's source keys changed"

    ids = listing.narrowed(request)
    reasons = {episode: why for episode in ids if (why := reason(episode))}
    if not request.narrowed:
        _find_absent(plan, known, listing, damaged)
    if reasons or plan.removed:
        reasons |= {episode: "failed before" for episode in ids if known.get(episode) == MISFIT}
    plan.deferred = {episode: "younger than `source.min_age`" for episode in reasons if episode in listing.too_young}
    plan.to_read = {episode: why for episode, why in reasons.items() if episode not in plan.deferred}
    if plan.to_read:
        _adopt(plan, current, listing, request.force, run)


def _changed_settings(manifest: Manifest, recipe: Recipe, listing: Listing) -> list[str]:
    if recipe.hash != manifest.recipe.hash:
        return recipe.differences(manifest.recipe)
    changed = {
        "alignment": listing.alignment != manifest.alignment,
        "cameras or actions": selection_of(listing.spec) != manifest.selection,
    }
    return [name for name, is_changed in changed.items() if is_changed]


def _damaged_episodes(current: Version, entry: Entry) -> set[str]:
    if not entry.needs_healing:
        return set()
    is_sound = receipts.soundness_check(current.folder, entry)
    return {episode for episode, rows in by_episode(current.rows).items() if not is_sound(rows)}


def _find_absent(plan: DatasetPlan, known: dict[str, str], listing: Listing, damaged: set[str]) -> None:
    is_included = Choice(listing.spec)
    may_keep = listing.spec.missing == "keep" and plan.carries_over
    for episode, stamp in known.items():
        # A file that is still being written is listed under its own name, in place of the episodes inside.
        if episode in listing.episodes or (plan.carries_over and episode.rpartition("/")[0] in listing.too_young):
            continue
        is_whole = episode not in damaged and stamp != MISFIT and _FAILED not in stamp
        (plan.expired if may_keep and is_whole and is_included(episode) else plan.removed).append(episode)


def _adopt(plan: DatasetPlan, current: Version | None, listing: Listing, force: bool, run: str) -> None:
    """Take over what crashed, blocked or outraced runs finished. An unmoved stamp spares even the reading."""
    folder = Folder(plan.uri)
    used_up = set(current.manifest.receipts if current else ())
    paths = (path for path in folder.list("receipts") if receipts.may_have_recipe(path, plan.recipe.hash))
    paths = (path for path in paths if path not in used_up and (not force or receipts.is_from(path, run)))
    is_sound = receipts.soundness_check(folder, plan.base)
    for path, receipt in receipts.read_all(folder, paths).items():
        if receipt.recipe != plan.recipe.hash:
            continue
        plan.receipts.append(path)
        for outcome in receipt.outcomes:
            is_current = outcome.episode in plan.to_read and outcome.stamp == listing.stamps[outcome.episode]
            if is_current and outcome.rows and is_sound(outcome.rows):
                plan.adopted[outcome.episode] = path
                del plan.to_read[outcome.episode]
