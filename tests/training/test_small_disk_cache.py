"""Training through a disk cache that is smaller than the data, and resuming on other ranks."""

import json
import os
import subprocess
import sys
import threading
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import latentmill
from latentmill import Mixture, Windows
from latentmill.pipeline.worker import writer
from latentmill.store.folder import Folder
from services import free_ports
from support.calls import SUMS, job, run
from support.data import draw_many, write_folders
from support.needs import ROOT

LENGTHS = [5, 9, 4, 8, 7, 6] * 8
EVERY_WINDOW = [(episode, start) for episode, length in enumerate(LENGTHS) for start in range(length - 2)]
SMALL = 6000  # bytes; the latents have 11,000


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    """48 episodes in 24 files of latents. A folder stands in for a bucket."""
    folder = tmp_path_factory.mktemp("streaming")
    source = write_folders(folder / "source", draw_many(*LENGTHS))
    (folder / "scores.csv").write_text("id,score\n" + "".join(f"ep_{n},{n % 4}\n" for n in range(len(LENGTHS))))
    dataset = SUMS | {"factory": "support.models:posterior"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "SHARD_EPISODES", 2)
        return run(job(source, folder / "out", dataset, annotations=folder / "scores.csv")).uri


def make(cache, kind, **options):
    options = {"length": 2, "fields": ["latents"], "framework": "numpy"} | options
    weighted = {"weights": "score"} if "weighted" in kind else {}
    if "mixture" not in kind:
        return Windows(cache, **options, **weighted)
    parts = [Windows(cache, episodes=range(8), **options), Windows(cache, episodes=range(8, 48), **options, **weighted)]
    return Mixture(parts, [1, 2], length=151) if weighted else Mixture(parts)


@pytest.fixture(scope="module")
def datasets(uri, tmp_path_factory):
    caches = [latentmill.open(uri), latentmill.open(uri, tmp_path_factory.mktemp("copies"), SMALL)]
    return [make(cache, kind) for cache in caches for kind in ("plain", "weighted", "mixture", "weighted mixture")]


def named(indices):
    return [getattr(index, "window", int(index)) for index in indices]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(0, 7), st.lists(st.tuples(st.integers(1, 5), st.floats(0, 1)), min_size=1, max_size=3), st.data())
def test_a_run_resumes_on_any_ranks_with_each_window_once(datasets, number, stops, data):
    dataset, state, seen, taken, spare = datasets[number], None, 0, Counter(), 0
    dataset.set_epoch(data.draw(st.integers(0, 3)))
    epoch = Counter(named(dataset.sampler()))
    for world, share in [*stops, (data.draw(st.integers(1, 5)), 1)]:
        samplers = [dataset.sampler(rank, world) for rank in range(world)]
        for sampler in samplers if state else ():
            sampler.load_state_dict(json.loads(json.dumps(state)))
        shares = [named(sampler) for sampler in samplers]
        [length] = set(map(len, shares))
        steps = round(share * length)
        taken.update(window for own in shares for window in own[:steps])
        state, *others = (sampler.state_dict(seen + steps) for sampler in samplers)
        assert others == [state] * len(others)
        seen, spare = seen + steps, spare + world - 1
    assert not epoch - taken
    assert taken.keys() == epoch.keys()
    assert taken.total() <= len(dataset) + spare
    assert len(list(samplers[0])) == len(samplers[0])


