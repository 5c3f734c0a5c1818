"""The disk cache, with a dataset in a folder standing in for a slow mount."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from latentmill.cache import disk_cache
from latentmill.cache.disk_cache import DiskCache
from latentmill.core.errors import DamageError
from latentmill.store.folder import Folder
from latentmill.training.batches import WindowIndex
from latentmill.training.sampling.orders import ShardOrder


def shard_files(tmp_path, count, size):
    (tmp_path / "set/shards").mkdir(parents=True)
    files = {f"shards/{n}.safetensors": np.random.default_rng(n).bytes(size) for n in range(count)}
    for name, data in files.items():
        (tmp_path / "set" / name).write_bytes(data)
    return Folder(str(tmp_path / "set")), files


def used(cache):
    return sum(path.stat().st_size for path in cache.folder.iterdir() if path.suffix in (".shard", ".partial"))


def test_a_large_file_is_copied_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "CHUNK_BYTES", 100_000)
    folder, files = shard_files(tmp_path, 1, 4_000_001)
    [(name, data)], cache = files.items(), DiskCache(tmp_path / "copies")
    tracemalloc.start()
    with cache.holding(folder, name) as path:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert Path(path).read_bytes() == data
    assert peak < 1_000_000


def test_concurrent_downloads_stay_within_the_limit_and_clear_what_a_killed_one_left(tmp_path):
    folder, files = shard_files(tmp_path, 12, 1000)
    (tmp_path / "copies").mkdir()
    (tmp_path / "copies/99.partial").write_bytes(bytes(2000))
    cache = DiskCache(tmp_path / "copies", 2500)

    def read(name):
        with cache.holding(folder, name) as path:
            assert used(cache) <= 2500
            return Path(path).read_bytes()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(read, files)) == list(files.values())
    assert not list(cache.folder.glob("*.partial"))
    with pytest.raises(DamageError, match="is missing"):
        read("shards/absent.safetensors")


def test_a_download_does_not_list_the_folder_while_there_is_room(tmp_path, monkeypatch):
    folder, files = shard_files(tmp_path, 5, 10)
    cache = DiskCache(tmp_path / "copies", 50)
    monkeypatch.setattr(cache, "_files", lambda: pytest.fail("the folder was listed"))
    for name in files:
        with cache.holding(folder, name):
            pass
    assert used(cache) == 50


def test_the_sampler_keeps_to_a_few_episodes_when_each_has_a_file_per_camera():
    """Twelve episodes share one file of actions. A third of the disk cache holds two episodes' files."""
    episodes = np.arange(12)
    actions = SimpleNamespace(file=np.zeros(12, int), size=np.full(12, 1))
    cameras = [SimpleNamespace(file=1 + 2 * episodes + camera, size=np.full(12, 1000)) for camera in (0, 1)]
    maps = SimpleNamespace(sizes=[12, *[1000] * 24], limit=3 * 4100)
    order = np.concatenate(
        list(ShardOrder(WindowIndex(np.full(12, 10), 1, 1), [actions, *cameras], maps).blocks([0], 0, range(120)))
    )
    assert sorted(order) == list(range(120))
    assert [len(set(block)) for block in (order // 10).reshape(6, 20)] == [2] * 6
