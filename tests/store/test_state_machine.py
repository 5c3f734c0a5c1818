"""Any sequence of edits, runs, crashes, races, compactions and collections leaves only whole and right versions."""

import itertools
import json
import shutil
import tempfile
import threading
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import latentmill
from latentmill.core.errors import BlockedError, NotFoundError
from latentmill.filesystems.disk import Disk
from latentmill.pipeline.worker import writer
from latentmill.pipeline.worker.reuse import Reusable
from latentmill.store import history, log
from latentmill.store.compaction import compact
from latentmill.store.folder import Folder
from latentmill.store.gc import collect
from latentmill.store.marks import set_tag
from latentmill.store.version import Version
from support.calls import LENIENT, assert_holds, job, run
from support.data import draw, write_folder

# The moment before or after some write or deletion, or before some read or listing.
ALL_MOMENTS = [*(("write", index) for index in range(18)), *(("read", index) for index in range(14))]
MOMENTS = st.sampled_from(ALL_MOMENTS)


class Crash(BaseException):
    pass


class Store(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cleanup = ExitStack()
        root = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.source, self.folder = root / "source", Folder(str(root / "out/set"))
        self.job = job(self.source, root / "out", checks=LENIENT)
        self.episodes = {}  # None for a corrupt one
        self.published = {}  # version: the sound episodes when it appeared
        self.tags = {}
        self.newest_entry = 0
        self.seeds = itertools.count()
        self.on_moment = lambda kind: None
        self.cleanup.enter_context(mock.patch.object(writer, "SHARD_EPISODES", 2))
        self.cleanup.enter_context(mock.patch.object(writer, "MOST_WRITING_THREADS", 1))  # so that moments repeat
        self.cleanup.enter_context(mock.patch.object(history, "SEGMENT_ENTRIES", 2))  # so that the log is trimmed
        self.cleanup.enter_context(mock.patch.object(log, "KEPT_ENTRIES", 2))
        # A rival runs inside the other's call, so it would wait for Python 3.11's lock on each cached property.
        for member in (member for kind in (Version, Reusable) for member in vars(kind).values()):
            if hasattr(member, "lock"):
                self.cleanup.enter_context(mock.patch.object(member, "lock", nullcontext()))
        for name in ("create", "delete", "read", "walk"):
            self.cleanup.enter_context(mock.patch.object(Disk, name, self.watched(name, getattr(Disk, name))))

    def watched(self, name, real):
        def operation(disk, target, *arguments, **options):
            if name == "delete":
                for uri in target:
                    self.on_moment("write")
                    real(disk, [uri])
                return None
            if not target.startswith(self.folder.uri):
                return real(disk, target, *arguments, **options)
            self.on_moment("write" if name == "create" else "read")
            result = real(disk, target, *arguments)
            if name == "create":
                if result and "/log/0" in target:
                    self.record(json.loads(arguments[0]))
                self.on_moment("write")
            return result

        return operation

    def record(self, entry):
        if entry["number"] > self.newest_entry:  # any other has taken a number that had left the log
            self.newest_entry = entry["number"]
            if entry["kind"] == "publish":
                last = len(self.published)
                self.published[last + 1] = self.published[last] if "compacted" in entry["note"] else self.sound()

    @contextmanager
    def at(self, moment, action):
        """Do `action` at that moment of what runs inside. After a crash, nothing reaches the store any more."""
        counter, lock, crashed = itertools.count(), threading.Lock(), []

        def on_moment(kind):
            with lock:
                is_now = kind == moment[0] and next(counter) == moment[1]
            if is_now and action:
                self.on_moment = lambda kind: None
                action()
            elif is_now or crashed:
                crashed.append(True)
                raise Crash

        self.on_moment = on_moment
        try:
            with suppress(Crash):
                yield
        finally:
            self.on_moment = lambda kind: None

    def sound(self):
        return {name: episode for name, episode in self.episodes.items() if episode}

    def put(self, name, episode):
        write_folder(self.source / name, episode)
        self.episodes[name] = episode

    def pick(self, index):
        return sorted(self.episodes)[index % len(self.episodes)]

    @initialize()
    def start(self):
        self.add()
        self.add()

    @rule()
    def add(self):
        self.put(f"ep_{(seed := next(self.seeds))}", draw(2 + seed % 4, seed))

    @rule(index=st.integers(0, 9), how=st.sampled_from(["frames", "actions", "touch", "rename", "corrupt", "remove"]))
    def edit(self, index, how):
        name, seed = self.pick(index), next(self.seeds)
        old = self.episodes[name]
        if how == "corrupt":
            (self.source / name / "frames.npy").write_bytes(b"torn")
            self.episodes[name] = None
        elif how == "rename":
            (self.source / name).rename(self.source / f"ep_{seed}")
            self.episodes[f"ep_{seed}"] = self.episodes.pop(name)
        elif how == "remove" and len(self.episodes) > 1:
            shutil.rmtree(self.source / name)
            del self.episodes[name]
        elif old and how in ("actions", "touch"):
            self.put(name, old | {"actions": old["actions"] + np.float32(how == "actions")})
        else:
            self.put(name, draw(3, seed))

    @rule(force=st.booleans())
    def run(self, force=False):
        if self.sound():
            run(self.job, force=force)
        else:
            with pytest.raises(BlockedError):
                run(self.job, force=force)

    @rule(keep=st.integers(1, 2))
    def gc(self, keep=1):
        with suppress(NotFoundError):
            collect(self.folder, keep, keep_days=0)

    @rule()
    def compact(self):
        with suppress(NotFoundError):
            compact(self.folder)

    @precondition(lambda self: self.published)
    @rule(name=st.sampled_from("ab"))
    def tag(self, name="a"):
        with suppress(NotFoundError):
            self.tags[name] = set_tag(self.folder, None, name)

    def add_and_run(self):
        self.add()
        self.run()

    @rule(moment=MOMENTS, victim=st.sampled_from(["run", "add_and_run", "gc", "compact"]))
    def crash(self, moment, victim):
        with self.at(moment, None):
            getattr(self, victim)()

    @rule(moment=MOMENTS)
    def publish_against_gc(self, moment):
        self.publish_against(moment, "gc")

    @rule(moment=MOMENTS, rival=st.sampled_from(["run", "add_and_run", "tag", "compact"]))
    def publish_against(self, moment, rival):
        with self.at(moment, getattr(self, rival)):
            self.add_and_run()
        assert_holds(latentmill.open(self.folder.uri), self.sound())

    @rule(moment=MOMENTS, rival=st.sampled_from(["gc", "add_and_run", "tag", "compact"]))
    def gc_against(self, moment, rival):
        with self.at(moment, getattr(self, rival)):
            self.gc()

    @rule(moment=MOMENTS, rival=st.sampled_from(["gc", "add_and_run", "compact"]))
    def compact_against(self, moment, rival):
        with self.at(moment, getattr(self, rival)):
            self.compact()

    @invariant()
    def every_offered_version_is_whole_and_right(self):
        head = log.head(self.folder)
        assert (head.current or 0, head.tags) == (len(self.published), self.tags)
        for number in {*head.versions, *head.tags.values()}:
            assert_holds(latentmill.open(f"{self.folder.uri}@v{number}"), self.published[number])

    def teardown(self):
        with self.cleanup:
            if self.sound():
                assert_holds(cache := latentmill.open(run(self.job).uri), self.sound())
                assert {failure["episode"] for failure in cache.failures} == self.episodes.keys() - self.sound().keys()
                again = run(self.job)
                assert (again.encoded, again.published) == (0, False)


SEARCH = settings(max_examples=25, stateful_step_count=20)


@pytest.mark.slow
def test_the_store_holds_through_anything():
    run_state_machine_as_test(Store, settings=SEARCH)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "other"),
    [
        ("crash", "add_and_run"),
        ("crash", "gc"),
        ("publish_against", "gc"),
        ("publish_against", "add_and_run"),
        ("gc_against", "add_and_run"),
    ],
)
def test_every_moment_of_each_crash_and_race(step, other):
    for moment in ALL_MOMENTS:
        with ExitStack() as stack:
            stack.callback((store := Store()).teardown)
            store.start()
            store.run()
            store.edit(0, "frames")
            store.run()
            getattr(store, step)(moment, other)
            store.every_offered_version_is_whole_and_right()


@pytest.mark.parametrize("ignores_condemned", [False, True])
def test_the_invariant_catches_a_store_that_ignores_what_gc_condemned(ignores_condemned):
    with (store := Store()).cleanup:
        store.start()
        with mock.patch.object(log, "append", side_effect=Crash), suppress(Crash):
            store.run()  # leaves shard files that no version has
        with mock.patch.object(Folder, "delete", side_effect=Crash), suppress(Crash):
            store.gc()  # condemns them, and deletes nothing
        with mock.patch.object(log, "condemned", lambda folder, entry: set()) if ignores_condemned else nullcontext():
            store.run()
        store.gc()
        with pytest.raises(latentmill.Error, match="is missing") if ignores_condemned else nullcontext():
            store.every_offered_version_is_whole_and_right()
