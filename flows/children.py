"""Starting, watching and stopping child flow runs on Prefect's work pools."""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import cast

from prefect import get_run_logger, runtime
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import DeploymentFilter, FlowFilter, FlowRunFilter, FlowRunFilterId, WorkerFilter
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.client.schemas.responses import DeploymentResponse
from prefect.context import FlowRunContext
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Cancelling, Completed

from latentmill.core.errors import JobError
from latentmill.fleet.pools import Status
from latentmill.fleet.work_queue import Assignment
from latentmill.flows.outages import if_server_answers
from latentmill.tasks.wording import plain

REFUSED = "Refused"  # the name of the failed state of a child that raised a JobError
NOT_NEEDED = "NotNeeded"  # the name of the completed state of a child that never had to start
PAGE = 200  # rows in one of the server's answers
POOL_CHECK_SECONDS = 10
LONGEST_START = timedelta(minutes=30)  # a run whose worker died while starting it would stay pending for ever
_ONLINE = WorkerFilter.model_validate({"status": {"any_": ["ONLINE"]}})
_RAISED = "Flow run encountered an exception: "


def child_deployment(name: str, pool: str) -> str:
    return f"{name} on {pool}"


def own_deployment(client: SyncPrefectClient) -> DeploymentResponse | None:
    context = FlowRunContext.get()
    deployment = context.flow_run.deployment_id if context and context.flow_run else None
    return client.read_deployment(deployment) if deployment else None


def has_child_deployments(client: SyncPrefectClient, name: str) -> bool:
    """Whether this run can fan out: whether `latentmill deploy` made child deployments for its deployment."""
    prefix = child_deployment(name, "")
    found = client.read_deployments(
        flow_filter=FlowFilter.model_validate({"name": {"any_": ["encode-shards"]}}),
        deployment_filter=DeploymentFilter.model_validate({"name": {"like_": prefix}}),
    )
    return any(deployment.name.startswith(prefix) for deployment in found)


class Children:
    poll_seconds = 1.0

    def __init__(
        self, client: SyncPrefectClient, name: str, slots: Mapping[str, int], meanwhile: Callable[[], None]
    ) -> None:
        self.slots = slots
        self._client, self._name, self._meanwhile = client, name, meanwhile
        self._runs: dict[str, FlowRun] = {}
        self._unserved: list[str] = []
        self._next_check = 0.0

    def start(self, pool: str, assignment: Assignment) -> None:
        try:
            run = run_deployment(
                f"encode-shards/{child_deployment(self._name, pool)}",
                parameters={"assignment": assignment.model_dump(mode="json"), "parent": runtime.flow_run.id},
                flow_run_name=child_deployment(self._name, assignment.child),
                idempotency_key=f"{assignment.posting.path} {assignment.child}",  # a request may arrive twice
                timeout=0,
            )
        except ObjectNotFound:
            raise JobError(f"{self._name} is not deployed on the pool `{pool}`. Run `latentmill deploy`.") from None
        self._runs[assignment.child] = cast(FlowRun, run)

    def poll(self, children: Collection[str]) -> dict[str, Status]:
        ids = [self._runs[child].id for child in children]
        found = {run.id: run for run in self._runs.values()}  # the children work on while the server is away
        with if_server_answers():
            pages = (FlowRunFilter(id=FlowRunFilterId(any_=ids[at : at + PAGE])) for at in range(0, len(ids), PAGE))
            found = {run.id: run for page in pages for run in self._client.read_flow_runs(flow_run_filter=page)}
        self._runs |= {child: found[run.id] for child, run in self._runs.items() if run.id in found}
        return {child: self._status(child, found.get(self._runs[child].id)) for child in children}

    def stop(self, child: str, reason: str) -> None:
        run = self._runs[child]
        if run.state_type == StateType.CANCELLING:  # its worker kills it, if it does not end within 30 s
            return
        ending = Cancelled if run.state_type in (StateType.SCHEDULED, StateType.PENDING) else Cancelling
        with suppress(ObjectNotFound), if_server_answers():
            self._client.set_flow_run_state(run.id, ending(message=plain(f"Its parent stopped it: {reason}.")))

    def dismiss(self, child: str) -> None:
        with suppress(ObjectNotFound):
            run = self._client.read_flow_run(self._runs[child].id)  # it may have started since the last poll
            if run.state_type in (StateType.SCHEDULED, StateType.PENDING):
                state: State[None] = Completed(name=NOT_NEEDED, message="The work was done before it started.")
                self._client.set_flow_run_state(run.id, state, force=True)

    def unserved(self) -> Collection[str]:
        if time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + POOL_CHECK_SECONDS
            with if_server_answers():
                before, self._unserved = self._unserved, [pool for pool in self.slots if not self._is_served(pool)]
                for pool in set(self._unserved) - set(before):
                    get_run_logger().warning("The work pool “%s” has no worker, or is paused.", pool)
                self._meanwhile()
        return self._unserved

    def _is_served(self, name: str) -> bool:
        pool = self._client.read_work_pool(name)
        workers = self._client.read_workers_for_work_pool(name, worker_filter=_ONLINE)
        return not pool.is_paused and bool(workers or pool.is_push_pool or pool.is_managed_pool)

    def _status(self, child: str, run: FlowRun | None) -> Status:
        if run is None or run.state is None:
            return Status("failed", "its flow run was deleted")
        state, message = run.state, (run.state.message or run.state.name or "").removeprefix(_RAISED)
        if state.is_pending() and datetime.now(UTC) - state.timestamp > LONGEST_START:
            self.stop(child, reason := f"it did not start within {LONGEST_START}")
            return Status("failed", reason)
        if not state.is_final():
            return Status("waiting" if state.is_scheduled() or state.is_pending() else "running")
        if state.name == REFUSED:
            return Status("refused", message)
        return Status("finished" if state.is_completed() else "killed" if state.is_crashed() else "failed", message)
