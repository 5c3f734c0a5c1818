import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Before anything imports Prefect or botocore. No test may reach a real account or report usage.
for name in [name for name in os.environ if name.startswith(("AWS_", "PREFECT_"))]:
    del os.environ[name]
_HOME = tempfile.TemporaryDirectory(prefix="latentmill-tests-")
os.environ |= {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "testsecret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "DO_NOT_TRACK": "1",
    "SVT_LOG": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PREFECT_HOME": _HOME.name,
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    # So that child processes find `support.models`.
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")

from support.needs import ROOT, lacking  # noqa: E402
from support.servers import Moto, SeaweedFS  # noqa: E402


@pytest.fixture(scope="session")
def reference():
    """Checkpoints, episodes and the outputs to reproduce, which lie outside the repository."""
    folder = ROOT.parent / "shared" / "reference"
    if not folder.is_dir():
        lacking("the reference outputs in ../shared/reference")
    return folder


@pytest.fixture(scope="session")
def moto():
    server = Moto()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    server = SeaweedFS(tmp_path_factory.mktemp("seaweedfs"))
    yield server
    server.stop()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(params=["folder", "seaweedfs"])
def store(request, out, monkeypatch):
    return str(out) if request.param == "folder" else request.getfixturevalue(request.param).new_prefix(monkeypatch)
