"""What a run shows in Prefect's UI when it ends: its summary, its state, and an event if episodes failed."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from httpx import HTTPError
from prefect import get_run_logger, runtime
from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import State
from prefect.events import emit_event
from prefect.states import Completed

from latentmill.config.job import Job
from latentmill.core.messages import count, printable, some
from latentmill.core.report import DatasetReport, Failure, RunReport
from latentmill.flows import markdown
from latentmill.flows.commands import Commands
from latentmill.flows.failures import ShownFailures, show_table
from latentmill.flows.overview import update_overview
from latentmill.pipeline.planning.jobs import dataset_uri
from latentmill.report.summary import dataset_summary, total_time
from latentmill.tasks import as_parameter

WITH_FAILURES = "CompletedWithFailures"
MOST_IN_EVENT = 20


def run_name() -> str:
    given = runtime.flow_run.parameters
    notes = [name.replace("_", " ") for name in ("dry_run", "force", "episodes", "limit_episodes") if given.get(name)]
    name = given.get("as_name") or runtime.deployment.name or "encode"
    return f"{name} {datetime.now(UTC):%Y-%m-%d %H:%M}" + (f" ({', '.join(notes)})" if notes else "")


class Display:
    def __init__(self, client: SyncPrefectClient, job: Job, commands: Commands, dry_run: bool) -> None:
        self._client, self._job, self._commands, self._dry_run = client, job, commands, dry_run
        self.failures = ShownFailures()
        self._problems: list[str] = []  # a sentence for each dataset with failed episodes

    def show_report(self, report: RunReport) -> None:
        lines = [line for dataset in report.datasets.values() for line in self._lines(dataset)]
        get_run_logger().info("%s", "\n".join(map(printable, [*lines, total_time(report)])))
        parts: list[str] = []
        for name, dataset in report.datasets.items():
            parts += self._summary(dataset)
            if not self._dry_run:
                parts.append(self._show_dataset(name, dataset))
        create_markdown_artifact("\n\n".join([*parts, total_time(report)]), key="summary", description="Summary")

    def show_interruption(self) -> None:
        """Show the failures so far of a run that was cancelled, or failed before it had a report."""
        with suppress(HTTPError):
            for name, failures in self.failures.by_dataset.items():
                show_table(name, list(failures.values()))

    def final_state(self, report: RunReport) -> State[RunReport]:
        if not self._problems:
            return Completed(data=report)
        return Completed(data=report, name=WITH_FAILURES, message=printable(" ".join(self._problems)))

    def _lines(self, dataset: DatasetReport) -> list[str]:
        verdict, *details = dataset_summary(dataset, self._dry_run, full_list="The artifact `failed-episodes`")
        return [" ".join([verdict, *map(as_parameter, dataset.fixes)]), *details]

    def _summary(self, dataset: DatasetReport) -> Iterator[str]:
        names = [*(failure["episode"] for failure in dataset.failed), *dataset.planned, *dataset.deferred]
        verdict, *details = (markdown.message(line.strip(), names) for line in self._lines(dataset))
        yield verdict
        if details:
            yield "\n".join(f"- {line}" for line in details)
        yield from markdown.commands(self._commands.of(dataset))

    def _show_dataset(self, name: str, dataset: DatasetReport) -> str:
        """Show its failures, and update its overview. Return the link to that."""
        self.failures.show((name, failure) for failure in dataset.failed)
        link, new = update_overview(
            self._client, name, dataset_uri(self._job, name), dataset, self._commands.of(dataset)
        )
        if new:
            _emit_failures(name, dataset, new)
        if dataset.failed:
            first = some((failure["episode"] for failure in new or dataset.failed), 3)
            self._problems.append(
                f"{name} has {count(len(dataset.failed), 'failed episode')}, {len(new):,} new: {first}."
            )
        return link


def _emit_failures(name: str, dataset: DatasetReport, new: list[Failure]) -> None:
    episodes = [failure["episode"] for failure in new[:MOST_IN_EVENT]]
    emit_event(
        "latentmill.episodes-failed",
        {"prefect.resource.id": f"latentmill.dataset.{name}", "prefect.resource.name": name},
        payload={"uri": dataset.uri, "failed": len(dataset.failed), "new": len(new), "episodes": episodes},
    )
