"""Writing a validated version's files, and then the log entry that makes it exist."""

from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from latentmill.core import RELEASE
from latentmill.core.batches import in_batches
from latentmill.core.messages import count
from latentmill.core.report import DatasetReport
from latentmill.core.uris import absolute
from latentmill.pipeline.planning.listing import recorded_settings, selection_of
from latentmill.pipeline.publishing.card import write_card
from latentmill.pipeline.publishing.column_statistics import column_statistics
from latentmill.pipeline.publishing.embeddings import with_places, write_texts
from latentmill.pipeline.publishing.latent_statistics import latent_statistics
from latentmill.pipeline.publishing.ledger import assign_lots
from latentmill.pipeline.publishing.validate import Change, Validated
from latentmill.store import receipts
from latentmill.store.folder import Folder, unique_name
from latentmill.store.queries import each_episode, is_among, present
from latentmill.store.records import Manifest, Outcome, Receipt
from latentmill.store.table import PYTHON_RECORDS, system_allocator, write_parquet, write_stamps
from latentmill.store.version import Version, commit_manifest
from latentmill.validation.warnings import warnings_of


@system_allocator()
def publish(validated: Validated) -> DatasetReport:
    """Raises LostRaceError if the log has moved since the plan was made."""
    if (change := validated.change) is None:
        return _with_card_restored(validated)
    dataset, commit = validated.plan.datasets[validated.name], unique_name()
    folder, base = Folder(dataset.uri), dataset.base
    is_refresh = validated.current is not None and not change.is_new_version
    if validated.current and is_refresh:
        values = dict(validated.current.manifest)
    else:
        values = _new_version(validated, change, folder, commit)
    manifest = Manifest(**values | _refreshed(validated, change, folder))
    manifest = manifest.model_copy(update=Manifest.text_keys(with_places(manifest.texts, dataset)))
    _save_dropped(validated, change, folder, commit)
    size = f"{count(manifest.episodes, 'episode')}, {count(manifest.frames, 'frame')}"
    commit_manifest(
        folder,
        base,
        manifest,
        commit,
        kind="refresh" if is_refresh else "publish",
        note=f"{size}, {len(manifest.failures):,} failed",
        features=sorted(manifest.features.union(base.features)),
        needs_healing=base.needs_healing and not receipts.soundness_check(folder, base)(change.contents.records()),
    )
    uri = Version(folder, manifest).uri
    warnings = [*validated.report.warnings, *warnings_of(change.spliced.table, manifest)]
    warnings += write_card(folder, validated.name, manifest)
    return replace(validated.report, uri=uri, version=manifest.version, published=not is_refresh, warnings=warnings)


def _with_card_restored(validated: Validated) -> DatasetReport:
    """A run may have died between its log entry and its card, which must not go on showing another licence."""
    current, report = validated.current, validated.report
    if not (current and (current.manifest.description or current.manifest.license)):
        return report
    return replace(report, warnings=[*report.warnings, *write_card(current.folder, validated.name, current.manifest)])


def _new_version(validated: Validated, change: Change, folder: Folder, commit: str) -> dict[str, Any]:
    """The keys of the manifest that only a new version changes."""
    plan, current, dataset = validated.plan, validated.current, validated.plan.datasets[validated.name]
    table, fields = change.spliced.table, change.contents.fields
    may_subtract = dataset.carries_over and not dataset.base.needs_healing  # nothing that leaves is known to be damaged
    latents = latent_statistics(folder, table, change.contents, current, may_subtract)
    columns = column_statistics(folder, change.spliced, fields, plan.alignment, current)
    precisions = {receipt.precision for receipt in change.gathered.findings.values() if receipt.precision}
    if current and dataset.base_recipe == dataset.recipe.hash:
        precisions.update(current.manifest.precisions)
    table, lots = assign_lots(folder, dataset.base, table, change.contents)
    return {
        "version": (dataset.base.current or 0) + 1,
        "commit": commit,
        "created": datetime.now(UTC),
        "release": RELEASE,
        "alignment": plan.alignment,
        "selection": selection_of(plan.job.source),
        "fields": fields,
        "episodes": len(table),
        "frames": pc.sum(table["length"]).as_py(),
        "statistics": latents | columns.statistics,
        "estimated_quantiles": columns.estimated,
        "summaries": columns.file,
        "lots": lots,
        "precisions": sorted(precisions),
        **Manifest.text_keys(write_texts(folder, dataset, change.embeddings)),
        "table": write_parquet(folder, "episodes", table),
    }


def _refreshed(validated: Validated, change: Change, folder: Folder) -> dict[str, Any]:
    """The keys that a later manifest of the same version may change too."""
    plan, job = validated.plan, validated.plan.job
    is_complete = not (plan.request.narrowed or validated.report.deferred)
    return {
        "recipe": change.recipe,
        "stamps": write_stamps(folder, change.stamps.table),
        "failures": change.contents.sorted_failures,
        "receipts": _used_up_receipts(validated, change),
        "listing": plan.listing if is_complete else None,
        "source": absolute(job.source.path),
        "source_format": plan.format,
        "source_settings": recorded_settings(job.source),
        "source_warnings": plan.warnings,
        "weights": plan.datasets[validated.name].weights,
        "subfolder": getattr(job.datasets[validated.name], "subfolder", None),
        "job_folder": absolute(job.folder or "."),
        "lab_schema": plan.lab_schema,
        "description": job.datasets[validated.name].description,
        "license": job.datasets[validated.name].license,
    }


def _save_dropped(validated: Validated, change: Change, folder: Folder, commit: str) -> None:
    """Write receipts for the episodes that leave. Until gc, a run that takes one back then finds its latents."""
    dataset, recipe = validated.plan.datasets[validated.name], change.recipe
    if dataset.base_recipe != recipe.hash or validated.plan.is_forced:
        return
    contents, left = change.contents, change.contents.left
    staying = present(change.spliced.table["content"], left["content"])
    lost = left["episode"].filter(~is_among(left["content"], staying))
    episodes = each_episode(contents.last_records(is_among(contents.last["episode"], lost)))
    for batch in in_batches(episodes, PYTHON_RECORDS):
        receipt = Receipt(
            run=commit,
            release=RELEASE,
            recipe=recipe.hash,
            outcomes=[Outcome(episode=records[0].episode, stamp=None, rows=records) for records in batch],
            files=recipe.files or {},
            extra_files={own.hash: own.recipe.files or {} for own in (recipe.extra or {}).values()},
        )
        receipts.write_without_files(folder, receipt, attempt=0)


def _used_up_receipts(validated: Validated, change: Change) -> list[str]:
    """The receipts that have nothing left for a later run to adopt. After `force`, no older latents may come back."""
    current, gathered, column = validated.current, change.gathered, change.spliced.table["content"]
    contents = pa.chunked_array([list(chain.from_iterable(gathered.contents.values()))], pa.string())
    unpublished = set(contents.filter(~is_among(contents, column.filter(is_among(column, contents)))).to_pylist())
    used_up = set(current.manifest.receipts if current else ())
    used_up.update(path for path, own in gathered.contents.items() if unpublished.isdisjoint(own))
    if validated.plan.is_forced:
        used_up |= gathered.listed - gathered.contents.keys()
    used_up -= set(map(receipts.receipt_of, change.contents.set_aside))
    return sorted(used_up & gathered.listed)
