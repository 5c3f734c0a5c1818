"""A run's progress in Prefect's UI: episodes done and failed, the rate, and when it should end."""

import time
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from typing import cast
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact

from latentmill.core.messages import count
from latentmill.fleet.progress import Progress
from latentmill.flows.failures import ShownFailures
from latentmill.flows.outages import if_server_answers
from latentmill.pipeline.planning.plan import Plan

# Each update makes an event on the server, so they grow rarer as the run goes on.
LEAST_SECONDS, MOST_SECONDS = 2, 30
LOG_SECONDS, LOG_SHARE = 60, 0.1  # the log gets a line after either. The UI refreshes the log, and no artifact


class ProgressArtifact:
    def __init__(self, plan: Plan, failures: ShownFailures) -> None:
        self._plan, self._failures = plan, failures
        self._episodes = count(len(plan.episodes), "episode")
        self._id = cast(UUID, create_progress_artifact(0, description=_dated(f"0 of {self._episodes}", is_final=False)))
        self._first: tuple[float, Progress] | None = None  # rates count from here, without the workers' start
        self._shown = self._logged = (0.0, Progress())

    def show(self, progress: Progress) -> None:
        interval = min(MOST_SECONDS, LEAST_SECONDS + (time.monotonic() - self._first[0]) / 50) if self._first else 0
        if progress.share < 1 and time.monotonic() - self._shown[0] < interval:
            return
        self._failures.show(progress.failures)
        self._failures.show_from_receipts(self._plan)
        self._shown = (now := time.monotonic()), progress
        if not progress.share:
            return
        self._first = self._first or self._shown
        lines = [self._counts(), *self._forecast(self._first)]
        self._update("\n\n".join(lines), is_final=progress.share == 1)  # the UI cuts off a long line
        gain = progress.share - self._logged[1].share
        if gain >= LOG_SHARE or (gain and progress.share == 1) or now - self._logged[0] > LOG_SECONDS:
            self._logged = self._shown
            get_run_logger().info("%d%%: %s", progress.percent, ", ".join(lines))

    def close(self) -> None:
        if self._shown[1].share < 1:
            self._update(f"{self._counts()}\n\nstopped early", is_final=True)

    def _counts(self) -> str:
        failed = len(set().union(*self._failures.by_dataset.values()))
        return f"{self._shown[1].episodes:,} of {self._episodes}, {failed:,} failed"

    def _forecast(self, first: tuple[float, Progress]) -> list[str]:
        (now, progress), (then, earlier) = self._shown, first
        if progress.share <= earlier.share:
            return []
        rate = f"{(progress.frames - earlier.frames) / (now - then):,.0f} frames/s"
        left = timedelta(seconds=round((now - then) * (1 - progress.share) / (progress.share - earlier.share)))
        end = f"ends about {datetime.now(UTC) + left:%H:%M} UTC ({left} left)"
        return [rate, end] if progress.share < 1 else [rate]

    def _update(self, description: str, is_final: bool) -> None:
        with nullcontext() if self._shown[1].share == 1 else if_server_answers():  # no update follows the last
            update_progress_artifact(self._id, self._shown[1].percent, _dated(description, is_final))


def _dated(description: str, is_final: bool) -> str:
    hint = "" if is_final else "\n\nReload, or follow the logs"
    return f"{description}\n\nwritten {datetime.now(UTC):%H:%M:%S} UTC{hint}"
