import gc
import io
import os
import re
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import services

runpy.run_path(str(Path(__file__).with_name("sitecustomize.py")))  # this process started without it

# Before anything uses Prefect or botocore. No test may reach a real account or report usage.
_HOME = tempfile.TemporaryDirectory(prefix="latentmill-tests-")
services.isolate(Path(_HOME.name))
for name in [name for name in os.environ if name.startswith(("GOOGLE_", "GCE_", "STORAGE_EMULATOR_", "AZURE_"))]:
    del os.environ[name]
os.environ |= {
    "NO_GCE_CHECK": "true",  # Google's client then asks no metadata server for credentials
    "CLOUDSDK_CONFIG": _HOME.name,
    "ENABLE_GCS_PYTHON_CLIENT_OTEL_TRACES": "false",
    "DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA": "true",
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",  # and neither does Azure's
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "XDG_CACHE_HOME": _HOME.name,
    "HF_HOME": os.environ.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface"),
    "SVT_LOG": "1",  # the AV1 encoder's chatter
    "OMP_WAIT_POLICY": "passive",  # threads that spin would starve the other test process
    # So that child processes find `support.models` and sitecustomize.py.
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")

from latentmill.cli.drawing import draw_episodes  # noqa: E402
from support.clouds import Azurite, Gcs, RunningGcs  # noqa: E402
from support.needs import ROOT, lacking  # noqa: E402
from support.processes import unsupervised  # noqa: E402
from support.servers import Moto, SeaweedFS  # noqa: E402

SERVERS = {"seaweedfs", "gcs", "azure"}
# Tests with the `store` fixture that always run on the emulators too. `make test-clouds` runs the others there.
ON_EVERY_CLOUD = re.compile(r"test_a_killed_run|test_eight_racing|test_gc_spares|test_a_crash_or_a_rival.*-gc-compact")
# These take minutes. They start first, so that the short files fill the gaps and all processes end together.
LONGEST = ["test_fleet", "test_disasters", "test_manual", "test_browser", "test_flow", "test_state_machine"]


def pytest_addoption(parser):
    parser.addoption("--all-clouds", action="store_true", help="Run every test of a store on the emulators too.")
    parser.addoption("--gcs-port", type=int, help="Use the Google Cloud Storage emulator on this port of 127.0.0.1.")


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(config, items):
    for item in list(items):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        servers = {value for value in parameters.values() if isinstance(value, str)} & SERVERS
        if servers or {*SERVERS, "server", "reference", "real"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        is_on_emulator = "store" in parameters and servers - {"seaweedfs"}
        if is_on_emulator and not (config.getoption("--all-clouds") or ON_EVERY_CLOUD.match(item.name)):
            items.remove(item)
    items.sort(key=lambda item: LONGEST.index(item.path.stem) if item.path.stem in LONGEST else len(LONGEST))
    gc.freeze()  # every library is imported by now, and each full collection would scan them for half a second


@pytest.fixture(autouse=True)
def _encode_in_this_process(request):
    """Unless the test is `supervised`. A spy sees nothing of a child, and thousands of forks would take minutes."""
    if request.node.get_closest_marker("supervised"):
        yield
        return
    # Only a power cut would show a missing fsync, and waiting for the disk can double a small run's time.
    with unsupervised(), mock.patch("os.fsync", os.fstat):
        yield


@pytest.fixture(scope="session", autouse=True)
def _cpu_without_16_bits():
    """Or `precision: auto` would read sample frames on some machines, and choose by their timing."""
    with mock.patch("latentmill.encoders.runtime.precision._cpu_flags", frozenset):
        yield


def outside_data(name):
    """../shared is no part of the repository, so its tests skip without it, also in CI. If it is there, it is whole."""
    if not (shared := ROOT.parent / "shared").is_dir():
        pytest.skip("needs ../shared")
    if not (folder := shared / name).is_dir():
        lacking(f"the files in ../shared/{name}")
    return folder


@pytest.fixture(scope="session")
def reference():
    """Checkpoints, episodes and the outputs to reproduce."""
    return outside_data("reference")


@pytest.fixture(scope="session")
def real():
    """Datasets that other people published."""
    return outside_data("real")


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


@pytest.fixture(scope="session")
def gcs(pytestconfig):
    server = RunningGcs(port) if (port := pytestconfig.getoption("--gcs-port")) else Gcs()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def azure(tmp_path_factory):
    server = Azurite(tmp_path_factory.mktemp("azurite"))
    yield server
    server.stop()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(params=["folder", "seaweedfs", "gcs", "azure"])
def store(request, out, monkeypatch):
    return str(out) if request.param == "folder" else request.getfixturevalue(request.param).new_prefix(monkeypatch)


@pytest.fixture
def discs():
    with h5py.File(io.BytesIO(draw_episodes([30] * 20, side=48))) as file:
        frames, actions = (np.split(np.nan_to_num(file[key]), 20) for key in ("pixels", "action"))
    return [{"frames": own, "actions": moves} for own, moves in zip(frames, actions, strict=True)]
