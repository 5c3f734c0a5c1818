"""Large episodes, whose latents go to the store chunk by chunk."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import latentmill
from latentmill.encoders.runtime import outputs
from latentmill.filesystems.partial_file import PartialFile
from latentmill.pipeline.worker import encoded_episode, latents, memory
from latentmill.store import shards, streaming
from latentmill.store.folder import Folder
from support.calls import IDENTITY, SUMS, assert_holds, assert_statistics, command, counts, job, joined, publish, run
from support.data import draw, draw_many, write_folder, write_folders


@pytest.fixture
def all_streamed(monkeypatch):
    monkeypatch.setattr(encoded_episode, "STREAMED_BYTES", 0)
    monkeypatch.setattr(streaming, "PART_BYTES", 100)
    monkeypatch.setattr(latents, "REDUCED_BYTES", 100)


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=3),
    st.integers(1, 9),
    st.integers(1, 400),
    st.none() | st.fixed_dictionaries({"frames": st.integers(1, 8), "hop": st.integers(1, 8)}),
)
def test_streamed_latents_are_those_of_a_shared_file(lengths, batch, part_bytes, clip):
    with tempfile.TemporaryDirectory() as scratch, mock.patch("os.fsync"):
        source = write_folders(Path(scratch, "source"), draw_many(*lengths))
        dataset = SUMS | {"factory": "support.models:posterior", "clip": clip}
        shared = publish(source, f"{scratch}/shared", dataset)
        with (
            mock.patch.object(encoded_episode, "STREAMED_BYTES", 0),
            mock.patch.object(streaming, "PART_BYTES", part_bytes),
            mock.patch.object(outputs, "SMALL_BYTES", 30),  # so that both ways of reducing are used
        ):
            streamed = latentmill.open(run(job(source, scratch, dataset), batch_size=batch).uri)
        assert streamed.episode_ids == shared.episode_ids
        files = [safetensors.numpy.load_file(path) for path in Path(scratch).glob("set/shards/*latents-*")]
        for name in ("mu", "logvar"):
            np.testing.assert_array_equal(joined(streamed, name), joined(shared, name), strict=True)
            assert_statistics(streamed.stats[name], joined(shared, name), quantiles=False)
            assert sum(len(file.get(f"{name}.frames", ())) for file in files) == len(joined(shared, name))
        assert command("verify", streamed.uri).exit_code == 0


@pytest.mark.slow
def test_a_large_episode_is_uploaded_in_parts_beside_small_ones(tmp_path, store):
    episodes = [draw(3, size=(256, 256)), draw(110, size=(256, 256)), draw(2, size=(256, 256))]
    cache = publish(write_folders(tmp_path / "source", episodes), store, IDENTITY)
    np.testing.assert_array_equal(joined(cache, "latents"), np.concatenate([e["frames"] for e in episodes]))
    kinds = sorted(path.split(".")[-2] for path in Folder(f"{store}/set").list("shards"))
    assert kinds == ["columns", "columns", "latents", "latents-0"]
    assert command("verify", cache.uri).exit_code == 0
    assert len(next(iter(latentmill.Windows(cache, length=50, episodes=["ep_1"])))["latents"]) == 51


@pytest.mark.slow
def test_a_failed_episode_leaves_no_upload_open(tmp_path, moto, monkeypatch):
    monkeypatch.setattr(encoded_episode, "STREAMED_BYTES", 0)
    episodes = draw_many(9, 9)
    episodes[1]["frames"][8, 0, 0, 0] = 255
    store, dataset = moto.new_prefix(monkeypatch), SUMS | {"factory": "support.models:raising"}
    report = run(job(write_folders(tmp_path / "source", episodes), store, dataset), batch_size=3)
    assert_holds(latentmill.open(report.uri), episodes[:1])
    assert "Uploads" not in moto.client.list_multipart_uploads(Bucket="lab")


def test_latents_reach_the_store_before_the_episode_is_encoded_to_its_end(tmp_path, out, all_streamed, monkeypatch):
    events, write, add = [], PartialFile.write, encoded_episode.EncodedEpisode.add
    monkeypatch.setattr(PartialFile, "write", lambda self, *a: events.append(self._target) or write(self, *a))
    monkeypatch.setattr(encoded_episode.EncodedEpisode, "add", lambda *a: events.append("latents arrive") or add(*a))
    run(job(write_folders(tmp_path / "source", draw_many(200)), out), batch_size=10)
    first_write = next(index for index, event in enumerate(events) if "latents-0" in event)
    assert "latents arrive" in events[first_write:]


def test_removing_a_large_episode_reads_no_latents(tmp_path, out, all_streamed, monkeypatch):
    run(spec := job(write_folders(tmp_path / "source", episodes := draw_many(*range(3, 9))), out))
    read, real = [], shards.read_slices
    monkeypatch.setattr(shards, "read_slices", lambda folder, s: read.append(s[0].file) or real(folder, s))
    report = run(spec, overrides={"source.exclude": "ep_0"})
    assert_holds(latentmill.open(report.uri), episodes[1:])
    assert read
    assert not [path for path in read if "latents" in path]
    assert command("gc", out / "set", "--keep", 1, "--keep-days", 0).exit_code == 0
    assert (len(list(out.glob("set/receipts/*"))), len(list(out.glob("set/shards/*")))) == (5, 10)


def test_a_file_that_gc_deletes_while_it_is_written_still_appears(tmp_path):
    file = PartialFile(str(tmp_path / "a"))
    file.write(1, 2, [memoryview(b"cd")])
    next(tmp_path.glob(".partial*")).unlink()
    file.write(0, 0, [memoryview(b"a"), memoryview(b"b")])
    assert file.finish()
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a", b"abcd")]


def test_a_video_model_s_episodes_must_fit_the_host_s_memory(tmp_path, out, monkeypatch):
    monkeypatch.setattr(memory, "memory_bytes", lambda: 40 * 16 * 16 * 3)
    source = write_folders(tmp_path / "source", episodes := draw_many(*[9] * 12))
    write_folder(source / "long", draw(21))
    dataset = SUMS | {"factory": "support.models:video_sums", "options": {"stride": 1}, "time_stride": 1}
    report = run(job(source, out, dataset))
    assert_holds(latentmill.open(report.uri), episodes)
    assert "21 frames at once" in report.failed[0]["reason"]
    assert counts(run(job(source, out, dataset | {"clip": {"frames": 9}}))) == (13, 0, 0, 0)
