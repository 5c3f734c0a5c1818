"""A dataset's overview in Prefect's UI: its last run, its version and that version's age, and what is failing.

It is one artifact, which every run updates at its start and its end, so that a bookmark of it stays current.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from prefect import runtime
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.objects import Artifact
from prefect.client.schemas.sorting import ArtifactSort

from latentmill.core.errors import Error
from latentmill.core.hashing import hash_json
from latentmill.core.messages import count
from latentmill.core.report import Failure
from latentmill.core.uris import absolute
from latentmill.flows import markdown
from latentmill.flows.commands import Command
from latentmill.flows.failures import failure_table, read_since, show_table
from latentmill.store.folder import Folder
from latentmill.store.records import Manifest
from latentmill.store.version import Version

MOST_FAILURES = 50
_TIME = "%Y-%m-%d %H:%M UTC"


@dataclass(frozen=True)
class LastRun:
    outcome: str  # completes "The last run", as in "was blocked"
    cause: str = ""  # in Markdown
    commands: Sequence[Command] = ()
    failed: list[Failure] | None = None  # None if the run has no report. Those of the version are then shown


class Overview(NamedTuple):
    link: str
    new_failures: list[Failure]  # those that it did not list before


def overview_key(uri: str) -> str:
    """A key takes only lowercase letters, digits and dashes. The hash keeps apart datasets that then look alike."""
    words = re.findall("[a-z0-9]+", uri.rpartition("/")[2].lower())
    return "-".join(["dataset", *words, hash_json(absolute(uri))[:6]])


def update_overview(client: SyncPrefectClient, name: str, uri: str, run: LastRun) -> Overview:
    """A version does not record when an episode first failed, so each run's table hands those times on to the next."""
    key, now = overview_key(uri), datetime.now(UTC)
    manifest, lack = _newest(uri)
    failed = run.failed if run.failed is not None else manifest.failures if manifest else []
    last = _find(client, "key", key)
    table = last.metadata_.get("table") if last and last.metadata_ else None
    last_table = _find(client, "id", table) if table else None
    earlier = read_since(str(last_table.data), failed) if last_table else {}
    since = {failure["episode"]: earlier.get(failure["episode"], f"{now:{_TIME}}") for failure in failed}
    if run.failed is not None and (failed or last_table):  # an empty table replaces one whose failures are all mended
        shown = show_table(name, failed, since)
        table = str(shown) if failed else None

    headline, counts = _counts(manifest, len(failed), now) if manifest else ([lack], {"Version": lack})
    link = markdown.run_link(str(runtime.flow_run.name), str(runtime.flow_run.id))
    parts = [f"## {markdown.text(name)}", markdown.text(uri), markdown.table(list(counts), [list(counts.values())])]
    parts.append(f"**The last run {run.outcome}.** {run.cause}")
    parts += markdown.commands(run.commands)
    if failed:
        parts += _failing(failed, since, table)
    parts.append(f"Written {now:{_TIME}} by {link}. The age is as of then.")
    # The description is all that the page of artifacts shows, and it cuts off a long line.
    description = "\n\n".join([f"**Last run {run.outcome}**", f"{now:{_TIME}}", *headline])
    update = ArtifactUpdate(
        data="\n\n".join(parts), description=description, metadata_={"table": table} if table else {}
    )
    if last:
        client.update_artifact(last.id, update)
    else:
        last = client.create_artifact(ArtifactCreate(key=key, type="markdown", **dict(update)))
    page = markdown.page_link(f"Overview of {name}", f"artifacts/artifact/{last.id}")
    return Overview(page, [failure for failure in failed if failure["episode"] not in earlier])


def _find(client: SyncPrefectClient, field: str, value: str) -> Artifact | None:
    wanted = ArtifactFilter.model_validate({field: {"any_": [value]}})
    return next(iter(client.read_artifacts(artifact_filter=wanted, sort=ArtifactSort.CREATED_DESC, limit=1)), None)


def _newest(uri: str) -> tuple[Manifest | None, str]:
    """The newest manifest, and what to say if there is none. The store may be what the run failed on."""
    try:
        version = Version.newest(Folder(uri))
    except Error:
        return None, "The store cannot be read"
    return version.manifest if version else None, "Not published"


def _counts(manifest: Manifest, failing: int, now: datetime) -> tuple[list[str], dict[str, str]]:
    """The version as the lines of a headline, and as the cells of a table."""
    version, age = f"v{manifest.version}", _age(now - manifest.created)
    return [f"{version} was {age} old", f"{count(manifest.episodes, 'episode')}, {failing:,} failing"], {
        "Version": version,
        "Published": f"{manifest.created:{_TIME}}",
        "Age": age,
        "Episodes": f"{manifest.episodes:,}",
        "Frames": f"{manifest.frames:,}",
        "Failing": f"{failing:,}",
    }


def _age(age: timedelta) -> str:
    if age.days >= 2:
        return count(age.days, "day")
    minutes = max(0, age // timedelta(minutes=1))
    return count(minutes // 60, "hour") if minutes >= 120 else count(minutes, "minute")


def _failing(failures: list[Failure], since: Mapping[str, str], table: str | None) -> Iterator[str]:
    yield "### Failing now"
    yield failure_table(sorted(failures, key=lambda own: since[own["episode"]], reverse=True)[:MOST_FAILURES], since)
    if table and len(failures) > MOST_FAILURES:
        yield f"These are the newest. {markdown.page_link('See the others', f'artifacts/artifact/{table}')}."
