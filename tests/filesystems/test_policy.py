"""A user whose IAM policy is limited to the source's and the store's prefixes. SeaweedFS enforces it."""

import json
import re

import boto3
import pytest
from botocore.exceptions import ClientError

import latentmill
from latentmill.filesystems import connect
from support.calls import assert_holds, command, counts, job, run
from support.data import draw_many, write_folders
from support.needs import ROOT


@pytest.fixture
def policy(seaweedfs):
    """The manual's policy, on prefixes below `limited/`."""
    text = re.search(r"```json\n(.*?)```", (ROOT / "docs/storage.md").read_text(), re.DOTALL)[1]
    policy = json.loads(re.sub(r"(episodes|latents)/\*", r"limited/\g<0>", text))
    # Unlike AWS, SeaweedFS takes a listed prefix for a resource, and does not count multipart uploads as PutObject.
    listing, _, writing = policy["Statement"]
    listing["Resource"] += ["arn:aws:s3:::lab/*"]
    writing["Action"] += ["s3:CreateMultipartUpload", "s3:UploadPart", "s3:CompleteMultipartUpload"]
    for statement in policy["Statement"]:
        statement["Principal"] = "arn:aws:iam::000000000000:user/limited"
    (admin := seaweedfs.client).put_bucket_policy(Bucket="lab", Policy=json.dumps(policy))
    yield
    admin.delete_bucket_policy(Bucket="lab")


def test_a_run_and_its_upkeep_need_only_two_prefixes(tmp_path, seaweedfs, policy, monkeypatch):
    source, episodes = "s3://lab/limited/episodes", draw_many(3, 4, 5)
    private = seaweedfs.upload(write_folders(tmp_path / "source", episodes), seaweedfs.new_prefix(monkeypatch))
    seaweedfs.upload(tmp_path / "source", source)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "limited")
    client = boto3.Session().client("s3")
    for request in (
        lambda: client.head_bucket(Bucket="lab"),
        lambda: client.head_object(Bucket="lab", Key="limited/episodes"),
        lambda: client.list_objects_v2(Bucket="lab", Prefix="limited/episodes"),
        lambda: client.put_object(Bucket="lab", Key="limited/episodes/new", Body=b""),
    ):
        with pytest.raises(ClientError, match=r"403|AccessDenied"):
            request()

    assert counts(run(job(source, "s3://lab/limited/latents", exclude="ep_2"))) == (2, 0, 0, 0)
    assert counts(report := run(job(source, "s3://lab/limited/latents"))) == (1, 2, 0, 0)
    uri = report.uri.partition("@")[0]
    for arguments in (("inspect", source), ("gc", uri, "--keep", 1, "--keep-days", 0), ("verify", uri), ("show", uri)):
        assert command(*arguments).exit_code == 0
    assert_holds(latentmill.open(uri), episodes)
    (upload := connect(uri).start_upload(f"{uri}/large")).write(0, 0, [memoryview(b"part")])
    assert upload.finish()
    connect(uri).start_upload(f"{uri}/given up").discard()

    for outside in (job(private, "s3://lab/limited/latents"), job(source, private)):
        with pytest.raises(latentmill.Error, match="the credentials"):
            run(outside)


def test_a_server_may_answer_403_for_what_is_absent(moto, monkeypatch):
    def refuse_objects(serve, request, respond):
        if "list-type" in request["QUERY_STRING"]:
            return serve(request, respond)
        respond("403 Forbidden", [])
        return [b"<Error><Code>AccessDenied</Code></Error>"]

    files = connect(prefix := moto.new_prefix(monkeypatch))
    files.create(f"{prefix}/a1", b"")
    monkeypatch.setattr(moto, "meddle", refuse_objects)
    assert files.stat(f"{prefix}/a") is None
    with pytest.raises(FileNotFoundError):
        files.read(f"{prefix}/a")
    for method in (files.stat, files.read):  # a file that exists is never taken for absent
        with pytest.raises(latentmill.Error, match="the credentials"):
            method(f"{prefix}/a1")
