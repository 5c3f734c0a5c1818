"""How many requests a remote source takes, and how many bytes."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latentmill
from latentmill.core.uris import FileInfo
from latentmill.filesystems import blocks
from latentmill.filesystems.blocks import open_ranged
from latentmill.sources import prefetch
from support import formats
from support.calls import NUMBERS, counts, job, run

EPISODES = 12
DATA = random.Random(0).randbytes(5000)


def run_and_count(root, moto, out, monkeypatch):
    """Return the number of requests of each kind, and the bytes fetched for each byte of the source."""

    def count_bytes(serve, request, respond):
        kind = "list" if "list-type" in request["QUERY_STRING"] else request["REQUEST_METHOD"]
        replies.append((kind, len(body := b"".join(serve(request, respond)))))
        return [body]

    source, replies = moto.upload(root, moto.new_prefix(monkeypatch)), []
    monkeypatch.setattr(moto, "meddle", count_bytes)
    assert counts(report := run(job(source, out, NUMBERS))) == (EPISODES, 0, 0, 0)
    shown = np.concatenate([episode["latents.cam1"][:, 0] for episode in latentmill.open(report.uri)])
    np.testing.assert_array_equal(shown, 1000 + np.arange(len(shown)))
    fetched = sum(size for kind, size in replies if kind == "GET")
    return Counter(kind for kind, _ in replies), fetched / sum(path.stat().st_size for path in root.rglob("*.*"))


def test_each_small_file_takes_one_request(tmp_path, moto, out, monkeypatch):
    root = formats.lerobot_v2(tmp_path / "source", formats.counting(*[3] * EPISODES), "h264")
    requests, share = run_and_count(root, moto, out, monkeypatch)
    folders = {path.parent for path in root.rglob("episode_*")}
    assert requests == {"HEAD": 1, "list": 1 + len(folders), "GET": len(list(root.rglob("*.*")))}
    assert share == 1


def test_a_large_video_that_many_episodes_share_is_fetched_once(tmp_path, moto, out, monkeypatch):
    monkeypatch.setattr(prefetch, "SMALL_FILE_BYTES", 0)
    root = formats.lerobot_v3(tmp_path / "source", formats.counting(*[10] * EPISODES))
    requests, share = run_and_count(root, moto, out, monkeypatch)
    assert requests == {"HEAD": 3, "list": 2, "GET": len(list(root.rglob("*.*")))}
    assert share == 1


@pytest.mark.parametrize(("megabytes", "most_requests"), [(8, 9), (30, 22), (200, 50)])
def test_reading_part_of_a_large_file_in_order_takes_ever_larger_requests(megabytes, most_requests):
    sizes, info = [], FileInfo(f"part of {megabytes}", 2**32, 0, "")
    storage = SimpleNamespace(read=lambda uri, start, size, stamp: sizes.append(size) or bytes(size))
    with open_ranged(storage, info) as file:
        file.seek(2**30)
        for _ in range(megabytes * 32):
            file.read(2**15)
    blocks.block_cache().clear()
    assert len(sizes) <= most_requests
    assert megabytes <= sum(sizes) / 2**20 <= 1.3 * megabytes


def test_the_files_of_later_episodes_are_requested_together(tmp_path, moto, out, monkeypatch):
    def answer_six_at_once(serve, request, respond):
        if request["REQUEST_METHOD"] == "GET" and request["PATH_INFO"].endswith(("4.mp4", "5.mp4", "6.mp4")):
            together.wait(60)
        return serve(request, respond)

    root, together = formats.lerobot_v2(tmp_path / "source", formats.counting(*[3] * 8), "h264"), threading.Barrier(6)
    source = moto.upload(root, moto.new_prefix(monkeypatch))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # one reader
    monkeypatch.setattr(moto, "meddle", answer_six_at_once)
    assert counts(run(job(source, out, NUMBERS))) == (8, 0, 0, 0)
    assert not together.broken


def test_an_episode_that_is_replaced_while_it_is_read_is_deferred(tmp_path, moto, out, monkeypatch):
    def replace_first(serve, request, respond):
        if request["REQUEST_METHOD"] == "GET" and request["PATH_INFO"].endswith("cam0/episode_000001.mp4"):
            moto.meddle = None
            moto.upload(
                root / "videos/chunk-000/cam1/episode_000001.mp4", f"{source}/videos/chunk-000/cam0/episode_000001.mp4"
            )
        return serve(request, respond)

    root = formats.lerobot_v2(tmp_path / "source", formats.counting(3, 4, sizes=[(64, 96)] * 2), "h264")
    source = moto.upload(root, moto.new_prefix(monkeypatch))
    monkeypatch.setattr(moto, "meddle", replace_first)
    report = run(job(source, out, NUMBERS))
    assert (counts(report), len(report.deferred)) == ((1, 0, 0, 0), 1)
    assert latentmill.open(run(job(source, out, NUMBERS)).uri)[1]["latents.cam0"][0, 0] == 1003


@given(st.lists(st.tuples(st.integers(0, 5100), st.integers(0, 700)), max_size=40), st.booleans())
def test_threads_get_the_right_bytes_from_a_cache_that_is_too_small(spans, is_prefetched):
    def read(start, size):
        with open_ranged(storage, info).detach() as file:
            file.seek(start)
            return file.read(size), file.readall()

    storage = SimpleNamespace(read=lambda uri, start, size, stamp: DATA[start : start + size])
    info, cache = FileInfo("a", len(DATA), 0, ""), blocks.block_cache()
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setattr(blocks, "BLOCK_BYTES", 100)
        patch.setattr(cache, "capacity", 1500)
        if is_prefetched:
            cache.prefetch(storage, info)
        for (start, size), (first, rest) in zip(spans, pool.map(lambda span: read(*span), spans), strict=True):
            assert len(first) <= size
            assert first + rest == DATA[start:]
        cache.clear()
