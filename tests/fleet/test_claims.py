"""Progress reports, and claims that expire. The parent reads a clock that only the test moves."""

import threading
from contextlib import closing
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import latentmill
from latentmill.config.job import Request
from latentmill.core.errors import MachineError
from latentmill.encoders.models.text_model import TextEncoder
from latentmill.fleet import child, expiry, processes
from latentmill.fleet.dispatch import dispatch
from latentmill.fleet.pools import Status
from latentmill.fleet.work_queue import Crew, WorkQueue
from latentmill.pipeline.planning.jobs import load_job
from latentmill.pipeline.planning.planner import make_plan
from latentmill.pipeline.run import Stages, run_job
from latentmill.store.folder import Folder
from support.calls import SUMS, assert_holds, counts, job, run
from support.data import draw_many, write_hdf5
from support.pools import Ending, Threads, healthy, run_on
from support.text import save_text_model, write_tasks

TIMEOUT = 900  # the default


class Parent:
    """Observes the dispatch loop, and lets a child wait for it."""

    def __init__(self):
        self.now, self.seen, self._polled = 0, [], threading.Condition()

    def __call__(self, progress):
        with self._polled:
            self.seen.append(progress)
            self._polled.notify_all()

    def wait_until(self, condition):
        with self._polled:
            assert self._polled.wait_for(condition, 120)

    def let_pass(self, seconds, unless=lambda: False):
        """Between whole polls."""
        for step in (0, seconds):
            self.now, polls = self.now + step, len(self.seen) + 2
            self.wait_until(lambda: len(self.seen) >= polls or unless())  # noqa: B023


@pytest.fixture
def parent(monkeypatch):
    parent = Parent()
    monkeypatch.setattr(expiry, "monotonic", lambda: parent.now)
    monkeypatch.setattr(child, "REPORT_SECONDS", 0.005)
    return parent


@pytest.fixture
def lab(tmp_path, out):
    episodes = draw_many(2, 3, 4, 5)
    return SimpleNamespace(episodes=episodes, job=job(write_hdf5(tmp_path / "a.h5", episodes), out), uri=out / "set")


class Killable(Threads):
    """A child that calls `hang` lets time pass until it is stopped."""

    def __init__(self, parent, **behaviours):
        super().__init__(**behaviours)
        self.parent, self.reasons = parent, {}

    def stop(self, child, reason):
        self.reasons[child] = reason
        self.parent(self.parent.seen[-1])  # wakes it

    def hang(self, worker):
        def is_stopped():
            return worker.name.partition(" on ")[0] in self.reasons

        while not is_stopped():
            self.parent.let_pass(TIMEOUT + 1, unless=is_stopped)
        raise Ending("failed", "cancelled")


def test_a_slow_child_keeps_its_claim_and_shows_progress_within_its_one_shard(lab, parent, tmp_path):
    def slow(worker, shard):
        for done, ref in enumerate(shard, 1):
            worker.encode([ref])
            parent.wait_until(lambda: parent.seen and parent.seen[-1].episodes == done)  # noqa: B023
            parent.let_pass(TIMEOUT - 1)

    lab.episodes[1]["actions"][0] = np.nan
    write_hdf5(tmp_path / "a.h5", lab.episodes)
    report = run_on(Threads(only=slow), lab.job, parent)
    assert (counts(report), report.frames, parent.now > 3 * TIMEOUT) == ((3, 0, 0, 1), 11, True)
    assert not any("stopped" in warning for warning in report.warnings)
    halfway = next(progress for progress in parent.seen if progress.episodes == 2)
    assert (halfway.share, halfway.frames, halfway.failures) == (0.5, 2, [("set", report.failed[0])])
    assert all(before.share <= after.share for before, after in pairwise(parent.seen))
    assert (parent.seen[-1].share, parent.seen[-1].episodes, parent.seen[-1].frames) == (1, 4, 11)


@pytest.mark.parametrize("wakes", ["before the publish", "after the publish"])
def test_a_hung_child_s_shard_goes_to_another_and_its_late_finish_does_no_harm(lab, parent, tmp_path, wakes):
    may_wake = threading.Event()

    def hangs_once(worker, shard):
        if worker.name.startswith("only #1"):
            worker.encode(shard[:1])
            parent.wait_until(lambda: parent.seen and parent.seen[-1].episodes == 1)
            parent.let_pass(TIMEOUT + 1)
            parent.now += expiry.STOPPING_SECONDS
            may_wake.wait()
        healthy(worker, shard)

    def wake():
        may_wake.set()
        pools.threads[0].join()

    def encode(plan):
        warnings = dispatch(plan, pools, parent)
        if wakes == "before the publish":
            wake()
        return warnings

    pools = Threads(only=hangs_once)
    report = run_job(load_job(lab.job), Request(), Stages(encode)).datasets["set"]
    wake()
    assert counts(report) == (4, 0, 0, 0)
    assert "was stopped: it made no progress on episodes 0 to 3 for 900 s" in report.warnings[-1]
    assert parent.seen[-1].frames == 14  # the episode that the hung child saved was not encoded again
    assert pools.statuses["only #1"] == Status("finished")
    assert_holds(latentmill.open(lab.uri), lab.episodes)
    assert not Folder(str(lab.uri)).list("plans")
    assert not run(lab.job).published
    write_hdf5(tmp_path / "a.h5", changed := draw_many(5, 4, 3, 2))
    assert_holds(latentmill.open(run(lab.job).uri), changed)


