"""What is particular to Lance: versions, fragments, blobs, and its own access to buckets."""

import os
import re
import shutil
import sys

import numpy as np
import pyarrow as pa
import pytest

import latentmill
from latentmill.config.job import SourceSpec
from latentmill.core.errors import EpisodeError, MachineError
from latentmill.pipeline.planning.listing import Listing
from latentmill.sources.filetypes.lance_access import explained
from latentmill.sources.filetypes.lance_tables import Tables
from latentmill.sources.formats.swm.in_lance import SwmLance
from support import clouds, formats, labs
from support.calls import LENIENT, NUMBERS, counts, job, publish, run
from support.formats import counting

lance = pytest.importorskip("lance")

BOTH = pytest.mark.parametrize("filmed", [False, True])


def data_file(table, fragment):
    return table / "data" / lance.dataset(table).get_fragments()[fragment].data_files()[0].path


def appended(root, episodes, filmed=False):
    for index, episode in enumerate(episodes):
        labs.swm_lance(root, [episode], filmed, first=index)
    return root


@BOTH
@pytest.mark.parametrize("path", ["", "push.lance"])
def test_an_append_reads_and_encodes_only_the_new_episodes(tmp_path, out, filmed, path):
    episodes = counting(5, 6, 4)
    run(spec := job(labs.swm_lance(tmp_path / "source", episodes[:2], filmed) / path, out, NUMBERS, cameras="cam0"))
    before = Listing(SourceSpec(**spec["source"] | {"path": str(tmp_path / "source" / path)})).stamps
    labs.swm_lance(tmp_path / "source", episodes[2:], filmed, first=2)
    assert (
        before.items()
        < Listing(SourceSpec(**spec["source"] | {"path": str(tmp_path / "source" / path)})).stamps.items()
    )
    assert counts(report := run(spec)) == (1, 2, 0, 0)
    cache = latentmill.open(report.uri)
    assert cache.episode_ids == [f"{n}" if path else f"push/{n}" for n in range(3)]
    assert (cache[2]["latents"][:, 0].tolist(), cache.episodes["task"][2]) == ([11, 12, 13, 14], "task 2")


@BOTH
def test_an_append_to_lerobot_encodes_only_the_new_episodes(tmp_path, out, filmed):
    episodes = counting(7, 7, 4)
    whole = labs.lerobot_lance(tmp_path / "whole", episodes, filmed)
    shutil.copytree(whole, source := tmp_path / "source")
    shutil.copytree(
        labs.lerobot_lance(tmp_path / "part", episodes[:2], filmed) / "meta", source / "meta", dirs_exist_ok=True
    )
    assert re.search("Not read: episodes 2 of", " ".join(run(job(source, out, NUMBERS)).warnings))
    lance.dataset(source / "pick.lance").delete("episode_index = 2")
    labs.append(source / "pick.lance", lance.dataset(whole / "pick.lance").to_table(filter="episode_index = 2"))
    shutil.copytree(whole / "meta", source / "meta", dirs_exist_ok=True)
    assert counts(run(job(source, out, NUMBERS))) == (1, 2, 0, 0)


@BOTH
def test_deleting_and_compacting_encode_nothing(tmp_path, out, filmed):
    run(spec := job(source := appended(tmp_path / "source", counting(5, 6, 4), filmed), out, NUMBERS, LENIENT))
    for table in source.iterdir():
        lance.dataset(table).optimize.compact_files()
    assert counts(run(spec)) == (0, 3, 0, 0)
    for table in source.iterdir():
        lance.dataset(table).delete("episode_idx = 0")
    assert counts(report := run(spec)) == (0, 2, 1, 0)
    assert latentmill.open(report.uri)[0]["latents.cam0"][:, 0].tolist() == list(range(5, 11))


def test_an_edit_beside_the_named_table_is_noticed(tmp_path, out):
    run(spec := job(labs.swm_lance(tmp_path / "source", counting(3)) / "push.lance", out, NUMBERS))
    lance.dataset(tmp_path / "source/push_episodes.lance").update({"task": "'edited'"})
    assert (report := run(spec)).encoded == 0
    assert latentmill.open(report.uri).episodes["task"][0] == "edited"


def test_episodes_may_cross_fragments_and_outgrow_one_read(tmp_path, read):
    found = read(labs.swm_lance(tmp_path, counting(90, 3, 20), max_rows_per_file=50))
    assert list(found.numbers.values()) == [list(range(90)), [90, 91, 92], list(range(93, 113))]


def test_an_episode_that_runs_into_a_damaged_file_fails(tmp_path, read):
    labs.swm_lance(tmp_path, counting(3, 4, 5, 2), max_rows_per_file=5)
    os.truncate(file := data_file(tmp_path / "push.lance", 1), 100)
    found = read(tmp_path)
    assert found.numbers == {"push/0": [0, 1, 2], "push/3": [12, 13]}
    assert str(file) in found.failed["push/1"]
    assert "rows are missing" in found.failed["push/2"]


