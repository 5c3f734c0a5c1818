"""Changes between two versions that stop a publish, or that the run warns of. Each episode may be valid on its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pyarrow as pa

from latentmill.config.job import Checks, Job, allowance
from latentmill.core.errors import BlockedError
from latentmill.core.messages import count, some
from latentmill.core.report import DatasetReport, Fix, combined
from latentmill.core.uris import absolute
from latentmill.pipeline.planning.listing import recorded_settings
from latentmill.pipeline.planning.plan import DatasetPlan
from latentmill.pipeline.publishing.contents import Contents
from latentmill.store.queries import distinct_metadata, present
from latentmill.store.records import Manifest, Outcome
from latentmill.store.table import slices_of
from latentmill.store.version import Version
from latentmill.validation.frozen_frames import has_motion

_OTHER_NAME = Fix("To publish under another name", "as_name")
_ALLOW_FAILURES = Fix("To publish the others", "checks.max_failed", "100%")


@dataclass(frozen=True)
class NextVersion:
    """The version that a run would publish, beside the current one."""

    job: Job
    dataset: DatasetPlan
    current: Version | None
    old: Contents
    new: Contents
    table: pa.Table


@contextmanager
def all_at_once(
    candidate: NextVersion, outcomes: Sequence[Outcome], tried: int, forced: Mapping[str, str], report: DatasetReport
) -> Iterator[None]:
    """Run every guard, and then the caller's own checks. Raise one error for all that apply."""
    job, current, old, new, table = candidate.job, candidate.current, candidate.old, candidate.new, candidate.table
    found: list[BlockedError] = []

    def run(guard: Callable[[], Iterable[str] | None]) -> None:
        try:
            report.warnings += guard() or ()
        except BlockedError as error:
            found.append(error)

    run(lambda: check_where(table, outcomes))
    run(lambda: check_model_works(old, outcomes))
    run(lambda: check_failures(job.checks, old, new, tried, forced))
    run(lambda: check_removals(job.checks, candidate.dataset, old, new))
    if not new.size:
        if all(error.fixes for error in found):  # any other finding has said why it is empty
            found.append(_empty(report, with_cause=not found))
        raise _joined(found, job.checks, new)
    run(lambda: check_outputs_vary(current, new))
    if current:
        is_job_changed = recorded_settings(job.source) != current.manifest.source_settings
        run(lambda: _check_nothing_vanished(old, new, is_job_changed))
        run(lambda: check_source(job, current.manifest, old, new, table))
    try:
        yield
    except BlockedError as error:
        found.append(error)
    if found:
        raise _joined(found, job.checks, new) from found[-1].__cause__


def _joined(found: Sequence[BlockedError], checks: Checks, new: Contents) -> BlockedError:
    """It has fixes only if they get past every finding."""
    numbered = " ".join(f"({number}) {error.cause}" for number, error in enumerate(found, 1))
    cause = f"{len(found)} checks stopped it. {numbered}" if len(found) > 1 else found[0].cause
    fixes = [fix for error in found for fix in error.fixes] if all(error.fixes for error in found) else []
    # Under another name, every failure is new.
    if _OTHER_NAME in fixes and len(new.failures) > allowance(checks.max_failed, new.size + len(new.failures)):
        fixes.append(replace(_ALLOW_FAILURES, purpose=_OTHER_NAME.purpose))
    return BlockedError(cause, fixes=combined(fixes))


def _allow_removal(purpose: str) -> Fix:
    return Fix(purpose, "checks.max_removed", "100%")


def check_where(table: pa.Table, outcomes: Sequence[Outcome]) -> None:
    if not (missing := [set(outcome.missing_keys) for outcome in outcomes if outcome.left_out]):
        return
    unknown = set.intersection(*missing)
    for metadata in distinct_metadata(table):
        if not (unknown := unknown.difference(metadata)):
            break
    if unknown:
        raise BlockedError(
            f"`source.where` names `{min(unknown)}`, which no episode has in its metadata. Correct the key. "
            "A trial run without `where` shows the keys in `cache.episodes`."
        )
    if not len(table):
        raise BlockedError(f"`source.where` leaves out all {count(len(missing), 'episode')}. Check its values.")


def check_model_works(old: Contents, outcomes: Sequence[Outcome]) -> None:
    """However few the episodes, a model that failed on all of them is more likely at fault than they are."""
    fresh = [outcome for outcome in outcomes if outcome.model_failed and outcome.episode not in old.failures]
    if fresh and (failure := fresh[0].failure) and not any(outcome.encoded_frames for outcome in outcomes):
        raise BlockedError(
            f"the model failed on every episode that it was given ({len(fresh):,}). If they are at fault, list them "
            f"under `source.exclude`. Episode {failure['episode']}: {failure['reason'].rstrip('.')}."
        )


