"""Writing a version's files, and then the log entry that makes it exist."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from latentmill.core import RELEASE
from latentmill.core.text import count
from latentmill.core.uris import absolute
from latentmill.pipeline.planning.listing import selection_of
from latentmill.pipeline.planning.plan import DatasetPlan, Plan
from latentmill.pipeline.publishing.contents import Contents
from latentmill.pipeline.publishing.statistics import compute_statistics
from latentmill.store import log, receipts
from latentmill.store.folder import Folder, encode_record, unique_name
from latentmill.store.records import Manifest, Receipt
from latentmill.store.table import write_stamps, write_table
from latentmill.store.version import Version

_NOT_RECORDED = {"path", "format", "trust_pickle"}  # trust is for a job to give, and never for a dataset


@dataclass(frozen=True)
class Commit:
    plan: Plan
    name: str
    folder: Folder
    current: Version | None
    contents: Contents
    found: dict[str, Receipt]  # the receipts that the run made or could adopt
    listed: set[str]  # all receipts

    @property
    def dataset(self) -> DatasetPlan:
        return self.plan.datasets[self.name]

    def write(self, is_new: bool, is_complete: bool) -> Version:
        """A new version, or else only a new manifest of the current one, with fresh stamps and failures."""
        commit, job, base, contents = unique_name(), self.plan.job, self.dataset.base, self.contents
        values = dict(self.current.manifest) if self.current and not is_new else self._version(commit)
        values |= {
            "stamps": write_stamps(self.folder, contents.stamps),
            "failures": list(contents.failures.values()),
            "receipts": self._used_up(),
            "listing": self.plan.listing if is_complete else None,
            "source": absolute(job.source.path),
            "source_format": self.plan.format,
            "source_settings": job.source.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_RECORDED),
            "weights": self.dataset.weights,
            "subfolder": getattr(job.datasets[self.name], "subfolder", None),
            "job_folder": absolute(job.folder or "."),
        }
        manifest = Manifest(**values)
        file = self.folder.write(f"versions/{commit}.json", encode_record(manifest))
        totals = [count(manifest.episodes, "episode"), count(manifest.frames, "frame")]
        log.append(
            self.folder,
            base,
            kind="publish" if is_new else "refresh",
            commit=commit,
            note=", ".join([*totals, f"{len(manifest.failures):,} failed"]),
            current=manifest.version,
            versions=base.versions | {manifest.version: file.path},
            needs_healing=base.needs_healing and not receipts.soundness_check(self.folder, base)(contents.rows),
        )
        return Version(self.folder, manifest)

    def _version(self, commit: str) -> dict[str, Any]:
        rows, recipe = self.contents.rows, self.dataset.recipe
        precisions = {receipt.precision for receipt in self.found.values() if receipt.precision}
        if self.current and self.dataset.base_recipe == recipe.hash:
            precisions.update(self.current.manifest.precisions)
        return {
            "version": (self.dataset.base.current or 0) + 1,
            "commit": commit,
            "created": datetime.now(UTC),
            "release": RELEASE,
            "recipe": recipe,
            "alignment": self.plan.alignment,
            "selection": selection_of(self.plan.job.source),
            "fields": self.contents.fields,
            "episodes": len(rows),
            "frames": sum(row.length for row in rows),
            "statistics": compute_statistics(self.folder, rows, self.current),
            "precisions": sorted(precisions),
            "table": write_table(self.folder, rows, self.contents.fields),
        }

    def _used_up(self) -> list[str]:
        """The receipts with nothing left that a later run could adopt."""
        published = {rows[0].content for rows in self.contents.episodes.values()}
        used_up = set(self.current.manifest.receipts if self.current else ())
        for path, receipt in self.found.items():
            if all(outcome.rows[0].content in published for outcome in receipt.outcomes if outcome.rows):
                used_up.add(path)
        return sorted(used_up & self.listed)
