"""Keeping scheduled runs from piling up. Prefect's own way, CANCEL_NEW, would drop a run that a person started."""

from datetime import UTC, datetime

from prefect import runtime
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.sorting import FlowRunSort
from prefect.states import Cancelled

from latentmill.flows.outages import if_server_answers

_REASON = "Another scheduled run does the same work."


class Overlap:
    """Of the scheduled runs that wait behind this one, only the newest is worth keeping."""

    def __init__(self, client: SyncPrefectClient) -> None:
        self._client, self._run = client, client.read_flow_run(runtime.flow_run.id)
        # A scheduled run that only starts now also does the work of all that are due.
        self.trim(keep=0 if self._run.auto_scheduled else 1)

    def trim(self, keep: int = 1) -> None:
        due = FlowRunFilter.model_validate(
            {
                "deployment_id": {"any_": [self._run.deployment_id]},
                "state": {"type": {"any_": ["SCHEDULED"]}},
                "expected_start_time": {"before_": datetime.now(UTC)},
            }
        )
        with if_server_answers():
            runs = self._client.read_flow_runs(flow_run_filter=due, sort=FlowRunSort.EXPECTED_START_TIME_DESC)
            for run in [run for run in runs if run.auto_scheduled][keep:]:
                self._client.set_flow_run_state(run.id, Cancelled(name="Skipped", message=_REASON))

    def close(self) -> None:
        self.trim()