@pytest.mark.parametrize("harm", ["cut", "foreign", "missing"])
@pytest.mark.parametrize("table", ["push", "push_videos", "push_episodes", "pick"])
def test_a_bad_data_file_fails_by_name(tmp_path, out, table, harm):
    episodes, source = counting(3, 6, 2), tmp_path / "source"
    labs.lerobot_lance(source, episodes) if table == "pick" else appended(source, episodes, table == "push_videos")
    data = (file := data_file(source / f"{table}.lance", 1)).read_bytes()
    file.unlink()
    if harm != "missing":
        file.write_bytes(data[:-9] if harm == "cut" else np.random.default_rng(0).bytes(len(data)))
    cache = publish(source, out, NUMBERS, LENIENT)
    assert [episode[f"latents.{cache.cameras[0]}"][:, 0].tolist() for episode in cache] == [[0, 1, 2], [9, 10]]
    assert [str(file) in failure["reason"] and ".rs:" not in failure["reason"] for failure in cache.failures] == [True]
    file.write_bytes(data)
    assert counts(run(job(source, out, NUMBERS, LENIENT))) == (1, 2, 0, 0)


def test_a_foreign_or_cut_table_fails_alone(tmp_path, read):
    shutil.copytree(labs.swm_lance(tmp_path, counting(3)) / "push.lance", tmp_path / "cut.lance")
    os.truncate(next(tmp_path.glob("cut.lance/_versions/*.manifest")), 50)
    labs.append(tmp_path / "index.lance", pa.table({"embedding": [1.0]}))
    found = read(tmp_path)
    assert list(found.episodes) == ["push/0"]
    assert re.search(r"cut\.lance is truncated", found.failed["cut"])
    assert re.search(r"index\.lance has no column `episode_idx`", found.failed["index"])


def test_a_bad_or_absent_video_fails_its_episode(tmp_path, read):
    labs.swm_lance(tmp_path, counting(3, 4, 2, 5), filmed=True)
    lance.dataset(videos := tmp_path / "push_videos.lance").delete("episode_idx < 2 and video_key = 'cam0'")
    keys = [{"episode_idx": number, "video_key": "cam0"} for number in (0, 2)]
    labs.append_videos(videos, keys, [b"not a video", b"twice"])
    found = read(tmp_path)
    assert list(found.episodes) == ["push/3"]
    reasons = r"push_videos\.lance.*`cam0`.* damaged", "lacks .*`cam0`", "more than once"
    assert all(re.search(pattern, found.failed[f"push/{n}"]) for n, pattern in enumerate(reasons))
    assert len(read(tmp_path, cameras="cam1").episodes) == 4


def test_a_large_video_lies_in_a_file_of_its_own(tmp_path, read):
    (episode,) = counting(12)
    episode["cameras"] = {"noise": np.random.default_rng(0).integers(0, 255, (12, 128, 128, 3), np.uint8)}
    labs.swm_lance(tmp_path, [episode], filmed=True)
    assert (len(read(tmp_path).episodes["push/0"]["frames"]), read(tmp_path).said) == (12, "")
    before = Listing(SourceSpec(path=str(tmp_path))).stamps
    os.truncate(next(tmp_path.rglob("*.blob")), 1000)
    assert "push_videos.lance" in read(tmp_path).failed["push/0"]
    assert Listing(SourceSpec(path=str(tmp_path))).stamps != before


def test_rows_that_moved_after_the_listing_are_not_read(tmp_path):
    listing = Listing(SourceSpec(path=str(labs.swm_lance(tmp_path, counting(3, 3, 3)))))
    ref = listing.episodes["push/1"]
    lance.dataset(tmp_path / "push.lance").delete("episode_idx = 0")
    with pytest.raises(EpisodeError, match="rewritten after it was listed"):
        SwmLance(listing.spec).read(ref)


def test_text_may_be_a_column(tmp_path, read):
    shutil.rmtree(labs.swm_lance(tmp_path, counting(3)) / "push_episodes.lance")
    lance.dataset(tmp_path / "push.lance").add_columns({"task": "'push it'"})
    assert read(tmp_path).episodes["push/0"]["task text"] == "push it"


def test_lerobot_columns_get_their_names_and_shapes_back(tmp_path, read):
    found = read(labs.lerobot_lance(tmp_path, counting(3))).episodes["0"]
    assert (found["next.done"].shape, found["pose"].shape) == ((3,), (3, 2, 1))
    assert "Name the folder that holds both" in read(tmp_path / "pick.lance").refusal


@pytest.mark.parametrize(("write", "expected"), [(formats.flat_hdf5, "flat_hdf5"), (formats.lerobot_v3, "lerobot")])
def test_a_conversion_beside_a_source_does_not_replace_its_recorded_format(tmp_path, read, write, expected):
    labs.swm_lance(write(tmp_path, episodes := counting(3, 2)), episodes)
    listing = Listing(SourceSpec(path=str(tmp_path)))
    listing.recorded_formats.add(expected)
    assert listing.format == expected
    assert f"could be read as {expected} or swm_lance" in read(tmp_path).refusal


