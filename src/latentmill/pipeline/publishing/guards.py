"""Changes between two versions that stop a publish, or that the run warns of. Each episode may be valid on its own."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latentmill.config.job import Checks, Job, allowance
from latentmill.core.errors import BlockedError
from latentmill.core.messages import count, some
from latentmill.core.report import DatasetReport, Fix, combined
from latentmill.core.uris import absolute
from latentmill.pipeline.planning.listing import recorded_settings
from latentmill.pipeline.planning.plan import DatasetPlan
from latentmill.pipeline.publishing.contents import Contents
from latentmill.pipeline.publishing.gathering import Gathered
from latentmill.store.queries import distinct_metadata, is_among, present
from latentmill.store.records import Manifest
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
    new: Contents
    table: pa.Table


@contextmanager
def all_at_once(
    candidate: NextVersion, gathered: Gathered, tried: int, forced: Mapping[str, str], report: DatasetReport
) -> Iterator[None]:
    """Run every guard, and then the caller's own checks. Raise one error for all that apply."""
    job, current, new, table = candidate.job, candidate.current, candidate.new, candidate.table
    found: list[BlockedError] = []

    def run(guard: Callable[[], Iterable[str] | None]) -> None:
        try:
            report.warnings += guard() or ()
        except BlockedError as error:
            found.append(error)

    run(lambda: check_where(table, gathered.left_out))
    run(lambda: check_model_works(new, gathered))
    run(lambda: check_failures(job.checks, new, tried, forced))
    run(lambda: check_removals(job.checks, candidate.dataset, new))
    if not new.size:
        if all(error.fixes for error in found):  # any other finding has said why it is empty
            found.append(_empty(report, with_cause=not found))
        raise _joined(found, job.checks, new)
    run(lambda: check_outputs_vary(new))
    if current:
        is_job_changed = recorded_settings(job.source) != current.manifest.source_settings
        run(lambda: _check_nothing_vanished(new, is_job_changed))
        run(lambda: check_source(job, current.manifest, new, table))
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


def check_where(table: pa.Table, left_out: Counter[frozenset[str]]) -> None:
    """`left_out` counts the episodes by the keys that their metadata lacks."""
    if not left_out:
        return
    unknown = frozenset.intersection(*left_out)
    for metadata in distinct_metadata(table):
        if not (unknown := unknown.difference(metadata)):
            break
    if unknown:
        raise BlockedError(
            f"`source.where` names `{min(unknown)}`, which no episode has in its metadata. Correct the key. "
            "A trial run without `where` shows the keys in `cache.episodes`."
        )
    if not len(table):
        raise BlockedError(f"`source.where` leaves out all {count(left_out.total(), 'episode')}. Check its values.")


def check_model_works(new: Contents, gathered: Gathered) -> None:
    """However few the episodes, a model that failed on all of them is more likely at fault than they are."""
    fresh = [own for own in gathered.failed if own.model_failed and own.episode not in new.last_failures]
    if fresh and (failure := fresh[0].failure) and not gathered.has_any_encoded:
        raise BlockedError(
            f"the model failed on every episode that it was given ({len(fresh):,}). If they are at fault, list them "
            f"under `source.exclude`. Episode {failure['episode']}: {failure['reason'].rstrip('.')}."
        )


def check_failures(checks: Checks, new: Contents, tried: int, forced: Mapping[str, str]) -> None:
    """`forced` has the reasons of the episodes that failed and keep their published latents."""
    fresh = [(own["episode"], own["reason"]) for own in new.sorted_failures if own["episode"] not in new.last_failures]
    fresh += forced.items()
    if len(fresh) > (allowed := allowance(checks.max_failed, tried)):
        raise BlockedError(
            f"{len(fresh):,} of {count(tried, 'episode')} failed, and `checks.max_failed` allows {allowed:,}. Repair "
            f"or exclude them. The first is episode {fresh[0][0]}: {fresh[0][1].rstrip('.')}.",
            fixes=[_ALLOW_FAILURES],
        )


