"""Writing a validated version's files, and then the log entry that makes it exist."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import pyarrow.compute as pc

from latentmill.core import RELEASE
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
from latentmill.store.queries import present
from latentmill.store.records import Manifest, Outcome, Receipt
from latentmill.store.table import system_allocator, write_parquet, write_stamps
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
        needs_healing=base.needs_healing and not receipts.soundness_check(folder, base)(change.new.records),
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
    table, fields, known = change.spliced.table, change.new.fields, change.gathered.receipts
    latents = latent_statistics(folder, table, change.old, change.new, current, known)
    columns = column_statistics(folder, change.spliced, fields, plan.alignment, current, known)
    precisions = {receipt.precision for receipt in change.gathered.receipts.values() if receipt.precision}
    if current and dataset.base_recipe == dataset.recipe.hash:
        precisions.update(current.manifest.precisions)
    table, lots = assign_lots(folder, dataset.base, table, change.old, change.new)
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
        "stamps": write_stamps(folder, change.stamps),
        "failures": change.new.sorted_failures,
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
    """Write a receipt for the episodes that leave. Until gc, a run that takes one back then finds its latents."""
    dataset, recipe = validated.plan.datasets[validated.name], change.recipe
    if dataset.base_recipe != recipe.hash or validated.plan.is_forced:
        return
    left = {name: records for name, records in change.old.episodes.items() if name not in change.new.episodes}
    staying = present(change.spliced.table["content"], {records[0].content for records in left.values()})
    outcomes = [
        Outcome(episode=name, stamp=None, rows=own) for name, own in left.items() if own[0].content not in staying
    ]
    if outcomes:
        receipt = Receipt(
            run=commit,
            release=RELEASE,
            recipe=recipe.hash,
            outcomes=outcomes,
            files=recipe.files or {},
            extra_files={own.hash: own.recipe.files or {} for own in (recipe.extra or {}).values()},
        )
        receipts.write_without_files(folder, receipt, attempt=0)


def _used_up_receipts(validated: Validated, change: Change) -> list[str]:
    """The receipts that have nothing left for a later run to adopt. After `force`, no older latents may come back."""
    current, plan = validated.current, validated.plan
    outcomes = (outcome for receipt in change.gathered.receipts.values() for outcome in receipt.outcomes)
    published = present(change.spliced.table["content"], {own.rows[0].content for own in outcomes if own.rows})
    used_up = set(current.manifest.receipts if current else ())
    for path, receipt in change.gathered.receipts.items():
        if all(outcome.rows[0].content in published for outcome in receipt.outcomes if outcome.rows):
            used_up.add(path)
    if plan.is_forced:
        used_up |= change.gathered.listed - change.gathered.receipts.keys()
    used_up -= {receipts.receipt_of(stored.file) for record in change.new.set_aside for _, stored in record.latents()}
    return sorted(used_up & change.gathered.listed)
