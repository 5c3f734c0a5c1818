"""What a run shows in Prefect's UI."""

import json
import re
import shlex
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import cast
from uuid import UUID

from httpx import HTTPError
from prefect import get_run_logger, runtime, task
from prefect.artifacts import (
    create_markdown_artifact,
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)
from prefect.client.schemas import State
from prefect.states import Failed

from latentmill.core.report import DatasetReport, RunReport
from latentmill.core.text import count, printable
from latentmill.pipeline.planning.plan import Plan
from latentmill.report.summary import summary
from latentmill.tasks import UNCACHED

MOST_FAILED_TASKS = 50
MOST_IN_COMMAND = 1000
PROGRESS_SECONDS = 5


def run_name() -> str:
    given = runtime.flow_run.parameters
    notes = [name.replace("_", " ") for name in ("dry_run", "force", "episodes", "limit_episodes") if given.get(name)]
    name = given.get("as_name") or runtime.deployment.name or "encode"
    return f"{name} {datetime.now(UTC):%Y-%m-%d %H:%M}" + (f" ({', '.join(notes)})" if notes else "")


class Progress:
    def __init__(self, plan: Plan) -> None:
        self._costs = plan.costs()
        self._artifact = cast(UUID, create_progress_artifact(0, description=count(len(self._costs), "episode")))
        self._shown, self._shown_at = 0, 0.0

    def show_finished(self, episodes: Collection[str]) -> None:
        is_due = len(episodes) == len(self._costs) or time.monotonic() - self._shown_at > PROGRESS_SECONDS
        if is_due and len(episodes) != self._shown:
            self._shown, self._shown_at = len(episodes), time.monotonic()
            share = sum(self._costs[episode] for episode in episodes) / sum(self._costs.values())
            with suppress(HTTPError):
                update_progress_artifact(
                    self._artifact, 100 * share, f"{len(episodes):,} of {len(self._costs):,} episodes"
                )


def show_report(report: RunReport, dry_run: bool = False) -> None:
    lines = [printable(line) for line in summary(report, dry_run)]
    get_run_logger().info("%s", "\n".join(lines))
    commands = [command for dataset in report.datasets.values() for command in _retry_command(dataset)]
    retry = ["To encode the failed episodes again:", *map(_span, dict.fromkeys(commands))] if commands else []
    create_markdown_artifact("\n\n".join([*map(_span, lines), *retry]), key="summary", description="Summary")
    for name, dataset in report.datasets.items():
        if dataset.failed and not dry_run:
            _show_failures(name, dataset)


def _show_failures(name: str, dataset: DatasetReport) -> None:
    rows = [{key: _inline(str(value)) for key, value in failure.items()} for failure in dataset.failed]
    create_table_artifact(rows, key="failed-episodes", description=f"Every failed episode of {_inline(name)}")
    for failure in dataset.failed[:MOST_FAILED_TASKS]:
        reason = f"failed to {failure['stage']} for {name}: {failure['reason']}"
        _failed_episode(printable(failure["episode"]), printable(reason), return_state=True)


@task(name="failed episode", task_run_name="episode {episode}", **UNCACHED)
def _failed_episode(episode: str, reason: str) -> State[None]:
    """Does no work. It leaves a failed task run under the episode's name, which is where people look in the UI."""
    return Failed(message=reason)


def _retry_command(dataset: DatasetReport) -> Iterator[str]:
    if not (dataset.failed and runtime.deployment.id):
        return
    given = {name: runtime.flow_run.parameters.get(name) for name in ("overrides", "as_name")}
    # A blocked run may have left more to do than its failures, so it is run whole.
    named = [] if dataset.blocked else [failure["episode"] for failure in dataset.failed[:MOST_IN_COMMAND]]
    options = (("-p", f"{name}={json.dumps(value)}") for name, value in (given | {"episodes": named}).items() if value)
    words = ["prefect", "deployment", "run", f"encode/{runtime.deployment.name}"]
    yield shlex.join([*words, *(word for option in options for word in option)])


def _inline(text: str) -> str:
    """Prefect's first UI takes a table's cells for Markdown, and its second for text. A code span suits both."""
    text = printable(text)
    return text if re.fullmatch(r"(?:[^\W_]|(?<=[^\W_])[-_/](?=[^\W_])| (?! ))+", text) else _span(text)


def _span(text: str) -> str:
    """Not a code block, in which the first UI would show `&amp;` as `&`."""
    fence = "`" * max([1, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence} {text.strip()} {fence}"