def check_removals(checks: Checks, dataset: DatasetPlan, new: Contents) -> None:
    left = new.left
    gone = left["episode"].filter(~is_among(left["content"], new.arrived)).to_pylist() if len(left) else []
    stamps = new.stamps.of(gone)  # one that `source.where` leaves out has a stamp and no failure
    lost = [name for name in gone if name not in stamps or name in new.failures]
    allowed = allowance(checks.max_removed, new.last_size)
    removal = f"of its {count(new.last_size, 'episode')} would be removed"
    if (kept := dataset.stranded) and allowed < new.last_size:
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


def check_source(job: Job, last: Manifest, new: Contents, table: pa.Table) -> Iterator[str]:
    """Compare the source with that of the last version, and yield warnings."""
    if absolute(job.source.path) == last.source:
        return
    # At another path, the same data has the same content, and other data replaces episodes.
    dropped = new.dropped
    is_replaced = is_among(dropped["episode"], new.added.table["episode"])
    replaced = dropped["episode"].filter(is_replaced & ~is_among(dropped["content"], table["content"])).to_pylist()
    change = (
        f"it was made from {last.source}, and the new source has other frames for {count(len(replaced), 'episode')}"
    )
    if len(replaced) > allowance(job.checks.max_removed, new.last_size):
        raise BlockedError(
            f"{change} of the same name ({some(replaced, 5)}).", fixes=[_OTHER_NAME, _allow_removal("To replace them")]
        )
    if replaced:
        yield f"Episodes were replaced: {change}: {some(replaced)}."


def _check_nothing_vanished(new: Contents, is_job_changed: bool) -> Iterator[str]:
    """Only the job may take actions or a camera out of a dataset. Any other column that vanishes is a warning."""
    before, after = (
        {name: own for name, own in each.items() if not own.made_by} for each in (new.last_fields, new.fields)
    )
    cameras = {field.camera for field in after.values()}
    gone = {name: field for name, field in before.items() if name not in after}
    essential = [f"`{name}`" for name, field in gone.items() if field.role == "actions"]
    for camera in dict.fromkeys(field.camera for field in gone.values() if field.camera not in cameras | {None}):
        # A camera that is still in the source, and that a corrected reader now names as unread, has not vanished.
        if not pc.any(pc.starts_with(pc.list_flatten(new.added.table["unread"]), f"`{camera}`")).as_py():
            essential.append(f"the camera `{camera}`")
    if essential and not is_job_changed:
        raise BlockedError(
            f"the last version has {some(essential)}, and no episode would now. Restore the source's files, or if "
            "this is meant, say so with `source.actions` (which may be `none`) or `source.cameras`."
        )
    others = [f"`{name}`" for name, field in gone.items() if field.role in ("rewards", "column")]
    if essential or (others and not is_job_changed):
        yield f"The last version has {some(essential + others)}, and this one does not."


def check_outputs_vary(new: Contents) -> None:
    added = new.added.table
    is_encoded = np.ones(len(added), bool)
    for name in [name for name, field in new.fields.items() if field.role == "latent" and len(added)][:1]:
        files = slices_of(added, name)["file"]
        if name in new.last_fields:
            is_encoded = ~is_among(files, present(slices_of(new.last, name)["file"], files.unique().drop_null()))
    outputs = added["only_output"].filter(is_encoded).unique()
    if len(outputs) == 1 and not outputs.null_count and any(map(has_motion, new.added.records(is_encoded))):
        frames = count(pc.sum(added["length"].filter(is_encoded)).as_py(), "frame")
        raise BlockedError(
            f"the encoder gave one and the same output for all {frames} of this run, though they differ. "
            "Check its weights, and that it expects pixels in the range that it gets."
        )


def _empty(report: DatasetReport, with_cause: bool) -> BlockedError:
    causes = [(failure["episode"], failure["reason"]) for failure in report.failed] + list(report.deferred.items())
    first = f". Episode {causes[0][0]}: {causes[0][1].rstrip('.')}" if causes and with_cause else ""
    return BlockedError(f"it would have no episodes{first}.")
