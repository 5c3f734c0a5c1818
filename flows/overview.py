"""A dataset's overview in Prefect's UI: its version, its counts, and the episodes that are failing."""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

from prefect import runtime
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.objects import Artifact
from prefect.client.schemas.sorting import ArtifactSort

from latentmill.core.hashing import hash_json
from latentmill.core.report import DatasetReport, Failure
from latentmill.core.text import count
from latentmill.core.uris import absolute
from latentmill.flows import markdown
from latentmill.flows.failures import read_since, show_table
from latentmill.store import log
from latentmill.store.folder import Folder
from latentmill.store.records import Manifest
from latentmill.store.version import Version
from latentmill.tasks.advice import for_flow

MOST_FAILURES = 50
_TIME = "%Y-%m-%d %H:%M UTC"


def overview_link(name: str, uri: str) -> str:
    return markdown.page_link(f"Overview of {name}", f"artifacts/key/{_key(uri)}")


def _key(uri: str) -> str:
    """A key takes only lowercase letters, digits and dashes. The hash keeps apart datasets that then look alike."""
    words = re.findall("[a-z0-9]+", uri.rpartition("/")[2].lower())
    return "-".join(["dataset", *words, hash_json(absolute(uri))[:4]])


def update_overview(
    client: SyncPrefectClient, name: str, uri: str, report: DatasetReport, commands: Mapping[str, str]
) -> list[Failure]:
    """Return the failures that the last overview did not have.

    A version does not record when an episode first failed, so each overview's table hands those times on to the next.
    """
    key, now = _key(uri), f"{datetime.now(UTC):{_TIME}}"
    last_table = _last_table(client, key)
    earlier = read_since(last_table or "[]", report.failed)
    since = {failure["episode"]: earlier.get(failure["episode"], now) for failure in report.failed}
    # An empty table takes the place of one whose failures are all mended.
    table = show_table(name, report.failed, since) if report.failed or last_table else None

    version = Version.current(folder := Folder(uri), log.head(folder))
    counts = _counts(version.manifest if version else None, report)
    parts = [f"## {markdown.text(name)}", markdown.text(uri), markdown.table(list(counts), [list(counts.values())])]
    if report.blocked:
        parts.append(f"**The last run was blocked.** {markdown.message(for_flow(report.blocked))}")
    if report.failed:
        parts += _failing(report.failed, since, markdown.page_link("failed-episodes", f"artifacts/artifact/{table}"))
    parts += markdown.commands(commands)
    parts.append(f"Updated {now} by {markdown.run_link(str(runtime.flow_run.name), runtime.flow_run.id)}.")
    headline = f"{counts['Version']}, {count(version.manifest.episodes if version else 0, 'episode')}"
    overview = ArtifactCreate(
        key=key,
        type="markdown",
        description=f"{markdown.text(name)}: {headline}, {counts['Failing']} failing",
        data="\n\n".join(parts),
        metadata_={"table": str(table)} if report.failed else None,
        flow_run_id=runtime.flow_run.id,
    )
    client.create_artifact(overview)
    return [failure for failure in report.failed if failure["episode"] not in earlier]


def _last_table(client: SyncPrefectClient, key: str) -> str | None:
    def newest(**rule: list[str]) -> Iterator[Artifact]:
        wanted = ArtifactFilter.model_validate({field: {"any_": values} for field, values in rule.items()})
        return iter(client.read_artifacts(artifact_filter=wanted, sort=ArtifactSort.CREATED_DESC, limit=1))

    ids = [last.metadata_["table"] for last in newest(key=[key]) if last.metadata_]
    return next((str(table.data) for table in newest(id=ids)), None) if ids else None


def _counts(manifest: Manifest | None, report: DatasetReport) -> dict[str, str]:
    failing = {"Failing": f"{len(report.failed):,}"}
    if manifest is None:
        return {"Version": "not published", **failing}
    totals = {"Episodes": f"{manifest.episodes:,}", "Frames": f"{manifest.frames:,}"}
    return {"Version": f"v{manifest.version}", "Published": f"{manifest.created:{_TIME}}", **totals, **failing}


def _failing(failures: list[Failure], since: Mapping[str, str], table_link: str) -> Iterator[str]:
    newest = sorted(failures, key=lambda failure: since[failure["episode"]], reverse=True)[:MOST_FAILURES]
    rows = (
        [markdown.text(own["episode"]), since[own["episode"]], markdown.message(own["reason"], [own["episode"]])]
        for own in newest
    )
    yield "### Failing now"
    yield markdown.table(["Episode", "Since", "Reason"], rows)
    if len(failures) > MOST_FAILURES:
        yield f"These are the newest {MOST_FAILURES}. The others are in {table_link}."
