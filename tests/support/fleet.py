"""A real Prefect server with real workers, driven as an operator would."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import ArtifactFilter, DeploymentFilter, FlowRunFilter

from services import PrefectServer
from support.needs import lacking


def eventually(find, seconds=200):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.5)
    return found


class Fleet:
    def __init__(self, folder, endpoint):
        self.folder, self.server, self.workers = folder, PrefectServer(folder), {}
        self.environment = self.server.environment | {
            "AWS_ENDPOINT_URL": endpoint,
            "TRAINING_LOG": str(folder / "training.log"),
        }
        self.client = SyncPrefectClient(self.environment["PREFECT_API_URL"])

    def call(self, *arguments):
        command = [sys.executable, "-m", *map(str, arguments)]
        return subprocess.run(command, env=os.environ | self.environment, capture_output=True, text=True)

    def serve(self, *pools):
        for pool in pools:
            if pool not in self.workers or self.workers[pool].process.poll() is not None:
                limit = None if pool == "latentmill" else 1
                self.workers[pool] = self.server.start_worker(pool, pool, limit, **self.environment)

    def start(self, name, **parameters):
        deployment = self.client.read_deployment_by_name(f"encode/{name}")
        return self.client.create_flow_run_from_deployment(deployment.id, parameters=parameters)

    def ended(self, run):
        return eventually(lambda: (now := self.client.read_flow_run(run.id)).state.is_final() and now)

    def runs(self, name):
        runs = self.client.read_flow_runs(deployment_filter=DeploymentFilter(name={"any_": [name]}))
        return sorted(runs, key=lambda run: run.expected_start_time)

    def children(self, run):
        return self.client.read_flow_runs(flow_run_filter=FlowRunFilter(parent_flow_run_id={"any_": [run.id]}))

    def tasks(self, run):
        return self.client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run.id]}))

    def artifacts(self, run):
        found = self.client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [run.id]}))
        return {artifact.key or artifact.type: artifact for artifact in found}

    def stop(self):
        for service in (*self.workers.values(), self.server):
            service.stop()


@contextmanager
def browser_page():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        lacking("Chromium")
    with sync_playwright() as playwright:
        # Nothing but loopback can be reached from it.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[rules])
        yield browser.new_page(viewport={"width": 1400, "height": 1000})