def test_a_state_of_the_last_release_resumes_with_that_release_s_windows(datasets):
    state = {"size": [216, 2], "seed": 0, "entropy": "1", "block_bytes": SMALL // 6, "place": [1, 0, 40]}
    for dataset, own, expected in (
        (datasets[4], {}, [86, 81, 65, 64, 82, 87, 70, 89]),
        (datasets[2], {"block_bytes": None}, [21, 5, 212, 45, 39, 122, 87, 206]),
    ):
        (sampler := dataset.sampler(1, 2)).load_state_dict(state | own)
        assert list(islice(sampler, 8)) == expected


def test_processes_with_one_rank_get_the_same_windows_and_draws(uri, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    found = []
    for process in range(4):
        monkeypatch.setenv("RANK", str(process))
        windows = make(latentmill.open(uri), "plain", goal=(0, 3))
        batches = windows.batches(8, windows.sampler(process // 2, 2))
        found.append([(batch["latents"].tolist(), batch["goal"].tolist()) for batch in batches])
    assert found[0] == found[1] != found[2] == found[3]
    for ranks in ((2, 2), (0, None), (None, 2)):
        with pytest.raises(latentmill.Error, match="Give both or neither"):
            windows.sampler(*ranks)


@pytest.mark.parametrize(("size", "is_mapped"), [(None, True), (10**9, False)])
def test_copies_are_mapped_only_under_the_default_limit(uri, tmp_path, size, is_mapped):
    windows, in_place = make(latentmill.open(uri, tmp_path, size), "plain", sample=False), latentmill.open(uri)
    np.testing.assert_array_equal(windows[5]["latents"], make(in_place, "plain", sample=False)[5]["latents"])
    assert (str(tmp_path) in Path("/proc/self/maps").read_text()) == is_mapped


def disk_use(folder):
    """With the files that were deleted, but are still open or mapped here or in a worker."""
    while (sizes := listing(folder)) != listing(folder):
        pass
    for process in (psutil.Process(), *psutil.Process().children()):
        assert str(folder) not in Path(f"/proc/{process.pid}/maps").read_text()
    return sum(sizes.values())


def listing(folder):
    try:
        return {path: path.stat().st_size for path in folder.iterdir() if path.suffix in (".shard", ".partial")}
    except FileNotFoundError:
        return listing(folder)


def finish_downloads():
    for thread in threading.enumerate():
        if thread.name == "latentmill-fetch":
            thread.join()


@pytest.fixture
def downloads(monkeypatch):
    """For each download of latents, whether a batch had to wait for it."""
    finish_downloads()
    found, read = [], Folder.read

    def counted(self, path, *place):
        if ".latents" in path:
            found.append(threading.current_thread().name != "latentmill-fetch")
        return read(self, path, *place)

    monkeypatch.setattr(Folder, "read", counted)
    return found


@pytest.mark.parametrize("kind", ["plain", "columns", "weighted", "mixture", "weighted mixture"])
@pytest.mark.parametrize("world", [1, 2])
def test_files_are_fetched_once_and_before_they_are_needed(uri, tmp_path, downloads, kind, world):
    size, options = (16_000, {"fields": None}) if kind == "columns" else (SMALL, {})
    ranks = [make(latentmill.open(uri, tmp_path, size), kind, **options) for _ in range(world)]
    samplers = [dataset.sampler(rank, world) for rank, dataset in enumerate(ranks)]
    for epoch in range(2):
        for step, _ in enumerate(
            zip(*(own.batches(2, s) for own, s in zip(ranks, samplers, strict=True)), strict=True)
        ):
            finish_downloads()
            assert sum(listing(tmp_path).values()) <= size
            if epoch == step == 0:
                downloads.clear()
        assert not any(downloads)
        assert 0 < len(downloads) <= 24 + 2 * world
        downloads.clear()


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_limit_holds_for_statistics_and_for_a_mixture_with_workers(uri, tmp_path):
    options = {"framework": "torch", "sample": False, "split": "train", "val_fraction": 0, "normalize": ["latents"]}
    whole = Windows(latentmill.open(uri), 2, fields=["latents"], **options)
    expected = {(int(item["episode"]), int(item["start"])): item["latents"].tolist() for item in whole}
    cache = latentmill.open(uri, tmp_path, SMALL)
    assert make(cache, "plain", **options).stats == whole.stats
    assert disk_use(tmp_path) <= SMALL
    mixture, found = make(cache, "mixture", **options, stats=whole.stats), []
    for batch in DataLoader(mixture, 4, sampler=mixture.sampler(), num_workers=2):
        keys = zip((8 * batch["dataset"] + batch["episode"]).tolist(), batch["start"].tolist(), strict=True)
        found += zip(keys, batch["latents"].tolist(), strict=True)
        assert sum(listing(tmp_path).values()) <= SMALL or disk_use(tmp_path) <= SMALL
    assert sorted(found) == sorted(expected.items())


def test_a_large_mixture_keeps_its_shares_and_gives_all_windows_in_turn(uri, tmp_path, downloads):
    parts = make(latentmill.open(uri, tmp_path, SMALL), "mixture").datasets
    mixture, seen = Mixture(parts, [2, 1], length=54), Counter()
    for epoch in range(10):
        mixture.set_epoch(epoch)
        windows = np.array(named(mixture.sampler()))
        assert (windows < len(parts[0])).sum() == 36
        seen.update(windows.tolist())
    sizes = [len(part) for part in parts]
    for counts in np.split([seen[window] for window in range(sum(sizes))], sizes[:1]):
        assert np.ptp(counts) <= 1
    downloads.clear()
    list(mixture.batches(2))
    assert len(downloads) < 16  # four files, a tenth of the other twenty, and the start of the next epoch


def test_a_limit_that_is_too_small_is_refused_at_once(uri, tmp_path, monkeypatch):
    largest = max(path.stat().st_size for path in Path(uri.rpartition("@")[0]).rglob("*.latents.*"))
    with pytest.raises(latentmill.Error, match="and one shard file has"):
        make(latentmill.open(uri, tmp_path, largest - 1), "plain")
    with pytest.raises(latentmill.Error, match="the shard files of one batch can have"):
        make(latentmill.open(uri, tmp_path, largest + 100), "plain").sampler()
    windows = make(latentmill.open(uri, tmp_path, SMALL), "plain")
    with pytest.raises(latentmill.Error, match=r"of one batch have.*use `sampler\(\)`"):
        next(windows.batches(54, range(0, 216, 4)))
    assert not listing(tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda _: psutil.disk_usage("/")._replace(free=SMALL))
    windows = make(latentmill.open(uri, tmp_path), "plain")
    assert len(list(windows.sampler())) == 216
    with pytest.raises(latentmill.Error, match="the same `cache_size` on each"):
        windows.sampler(0, 2)


@pytest.mark.slow
def test_a_run_stopped_on_two_ranks_resumes_on_three_under_torchrun(uri, tmp_path):
    path = os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
    for stage, world in (("stop", 2), ("resume", 3)):
        options = [f"--nproc-per-node={world}", "--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
        subprocess.run(
            [sys.executable, "-m", "torch.distributed.run", *options, "-m", "support.ranks", uri, tmp_path, stage],
            env=os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"},
            check=True,
        )
    ranks = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("*.json"))]
    for kind in ranks[0]:
        seen = [tuple(window) for rank in ranks for window in rank[kind]]
        assert sorted(set(seen)) == EVERY_WINDOW, kind
        assert len(seen) <= len(EVERY_WINDOW) + 4, kind
        assert [rank[kind][:60] for rank in ranks] == [rank["plain"][:60] for rank in ranks], kind
    assert disk_use(tmp_path / "copies") <= SMALL
