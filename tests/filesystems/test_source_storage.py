"""`source.storage`: a source that is reached in another way than the store."""

import pytest

import latentmill
from support.calls import assert_holds, command, counts, job, run, save_job
from support.data import draw_many, write_folders

EPISODES = draw_many(3, 4)


@pytest.fixture
def source(tmp_path, moto, monkeypatch):
    return moto.upload(write_folders(tmp_path / "source", EPISODES), moto.new_prefix(monkeypatch))


def test_source_and_store_on_different_servers(source, moto, seaweedfs, tmp_path, monkeypatch):
    seaweedfs.new_prefix(monkeypatch)
    store = f"{source}/latents"  # the same bucket name and prefix, on another server
    path = save_job(tmp_path / "job.yaml", job(source, store, storage={"endpoint_url": moto.endpoint}))
    report = run(path, device="cpu,cpu")  # child processes read the source
    assert_holds(latentmill.open(report.uri), EPISODES)
    assert not any("/latents/" in path for _, path in moto.requests[-50:])
    with pytest.raises(latentmill.Error, match="holds no episodes"):
        run(job(source, store))
    assert command("verify", report.uri, "--parity", 1, "--job", path).exit_code == 0
    moto.requests.clear()
    assert command("report", report.uri, "--out", tmp_path / "report.html").exit_code == 0
    assert any(path.endswith(".npy") for _, path in moto.requests)  # found through the manifest
    shown = command("inspect", source, "--set", f"source.storage.endpoint_url={moto.endpoint}").stdout
    assert f"  storage:\n    endpoint_url: {moto.endpoint}\n" in shown


@pytest.mark.parametrize("key", ["anonymous", "requester_pays", "profile"])
def test_every_request_for_the_source_has_the_setting(source, moto, out, tmp_path, monkeypatch, key):
    def require_the_setting(serve, request, respond):
        has_it = {
            "anonymous": "HTTP_AUTHORIZATION" not in request,
            "requester_pays": request.get("HTTP_X_AMZ_REQUEST_PAYER") == "requester",
            "profile": "Credential=partner/" in request.get("HTTP_AUTHORIZATION", ""),
        }
        if not has_it[key]:
            respond("403 Forbidden", [])
            return [b"<Error><Code>AccessDenied</Code></Error>"]
        request.setdefault("HTTP_AUTHORIZATION", "AWS test:signature")  # to moto, the objects are private
        return serve(request, respond)

    (tmp_path / "config").write_text("[profile partner]\naws_access_key_id = partner\naws_secret_access_key = x\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setattr(moto, "meddle", require_the_setting)
    with pytest.raises(latentmill.Error, match="the credentials"):
        run(job(source, out))
    report = run(job(source, out, storage={key: "partner" if key == "profile" else True}))
    assert_holds(latentmill.open(report.uri), EPISODES)
    monkeypatch.setattr(moto, "meddle", None)
    again = run(job(source, out))
    assert (counts(again), again.published) == ((0, 2, 0, 0), False)


@pytest.mark.parametrize(
    ("path", "storage", "complaint"),
    [
        ("s3://lab/a", {"endpoint_url": "https://me:hunter2@s3.invalid"}, "leave out the password"),
        ("s3://lab/a", {"endpoint_url": "https://s3.invalid?sig=hunter2"}, "leave out the password"),
        ("s3://lab/a", {"secret_access_key": "hunter2"}, "is not a known key"),
        ("s3://lab/a", "hunter2", "it takes keys"),
        ("s3://lab/a", {"endpoint_url": "s3.invalid"}, "write the server's address"),
        ("s3://lab/a", {"anonymous": True, "requester_pays": True}, "rules out"),
        ("gs://lab/a", {"profile": "lab"}, "only for a source on s3://."),
        ("gs://lab/a", {"endpoint_url": "https://other.invalid"}, "would send your access token to other.invalid"),
        ("az://lab/a", {"endpoint_url": "https://a.blob.core.windows.net.invalid"}, "would send your access token"),
        ("episodes", {"anonymous": True}, "only for a source on s3:// or gs:// or az://"),
    ],
)
def test_bad_settings_are_refused_and_no_secret_is_shown(tmp_path, path, storage, complaint):
    result = command("run", save_job(tmp_path / "job.yaml", job(path, "out", storage=storage)))
    assert result.exit_code == 2
    assert complaint in result.output
    assert "`source.storage" in result.output
    assert "hunter2" not in result.output
