"""Training from S3 through the disk cache, and reading while others publish and collect."""

from collections import Counter

import numpy as np
import pytest
from torch.utils.data import DataLoader

import latentmill
from latentmill import Windows
from latentmill.pipeline.worker import writer
from support.calls import IDENTITY, command, job, run
from support.data import draw, draw_many, flip_bit, write_folder, write_folders

pytestmark = pytest.mark.slow  # these start an S3 server
LATENTS = {"length": 2, "fields": ["latents"]}


@pytest.fixture
def remote(moto, tmp_path, monkeypatch):
    """24 episodes in 12 shard files of 12 kB."""
    monkeypatch.setattr(writer, "SHARD_EPISODES", 2)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    episodes = draw_many(*[8] * 24)
    spec = job(write_folders(tmp_path / "source", episodes), moto.new_prefix(monkeypatch), IDENTITY)
    uri = run(spec).uri
    moto.requests.clear()
    return uri, spec, episodes


def fetched(moto):
    found = Counter(path for method, path in moto.requests if method == "GET" and ".latents" in path)
    moto.requests.clear()
    return list(found.values())


def checked_epoch(loader, episodes):
    seen = []
    for batch in loader:
        for latents, episode, start in zip(*(batch[key] for key in ("latents", "episode", "start")), strict=True):
            np.testing.assert_array_equal(latents, episodes[episode]["frames"][start : start + 3])
            seen.append((int(episode), int(start)))
    return seen


def test_a_new_version_fetches_only_its_new_shards(moto, remote, tmp_path):
    uri, spec, episodes = remote
    checked_epoch(DataLoader(Windows(latentmill.open(uri), **LATENTS), 16, num_workers=2), episodes)
    assert fetched(moto) == [1] * 12
    write_folder(tmp_path / "source/ep_24", new := draw(5))
    newer = run(spec).uri
    fetched(moto)
    assert (
        len(checked_epoch(DataLoader(Windows(latentmill.open(newer), **LATENTS), 16), [*episodes, new])) == 24 * 6 + 3
    )
    assert fetched(moto) == [1]


def test_a_damaged_copy_is_fetched_again_and_a_damaged_shard_is_an_error(moto, remote, tmp_path):
    uri, _, episodes = remote
    cache = latentmill.open(uri, cache_dir=tmp_path / "copies")
    for reader in (
        lambda: checked_epoch(DataLoader(Windows(cache, **LATENTS), 16), episodes),
        lambda: [e["latents"] for e in cache],
    ):
        Windows(cache, **LATENTS)
        fetched(moto)
        flip_bit(next((tmp_path / "copies").glob("*.shard")), -1)
        reader()
        assert sum(fetched(moto)) in (1, 2)
    spec = job(tmp_path / "source", tmp_path / "out", IDENTITY)
    local = latentmill.open(run(spec).uri)
    flip_bit(next((tmp_path / "out").rglob("*.latents.safetensors")), -1)
    with pytest.raises(latentmill.Error, match=r"latents\.safetensors does not match its checksum"):
        list(Windows(local, **LATENTS))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_fetches_each_shard_once_through_a_small_disk_cache(moto, remote, tmp_path, workers):
    uri, _, episodes = remote
    windows = Windows(latentmill.open(uri, cache_dir=tmp_path / "copies", cache_size="80 kB"), **LATENTS)
    persistent = workers > 0
    loader = DataLoader(windows, 4, sampler=windows.sampler(), num_workers=workers, persistent_workers=persistent)
    orders = [checked_epoch(loader, episodes) for _ in range(2)]
    for order in orders:
        assert sorted(order) == [(episode, start) for episode in range(24) for start in range(6)]
    assert orders[0] != orders[1]
    assert sum(fetched(moto)) <= 2 * 12 + 2  # with the first block of a third epoch


def test_ranks_share_the_windows_evenly_and_an_epoch_can_be_replayed(remote, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "5")
    shares = []
    for rank in range(5):
        monkeypatch.setenv("RANK", str(rank))
        sampler = (windows := Windows(latentmill.open(remote[0]), **LATENTS)).sampler()
        windows.set_epoch(3)
        shares.append(list(sampler))
        sampler.set_epoch(3)
        assert (list(sampler), len(sampler)) == (shares[-1], len(shares[-1]))
    assert ({len(share) for share in shares}, set().union(*shares)) == ({29}, set(range(144)))


def test_a_cache_too_small_for_one_shard_says_so(remote):
    with pytest.raises(latentmill.Error, match="`cache_size` is 100 bytes"):
        Windows(latentmill.open(remote[0], cache_size=100), **LATENTS)[0]
    with pytest.raises(latentmill.Error, match="Give bytes, or text"):
        latentmill.open(remote[0], cache_size="plenty")


def test_a_reader_keeps_its_version_until_gc_removes_it(tmp_path, store):
    spec = job(write_folders(tmp_path / "source", episodes := draw_many(4, 5)), store, IDENTITY)
    uri = run(spec).uri
    small = {"cache_dir": tmp_path / "copies", "cache_size": 8000} if "://" in store else {}
    cache = latentmill.open(uri, **small)
    reading, idle = Windows(cache, **LATENTS), Windows(cache, 2, fields=["state"])
    write_folders(tmp_path / "source", draw_many(6, 7))
    assert run(spec).version == 2
    assert len(checked_epoch(DataLoader(reading, 2), episodes)) == 5
    assert command("gc", uri.rpartition("@")[0], "--keep", 1, "--keep-days", 0).exit_code == 0
    for copy in (tmp_path / "copies").glob("*.shard"):
        copy.unlink()
    for read in (lambda: cache[0]["actions"], lambda: idle[0]):
        with pytest.raises(FileNotFoundError, match=r"@v1: gc has removed it\. Choose from: v2"):
            read()
