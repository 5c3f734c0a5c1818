"""The log over years of nightly runs: its size, the cost of opening, and races with the trimming of old entries."""

import json
import math
import shutil
from unittest import mock

import pytest

import latentmill
from latentmill.core.errors import MachineError
from latentmill.filesystems.disk import Disk
from latentmill.store import history, log
from latentmill.store.folder import Folder, encode_record, unique_name
from latentmill.store.gc import collect
from latentmill.store.marks import set_tag
from latentmill.store.version import Version
from support.calls import assert_holds, command, job, run
from support.data import draw_many, flip_bit, write_folders
from support.needs import ROOT

EPISODES = draw_many(3, 4)
PAGE = 1000  # the most names in one reply to a listing, on S3


@pytest.fixture
def folder(tmp_path, out, monkeypatch):
    run(job(write_folders(tmp_path / "source", EPISODES), out))
    return Folder(str(out / "set"))


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(history, "SEGMENT_ENTRIES", 3)
    monkeypatch.setattr(log, "KEPT_ENTRIES", 3)


def publish_again(folder, times=1):
    """The same episodes as a new version, which is all that the log sees of a night's run."""
    head = log.head(folder)
    manifest = Version.current(folder, head).manifest
    for number in range(head.current + 1, head.current + 1 + times):
        file = folder.write(
            f"versions/{unique_name()}.json", encode_record(manifest.model_copy(update={"version": number}))
        )
        head = log.append(folder, head, kind="publish", current=number, versions=head.versions | {number: file.path})
        head = log.append(folder, head, kind="announce", announced=number)


def note(folder, times=1):
    for _ in range(times):
        log.append(folder, log.head(folder), kind="tag")


def log_bytes(folder):
    return sum(file.size for part in ("log", "history") for file in folder.list(part).values())


def requests_to_open(uri):
    requests = []

    def counted(name, real):
        def request(*arguments):
            reply = real(*arguments)
            requests.extend([name] * (math.ceil(len(reply) / PAGE) if name == "walk" else 1))
            return reply

        return request

    with mock.patch.multiple(Disk, **{name: counted(name, getattr(Disk, name)) for name in ("walk", "stat", "read")}):
        latentmill.open(uri)
    return requests


def logged(folder):
    return [entry["number"] for entry in json.loads(command("log", folder.uri, "--json").stdout)["entries"]][::-1]


@pytest.mark.slow
def test_a_thousand_versions_open_like_one_and_the_log_grows_linearly(folder):
    set_tag(folder, None, "paper")
    at_first, sizes = requests_to_open(folder.uri), []
    for _ in range(4):
        publish_again(folder, 250)
        sizes.append(log_bytes(folder))
    assert at_first == ["walk", "read", "read", "read"]
    for selector, number in (("", 1001), ("@v1", 1), ("@v500", 500), ("@paper", 1)):
        assert requests_to_open(folder.uri + selector) == at_first
        assert latentmill.open(folder.uri + selector).version == number
    assert sizes[3] - sizes[2] == pytest.approx(sizes[1] - sizes[0], rel=0.05)
    assert sizes[3] < 2500 * 1000
    assert logged(folder) == list(range(1, 2003))


def test_a_nightly_gc_leaves_no_growing_list(folder, short_segments):
    for _ in range(10):
        publish_again(folder)
        collect(folder, keep=1, keep_days=0)
    head = log.head(folder)
    assert (head.collections, log.numbers(folder)) == ([31], [29, 30, 31])


def test_an_interrupted_gc_s_entry_stays_until_its_files_are_gone(folder, short_segments):
    publish_again(folder)
    with mock.patch.object(Folder, "delete", side_effect=MachineError("No right to delete")):
        for _ in range(2):
            with pytest.raises(MachineError):
                collect(folder, keep=1, keep_days=0)
            publish_again(folder)
    note(folder, 8)
    assert log.numbers(folder) == [4, 7, 15, 16, 17]
    assert len(condemned := log.condemned(folder, log.head(folder))) == 2
    collect(folder, keep=1, keep_days=0)
    assert not any(map(folder.has, condemned))
    publish_again(folder)
    collect(folder, keep=1, keep_days=0)
    assert log.numbers(folder) == [19, 20, 21]


def test_a_long_log_that_was_never_trimmed_keeps_its_versions_and_tags(out, monkeypatch):
    folder = Folder(str(shutil.copytree(ROOT / "tests/data/format_1", out)))
    with mock.patch.object(log, "_trim"):
        publish_again(folder, 40)
    before = log.head(folder)
    set_tag(folder, "v3", "new")
    assert log.numbers(folder) == [5, *range(55, 87)]  # 5 is the sample's gc
    assert (log.head(folder).versions, logged(folder)) == (before.versions, list(range(1, 87)))
    assert [latentmill.open(f"{out}@{name}").version for name in ("paper", "new", "v20")] == [2, 3, 20]


@pytest.mark.parametrize("rival_entries", [3, 4, 9])
@pytest.mark.parametrize("pause", ["_create", "has_moved"])
def test_a_slow_writer_loses_even_if_its_number_has_left_the_log(store, short_segments, pause, rival_entries):
    folder, real = Folder(f"{store}/set"), getattr(log, pause)

    def after_the_rival(*arguments):
        with mock.patch.object(log, pause, real):
            note(folder, rival_entries)
        return real(*arguments)

    with mock.patch.object(log, pause, after_the_rival), pytest.raises(log.LostRaceError):
        log.append(folder, log.head(folder), kind="tag", note="slow")
    assert [entry.note for entry in log.read_all(folder, log.head(folder))] == [""] * rival_entries
    note(folder, 3)
    assert len(log.numbers(folder)) == 3


def test_a_writer_that_pauses_after_it_has_won_has_still_won(folder, short_segments):
    def create_and_pause(*arguments, real=log._create):
        with mock.patch.object(log, "_create", real):
            return real(*arguments) and not note(folder, 9)

    with mock.patch.object(log, "_create", create_and_pause):
        set_tag(folder, None, "paper")
    assert (log.head(folder).tags, logged(folder)) == ({"paper": 1}, list(range(1, 12)))


def test_a_slow_reader_moves_on_to_the_new_head(folder, short_segments):
    def read_late(*arguments, real=log.read):
        with mock.patch.object(log, "read", real):
            if arguments[1] == 1:
                publish_again(folder, 4)
            return real(*arguments)

    with mock.patch.object(log, "read", read_late):
        assert latentmill.open(folder.uri).version == 5


def test_a_damaged_old_entry_stops_no_writer_and_is_not_deleted(folder, out, short_segments):
    note(folder, 2)
    flip_bit(out / "set/log/0000000002.json", 80)
    note(folder, 9)
    assert log.numbers(folder) == [1, 2, 3, 10, 11, 12]
    assert_holds(latentmill.open(folder.uri), EPISODES)