def test_the_timeout_doubles_so_that_one_long_step_gets_through(lab, parent):
    def one_long_step(worker, shard):
        parent.let_pass(1.5 * TIMEOUT)
        if worker.name.partition(" on ")[0] in pools.reasons:
            raise Ending("failed", "cancelled")
        healthy(worker, shard)

    report = run_on(pools := Killable(parent, only=one_long_step), lab.job, parent)
    assert (counts(report), list(pools.reasons)) == ((4, 0, 0, 0), ["only #1"])


def test_an_episode_that_always_hangs_is_set_aside(lab, parent):
    def hangs_on_one(worker, shard):
        for ref in shard:
            pools.hang(worker) if ref.id == "2" else worker.encode([ref])

    report = run_on(pools := Killable(parent, only=hangs_on_one), lab.job, parent)
    [failure] = report.failed
    assert "hung its process twice when encoded alone (it made no progress on episode 2 for 7,200" in failure["reason"]
    assert_holds(latentmill.open(lab.uri), lab.episodes[:2] + lab.episodes[3:])


def test_machines_that_hang_on_everything_fail_the_run_and_blame_no_episode(lab, parent, tmp_path):
    write_hdf5(tmp_path / "a.h5", draw_many(*[2] * 30))
    pools = Killable(parent, a=lambda worker, *_: pools.hang(worker), b=lambda worker, *_: pools.hang(worker))
    with pytest.raises(MachineError, match=r"keep failing.*no progress.*deploy\.claim_timeout"):
        run_on(pools, lab.job, parent)
    assert run(lab.job).failed == []


@pytest.mark.slow
def test_a_frozen_process_is_killed_and_another_takes_its_shard(lab, parent, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "SAVING_SECONDS", 0)
    marker = tmp_path / "frozen"
    lab.job["datasets"]["set"] = SUMS | {"factory": "support.models:freezing", "options": {"marker": str(marker)}}
    with closing(processes.Processes(["cpu"], None)) as pools:

        def observe(progress):
            if marker.exists() and not pools._stopped_at:
                parent.now += TIMEOUT + 1

        report = run_job(load_job(lab.job), Request(), Stages(lambda plan: dispatch(plan, pools, observe)))
        assert not psutil.pid_exists(int(marker.read_text()))
    assert next(iter(report.datasets["set"].workers)).startswith("cpu #2")
    assert_holds(latentmill.open(lab.uri), lab.episodes)


def test_a_child_s_flow_parameter_does_not_grow_with_the_plan(tmp_path, out):
    sizes = set()
    for episodes in (1, 300):
        plan = make_plan(load_job(job(write_hdf5(tmp_path / "a.h5", draw_many(*[1] * episodes)), out)), Request(), "r")
        with closing(WorkQueue.post(plan, [[ref] for ref in plan.episodes], 0, Crew())) as queue:
            sizes.add(len(queue.assignment("child").model_dump_json()))
    assert len(sizes) == 1


def test_a_child_that_hangs_before_its_first_claim_is_replaced(lab, parent, monkeypatch):
    def find(assignment, real=WorkQueue.find):
        if assignment.child == "only #1":
            pools.hang(SimpleNamespace(name=assignment.child))
        return real(assignment)

    monkeypatch.setattr(WorkQueue, "find", find)
    report = run_on(pools := Killable(parent, only=healthy), lab.job, parent)
    assert counts(report) == (4, 0, 0, 0)
    assert "it claimed no shard for 945 s" in pools.reasons["only #1"]


def test_a_child_holds_the_next_shard_too_and_its_work_on_one_renews_both(lab, parent, monkeypatch):
    def slow(worker, shard):
        parent.let_pass(TIMEOUT - 1)
        worker.encode(shard)
        held.append(len([path for path in Folder(str(lab.uri)).list("plans") if path.endswith("claim")]))

    held = []
    monkeypatch.setattr("latentmill.fleet.sharding.MOST_EPISODES", 1)
    report = run_on(pools := Killable(parent, only=slow), lab.job, parent)
    assert (counts(report), held[0], pools.reasons) == ((4, 0, 0, 0), 2, {})


@pytest.mark.slow
def test_text_renews_its_claim_and_a_child_that_hangs_on_it_is_replaced(tmp_path, out, parent, monkeypatch):
    def encode(encoder, tasks, real=TextEncoder.encode):
        for item in real(encoder, tasks):
            if not pools.reasons:
                pools.hang(SimpleNamespace(name="only #1"))
            reports = len(reported)
            yield item
            parent.wait_until(lambda: len(reported) > reports)  # noqa: B023
            parent.let_pass(1.5 * TIMEOUT)

    reported, report = [], WorkQueue.report
    monkeypatch.setattr(WorkQueue, "report", lambda *arguments: (report(*arguments), reported.append(1)))
    monkeypatch.setattr(TextEncoder, "encode", encode)
    save_text_model(tmp_path / "text", "t5")
    source = write_tasks(tmp_path / "source", draw_many(2, 3, 4), ["push", "pull it", "pull"])
    pools = Killable(parent, only=healthy)
    assert run_on(pools, job(source, out, SUMS | {"text": {"weights": tmp_path / "text"}}), parent).published
    assert list(pools.reasons.values()) == ["it made no progress on text for 900 s (`deploy.claim_timeout`)"]
