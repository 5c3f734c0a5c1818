"""`latentmill compact`: the same values in fewer and fuller files, whatever crashes or races."""

import itertools
import json
import shutil
import threading
import tracemalloc
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
import pytest

import latentmill
from latentmill.pipeline.worker import writer
from latentmill.store import log, repacking
from latentmill.store.compaction import compact
from latentmill.store.folder import Folder
from latentmill.store.gc import collect
from latentmill.store.marks import announce_newest, set_tag
from latentmill.store.version import Version
from support.calls import IDENTITY, LENIENT, SUMS, assert_holds, command, counts, files_below, job, joined, run
from support.data import draw, draw_many, flip_bit, write_folder, write_folders
from support.needs import ROOT
from support.text import save_text_model, set_task, write_tasks

EPISODES = draw_many(3, 4, 5)


class Crash(BaseException):
    pass


@pytest.fixture(autouse=True)
def a_file_for_each_episode(monkeypatch):
    monkeypatch.setattr(writer, "SHARD_EPISODES", 1)


@pytest.fixture
def described(tmp_path, out):
    run(described := job(write_folders(tmp_path / "source", EPISODES), out))
    return described


def values_of(uri):
    cache = latentmill.open(uri)
    arrays = [{name: (v.dtype, v.shape, v.tobytes()) for name, v in episode.items()} for episode in cache]
    return arrays, cache.episodes.to_json(), repr(cache.stats), cache.failures, cache.recipe


def assert_compacts_to_the_same(uri):
    before = values_of(uri)
    result = compact(folder := Folder(str(uri)))
    collect(folder, keep=1, keep_days=0)
    assert result.published
    assert values_of(uri) == before
    assert command("verify", uri).exit_code == 0
    assert not compact(folder).published
    return result


def test_values_pins_and_tags_stay_and_nothing_is_encoded(tmp_path, store):
    source, folder = write_folders(tmp_path / "source", EPISODES), Folder(uri := f"{store}/set")
    run(described := job(source, store))
    set_tag(folder, None, "paper")
    old = folder.list("shards")
    result = json.loads(command("compact", uri, "--json").stdout)
    new = {path: file for path, file in folder.list("shards").items() if path not in old}
    assert result == {
        "version": 2,
        "published": True,
        "files_before": 6,
        "files_after": 2,
        "bytes_before": sum(file.size for file in old.values()),
        "bytes_after": sum(file.size for file in new.values()),
    }
    for selector, number in (("", 2), ("@v1", 1), ("@paper", 1)):
        assert_holds(cache := latentmill.open(uri + selector), EPISODES)
        assert cache.version == number
    assert "no difference" in command("diff", f"{uri}@v1", uri).stdout
    command("tag", uri, "paper", "--delete")
    collect(folder, keep=1, keep_days=0)
    assert folder.list("shards").keys() == new.keys()

    assert (counts(report := run(described)), report.published) == ((0, 3, 0, 0), False)
    write_folders(source, EPISODES)  # new stamps, so the latents are looked up by content
    assert (counts(report := run(described)), report.published) == ((0, 3, 0, 0), False)
    write_folder(source / "ep_1", edited := draw(6, 9))
    assert counts(run(described)) == (1, 2, 0, 0)
    assert_holds(latentmill.open(uri), [EPISODES[0], edited, EPISODES[2]])


def test_a_compact_dataset_is_left_alone(described, out):
    assert "with 2 files (0.0 MB) in place of 6 files" in command("compact", out / "set").stderr
    before = files_below(out)
    assert "@v2 is already compact" in command("compact", out / "set").stderr
    assert files_below(out) == before


@pytest.mark.parametrize(("removed", "is_rewritten"), [(2, False), (4, True)])
def test_a_file_is_rewritten_once_most_of_it_is_dead(tmp_path, out, monkeypatch, removed, is_rewritten):
    monkeypatch.setattr(writer, "SHARD_EPISODES", 6)
    run(described := job(write_folders(tmp_path / "source", episodes := draw_many(*[4] * 6)), out, checks=LENIENT))
    for index in range(removed):
        shutil.rmtree(tmp_path / f"source/ep_{index}")
    run(described)
    result = compact(Folder(f"{out}/set"))
    assert (result.published, result.bytes_after < result.bytes_before) == (is_rewritten, is_rewritten)
    assert_holds(latentmill.open(out / "set"), episodes[removed:])


def test_full_files_stay_and_only_one_new_file_is_in_memory(tmp_path, out, monkeypatch):
    monkeypatch.setitem(repacking.FILE_BYTES, "latents", 2**20)
    episodes = draw_many(*[4] * 20, 10, *[4] * 20, size=(128, 128))  # 0.19 MiB each, and 0.47
    run(job(write_folders(tmp_path / "source", episodes), out, IDENTITY))
    full = Version.named(out / "set").records[20].slices["latents.frames"]
    tracemalloc.start()
    try:
        compact(Folder(f"{out}/set"))
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()
    slices = [record.slices["latents.frames"] for record in Version.named(out / "set").records]
    assert slices.pop(20) == full
    assert [len(list(group)) for _, group in itertools.groupby(stored.file for stored in slices)] == [6] * 6 + [4]
    assert joined(latentmill.open(out / "set"), "latents").tobytes() == b"".join(
        e["frames"].tobytes() for e in episodes
    )


