"""Showing failed episodes: as task runs while the run goes on, and as a table and a failed flow run at its end."""

import logging
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import cast
from uuid import UUID

from prefect import flow, runtime, task
from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import State
from prefect.client.schemas.actions import ArtifactCreate
from prefect.states import Failed

from latentmill.core.errors import Error
from latentmill.core.messages import count, printable
from latentmill.core.report import Failure
from latentmill.flows import markdown
from latentmill.pipeline.planning.plan import Plan
from latentmill.store import receipts
from latentmill.store.folder import Folder
from latentmill.tasks import UNCACHED
from latentmill.tasks.wording import plain

MOST_TASKS = 50  # for each dataset
MOST_ROWS = 10_000
RECEIPT_SECONDS = 10


class ShownFailures:
    """The failed episodes that a run has shown so far."""

    def __init__(self) -> None:
        self.by_dataset: dict[str, dict[str, Failure]] = {}
        self._receipts: set[str] = set()
        self._next_look = time.monotonic() + RECEIPT_SECONDS

    def show(self, failures: Iterable[tuple[str, Failure]]) -> None:
        for dataset, failure in failures:
            if (episode := failure["episode"]) not in (shown := self.by_dataset.setdefault(dataset, {})):
                shown[episode] = failure
                if len(shown) <= MOST_TASKS:
                    _show_as_task(dataset, failure)

    def show_from_receipts(self, plan: Plan) -> None:
        """A failure of the model, or of the checks on its output, is known only once its receipt is written."""
        if (started := time.monotonic()) < self._next_look:
            return
        for name, dataset in plan.datasets.items():
            folder = Folder(dataset.uri)
            with suppress(Error):
                new = {path for path in folder.list("receipts") if receipts.is_from(path, plan.run)} - self._receipts
                self._receipts |= new
                for _, receipt in receipts.read_each(folder, new):
                    self.show((name, own.failure) for own in receipt.outcomes if own.failure and own.stamp)
        # A large dataset has many receipts to list. This keeps that to 2% of the time.
        self._next_look = started + max(RECEIPT_SECONDS, 50 * (time.monotonic() - started))


def failure_table(failures: Iterable[Failure], since: Mapping[str, str] | None = None) -> str:
    """In Markdown, since a table artifact keeps each cell to one line and cuts off the reason."""
    header = ["Episode", *(["Failing\N{NO-BREAK SPACE}since"] if since else []), "Reason"]  # wide enough for a date
    rows = []
    for failure in failures:
        episode = failure["episode"]
        reason = f"Failed to {failure['stage']}: {markdown.message(failure['reason'], [episode])}"
        rows.append([markdown.text(episode), *([since[episode]] if since else []), reason])
    return markdown.table(header, rows)


def show_table(dataset: str, failures: list[Failure], since: Mapping[str, str] | None = None) -> UUID:
    cut = f", of which these are the first {MOST_ROWS:,}" if len(failures) > MOST_ROWS else ""
    description = f"{markdown.text(dataset)}: {count(len(failures), 'failed episode')}{cut}"
    table = failure_table(failures[:MOST_ROWS], since)
    return cast(UUID, create_markdown_artifact(table, key="failed-episodes", description=description))


def read_since(table: str, failures: list[Failure]) -> dict[str, str]:
    """Since when each of these episodes has been failing, for those that an earlier table lists."""
    earlier = dict(re.findall(r"^\| (.*?) \| ([-\d]+ [:\d]+ UTC) \| ", table, re.MULTILINE))
    cells = {own["episode"]: markdown.text(own["episode"]) for own in failures[:MOST_ROWS]}
    return {episode: earlier[cell] for episode, cell in cells.items() if cell in earlier}


@flow(name="failed episodes")
def _failed_episodes() -> None:
    """Never runs. Its failed flow runs stand for runs that completed with failed episodes."""


def show_on_dashboard(client: SyncPrefectClient, message: str, links: Iterable[str]) -> None:
    """Prefect's home page colours a run by its state's type, so a completed run needs a failed one beside it."""
    name = str(runtime.flow_run.name)
    state: State[None] = Failed(name="EpisodesFailed", message=message)
    run = client.create_flow_run(_failed_episodes, name=f"failed episodes of {name}", state=state)
    text = "\n\n".join([f"{markdown.text(message)} See {markdown.run_link(name, str(runtime.flow_run.id))}.", *links])
    client.create_artifact(ArtifactCreate(type="markdown", description=text, data=text, flow_run_id=run.id))


@task(name="failed episode", task_run_name="episode {episode}", **UNCACHED)
def _failed_episode(episode: str, reason: str) -> State[None]:
    """Does no work. It leaves a failed task run under the episode's name, which is where people look in the UI."""
    return Failed(message=reason)


def _show_as_task(dataset: str, failure: Failure) -> None:
    # Prefect logs a traceback for a task that returns a failed state. With no exception, that reads "NoneType: None".
    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    (logger := logging.getLogger("prefect.task_runs")).addFilter(has_no_traceback)
    try:
        reason = f"Episode {failure['episode']} failed to {failure['stage']} for {dataset}: {failure['reason']}"
        _failed_episode(
            printable(failure["episode"]), printable(plain(reason, [failure["episode"]])), return_state=True
        )
    finally:
        logger.removeFilter(has_no_traceback)
