"""The quantiles of columns that are too large to keep in memory."""

import shutil

import numpy as np
import pytest

import latentmill
from latentmill.filesystems.disk import Disk
from latentmill.pipeline import summaries
from latentmill.pipeline.publishing import column_statistics
from latentmill.pipeline.worker import stages, writer
from latentmill.store.version import Version
from support.calls import SUMS, assert_holds, assert_statistics, command, job, joined, run
from support.data import draw, write_folder

RANK_ERROR = 0.001  # as the manual states it


def episode(seed, samples):
    """A force sensor's channels: bell-shaped, skewed, drifting far from 0, a switch with gaps, and one that is off."""
    random, shape = np.random.default_rng(seed), (4, samples)
    channels = [
        random.normal(size=shape),
        random.lognormal(0, 3, shape),
        1e6 + seed + random.random(shape),
        random.choice([0, 1, np.nan], shape),
        np.full(shape, np.nan),
    ]
    return draw(4, seed) | {"force": np.stack(channels, -1), "touch": random.integers(0, 200, (*shape, 2), np.uint8)}


def write(source, seeds, samples=5000):
    for seed in seeds:
        write_folder(source / f"ep_{seed}", episode(seed, samples))
    return source


def assert_within_the_error(uri):
    cache = latentmill.open(uri)
    assert Version.named(uri).manifest.estimated_quantiles == ["force"]
    values, found = joined(cache, "force").reshape(-1, 5)[:, :4], cache.stats["force"]
    for key, rank in (("q01", 0.01), ("q99", 0.99)):
        low, high = np.nanquantile(values, [rank - RANK_ERROR, rank + RANK_ERROR], axis=0)
        assert ((low <= found[key][:4]) & (found[key][:4] <= high)).all()
        assert np.isnan(found[key][4])
    np.testing.assert_allclose(found["std"][:4], np.nanstd(values, 0), rtol=1e-6)
    np.testing.assert_array_equal(found["nan"], [*np.isnan(values).sum(0), len(values)])
    for exact in ("touch", "actions"):
        assert_statistics(cache.stats[exact], joined(cache, exact))


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(summaries, "EXACT_VALUES", 200_000)
    monkeypatch.setattr(column_statistics, "BLOCK_RECORDS", 2)


@pytest.mark.parametrize("samples", [2000, 5000])  # too few for a worker to summarise, and enough
def test_they_are_close_and_do_not_depend_on_the_shard_files(tmp_path, monkeypatch, samples):
    source, found = write(tmp_path / "source", range(7), samples), []
    for size in (1, 3):
        monkeypatch.setattr(writer, "SHARD_EPISODES", size)
        assert_within_the_error(uri := run(job(source, tmp_path / str(size))).uri)
        found.append(Version.named(uri).manifest.statistics["force"].model_dump_json())
    assert found[0] == found[1]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for the channel that is off
def test_they_are_exact_whenever_the_column_is_small(tmp_path, out):
    described = job(source := write(tmp_path / "source", range(2)), out)
    exact = latentmill.open(run(described).uri)
    assert_statistics(exact.stats["force"], joined(exact, "force"))
    write(source, [2])
    assert_within_the_error(run(described).uri)
    shutil.rmtree(source / "ep_2")
    np.testing.assert_equal(latentmill.open(run(described).uri).stats["force"], exact.stats["force"])


def test_a_publish_does_not_read_a_large_column(tmp_path, out, monkeypatch):
    def read(disk, uri, *arguments, real=Disk.read):
        data = real(disk, uri, *arguments)
        sizes.append(len(data) * ("/shards/" in uri))
        return data

    sizes, described = [], job(source := write(tmp_path / "source", range(5)), out)
    with monkeypatch.context() as patch:
        patch.setattr(Disk, "read", read)
        run(described)
        shutil.rmtree(source / "ep_2")
        write(source, [7])
        uri = run(described).uri
    assert sum(sizes) < episode(0, 5000)["touch"].nbytes
    assert_within_the_error(uri)


@pytest.mark.parametrize("lost", ["tables/*.summaries.*", "[tr]*/*.json"])
def test_they_need_neither_summaries_nor_receipts(tmp_path, out, lost):
    described = job(source := write(tmp_path / "source", range(3)), out)
    run(described)
    command("gc", out / "set", "--keep", 1, "--keep-days", 0)
    assert (paths := list((out / "set").glob(lost)))
    for path in paths:
        path.unlink()
    write(source, [3])
    assert_within_the_error(run(described).uri)


def test_a_row_that_several_clips_hold_counts_once(tmp_path, out):
    source = write(tmp_path / "source", range(2), 20_000)
    whole, clips = (
        latentmill.open(run(job(source, out / name, SUMS | keys)).uri).stats
        for name, keys in (("whole", {}), ("clips", {"clip": {"frames": 3, "hop": 1}}))
    )
    np.testing.assert_array_equal(clips["force"]["nan"], whole["force"]["nan"])
    np.testing.assert_array_equal(clips["touch"]["q99"], whole["touch"]["q99"])


def test_episodes_with_large_columns_do_not_pile_up_in_a_worker(tmp_path, out, monkeypatch):
    def start(self, reading, real=writer.ShardWriter.start):
        held.append(held[-1] + 1)
        return real(self, reading)

    def add(self, episode, real=writer.ShardWriter.add):
        held.append(held[-1] - 1)
        real(self, episode)

    held = [0]
    monkeypatch.setattr(stages, "_MOST_WAITING_BYTES", episode(0, 10)["force"].nbytes * 2)
    monkeypatch.setattr(writer.ShardWriter, "start", start)
    monkeypatch.setattr(writer.ShardWriter, "add", add)
    report = run(job(write(tmp_path / "source", range(12), 10), out), batch_size=100)
    assert_holds(latentmill.open(report.uri), [episode(seed, 10) for seed in range(12)])
    assert max(held) <= 3
