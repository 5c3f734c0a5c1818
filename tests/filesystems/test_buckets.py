"""What every cloud's storage has to do, on SeaweedFS and on emulators of Google Cloud Storage and Azure."""

import gc
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from safetensors.numpy import save

import latentmill
from latentmill import filesystems
from latentmill.core.errors import EpisodeError, MachineError
from latentmill.encoders.weights.files import WeightFiles, locate
from latentmill.filesystems import bucket, connect, read_file
from support import formats
from support.calls import NUMBERS, assert_holds, command, counts, job, run
from support.clouds import Gcs, upload
from support.data import draw_many, write_folders

DATA = random.Random(0).randbytes(1000) + b"\r\n--\r\n\n"
PART = 5 * 2**20  # the least that S3 takes


@pytest.fixture(params=["seaweedfs", "gcs", "azure"])
def prefix(request, monkeypatch):
    return request.getfixturevalue(request.param).new_prefix(monkeypatch)


def test_files_are_listed_read_and_deleted(prefix, monkeypatch):
    monkeypatch.setattr(bucket, "PAGE_FILES", 2)
    files, names = connect(prefix), ["a/1", "a/2", "a/b c+é[1]%20", "a/deep/3", "a/empty", "ab"]
    for name in names:
        assert files.create(f"{prefix}/{name}", b"" if name == "a/empty" else DATA)
    listed = {file.uri: (file.size, file.stamp) for file in files.walk(f"{prefix}/a")}
    assert sorted(listed) == [f"{prefix}/{name}" for name in names[:-1]]
    found = files.stat_many([*listed, f"{prefix}/a/0", f"{prefix}/a/deep"])
    assert {uri: (file.size, file.stamp) for uri, file in found.items() if file} == listed
    assert all(files.stat(uri).stamp == stamp for uri, (_, stamp) in listed.items())
    for start, size in [(0, None), (0, 1), (7, None), (7, 20), (1000, 500), (5000, 1), (3, 0)]:
        assert files.read(f"{prefix}/{names[2]}", start, size) == DATA[start:][:size]
    assert files.read(f"{prefix}/a/empty") == b""
    files.delete([*listed, f"{prefix}/never"])
    assert [file.uri for file in files.walk(prefix)] == [f"{prefix}/ab"]
    with pytest.raises(FileNotFoundError):
        files.read(f"{prefix}/a/1")


def test_one_of_eight_writers_creates_a_file(prefix):
    files = connect(prefix)
    with ThreadPoolExecutor(8) as pool:
        for uri in (f"{prefix}/{number}" for number in range(2)):
            won = list(pool.map(files.create, [uri] * 8, [bytes([writer]) for writer in range(8)]))
            assert won == [writer == files.read(uri)[0] for writer in range(8)]


def test_an_upload_appears_whole_or_not_at_all_and_replaces_nothing(prefix):
    files, data = connect(prefix), random.Random(1).randbytes(2 * PART + 100)

    def start(name):
        upload = files.start_upload(f"{prefix}/{name}")
        for number in (1, 2, 0):
            upload.write(number, number * PART, [memoryview(data)[number * PART :][:PART]])
        return upload

    files.create(f"{prefix}/taken", DATA)
    assert not start("taken").finish()
    assert files.read(f"{prefix}/taken") == DATA
    start("abandoned")
    gc.collect()
    assert start("whole").finish()
    assert files.read(f"{prefix}/whole") == data
    assert {file.uri for file in files.walk(prefix)} == {f"{prefix}/taken", f"{prefix}/whole"}


def test_a_file_that_was_replaced_after_the_listing_is_not_read(prefix):
    files = connect(prefix)
    files.create(f"{prefix}/a", DATA)
    [listed] = files.walk(prefix)
    files.delete([listed.uri])
    files.create(listed.uri, DATA[::-1])
    with pytest.raises(EpisodeError, match="was replaced"):
        read_file(listed)
    assert read_file(*files.walk(prefix)) == DATA[::-1]


def test_a_job_reads_and_publishes_in_the_bucket(prefix, tmp_path):
    source = upload(formats.lerobot_v2(tmp_path / "source", formats.counting(4, 5), "h264"), f"{prefix}/source")
    assert counts(report := run(job(source, f"{prefix}/latents", NUMBERS))) == (2, 0, 0, 0)
    np.testing.assert_array_equal(latentmill.open(report.uri)[1]["latents.cam1"][:, 0], range(1004, 1009))
    assert not run(job(source, f"{prefix}/latents", NUMBERS)).published
    assert command("verify", report.uri).exit_code == 0
    assert len(latentmill.Windows(latentmill.open(report.uri), 2, framework="numpy")[0]["actions"]) == 2


def test_weights_are_downloaded(prefix):
    connect(prefix).create(f"{prefix}/model/model.safetensors", data := save({"weight": np.arange(5.0)}))
    assert locate(f"{prefix}/model", WeightFiles(("*.safetensors",))).path.read_bytes() == data


