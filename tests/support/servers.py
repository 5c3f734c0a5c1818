"""S3 servers on loopback, and a small disk that can really fill up."""

import json
import logging
import shutil
import subprocess
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path

import boto3
from botocore.config import Config

import services
from support.needs import lacking


class S3Server:
    endpoint: str

    @property
    def client(self):
        # SeaweedFS stalls once, soon after its start.
        config = Config(retries={"total_max_attempts": 1}, read_timeout=60)
        return boto3.client("s3", endpoint_url=self.endpoint, config=config)

    def new_prefix(self, monkeypatch):
        monkeypatch.setenv("AWS_ENDPOINT_URL", self.endpoint)
        return f"s3://lab/{uuid.uuid4().hex}"

    def upload(self, path, uri):
        client = self.client
        for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
            key = uri.removeprefix("s3://lab/") + ("" if file == path else f"/{file.relative_to(path)}")
            client.put_object(Bucket="lab", Key=key, Body=file.read_bytes())
        return uri


class Moto(S3Server):
    """Keeps a list of its requests. `meddle` may change a request before it is served."""

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.requests, self.meddle = [], None
        application = DomainDispatcherApplication(create_backend_app)

        def serve(request, respond):
            self.requests.append((request["REQUEST_METHOD"], request["PATH_INFO"]))
            return self.meddle(application, request, respond) if self.meddle else application(request, respond)

        self._server = make_server("127.0.0.1", 0, serve, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.client.create_bucket(Bucket="lab")

    def stop(self):
        self._server.shutdown()


class SeaweedFS(services.SeaweedFS, S3Server):
    """The user `test` may do anything, and the user `limited` only what a bucket policy allows."""

    def __init__(self, folder, volumes=None):
        if services.find_weed() is None:
            lacking("SeaweedFS: run `make seaweedfs`")
        identities = [
            {"name": name, "credentials": [{"accessKey": name, "secretKey": "testsecret"}], "actions": actions}
            for name, actions in (("test", ["Admin"]), ("limited", []))
        ]
        self._users = folder / "users.json"
        self._users.write_text(json.dumps({"identities": identities}))
        super().__init__(folder, volumes)

    def start(self):
        self._command = list(dict.fromkeys([*self._command, f"-s3.config={self._users}"]))
        super().start()


@contextmanager
def small_disk(folder, megabytes):
    """A tmpfs in a mount namespace of its own, which ends with its process."""
    if not shutil.which("unshare"):
        lacking("Linux's unshare")
    folder.mkdir()
    script = f'mount -t tmpfs -o size={megabytes}m tmpfs "$0" && echo mounted && exec cat'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder], **pipes) as holder:
        if holder.stdout.readline() != b"mounted\n":
            lacking("the right to make a mount namespace")
        yield Path(f"/proc/{holder.pid}/root{folder}")


def fill(disk, leave):
    """Use all but `leave` bytes, and return the file whose removal frees them again."""
    (ballast := disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - leave))
    return ballast
