"""What a run shows in Prefect's UI: its name, its summary, its state, and an event if episodes failed."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

from httpx import HTTPError
from prefect import get_client, get_run_logger, runtime
from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import State
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.states import Completed

from latentmill.config.job import Job
from latentmill.core.errors import BlockedError, Error, describe
from latentmill.core.messages import count, printable, some
from latentmill.core.report import DatasetReport, Failure, Fix, RunReport
from latentmill.flows import markdown
from latentmill.flows.children import own_deployment
from latentmill.flows.commands import Command, Commands
from latentmill.flows.failures import ShownFailures, show_on_dashboard, show_table
from latentmill.flows.outages import if_server_answers
from latentmill.flows.overview import LastRun, update_overview
from latentmill.pipeline.planning.jobs import dataset_uri
from latentmill.report.summary import dataset_summary, total_time
from latentmill.tasks.wording import as_parameters, plain

WITH_FAILURES = "CompletedWithFailures"
MOST_IN_EVENT = 20


def run_name() -> str:
    """A name that a person gave is kept. Prefect makes up two lowercase words, and a person may type two as well."""
    context, given = FlowRunContext.get(), runtime.flow_run.parameters
    run = context.flow_run if context else None
    own_name = run.name if run and run.deployment_id and not run.auto_scheduled else ""
    if own_name and not re.fullmatch("[a-z]+-[a-z]+", own_name):
        return own_name
    with get_client(sync_client=True) as client:
        deployment = own_deployment(client)
    notes = [name.replace("_", " ") for name in ("dry_run", "force", "episodes", "limit_episodes") if given.get(name)]
    name = given.get("as_name") or (deployment.name if deployment else "encode")
    words = [name, f"{datetime.now(UTC):%Y-%m-%d %H:%M}", f"({', '.join(notes)})" if notes else "", own_name]
    return " ".join(filter(None, words))


class Display:
    def __init__(self, client: SyncPrefectClient, commands: Commands, dry_run: bool) -> None:
        self._client, self._commands, self._dry_run = client, commands, dry_run
        self.failures = ShownFailures()
        self._has_begun = False
        self._uris: dict[str, str] = {}  # of the datasets whose overviews this run updates
        self._problems: list[str] = []  # a sentence for each dataset with failed episodes
        self._links: list[str] = []  # to their overviews

    def begin(self, job: Job) -> None:
        """Call this once the parameters are accepted. A run that is killed leaves this mark in the overviews."""
        self._has_begun = True
        self._uris = {} if self._dry_run else {name: dataset_uri(job, name) for name in job.datasets}
        self._update_overviews(LastRun("started", "It is still running, or it crashed."))

    @contextmanager
    def showing_errors(self) -> Iterator[None]:
        try:
            yield
        except HTTPError:  # the server would not take that either
            raise
        except Exception as error:
            if isinstance(error, BlockedError) and error.report:
                self.show_report(error.report, error.fixes)
            else:
                self._show_error(error)
            raise
        except BaseException:  # a cancellation, after which the process has little time
            with if_server_answers():
                self._show_failures_so_far()
                self._update_overviews(LastRun("was stopped"))
            raise

    def show_report(self, report: RunReport, fixes: Sequence[Fix] = ()) -> None:
        """One set of `fixes` gets all of the blocked datasets through."""
        after_block = self._commands.after_block(fixes)
        parts: list[str] = []
        for name, dataset in report.datasets.items():
            lines = list(dataset_summary(dataset, self._dry_run, full_list="The artifact `failed-episodes`"))
            names = [*(failure["episode"] for failure in dataset.failed), *dataset.planned, *dataset.deferred]
            get_run_logger().info("%s", "\n".join(printable(plain(line, names)) for line in lines))
            verdict, *details = (markdown.message(line.strip(), names) for line in lines)
            commands = after_block if dataset.blocked else self._commands.retry(dataset.failed)
            parts += [verdict, "\n".join(f"- {line}" for line in details)]
            if not dataset.blocked:
                parts += markdown.commands(commands)
            if not self._dry_run:
                parts.append(self._show_dataset(name, dataset, verdict, commands))
        if any(dataset.blocked for dataset in report.datasets.values()):
            parts += _advice(after_block, fixes)
        get_run_logger().info("%s", total_time(report))
        _show_summary([*parts, total_time(report)])

    def finish(self, report: RunReport) -> State[RunReport]:
        """Return the run's final state."""
        if not self._problems:
            return Completed(data=report)
        message = printable(" ".join(self._problems))
        show_on_dashboard(self._client, message, self._links)
        return Completed(data=report, name=WITH_FAILURES, message=message)

    def _show_error(self, error: Exception) -> None:
        words, fixes = (error.cause, error.fixes) if isinstance(error, Error) else (f"{describe(error)}.", ())
        commands = self._commands.after_error(fixes) if self._has_begun else self._commands.after_refusal(fixes)
        self._show_failures_so_far()
        links = self._update_overviews(LastRun("failed", cause := markdown.message(words), commands))
        _show_summary([cause, *_advice(commands, fixes), *links])

    def _show_failures_so_far(self) -> None:
        for name, failures in self.failures.by_dataset.items():
            show_table(name, list(failures.values()))

    def _update_overviews(self, run: LastRun) -> list[str]:
        return [update_overview(self._client, name, uri, run).link for name, uri in self._uris.items()]

    def _show_dataset(self, name: str, dataset: DatasetReport, verdict: str, commands: list[Command]) -> str:
        """Show its failures, and update its overview. Return the link to that."""
        self.failures.show((name, failure) for failure in dataset.failed)
        outcome = "was blocked" if dataset.blocked else "published" if dataset.published else "changed nothing"
        run = LastRun(outcome, verdict if dataset.blocked else "", commands, dataset.failed)
        link, new = update_overview(self._client, name, self._uris[name], run)
        if new:
            _emit_failures(name, dataset, new)
        if dataset.failed:
            first = some((failure["episode"] for failure in new or dataset.failed), 3)
            self._problems.append(
                f"{name} has {count(len(dataset.failed), 'failed episode')}, {len(new):,} new: {first}."
            )
            self._links.append(link)
        return link


def _advice(commands: Sequence[Command], fixes: Sequence[Fix]) -> Iterator[str]:
    """A flow that was called directly has no commands."""
    return markdown.commands(commands) if commands else map(markdown.message, as_parameters(fixes))


def _show_summary(parts: Sequence[str]) -> None:
    create_markdown_artifact("\n\n".join(filter(None, parts)), key="summary", description="Summary")


def _emit_failures(name: str, dataset: DatasetReport, new: list[Failure]) -> None:
    episodes = [failure["episode"] for failure in new[:MOST_IN_EVENT]]
    emit_event(
        "latentmill.episodes-failed",
        {"prefect.resource.id": f"latentmill.dataset.{name}", "prefect.resource.name": name},
        payload={"uri": dataset.uri, "failed": len(dataset.failed), "new": len(new), "episodes": episodes},
    )