@pytest.mark.parametrize(("write", "expected"), [(formats.videos, "videos"), (formats.episode_files, "episodes")])
def test_an_index_of_loose_files_does_not_replace_them(tmp_path, write, expected):
    labs.append(write(tmp_path, counting(3, 2)) / "index.lance", pa.table({"embedding": [1.0]}))
    assert Listing(SourceSpec(path=str(tmp_path))).format == expected


def test_without_the_library_the_extra_is_named(tmp_path, read, monkeypatch):
    labs.swm_lance(tmp_path, counting(3))
    monkeypatch.setitem(sys.modules, "lance", None)
    assert "pip install '.[lance]'" in read(tmp_path).refusal


@pytest.fixture
def on_moto(tmp_path, moto, monkeypatch):
    """A table on a server that the environment does not name, and the headers of Lance's requests to it."""
    uri = moto.upload(labs.swm_lance(tmp_path / "source", counting(3, 2)), f"s3://lab/{tmp_path.name}")
    requests = []

    def record(application, request, respond):
        if "botocore" not in request.get("HTTP_USER_AGENT", "").lower():
            requests.append(dict(request))
        request.setdefault("HTTP_AUTHORIZATION", "AWS4-HMAC-SHA256 Credential=a/1/us-east-1/s3/aws4_request")
        return application(request, respond)

    monkeypatch.setattr(moto, "meddle", record)
    return uri, requests


@pytest.mark.parametrize(
    ("settings", "key"),
    [({}, "test"), ({"anonymous": True}, None), ({"profile": "lab"}, "labkey"), ({"requester_pays": True}, "test")],
)
def test_lance_gets_the_storage_settings(tmp_path, moto, on_moto, read, monkeypatch, settings, key):
    (tmp_path / "keys").write_text("[lab]\naws_access_key_id = labkey\naws_secret_access_key = labsecret\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    uri, requests = on_moto
    found = read(f"{uri}/push.lance", storage=settings | {"endpoint_url": moto.endpoint})
    assert (found.numbers, found.episodes["1"]["task text"]) == ({"0": [0, 1, 2], "1": [3, 4]}, "task 1")
    signers = {re.search("Credential=([^/]*)|$", request.get("HTTP_AUTHORIZATION", ""))[1] for request in requests}
    assert signers == {key}
    assert {"HTTP_X_AMZ_REQUEST_PAYER" in request for request in requests} == {"requester_pays" in settings}


def test_a_refused_request_is_not_the_episodes_fault(moto, on_moto, monkeypatch):
    def refuse(application, request, respond):
        if "/data/" not in request["PATH_INFO"]:
            return application(request, respond)
        respond("403 Forbidden", [])
        return [b""]

    monkeypatch.setattr(moto, "meddle", refuse)
    with pytest.raises(MachineError, match=r"push\.lance/data/"):
        _ = Listing(SourceSpec(path=on_moto[0], storage={"endpoint_url": moto.endpoint})).episodes


@pytest.mark.parametrize("access", ["key", "token", "anonymous"])
def test_it_is_read_from_azure(tmp_path, azure, monkeypatch, read, access):
    from azure.storage.blob import generate_container_sas

    uri, keys = azure.new_prefix(monkeypatch), {}
    if access == "anonymous":
        azure.client.create_container("tables", public_access="container")
        uri, keys = "az://tables/all", {"storage": {"anonymous": True, "endpoint_url": azure.endpoint}}
    clouds.upload(labs.swm_lance(tmp_path, counting(3, 2), filmed=True), uri)
    if access == "token":
        token = generate_container_sas("account", "lab", azure.key, permission="rl", expiry="2999-01-01T00:00:00Z")
        connection = f"BlobEndpoint={azure.endpoint};SharedAccessSignature={token}"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
    found = read(uri, **keys)
    assert (found.numbers, found.said) == ({"push/0": [0, 1, 2], "push/1": [3, 4]}, "")


def test_lance_gets_the_storage_settings_for_google(moto, on_moto):
    """Lance uses Google's XML API, which the emulator lacks and which is S3's for these requests."""
    uri = on_moto[0].replace("s3://", "gs://")
    tables = Tables(SourceSpec(path=uri, storage={"anonymous": True, "endpoint_url": moto.endpoint}))
    assert "step_idx" in tables[f"{uri}/push.lance"].schema.names
    assert {"HTTP_AUTHORIZATION" in request for request in on_moto[1]} == {False}


def test_an_error_shows_no_token():
    failure = "Generic MicrosoftAzure error: GET http://127.0.0.1/lab/a?sv=1&sig=secret in 1s, /src/store.rs:1:2"
    with pytest.raises(MachineError, match=r"lab/a in 1s\. Check"), explained("az://lab/a"):
        raise ValueError(failure)


def test_a_worker_without_credentials_ends_the_run(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(MachineError, match="Cannot get credentials"):
        Tables(SourceSpec(path="s3://lab/a"))["s3://lab/a/push.lance"]
