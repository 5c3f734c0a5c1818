"""What the clouds' own docs say, and their emulators do not enforce."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socket import SO_RCVBUF, SOL_SOCKET

import pytest
import requests
from botocore.client import BaseClient
from botocore.exceptions import ClientError

import latentmill
from latentmill.filesystems import connect
from support.calls import assert_holds, counts, job, run
from support.data import draw_many, write_folders, write_hdf5

EPISODES = draw_many(3, 4, 5)


def archive(moto, uri):
    key = uri.removeprefix("s3://lab/")
    body = moto.client.get_object(Bucket="lab", Key=key)["Body"].read()
    moto.client.put_object(Bucket="lab", Key=key, Body=body, StorageClass="GLACIER")
    return key


@pytest.mark.parametrize(("file", "episode"), [("ep_1/frames.npy", "ep_1"), ("ep_1.h5", "ep_1")])
def test_an_archived_file_costs_only_its_episodes_until_it_is_restored(tmp_path, out, moto, monkeypatch, file, episode):
    if file.endswith(".h5"):
        (tmp_path / "source").mkdir()
        for index, own in enumerate(EPISODES):
            write_hdf5(tmp_path / f"source/ep_{index}.h5", [own])
    else:
        write_folders(tmp_path / "source", EPISODES)
    source = moto.upload(tmp_path / "source", moto.new_prefix(monkeypatch))
    key = archive(moto, f"{source}/{file}")
    assert counts(report := run(job(source, out))) == (2, 0, 0, 1)
    assert f"{file} is archived" in report.failed[0]["reason"]
    moto.client.restore_object(Bucket="lab", Key=key, RestoreRequest={"Days": 1})
    assert_holds(latentmill.open(run(job(source, out), episodes=[episode]).uri), EPISODES)


def test_an_archived_shard_file_blames_no_episode(tmp_path, moto, monkeypatch):
    source, store = write_folders(tmp_path / "source", EPISODES), moto.new_prefix(monkeypatch)
    run(job(source, store))
    archive(moto, next(file.uri for file in connect(store).walk(store) if ".latents." in file.uri))
    (source / "ep_0/frames.npy").touch()
    with pytest.raises(latentmill.Error, match="keep the store out of archives"):
        run(job(source, store))


def test_a_directory_bucket_is_listed_only_by_folder(tmp_path, moto, monkeypatch):
    def as_express(client, operation, arguments, call=BaseClient._make_api_call):
        if operation == "ListObjectsV2" and ("StartAfter" in arguments or not arguments["Prefix"].endswith("/")):
            raise ClientError({"Error": {"Code": "InvalidRequest"}}, operation)
        return call(client, operation, arguments | {"Bucket": "lab"})

    source = moto.upload(write_folders(tmp_path / "source", EPISODES), moto.new_prefix(monkeypatch))
    monkeypatch.setattr(BaseClient, "_make_api_call", as_express)
    report = run(job(source.replace("//lab/", "//lab--usw2-az1--x-s3/"), tmp_path / "out"))
    assert_holds(latentmill.open(report.uri), EPISODES)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_an_upload_may_take_longer_than_the_connection_timeout(scheme, monkeypatch, request):
    data, received = bytes(range(256)) * 2**15, []

    class Slow(BaseHTTPRequestHandler):
        def do_PUT(self):
            body, size = b"", int(self.headers["Content-Length"])
            while len(body) < size:
                time.sleep(0.1)
                body += self.rfile.read(min(2**18, size - len(body))) or bytes(size)
            received.append(data in body)
            self.send_response(201 if scheme == "az" else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"name": "a"}).encode())

        do_POST = do_PUT

        def log_message(self, *arguments):
            pass

    def impatient(adapter, prepared, *arguments, send=requests.adapters.HTTPAdapter.send, **options):
        return send(adapter, prepared, *arguments, **options | {"timeout": (1.2, 30)})

    request.addfinalizer((server := ThreadingHTTPServer(("127.0.0.1", 0), Slow)).shutdown)
    server.socket.setsockopt(SOL_SOCKET, SO_RCVBUF, 2**16)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"BlobEndpoint={endpoint}/a;SharedAccessSignature=sig=a")
    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", impatient)
    assert connect(f"{scheme}://lab").create(f"{scheme}://lab/a", data)
    assert received == [True]
