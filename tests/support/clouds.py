"""Emulators of Google Cloud Storage and Azure Blob Storage on loopback, each with a bucket named `lab`."""

import base64
import io
import logging
import os
import shutil
import sys
import threading
import uuid
from functools import partial
from http.server import HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import httpx
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

import services
from support.needs import lacking


class Emulator:
    scheme: str
    environment: dict[str, str]

    def new_prefix(self, monkeypatch):
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        return f"{self.scheme}://lab/{uuid.uuid4().hex}"


class Azurite(services.Service, Emulator):
    """Microsoft's emulator. It checks signatures and conditions."""

    scheme = "az"

    def __init__(self, folder):
        from azure.storage.blob import BlobServiceClient

        path = os.pathsep.join([f"{sys.prefix}/azurite/bin", os.environ["PATH"]])
        if (program := shutil.which("azurite-blob", path=path)) is None:
            lacking("Azurite: run `make azurite`")
        [port], self.key = services.free_ports(1), base64.b64encode(b"testsecret").decode()
        self.endpoint = f"http://127.0.0.1:{port}/account"
        connection = f"AccountName=account;AccountKey={self.key};BlobEndpoint={self.endpoint}"
        self.environment = {"AZURE_STORAGE_CONNECTION_STRING": connection}
        command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--disableTelemetry", "--silent"]
        command += ["--inMemoryPersistence", "--skipApiVersionCheck"]
        super().__init__(command, folder / "azurite.log", {"PATH": path, "AZURITE_ACCOUNTS": f"account:{self.key}"})
        self.wait_until(lambda: httpx.get(self.endpoint, trust_env=False))
        self.client = BlobServiceClient.from_connection_string(connection)
        self.client.create_container("lab")


class Gcs(Emulator):
    """gcp-storage-emulator, which ignores `ifGenerationMatch`. With `has_conditions`, the classes below enforce it."""

    scheme = "gs"

    def __init__(self, has_conditions=True):
        logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
        storage = (_ConditionalStorage if has_conditions else Storage)(use_memory_fs=True)
        storage.create_bucket("lab", {"name": "lab"})
        self._server = _OneRequestAtATime(("127.0.0.1", 0), partial(_Handler, storage))
        self.requests = self._server.requests = []
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {"STORAGE_EMULATOR_HOST": self.endpoint}
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def stop(self):
        self._server.shutdown()


class RunningGcs(Emulator):
    """An emulator that the developer has started, such as Google's storage-testbench."""

    scheme = "gs"

    def __init__(self, port):
        self.endpoint = f"http://127.0.0.1:{port}"
        self.environment = {"STORAGE_EMULATOR_HOST": self.endpoint}
        httpx.post(f"{self.endpoint}/storage/v1/b?project=test", json={"name": "lab"}, trust_env=False)

    def stop(self):
        pass


def upload(path, uri):
    from latentmill.filesystems import connect

    for file in filter(Path.is_file, path.rglob("*")):
        assert connect(uri).create(f"{uri}/{file.relative_to(path)}", file.read_bytes())
    return uri


class _PreconditionError(Exception):
    pass


class _ConditionalStorage(Storage):
    generation = None  # that the current request asks for; 0 stands for no object

    def create_file(self, bucket, name, *rest):
        self._check(bucket, name)
        return super().create_file(bucket, name, *rest)

    def get_file(self, bucket, name, *rest, **options):
        data = super().get_file(bucket, name, *rest, **options)
        self._check(bucket, name)
        return data

    def _check(self, bucket, name):
        try:
            found = self.get_file_obj(bucket, name)["generation"]
        except NotFound:
            found = "0"
        if self.generation not in (None, found):
            raise _PreconditionError


class _Handler(RequestHandler):
    def parse_request(self):
        if not super().parse_request():
            return False
        self.server.requests.append(self.path)
        self.storage.generation = parse_qs(urlsplit(self.path).query).get("ifGenerationMatch", [None])[0]
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        self.rfile = io.BytesIO(body)
        return len(body) == size  # the emulator would store what a killed client had sent so far

    def handle_one_request(self):
        try:
            super().handle_one_request()
        except _PreconditionError:
            self.send_error(412)


class _OneRequestAtATime(HTTPServer):
    request_queue_size = 256
