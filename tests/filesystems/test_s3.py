import pytest

import latentmill
from latentmill.core.errors import MachineError
from latentmill.filesystems.bucket import Bucket
from latentmill.pipeline.worker import writer
from support.calls import assert_holds, job, publish, run
from support.data import draw_many, write_folders

EPISODES = draw_many(3, 4)


@pytest.fixture
def source(tmp_path):
    return write_folders(tmp_path / "source", EPISODES)


def test_a_store_that_ignores_create_if_absent_is_refused(source, moto, monkeypatch):
    def ignore_the_condition(serve, request, respond):
        request.pop("HTTP_IF_NONE_MATCH", None)
        return serve(request, respond)

    store = moto.new_prefix(monkeypatch)
    monkeypatch.setattr(moto, "meddle", ignore_the_condition)
    with pytest.raises(latentmill.Error, match="If-None-Match"):
        run(job(source, store))
    with pytest.raises(FileNotFoundError):
        latentmill.open(f"{store}/set")


@pytest.mark.slow
def test_a_write_whose_reply_is_lost_counts_once(source, moto, monkeypatch):
    def lose_each_first_reply(serve, request, respond):
        if request["REQUEST_METHOD"] != "PUT" or moto.requests.count(("PUT", request["PATH_INFO"])) > 1:
            return serve(request, respond)
        list(serve(request, lambda *_: None))
        respond("503 Slow Down", [])
        return [b"<Error><Code>SlowDown</Code></Error>"]

    monkeypatch.setattr(moto, "meddle", lose_each_first_reply)
    report = run(job(source, moto.new_prefix(monkeypatch)))
    assert (report.version, report.published) == (1, True)
    assert_holds(latentmill.open(report.uri), EPISODES)


def test_after_an_unclear_error_the_writer_finds_its_own_commit(source, moto, monkeypatch):
    def create(bucket, uri, data, real=Bucket.create):
        created = real(bucket, uri, data)
        if uri.endswith("1.json") and "/log/" in uri:
            raise MachineError("timed out")
        return created

    monkeypatch.setattr(Bucket, "create", create)
    assert run(job(source, moto.new_prefix(monkeypatch))).published


def test_open_makes_four_requests_however_many_shards_there_are(tmp_path, moto, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_EPISODES", 1)
    uri = run(job(write_folders(tmp_path / "source", draw_many(*[2] * 12)), moto.new_prefix(monkeypatch))).uri
    moto.requests.clear()
    assert len(latentmill.open(uri).episode_ids) == 12
    assert len(moto.requests) == 4


def test_a_missing_bucket_is_named(source, moto, monkeypatch):
    moto.new_prefix(monkeypatch)
    with pytest.raises(latentmill.Error, match="bucket does not exist"):
        run(job(source, "s3://absent/latents"))


def test_endpoint_and_credentials_come_from_a_profile(source, tmp_path, seaweedfs, monkeypatch):
    store = seaweedfs.new_prefix(monkeypatch)
    profile = "[profile {}]\nendpoint_url = {}\naws_access_key_id = test\naws_secret_access_key = {}\n"
    profiles = (
        profile.format(name, seaweedfs.endpoint, key) for name, key in (("lab", "testsecret"), ("old", "hunter2"))
    )
    (tmp_path / "config").write_text("".join(profiles))
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert_holds(publish(source, store), EPISODES)
    monkeypatch.setenv("AWS_PROFILE", "old")
    with pytest.raises(latentmill.Error, match="the credentials") as refusal:
        latentmill.open(f"{store}/set")
    assert not isinstance(refusal.value, FileNotFoundError)
    assert "hunter2" not in str(refusal.value)
