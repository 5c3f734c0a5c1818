"""A Prefect server, its workers and SeaweedFS as processes on loopback, for `make fleet`, tests and benchmarks."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.session import Session

# Before Prefect or botocore is used: nothing here reports its usage, or reaches a real account.
QUIET = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "testsecret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}
PREFECT = [sys.executable, "-m", "prefect"]


def isolate(home: Path) -> None:
    for name in [name for name in os.environ if name.startswith(("AWS_", "PREFECT_"))]:
        del os.environ[name]
    os.environ |= QUIET | {"PREFECT_HOME": str(home)}


class Service:
    def __init__(
        self, command: Sequence[str], log: Path, environment: Mapping[str, str] | None = None, user: str | None = None
    ) -> None:
        self._command, self.log, self._environment, self._user = command, log, environment or {}, user
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            options = {"stdout": log, "stderr": log, "cwd": self.log.parent, "start_new_session": True}
            self.process = subprocess.Popen(
                self._command, env={**os.environ, **self._environment}, user=self._user, **options
            )

    def stop(self) -> None:
        """With all that it started. SIGTERM would leave a worker's runs going, and takes SeaweedFS half a minute."""
        with suppress(psutil.NoSuchProcess):
            family = [psutil.Process(self.process.pid)] if self.process.poll() is None else []
            for member in family + (family[0].children(recursive=True) if family else []):
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(signal.SIGKILL)
        self.process.wait()

    def wait_until(self, is_ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + 180
        try:
            while time.monotonic() < deadline and self.process.poll() is None:
                with suppress(BotoCoreError, ClientError, httpx.HTTPError):
                    if is_ready():
                        return
                time.sleep(0.2)
            raise RuntimeError(f"{self._command} did not start:\n{self.log.read_text()[-3000:]}")
        except BaseException:
            self.stop()
            raise


class SeaweedFS(Service):
    """With a bucket named `lab`."""

    def __init__(self, folder: Path, volumes: Path | None = None) -> None:
        options = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        ports = dict(zip(options, free_ports(len(options)), strict=True))
        self.endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        command = [
            *(find_weed() or "weed", "server", "-s3", f"-dir={volumes or folder}", f"-master.dir={folder}"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none"),
            *("-master.volumeSizeLimitMB=256", "-volume.max=64", "-volume.minFreeSpace=0", "-s3.port.iceberg=0"),
            *(f"-{option}={port}" for option, port in ports.items()),
        ]
        super().__init__(command, folder / "weed.log")

    def start(self) -> None:
        super().start()
        config = Config(retries={"total_max_attempts": 1}, read_timeout=5)
        client = Session().create_client("s3", endpoint_url=self.endpoint, config=config)

        def takes_writes() -> object:
            with suppress(ClientError):
                client.create_bucket(Bucket="lab")
            return client.put_object(Bucket="lab", Key="ready", Body=b"yes")

        self.wait_until(takes_writes)


class PrefectServer(Service):
    """On SQLite, unless LATENTMILL_TEST_DATABASE has another database's URL."""

    def __init__(self, folder: Path) -> None:
        [port] = free_ports(1)
        self.ui = f"http://127.0.0.1:{port}"
        self.environment = {"PREFECT_API_URL": f"{self.ui}/api", "PREFECT_HOME": str(folder / "prefect")}
        own = {
            "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
            "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "10",
            # By default a run waits 30 s for its turn, and a cancelled run's children wait up to 20 s.
            "PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS": "8",
            "PREFECT_SERVER_SERVICES_CANCELLATION_CLEANUP_LOOP_SECONDS": "5",
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
        }
        if database := os.environ.get("LATENTMILL_TEST_DATABASE"):
            own["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = database
        command = [*PREFECT, "server", "start", "--host", "127.0.0.1", "--port", str(port), "--analytics-off"]
        super().__init__(command, folder / "server.log", self.environment | own)

    def start(self) -> None:
        super().start()
        self.wait_until(lambda: httpx.get(f"{self.ui}/api/health", trust_env=False).is_success)

    def shorten_starts(self, *pools: str) -> None:
        """Give the pools the command that docs/fleet.md suggests."""
        for url in (f"{self.ui}/api/work_pools/{pool}" for pool in pools):
            template = httpx.get(url, trust_env=False).json()["base_job_template"]
            template["variables"]["properties"]["command"]["default"] = f"{sys.executable} -m prefect.engine"
            httpx.patch(url, json={"base_job_template": template}, trust_env=False).raise_for_status()

    def start_worker(self, pool: str, name: str, limit: int | None = 1, **environment: str) -> Service:
        """The pool has to exist. Without it, the server would ask the internet for its list of worker types."""
        command = [*PREFECT, "worker", "start", "--pool", pool, "--name", name, "--install-policy", "never"]
        # A worker that looks further ahead than a run waits for its turn would submit that run at every poll.
        polling = {"PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_WORKER_PREFETCH_SECONDS": "0"}
        environment = self.environment | polling | environment
        worker = Service(
            command + ["--limit", str(limit)] * bool(limit), self.log.with_name(f"{name}.log"), environment
        )
        worker.wait_until(lambda: "started!" in worker.log.read_text())
        return worker


def find_weed() -> str | None:
    return shutil.which("weed", path=os.pathsep.join([f"{sys.prefix}/seaweedfs/bin", os.environ["PATH"]]))


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