@pytest.mark.parametrize("extra", [{}, {"clip": {"frames": 3, "hop": 2}}, {"augment": {"views": 1, "color": 0.2}}])
def test_text_empty_and_missing_columns_and_shared_latents(tmp_path, out, extra):
    episodes = draw_many(3, 4, 5, 6)
    for episode in episodes[1:]:
        rows = len(episode["frames"])
        episode |= {
            "note": np.array(["é" * row for row in range(rows)]),
            "none": np.zeros((rows, 0)),
            "on": np.ones(rows, bool),
        }
    run(described := job(write_folders(tmp_path / "source", episodes), out, SUMS | extra))
    write_folder(tmp_path / "source/ep_9", episodes[1])
    assert run(described).encoded == 0
    assert assert_compacts_to_the_same(out / "set").files_after == 2
    records = Version.named(out / "set").records
    first, twin = (next(record for record in records if record.episode == name) for name in ("ep_1", "ep_9"))
    assert first.slices == twin.slices


@pytest.mark.slow
def test_text_embeddings_are_compacted_too(tmp_path, out):
    save_text_model(tmp_path / "t5", "t5")
    source = write_tasks(tmp_path / "source", EPISODES, ["lift", "push", None])
    run(described := job(source, out, SUMS | {"text": {"weights": str(tmp_path / "t5"), "max_length": 8}}))
    set_task(source / "ep_1", "pull")
    run(described)
    assert assert_compacts_to_the_same(out / "set").files_after == 3
    set_task(source / "ep_0", "pull")
    assert ((report := run(described)).encoded, report.texts) == (0, 0)


def test_the_committed_sample_compacts(out):
    assert_compacts_to_the_same(shutil.copytree(ROOT / "tests/data/format_1", out))
    assert values_of(f"{out}@paper") == values_of(f"{ROOT}/tests/data/format_1@paper")


@pytest.mark.parametrize("was_announced", [True, False])
def test_training_is_told_of_the_same_values_once(described, out, was_announced):
    folder, told = Folder(f"{out}/set"), []
    if was_announced:
        announce_newest(folder, told.append)
    compact(folder)
    announce_newest(folder, told.append)
    assert [version.manifest.version for version in told] == [1 if was_announced else 2]


def test_damage_is_never_copied(described, out):
    stored = Version.named(out / "set").records[1].slices["latents.frames"]
    flip_bit(out / "set" / stored.file, stored.offset)
    assert f"{stored.file} does not match its checksum" in command("compact", out / "set").stderr
    command("verify", out / "set")
    assert "@v1 is damaged. Run its job" in command("compact", out / "set").stderr
    run(described)
    assert assert_compacts_to_the_same(out / "set").version == 3


@pytest.mark.parametrize(("suffix", "complaint"), [("set@v1", "works on the newest version"), ("other", "No dataset")])
def test_a_wrong_uri_is_refused(described, out, suffix, complaint):
    result = command("compact", out / suffix)
    assert result.exit_code
    assert complaint in result.stderr


@contextmanager
def before_write(index, action):
    """Do `action` before the write or deletion with this index. Yields a list that is empty if there was none."""
    counter, happened, lock = itertools.count(), [], threading.Lock()

    def watched(real):
        def write(*arguments):
            with lock:
                is_now = next(counter) == index
            if is_now:
                happened.append(index)
                action()
            return real(*arguments)

        return write

    with (
        mock.patch.object(Folder, "create", watched(Folder.create)),
        mock.patch.object(Folder, "delete", watched(Folder.delete)),
    ):
        yield happened


class Lab:
    """A dataset that gains a small shard whenever it is asked to."""

    def __init__(self, source, store):
        self.source, self.store, self.folder = source, store, Folder(f"{store}/set")
        self.episodes = []
        self.publish()

    def publish(self):
        self.episodes.append(draw(2, len(self.episodes)))
        write_folder(self.source / f"ep_{len(self.episodes)}", self.episodes[-1])
        assert run(job(self.source, self.store)).version

    def gc(self):
        collect(self.folder, keep=1, keep_days=0)

    def interrupted_gc(self):
        with mock.patch.object(Folder, "delete"):
            self.gc()

    def compact(self):
        compact(self.folder)

    def compact_and_gc(self):
        self.compact()
        self.gc()

    def crash(self):
        raise Crash

    def check(self):
        self.gc()
        assert_holds(latentmill.open(self.folder.uri), self.episodes)
        assert not run(job(self.source, self.store)).published


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "rival"),
    [
        *(("compact", rival) for rival in ("crash", "publish", "gc", "interrupted_gc", "compact_and_gc")),
        ("publish", "compact_and_gc"),
        ("gc", "compact"),
    ],
)
def test_a_crash_or_a_rival_before_each_write(tmp_path, store, victim, rival):
    lab = Lab(tmp_path / "source", store)
    for index in itertools.count():
        lab.publish()
        with before_write(index, getattr(lab, rival)) as happened, suppress(Crash):
            getattr(lab, victim)()
        lab.check()
        if not happened:
            break
    assert index >= 2
    lab.compact()
    lab.check()
    assert len(lab.folder.list("shards")) == 2


def test_a_lost_race_copies_nothing_twice(described, out):
    folder = Folder(f"{out}/set")
    with before_write(2, lambda: set_tag(folder, None, "paper")):
        compact(folder)
    assert (log.head(folder).number, len(folder.list("shards"))) == (3, 6 + 2)
    assert_holds(latentmill.open(folder.uri), EPISODES)
