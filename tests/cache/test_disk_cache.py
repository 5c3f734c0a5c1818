"""The disk cache, with a dataset in a folder standing in for a slow mount."""

import multiprocessing
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from latentmill.cache import disk_cache
from latentmill.cache.disk_cache import DiskCache
from latentmill.core.errors import DamageError
from latentmill.store.folder import Folder


def shard_files(tmp_path, count, size):
    (tmp_path / "set/shards").mkdir(parents=True)
    files = {f"shards/{n}.safetensors": np.random.default_rng(n).bytes(size) for n in range(count)}
    for name, data in files.items():
        (tmp_path / "set" / name).write_bytes(data)
    return Folder(str(tmp_path / "set")), files


def holding(cache, folder, name):
    return cache.holding(cache.path(folder, name), folder, name)


def used(cache):
    with cache._folder_lock():
        return sum(path.stat().st_size for path in cache.folder.iterdir() if path.suffix in (".shard", ".partial"))


def test_a_large_file_is_copied_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "CHUNK_BYTES", 100_000)
    folder, files = shard_files(tmp_path, 1, 4_000_001)
    [(name, data)], cache = files.items(), DiskCache(tmp_path / "copies")
    tracemalloc.start()
    with holding(cache, folder, name) as copy:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert copy[0 : len(data) + 1] == data
    assert peak < 1_000_000


def test_concurrent_downloads_stay_within_the_limit_and_clear_what_a_killed_one_left(tmp_path):
    folder, files = shard_files(tmp_path, 12, 1000)
    (tmp_path / "copies").mkdir()
    (tmp_path / "copies/99.partial").write_bytes(bytes(2000))
    cache = DiskCache(tmp_path / "copies", 2500)

    def read(name):
        with holding(cache, folder, name) as copy:
            assert used(cache) <= 2500
            return bytes(copy[0:1000])

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(read, files)) == list(files.values())
    assert not list(cache.folder.glob("*.partial"))
    with pytest.raises(DamageError, match="is missing"):
        read("shards/absent.safetensors")


def test_a_download_does_not_list_the_folder_while_there_is_room(tmp_path, monkeypatch):
    folder, files = shard_files(tmp_path, 5, 10)
    cache = DiskCache(tmp_path / "copies", 70)
    monkeypatch.setattr(cache, "_files", lambda: pytest.fail("the folder was listed"))
    for name in files:
        with holding(cache, folder, name):
            pass
    assert used(cache) == 50


def test_a_copy_stays_while_it_is_read_and_a_forked_process_does_not_keep_it(tmp_path):
    folder, files = shard_files(tmp_path, 4, 1000)
    cache, (first, *others) = DiskCache(tmp_path / "copies", 2500), files
    context = multiprocessing.get_context("fork")
    started, done = context.Event(), context.Event()
    child = context.Process(target=lambda: (started.set(), done.wait(60)))

    def read_others():
        for name in others:
            with holding(cache, folder, name):
                pass

    with holding(cache, folder, first):
        child.start()
        read_others()
        assert cache.path(folder, first).exists()
    started.wait(60)
    read_others()
    done.set()
    child.join()
    assert not cache.path(folder, first).exists()


def test_the_limit_also_covers_the_disk_cache_s_own_files(tmp_path):
    folder, files = shard_files(tmp_path, 3, 1000)
    cache = DiskCache(tmp_path / "copies", 3000)
    for name in files:
        with holding(cache, folder, name):
            assert sum(path.stat().st_size for path in cache.folder.iterdir()) <= 3000