@pytest.mark.parametrize("cloud", ["gcs", "azure"])
def test_a_missing_bucket_is_named(cloud, request, monkeypatch):
    scheme = request.getfixturevalue(cloud).new_prefix(monkeypatch)[:2]
    with pytest.raises(latentmill.Error, match="bucket does not exist"):
        latentmill.open(f"{scheme}://absent/latents")


def test_a_google_store_that_ignores_the_condition_is_refused(tmp_path, monkeypatch, request):
    request.addfinalizer((server := Gcs(has_conditions=False)).stop)
    with pytest.raises(latentmill.Error, match="publishing to it is not safe"):
        run(job(write_folders(tmp_path / "source", draw_many(3)), server.new_prefix(monkeypatch)))


def test_google_s_requester_pays_names_the_project(tmp_path, out, monkeypatch, request):
    request.addfinalizer((server := Gcs()).stop)
    source = upload(write_folders(tmp_path / "source", episodes := draw_many(3, 4)), server.new_prefix(monkeypatch))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "payer")
    server.requests.clear()
    assert_holds(latentmill.open(run(job(source, out, storage={"requester_pays": True})).uri), episodes)
    assert all("userProject=payer" in path for path in server.requests)


@pytest.mark.parametrize("cloud", ["gcs", "azure"])
def test_a_public_source_needs_nothing_from_the_environment(cloud, tmp_path, out, request, monkeypatch):
    server, episodes = request.getfixturevalue(cloud), draw_many(3, 4)
    with monkeypatch.context() as patch:
        source = server.new_prefix(patch)
        if cloud == "azure":
            server.client.create_container("public", public_access="container")
            source = source.replace("//lab", "//public")
        upload(write_folders(tmp_path / "source", episodes), source)
    with pytest.raises(latentmill.Error, match="Cannot set up"):
        run(job(source, out))
    report = run(job(source, out, storage={"anonymous": True, "endpoint_url": server.endpoint}))
    assert_holds(latentmill.open(report.uri), episodes)


def test_azure_takes_a_token_and_shows_no_secret(azure, monkeypatch):
    from azure.storage.blob import generate_container_sas

    prefix = azure.new_prefix(monkeypatch)
    token = generate_container_sas("account", "lab", azure.key, permission="rl", expiry="2999-01-01T00:00:00Z")
    connect(prefix).create(f"{prefix}/a", DATA)
    monkeypatch.setenv(
        "AZURE_STORAGE_CONNECTION_STRING", f"BlobEndpoint={azure.endpoint};SharedAccessSignature={token}"
    )
    assert connect(prefix).read(f"{prefix}/a") == DATA
    with pytest.raises(latentmill.Error, match="the credentials") as refusal:
        connect(prefix).create(f"{prefix}/b", DATA)
    assert "sig=" not in str(refusal.value)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "hunter2")
    with pytest.raises(latentmill.Error, match="whole connection string") as refusal:
        connect(prefix)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_failing_server_is_never_taken_for_an_absent_file(scheme, monkeypatch, request):
    class Failing(BaseHTTPRequestHandler):
        def parse_request(self):
            if super().parse_request() and "busy" in self.path:
                self.send_error(503)
            self.close_connection = True  # otherwise with no reply
            return False

        def log_message(self, *arguments):
            pass

    request.addfinalizer((server := ThreadingHTTPServer(("127.0.0.1", 0), Failing)).shutdown)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
    monkeypatch.setenv(
        "AZURE_STORAGE_CONNECTION_STRING", f"BlobEndpoint={endpoint}/a;SharedAccessSignature=sig=hunter2"
    )
    files = connect(f"{scheme}://busy")
    calls = [files.stat, files.walk, files.read, lambda uri: files.create(uri, DATA), lambda uri: files.delete([uri])]
    with ThreadPoolExecutor(10) as pool:
        results = [pool.submit(call, f"{scheme}://{name}/a") for call in calls for name in ("busy", "mute")]
    for result in results:
        with pytest.raises(MachineError, match="Check the server") as failure:
            result.result()
        assert "hunter2" not in str(failure.value)


def test_azure_s_folders_are_no_files(azure, monkeypatch):
    prefix = azure.new_prefix(monkeypatch)
    folder = azure.client.get_blob_client(*bucket.split(f"{prefix}/a"))
    folder.upload_blob(b"", metadata={"hdi_isfolder": "true"})
    connect(prefix).create(f"{prefix}/a/b", DATA)
    assert connect(prefix).stat(f"{prefix}/a") is None
    assert [file.uri for file in connect(prefix).walk(prefix)] == [f"{prefix}/a/b"]


@pytest.mark.parametrize(
    ("scheme", "extra", "client"), [("gs", "gcs", "google.cloud.storage"), ("az", "azure", "azure.storage.blob")]
)
def test_a_missing_extra_is_asked_for(monkeypatch, scheme, extra, client):
    filesystems._bucket.cache_clear()
    monkeypatch.delitem(sys.modules, f"latentmill.filesystems.{extra}", raising=False)
    monkeypatch.delattr(filesystems, extra, raising=False)
    monkeypatch.setitem(sys.modules, client, None)
    with pytest.raises(latentmill.Error, match=rf"pip install '\.\[{extra}\]'"):
        latentmill.open(f"{scheme}://lab/latents")
