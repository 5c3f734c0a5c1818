"""A run costs what is new, and what it leaves in Arrow comes out right."""

import random
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest

import latentmill
from latentmill.core.episode import EpisodeRef
from latentmill.core.messages import natural_key
from latentmill.filesystems.disk import Disk
from latentmill.pipeline.publishing import column_statistics
from latentmill.pipeline.worker import writer
from latentmill.sources.filetypes.hdf5 import Hdf5File
from latentmill.store import queries, splicing, table
from latentmill.store.records import EpisodeRecord
from support.calls import LENIENT, assert_holds, command, counts, job, run
from support.data import draw, write_hdf5


class Files:
    """A source of HDF5 files, and what its dataset should hold."""

    def __init__(self, root, **source):
        self.folder, self.episodes = root / "source", {}
        self.folder.mkdir(parents=True)
        self.job = job(self.folder, root / "out", checks=LENIENT, format="flat_hdf5", **source)

    def put(self, name, episodes):
        self.episodes[name] = episodes
        write_hdf5(self.folder / f"{name}.h5", episodes)

    def drop(self, name):
        (self.folder / f"{name}.h5").unlink()
        return self.episodes.pop(name)

    def check(self, report):
        expected = {f"{name}/{n}": episode for name, own in self.episodes.items() for n, episode in enumerate(own)}
        expected = {name: episode for name, episode in expected.items() if np.isfinite(episode["actions"]).all()}
        assert_holds(cache := latentmill.open(report.uri), expected)
        assert cache.episode_ids == sorted(expected, key=natural_key)


def broken(episode):
    return episode | {"actions": episode["actions"] * np.nan}


@contextmanager
def counting(monkeypatch):
    """The objects that are made for an episode, the source files that are opened, and the store's files read."""
    seen = Counter()

    def spy(kind, method, key):
        def counted(self, *arguments, real=getattr(kind, method), **options):
            seen[key(*arguments[:1])] += 1
            return real(self, *arguments, **options)

        patch.setattr(kind, method, counted)

    with monkeypatch.context() as patch:
        spy(EpisodeRecord, "__init__", lambda *_: "records")
        spy(EpisodeRef, "__init__", lambda *_: "refs")
        spy(Hdf5File, "__init__", lambda info: info.uri.rpartition("/")[2])
        spy(Disk, "read", lambda uri: uri.split("/")[-2])
        yield seen


@pytest.mark.parametrize("change", ["new file", "appended", "removed"])
def test_a_change_costs_the_same_on_a_small_and_a_large_dataset(tmp_path, monkeypatch, change):
    monkeypatch.setattr(writer, "SHARD_EPISODES", 4)
    monkeypatch.setattr(writer, "spare_threads", lambda: 1)
    monkeypatch.setattr(column_statistics, "BLOCK_RECORDS", 4)
    costs = []
    for size in (3, 12):
        files = Files(tmp_path / str(size))
        for number in range(size):
            files.put(f"part_{number}", [draw(3, 4 * number + n) for n in range(4)])
        usual = draw(3, 999)
        usual["frames"][:] = 127  # its latents are no channel's extreme
        files.put("part_1", [*files.episodes["part_1"][:3], usual])
        files.put("part_2", [broken(draw(3)), *files.episodes["part_2"]])
        run(files.job, batch_size=1)  # so that no failed episode overtakes another, and shard files are alike
        if change == "new file":
            files.put("part_1b", [draw(5)])
        else:
            files.put("part_1", files.episodes["part_1"][:3] + [usual, draw(5)] * (change == "appended"))
        with counting(monkeypatch) as seen:
            report = run(files.job)
        files.check(report)
        assert [name for name in seen if name.endswith(".h5")] == [
            "part_1b.h5" if change == "new file" else "part_1.h5"
        ]
        costs.append(seen)
    assert costs[0] == costs[1]


@pytest.mark.slow
def test_a_series_of_changes_gives_what_numpy_gives(tmp_path, monkeypatch):
    for module in (table, queries, splicing):
        monkeypatch.setattr(module, "BATCH_RECORDS", 4)
    monkeypatch.setattr(column_statistics, "BLOCK_RECORDS", 3)
    files, chance = Files(tmp_path), random.Random(0)
    files.put("part_5", [draw(3, n) for n in range(6)])
    for _ in range(14):
        name = f"part_{chance.choice([1, 2, 7, 10, 11])}"
        fresh = [draw(chance.randint(2, 4), chance.randrange(20)) for _ in range(chance.randint(1, 5))]
        if name in files.episodes and chance.random() < 0.4:
            files.drop(name)
        else:
            kept = files.episodes.get(name, [])[: chance.randrange(6)]
            files.put(name, kept + [broken(episode) if chance.random() < 0.2 else episode for episode in fresh])
        files.check(report := run(files.job))
    assert command("verify", report.uri).exit_code == 0


class TestAFileIsOpenedAgain:
    @pytest.fixture(autouse=True)
    def _published(self, tmp_path):
        self.files = Files(tmp_path)
        self.files.put("a", [draw(3, 0), broken(draw(3, 1)), draw(3, 2)])
        self.files.put("b", [draw(4, 0)])
        run(self.files.job)

    def test_for_a_named_episode(self, monkeypatch):
        with counting(monkeypatch) as seen:
            assert counts(run(self.files.job, episodes=["a/1"])) == (0, 3, 0, 1)
        assert (bool(seen["a.h5"]), seen["b.h5"]) == (True, 0)

    def test_if_a_run_took_only_some_of_it(self):
        self.files.put("c", [draw(5, 0), draw(5, 1)])
        assert run(self.files.job, episodes=["c/0"]).encoded == 1
        self.files.check(run(self.files.job))

    def test_if_it_was_too_young(self):
        self.files.put("b", [draw(4, 0), draw(4, 1)])
        self.files.drop("a")
        self.files.job["source"]["min_age"] = 3600
        with pytest.MonkeyPatch.context() as patch:
            assert run(self.files.job).deferred.keys() == {"b/0", "b/1"}
            patch.setattr("time.time", lambda: 2e10)
            self.files.check(run(self.files.job))

    def test_if_the_job_chooses_other_episodes(self):
        assert counts(run(self.files.job, overrides={"source.exclude": "a/2"})) == (0, 2, 1, 1)
        self.files.check(run(self.files.job))

    def test_for_a_dataset_that_lacks_it(self):
        self.files.job["datasets"]["other"] = self.files.job["datasets"]["set"]
        self.files.put("c", [draw(5, 0)])
        for report in latentmill.run(self.files.job).datasets.values():
            self.files.check(report)

    def test_if_a_new_file_has_the_same_ids(self):
        write_hdf5(self.files.folder / "b.hdf5", [draw(6)])
        with pytest.raises(latentmill.Error, match="Several episodes would have the id `b/0`"):
            run(self.files.job)

    def test_if_most_episodes_now_differ_from_it(self):
        self.files.put("c", [draw(3, n) | {"actions": np.full((3, 5), n, np.float32)} for n in range(10, 14)])
        assert counts(run(self.files.job)) == (4, 0, 0, 4)
        self.files.drop("c")
        self.files.check(run(self.files.job))