def check_failures(checks: Checks, old: Contents, new: Contents, tried: int, forced: Mapping[str, str]) -> None:
    """`forced` has the reasons of the episodes that failed and keep their published latents."""
    fresh = [(own["episode"], own["reason"]) for own in new.sorted_failures if own["episode"] not in old.failures]
    fresh += forced.items()
    if len(fresh) > (allowed := allowance(checks.max_failed, tried)):
        raise BlockedError(
            f"{len(fresh):,} of {count(tried, 'episode')} failed, and `checks.max_failed` allows {allowed:,}. Repair "
            f"or exclude them. The first is episode {fresh[0][0]}: {fresh[0][1].rstrip('.')}.",
            fixes=[_ALLOW_FAILURES],
        )


def check_removals(checks: Checks, dataset: DatasetPlan, old: Contents, new: Contents) -> None:
    arrived = {records[0].content for episode, records in new.episodes.items() if episode not in old.episodes}
    gone = (name for name in old.episodes if name not in new.stamps or name in new.failures)
    lost = [name for name in gone if old.episodes[name][0].content not in arrived]
    allowed = allowance(checks.max_removed, old.size)
    removal = f"of its {count(old.size, 'episode')} would be removed"
    if (kept := [name for name in dataset.stranded if name not in new.stamps]) and allowed < old.size:
        raise BlockedError(
            f"{len(kept):,} {removal} ({some(kept, 5)}): `missing: keep` has kept them, but their source is gone, so "
            "they cannot be encoded with the new settings.",
            fixes=[_OTHER_NAME, _allow_removal("To lose them")],
        )
    if len(lost) > allowed:
        failed = [f"Episode {name} now fails: {new.failures[name]['reason']}" for name in lost if name in new.failures]
        cause = failed[0].rstrip(".") if failed else "Check that the whole source is there"
        raise BlockedError(
            f"{len(lost):,} {removal} ({some(lost, 5)}), and `checks.max_removed` allows {allowed:,}. {cause}.",
            fixes=[_allow_removal("If the removal is meant")],
        )


def check_source(job: Job, last: Manifest, old: Contents, new: Contents, table: pa.Table) -> Iterator[str]:
    """Compare the source with that of the last version, and yield warnings."""
    if absolute(job.source.path) == last.source:
        return
    # At another path, the same data has the same content, and other data replaces episodes.
    contents = {name: records[0].content for name, records in old.episodes.items() if name in new.episodes}
    kept = present(table["content"], set(contents.values()))
    replaced = [name for name, content in contents.items() if content not in kept]
    change = (
        f"it was made from {last.source}, and the new source has other frames for {count(len(replaced), 'episode')}"
    )
    if len(replaced) > allowance(job.checks.max_removed, old.size):
        raise BlockedError(
            f"{change} of the same name ({some(replaced, 5)}).", fixes=[_OTHER_NAME, _allow_removal("To replace them")]
        )
    if replaced:
        yield f"Episodes were replaced: {change}: {some(replaced)}."


def _check_nothing_vanished(old: Contents, new: Contents, is_job_changed: bool) -> Iterator[str]:
    """Only the job may take actions or a camera out of a dataset. Any other column that vanishes is a warning."""
    before, after = ({name: own for name, own in each.fields.items() if not own.made_by} for each in (old, new))
    cameras = {field.camera for field in after.values()}
    gone = {name: field for name, field in before.items() if name not in after}
    essential = [f"`{name}`" for name, field in gone.items() if field.role == "actions"]
    for camera in dict.fromkeys(field.camera for field in gone.values() if field.camera not in cameras | {None}):
        # A camera that is still in the source, and that a corrected reader now names as unread, has not vanished.
        if not any(note.startswith(f"`{camera}`") for own in new.episodes.values() for note in own[0].unread):
            essential.append(f"the camera `{camera}`")
    if essential and not is_job_changed:
        raise BlockedError(
            f"the last version has {some(essential)}, and no episode would now. Restore the source's files, or if "
            "this is meant, say so with `source.actions` (which may be `none`) or `source.cameras`."
        )
    others = [f"`{name}`" for name, field in gone.items() if field.role in ("rewards", "column")]
    if essential or (others and not is_job_changed):
        yield f"The last version has {some(essential + others)}, and this one does not."


def check_outputs_vary(current: Version | None, new: Contents) -> None:
    # A record may lack latents, since the table's schema is checked later.
    files = [next((stored.file for _, stored in record.latents()), "") for record in new.records]
    latents = [name for name, field in current.manifest.fields.items() if field.role == "latent"] if current else []
    published = present(slices_of(current.table, latents[0])["file"], set(files)) if current else set()
    records = [record for record, file in zip(new.records, files, strict=True) if file not in published]
    outputs = {record.only_output for record in records}
    if len(outputs) == 1 and None not in outputs and any(map(has_motion, records)):
        frames = count(sum(record.length for record in records), "frame")
        raise BlockedError(
            f"the encoder gave one and the same output for all {frames} of this run, though they differ. "
            "Check its weights, and that it expects pixels in the range that it gets."
        )


def _empty(report: DatasetReport, with_cause: bool) -> BlockedError:
    causes = [(failure["episode"], failure["reason"]) for failure in report.failed] + list(report.deferred.items())
    first = f". Episode {causes[0][0]}: {causes[0][1].rstrip('.')}" if causes and with_cause else ""
    return BlockedError(f"it would have no episodes{first}.")
