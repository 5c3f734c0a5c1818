"""A dataset's overview in Prefect's UI: its version, its counts, and the episodes that are failing.

It is one artifact, which every run updates, so that a bookmark of it stays current.
"""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import NamedTuple
from uuid import UUID

from prefect import runtime
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.objects import Artifact
from prefect.client.schemas.sorting import ArtifactSort

from latentmill.core.hashing import hash_json
from latentmill.core.messages import count
from latentmill.core.report import DatasetReport, Failure
from latentmill.core.uris import absolute
from latentmill.flows import markdown
from latentmill.flows.failures import read_since, show_table
from latentmill.store.folder import Folder
from latentmill.store.records import Manifest
from latentmill.store.version import Version
from latentmill.tasks import as_parameter

MOST_FAILURES = 50
_TIME = "%Y-%m-%d %H:%M UTC"


class Overview(NamedTuple):
    link: str
    new_failures: list[Failure]  # those that it did not list before


def overview_key(uri: str) -> str:
    """A key takes only lowercase letters, digits and dashes. The hash keeps apart datasets that then look alike."""
    words = re.findall("[a-z0-9]+", uri.rpartition("/")[2].lower())
    return "-".join(["dataset", *words, hash_json(absolute(uri))[:6]])


def update_overview(
    client: SyncPrefectClient, name: str, uri: str, report: DatasetReport, commands: Mapping[str, str]
) -> Overview:
    """A version does not record when an episode first failed, so each run's table hands those times on to the next."""
    key, now = overview_key(uri), f"{datetime.now(UTC):{_TIME}}"
    last = _find(client, "key", key)
    last_table = _find(client, "id", last.metadata_["table"]) if last and last.metadata_ else None
    earlier = read_since(str(last_table.data), report.failed) if last_table else {}
    since = {failure["episode"]: earlier.get(failure["episode"], now) for failure in report.failed}
    # An empty table takes the place of one whose failures are all mended.
    table = show_table(name, report.failed, since) if report.failed or last_table else None

    version = Version.newest(Folder(uri))
    headline, counts = _counts(version.manifest if version else None, len(report.failed))
    parts = [f"## {markdown.text(name)}", markdown.text(uri), markdown.table(list(counts), [list(counts.values())])]
    if report.blocked:
        parts.append(f"**The last run was blocked.** {_blocked(report)}")
    if report.failed:
        parts += _failing(report.failed, since, table)
    parts += markdown.commands(commands)
    parts.append(f"Updated {now} by {markdown.run_link(str(runtime.flow_run.name), runtime.flow_run.id)}.")
    metadata = {"table": str(table)} if report.failed else {}
    update = ArtifactUpdate(data="\n\n".join(parts), description=headline, metadata_=metadata)
    if last:
        client.update_artifact(last.id, update)
    else:
        last = client.create_artifact(ArtifactCreate(key=key, type="markdown", **dict(update)))
    link = markdown.page_link(f"Overview of {name}", f"artifacts/artifact/{last.id}")
    return Overview(link, [failure for failure in report.failed if failure["episode"] not in earlier])


def _find(client: SyncPrefectClient, field: str, value: str) -> Artifact | None:
    wanted = ArtifactFilter.model_validate({field: {"any_": [value]}})
    return next(iter(client.read_artifacts(artifact_filter=wanted, sort=ArtifactSort.CREATED_DESC, limit=1)), None)


def _counts(manifest: Manifest | None, failing: int) -> tuple[str, dict[str, str]]:
    """The dataset's counts as a headline, and as the cells of a table."""
    if manifest is None:
        return f"Not published, {failing:,} failing", {"Version": "none", "Failing": f"{failing:,}"}
    return f"v{manifest.version}, {count(manifest.episodes, 'episode')}, {failing:,} failing", {
        "Version": f"v{manifest.version}",
        "Published": f"{manifest.created:{_TIME}}",
        "Episodes": f"{manifest.episodes:,}",
        "Frames": f"{manifest.frames:,}",
        "Failing": f"{failing:,}",
    }


def _blocked(report: DatasetReport) -> str:
    words = " ".join([report.blocked or "", *map(as_parameter, report.fixes)])
    return markdown.message(words, (failure["episode"] for failure in report.failed))


def _failing(failures: list[Failure], since: Mapping[str, str], table: UUID | None) -> Iterator[str]:
    newest = sorted(failures, key=lambda failure: since[failure["episode"]], reverse=True)[:MOST_FAILURES]
    rows = (
        [markdown.text(own["episode"]), since[own["episode"]], markdown.message(own["reason"], [own["episode"]])]
        for own in newest
    )
    yield "### Failing now"
    yield markdown.table(["Episode", "Failing\N{NO-BREAK SPACE}since", "Reason"], rows)  # wide enough for a date
    if len(failures) > MOST_FAILURES:
        yield f"These are the newest. {markdown.page_link('See the others', f'artifacts/artifact/{table}')}."
