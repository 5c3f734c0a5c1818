"""What is encoded again, and what is not."""

import os
import shutil
import time

import h5py
import numpy as np
import pytest

import latentmill
from latentmill.filesystems.disk import Disk
from latentmill.pipeline.worker import writer
from latentmill.report.summary import dataset_summary
from latentmill.sources.formats.array_files.per_episode import Episodes
from latentmill.store import stamps
from support.calls import LENIENT, SUMS, assert_holds, command, counts, files_below, job, run, save_job
from support.data import draw, draw_many, write_folder, write_folders, write_hdf5


@pytest.fixture
def reads(monkeypatch, tmp_path):
    """The source's files that were opened."""
    opened = []
    for name in ("open", "read"):

        def spy(self, uri, *arguments, real=getattr(Disk, name)):
            if not uri.startswith(str(tmp_path / "out")):
                opened.append(uri)
            return real(self, uri, *arguments)

        monkeypatch.setattr(Disk, name, spy)
    return opened


class TestOneLargeFile:
    @pytest.fixture(autouse=True)
    def _published(self, tmp_path, out):
        self.episodes = draw_many(*range(3, 27))
        self.path = write_hdf5(tmp_path / "a.h5", self.episodes)
        self.job = job(self.path, out)
        assert counts(run(self.job)) == (24, 0, 0, 0)

    def expect(self, *expected):
        report = run(self.job)
        assert (counts(report), report.version) == (expected, 2)
        assert_holds(latentmill.open(report.uri), self.episodes)
        return report

    def test_an_appended_episode_is_the_only_one_encoded_or_written(self, out):
        before = files_below(out)
        self.episodes.append(draw(5, 99))
        write_hdf5(self.path, self.episodes)
        assert self.expect(1, 24, 0, 0).frames == 5
        after = files_below(out)
        assert before.items() <= after.items()
        assert sum(path.stat().st_size for path in after.keys() - before if path.parent.name == "shards") < 1000

    @pytest.mark.parametrize("change", ["touch", "copy"])
    def test_a_touch_or_a_copy_makes_no_version_and_is_not_read_twice(self, tmp_path, reads, change):
        if change == "copy":
            self.job["source"]["path"] = shutil.copy(self.path, tmp_path / "copy.h5")
        self.path.touch()
        report = run(self.job)
        assert (counts(report), report.version, report.published) == ((0, 24, 0, 0), 1, False)
        assert reads
        reads.clear()
        assert counts(run(self.job)) == (0, 24, 0, 0)
        assert not reads

    def test_an_edited_action_keeps_its_latents(self):
        self.episodes[1]["actions"][2] = 5
        write_hdf5(self.path, self.episodes)
        self.expect(0, 24, 0, 0)

    def test_one_pixel_is_noticed_though_size_and_mtime_are_kept(self):
        before = self.path.stat()
        self.episodes[1]["frames"][0, 5, 5, 0] ^= 1
        with h5py.File(self.path, "a") as file:
            file["pixels"][3] = self.episodes[1]["frames"][0]
        os.utime(self.path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert (self.path.stat().st_size, self.path.stat().st_mtime_ns) == (before.st_size, before.st_mtime_ns)
        assert self.expect(1, 23, 0, 0).frames == 4

    def test_removing_the_first_renumbers_all_and_encodes_none(self):
        del self.episodes[0]
        write_hdf5(self.path, self.episodes)
        self.expect(0, 23, 1, 0)


@pytest.mark.parametrize(
    ("flags", "encoded"),
    [({"episodes": ["cut"], "force": True}, 2), ({"episodes": ["cut/1"]}, 1)],
)
def test_a_repaired_file_is_encoded_and_no_longer_fails(tmp_path, out, flags, encoded):
    (source := tmp_path / "source").mkdir()
    write_hdf5(source / "a.h5", draw_many(3))
    whole = write_hdf5(source / "cut.h5", draw_many(4, 5)).read_bytes()
    (source / "cut.h5").write_bytes(whole[:2000])
    assert [failure["episode"] for failure in run(job(source, out)).failed] == ["cut"]
    (source / "cut.h5").write_bytes(whole)
    report = run(job(source, out), **flags)
    assert (report.encoded, report.version, report.failed) == (encoded, 2, [])
    assert not latentmill.open(report.uri).failures


def test_retrying_a_broken_file_that_was_deleted_ends_its_failure(tmp_path, out):
    (source := tmp_path / "source").mkdir()
    (source / "cut.h5").write_bytes(write_hdf5(source / "a.h5", draw_many(3)).read_bytes()[:2000])
    assert run(job(source, out)).failed
    (source / "cut.h5").unlink()
    report = run(job(source, out), episodes=["cut"])
    assert (report.encoded, report.failed) == (0, [])
    assert not latentmill.open(report.uri).failures


def test_an_empty_list_of_episodes_forces_nothing_and_says_so(tmp_path, out):
    source = write_hdf5(tmp_path / "a.h5", draw_many(3))
    run(job(source, out))
    report = run(job(source, out), episodes=[], force=True)
    assert (report.encoded, report.published) == (0, False)
    verdict, warning = dataset_summary(report, dry_run=False)
    assert "is unchanged" in verdict
    assert "no episode was looked at" in warning


class TestFolders:
    @pytest.fixture(autouse=True)
    def _published(self, tmp_path, out):
        self.episodes = {f"ep_{index}": episode for index, episode in enumerate(draw_many(*range(3, 13)))}
        self.source = write_folders(tmp_path / "source", self.episodes.values())
        self.job, self.uri = job(self.source, out), out / "set"
        run(self.job)

    def put(self, name, episode):
        write_folder(self.source / name, episode)
        self.episodes[name] = episode

    def drop(self, *names):
        for name in names:
            shutil.rmtree(self.source / name)
        return {name: self.episodes.pop(name) for name in names}

    def expect(self, *expected, **flags):
        report = run(self.job, **flags)
        assert counts(report) == expected
        assert_holds(latentmill.open(self.uri), self.episodes)
        return report

    def test_new_changed_and_removed(self, reads):
        self.put("ep_10", draw(4, 50))
        self.put("ep_2", draw(9, 50))
        self.drop("ep_5")
        self.expect(2, 8, 1, 0)
        assert {os.path.basename(os.path.dirname(path)) for path in reads} <= {"ep_10", "ep_2", "ep_0"}

    def test_renaming_everything_encodes_nothing_and_is_no_removal_to_fear(self):
        for name in list(self.episodes):
            (self.source / name).rename(self.source / f"run_{name}")
            self.episodes[f"run_{name}"] = self.episodes.pop(name)
        self.expect(0, 10, 10, 0)

    def test_a_duplicate_counts_twice_in_the_statistics(self):
        self.put("ep_copy", self.episodes["ep_3"])
        self.expect(0, 11, 0, 0)

    def test_other_columns_keep_the_latents(self):
        self.job["source"]["columns"] = []
        assert counts(report := run(self.job)) == (0, 10, 0, 0)
        assert "state" not in latentmill.open(report.uri).fields

    def test_new_weights_under_an_old_name_encode_everything_but_a_new_name_nothing(self, tmp_path):
        self.job["datasets"]["set"] = SUMS | {"weights": (weights := tmp_path / "weights.txt")}
        for offset in (1, 2):
            weights.write_text(str(offset))
            assert counts(run(self.job)) == (10, 0, 0, 0)
            assert_holds(latentmill.open(self.uri), self.episodes, offset)
        self.job["datasets"]["set"]["weights"] = weights.rename(tmp_path / "final.txt")
        assert not run(self.job, batch_size=3).published

    @pytest.mark.parametrize(
        "change",
        [
            {"source.frame_stride": 2},
            {"source.pixels.order": "bgr"},
            {"datasets.set.resize": [8, 8]},
            {"datasets.set.dtype": "float16"},
            {"datasets.set.precision": "float32"},
            {"datasets.set.clip.frames": 4},
        ],
    )
    def test_another_recipe_encodes_everything_and_cannot_be_narrowed(self, change):
        with pytest.raises(latentmill.Error, match="--as NAME") as refusal:
            run(self.job, overrides=change, limit_episodes=2)
        assert refusal.value.exit_status == 2
        trial = run(self.job, overrides=change, limit_episodes=2, as_name="trial")
        assert (trial.uri[-8:], trial.encoded, latentmill.open(self.uri).version) == ("trial@v1", 2, 1)
        assert counts(run(self.job, overrides=change)) == (10, 0, 0, 0)

    def test_an_option_that_changes_only_its_type_is_another_recipe(self):
        for value in (0, 0.0, False):
            overrides = {"datasets.set.options.seconds_per_frame": value, "source.pixels.range": "255"}
            assert [run(self.job, overrides=overrides).encoded for _ in range(2)] == [10, 0]

    def test_missing_keep_outlives_the_raw_data_but_not_a_rename_or_an_exclusion(self):
        self.job["source"] |= {"missing": "keep"}
        self.episodes |= self.drop(*(f"ep_{index}" for index in range(6)))
        assert not self.expect(0, 10, 0, 0).published
        self.put("renamed", self.drop("ep_9")["ep_9"])
        self.job["source"]["exclude"] = "ep_0"
        del self.episodes["ep_0"]
        self.expect(0, 9, 2, 0)
        with pytest.raises(latentmill.Error, match="5 of its 9 episodes would be removed"):
            run(self.job, overrides={"datasets.set.dtype": "float16"})

    def test_young_files_wait(self):
        self.job["source"]["min_age"] = "10m"
        write_folder(self.source / "ep_new", new := draw(3, 70))
        write_folder(self.source / "ep_1", changed := draw(3, 71))
        assert self.expect(0, 10, 0, 0).deferred.keys() == {"ep_new", "ep_1"}
        for path in self.source.rglob("*.npy"):
            os.utime(path, (0, time.time() - 601))
        self.episodes |= {"ep_new": new, "ep_1": changed}
        self.expect(2, 9, 0, 0)

    def test_include_and_exclude(self):
        self.job["source"] |= {"include": ["ep_[0-8]"], "exclude": ["ep_3"]}
        del self.episodes["ep_3"], self.episodes["ep_9"]
        self.expect(0, 8, 2, 0)

    def test_a_narrowed_run_removes_nothing_and_leaves_the_rest_for_later(self):
        gone = self.drop("ep_9")
        self.episodes |= gone
        self.put("ep_0", draw(3, 60))
        write_folder(self.source / "ep_5", later := draw(3, 61))
        self.expect(1, 9, 0, 0, limit_episodes=2)
        assert self.expect(1, 9, 0, 0, episodes=["ep_3"], force=True).published
        self.episodes["ep_5"] = later
        del self.episodes["ep_9"]
        self.expect(1, 8, 1, 0)
        assert self.expect(9, 0, 0, 0, force=True).version == 5
        with pytest.raises(latentmill.Error, match="no episode ep_77"):
            run(self.job, episodes=["ep_77"])

    def test_a_dry_run_says_why_and_writes_nothing(self, tmp_path, out):
        self.put("ep_10", draw(4, 50))
        self.put("ep_2", draw(9, 50))
        self.drop("ep_5")
        before = files_below(out)
        said = command("run", save_job(tmp_path / "job.yaml", self.job), "--dry-run").stderr
        for line in ("(new): ep_10", "changed): ep_2", "(removed): ep_5"):
            assert line in said
        assert run(self.job, dry_run=True, overrides={"datasets.set.dtype": "float16"}).planned["ep_0"] == "other dtype"
        assert files_below(out) == before

    @pytest.mark.parametrize("torn", [False, True])
    def test_an_episode_that_changes_while_it_is_read_is_left_for_the_next_run(self, tmp_path, monkeypatch, torn):
        def read_while_written(source, ref, read=Episodes.read):
            episode = read(source, ref)
            if ref.id == "ep_1":
                write_folder(self.source / "ep_1", draw(2 if torn else 5, 81))
            return episode

        write_folder(self.source / "ep_1", draw(5, 80))
        self.put("ep_2", draw(5, 82))
        with monkeypatch.context() as patch:
            patch.setattr(Episodes, "read", read_while_written)
            said = command("run", save_job(tmp_path / "job.yaml", self.job)).stderr
        assert "1 episode (left for the next run, changed while it was read): ep_1" in said
        assert_holds(cache := latentmill.open(self.uri), self.episodes)
        assert not cache.failures
        self.episodes["ep_1"] = draw(2 if torn else 5, 81)
        self.expect(int(torn), 10 - torn, 0, 0)

    def test_a_changed_episode_that_fails_leaves_and_is_tried_again_only_for_cause(self, reads, monkeypatch):
        np.save(self.source / "ep_4/actions.npy", np.zeros((99, 2)))
        sound = self.episodes.pop("ep_4")
        self.expect(0, 9, 0, 1)

        def is_tried(**flags):
            reads.clear()
            assert not self.expect(0, 9, 0, 1, **flags).published
            return any("ep_4" in path for path in reads)

        assert not is_tried()
        assert is_tried(episodes=["ep_4"])
        monkeypatch.setattr(stamps, "RELEASE", "9.9")
        assert is_tried()
        assert not is_tried()
        self.put("ep_4", sound)
        self.expect(0, 10, 0, 0)

    def test_a_new_episode_that_fails_is_named_without_a_new_version(self):
        write_folder(self.source / "ep_bad", {"frames": np.zeros(3)})
        assert not self.expect(0, 10, 0, 1).published
        assert [failure["episode"] for failure in latentmill.open(self.uri).failures] == ["ep_bad"]

    def test_too_many_failures_publish_nothing_and_lose_no_work(self):
        for index in range(20, 25):
            self.put(f"ep_{index}", draw(3, index))
        for name in ("bad_1", "bad_2"):
            write_folder(self.source / name, {"frames": np.zeros(3)})
        with pytest.raises(latentmill.Error, match=r"2 of 7 episodes failed, and `checks.max_failed` allows 1\."):
            run(self.job)
        assert latentmill.open(self.uri).version == 1
        self.expect(0, 15, 0, 2, overrides={"checks.max_failed": 2})

    def test_a_vanished_mount_publishes_nothing(self):
        self.drop("ep_0", "ep_1", "ep_2")
        with pytest.raises(latentmill.Error, match="3 of its 10 episodes would be removed"):
            run(self.job)
        self.expect(0, 7, 3, 0, overrides={"checks.max_removed": "21%"})
        self.drop(*self.episodes)
        with pytest.raises(latentmill.Error, match="holds no files"):
            run(self.job | {"checks": LENIENT})

    def test_statistics_follow_partly_superseded_shards(self, monkeypatch):
        monkeypatch.setattr(writer, "SHARD_EPISODES", 3)
        self.expect(10, 0, 0, 0, force=True)
        self.put("ep_4", draw(20, 90))
        self.expect(1, 9, 0, 0)

    def test_an_odd_episode_returns_once_the_others_are_like_it(self):
        self.job["checks"] = LENIENT
        odd = draw(4, 30) | {"actions": np.ones((4, 5), np.float32)}
        write_folder(self.source / "odd", odd)
        self.expect(1, 10, 0, 1)
        self.drop(*self.episodes)
        self.episodes["odd"] = odd
        self.expect(0, 1, 10, 0)

    def test_a_failing_disk_fails_the_run_and_blames_no_episode(self, monkeypatch):
        def fail(source, ref):
            raise OSError(5, "Input/output error")

        self.put("ep_1", draw(3, 40))
        with monkeypatch.context() as patch:
            patch.setattr(Episodes, "read", fail)
            with pytest.raises(latentmill.Error, match="Input/output error"):
                run(self.job | {"checks": LENIENT})
        assert latentmill.open(self.uri).version == 1
        self.expect(1, 9, 0, 0)
