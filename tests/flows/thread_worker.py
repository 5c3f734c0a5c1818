"""A worker that runs a real server's flow runs in threads of the test's process, which saves seconds at each start."""

import threading
from contextlib import contextmanager

from prefect.client.schemas.filters import FlowRunFilter, WorkPoolFilter
from prefect.events.worker import EventsWorker
from prefect.flow_engine import run_flow
from prefect.logging.handlers import APILogWorker
from prefect.settings import temporary_settings
from prefect.states import Pending

from latentmill.flows.encoding import encode, encode_shards

FLOWS = {"latentmill": encode, "gpu": encode_shards}  # by pool
# A real worker's poll also writes to the database, and SQLite then refuses other writers.
SCHEDULED, SERVED = FlowRunFilter(state={"type": {"any_": ["SCHEDULED"]}}), WorkPoolFilter(name={"any_": list(FLOWS)})


@contextmanager
def thread_worker(fleet):
    is_over, threads = threading.Event(), []

    def execute(run):
        environment = fleet.client.read_deployment(run.deployment_id).job_variables["env"]
        settings = {"api.url": fleet.environment["PREFECT_API_URL"]}
        with temporary_settings(settings | {"client.max_retries": environment["PREFECT_CLIENT_MAX_RETRIES"]}):
            run_flow(FLOWS[run.work_pool_name], fleet.client.read_flow_run(run.id), return_type="state")

    def serve():
        while not is_over.wait(0.5):
            for run in fleet.client.read_flow_runs(flow_run_filter=SCHEDULED, work_pool_filter=SERVED):
                if fleet.client.set_flow_run_state(run.id, Pending()).state.is_pending():
                    threads.append(threading.Thread(target=execute, args=(run,), daemon=True))
                    threads[-1].start()
        for thread in threads:
            thread.join(10)
        APILogWorker.drain_all()
        EventsWorker.drain_all()

    fleet.client.send_worker_heartbeat("gpu", "threads", heartbeat_interval_seconds=3600)
    (server := threading.Thread(target=serve, daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        server.join(30)
