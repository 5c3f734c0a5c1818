"""Sharing a run among children: real processes where their deaths matter, and threads where only the loop does."""

import re
import socket
import threading
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import latentmill
from latentmill.config.job import Request
from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import JobError, MachineError
from latentmill.fleet import child, dispatch, processes, sharding, work_queue
from latentmill.fleet.child import take_shards
from latentmill.fleet.work_queue import Crew
from latentmill.pipeline.planning.jobs import load_job
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.planning.planner import make_plan
from latentmill.report.summary import dataset_summary
from latentmill.store.folder import Folder
from support.calls import SUMS, assert_holds, command, counts, job, run, save_job
from support.data import draw_many, write_folders, write_hdf5
from support.pools import Ending, Threads, healthy, healthy_after, run_on


def ends(state, worker, shard, on=None):
    if on is None or on & {ref.id for ref in shard}:
        raise Ending(state, "on purpose")
    worker._upcoming = lambda: None  # or it would encode the next shard too, and not end on it
    worker.encode(shard)


@pytest.fixture
def episodes():
    return draw_many(*[2] * 30)


@pytest.fixture
def spec(tmp_path, out, episodes):
    return job(write_hdf5(tmp_path / "a.h5", episodes), out)


@given(st.lists(st.integers(1, 30_000), min_size=1, max_size=300), st.integers(1, 20))
def test_shards_hold_every_episode_once_in_order_and_end_small(lengths, slots):
    refs = [EpisodeRef(str(index), (), frames=frames) for index, frames in enumerate(lengths)]
    cut = sharding.cut(Plan(*[None] * 8, episodes=refs, stamps={}), slots)
    assert [ref for shard in cut for ref in shard] == refs
    left = sum(lengths)
    for shard in cut:
        allowed = max(left / 4, sum(lengths) / 128) / slots if slots > 1 else 50_000
        assert sum(ref.frames for ref in shard[:-1]) < min(allowed, 50_000)
        left -= sum(ref.frames for ref in shard)


def test_a_posted_plan_comes_back_the_same(tmp_path, out):
    dataset = SUMS | {"resize": [8, 4], "clip": {"frames": 2}, "options": {"seconds_per_frame": 0.0}}
    source = write_folders(tmp_path / "é", draw_many(3, 4))
    plan = make_plan(
        load_job(job(source, out, dataset, actions="none", min_age="0s", pixels={"range": 1})), Request(), "r"
    )
    with closing(work_queue.WorkQueue.post(plan, [plan.episodes], 0, Crew())) as posted:
        found = work_queue.WorkQueue.find(posted.assignment("child"))
        assert found.plan == replace(plan, datasets={"set": replace(plan.datasets["set"], frames=200)})
        assert found.load(0) == plan.episodes
    assert found.load(0) is None
    assert work_queue.WorkQueue.find(posted.assignment("late")) is None
    assert posted.claim("late") is None


def test_a_child_loads_only_a_sample_and_its_own_shards(tmp_path, out):
    plan = make_plan(load_job(job(write_folders(tmp_path / "many", draw_many(*[2] * 64)), out)), Request(), "run")
    posted = work_queue.WorkQueue.post(plan, [plan.episodes[:61], plan.episodes[61:]], 0, Crew())
    found = work_queue.WorkQueue.find(posted.assignment("child"))
    assert found.plan.sample("set") == found.plan.episodes == plan.episodes[::8]
    assert found.plan.frames_to_read("set") == plan.frames_to_read("set")
    assert found.load(1) == plan.episodes[61:]
    assert len(found.plan.stamps) == len(found.plan.datasets["set"].to_read) == 8 + 3


def test_a_child_that_claims_as_the_round_ends_gets_nothing_and_leaves_nothing(spec, out, monkeypatch):
    plan, create = make_plan(load_job(spec), Request(), "run"), Folder.create
    posted = work_queue.WorkQueue.post(plan, [plan.episodes], 0, Crew())
    monkeypatch.setattr(Folder, "create", lambda *arguments: posted.close() or create(*arguments))
    assert posted.claim("late") is None
    assert not Folder(str(out / "set")).list("plans")


@pytest.mark.parametrize("bad", [None, *(partial(ends, state) for state in ("killed", "failed", "refused"))])
def test_a_bad_pool_is_reported_and_costs_no_episode(spec, episodes, bad):
    pools = Threads(good=healthy_after(lambda: bad is None or pools.has_ended("bad #1")), bad=bad)
    report = run_on(pools, spec)
    assert (counts(report), report.frames) == ((30, 0, 0, 0), 60)
    assert any("`bad`" in warning for warning in report.warnings)
    assert_holds(latentmill.open(report.uri), episodes)


@pytest.mark.parametrize(
    ("behaviour", "error", "message"),
    [
        (None, MachineError, "No worker took.*Start one in a, b"),
        (partial(ends, "killed"), MachineError, "keep failing.*died: on purpose"),
        (partial(ends, "failed", on={"7"}), MachineError, "keep failing.*failed: on purpose"),
        (partial(ends, "refused"), JobError, "^on purpose"),
    ],
)
def test_a_fault_of_every_machine_fails_the_run_and_blames_no_episode(
    spec, out, monkeypatch, behaviour, error, message
):
    monkeypatch.setattr(dispatch, "PATIENCE_SECONDS", 0.1)
    with pytest.raises(error, match=message):
        run_on(Threads(a=behaviour, b=behaviour), spec)
    assert not Folder(str(out / "set")).list("plans")
    assert run(spec).failed == []


def test_deadly_episodes_are_found_among_their_neighbours(spec, episodes):
    deadly = partial(ends, "killed", on={"0", "1", "17"})
    report = run_on(Threads(a=deadly, b=deadly), spec | {"checks": {"max_failed": 3}})
    assert [failure["episode"] for failure in report.failed] == ["0", "1", "17"]
    assert_holds(latentmill.open(report.uri), episodes[2:17] + episodes[18:])


@pytest.mark.parametrize("differing", ["weights", "release"])
def test_a_child_with_other_weights_or_code_takes_no_shard(tmp_path, out, monkeypatch, differing):
    (weights := tmp_path / "weights.txt").write_text("1")
    spec = job(write_hdf5(tmp_path / "a.h5", draw_many(2)), out, SUMS | {"weights": weights})
    plan = make_plan(load_job(spec), Request(), "run")
    posted = work_queue.WorkQueue.post(plan, [plan.episodes], 0, Crew())
    assignment = posted.assignment("child")
    weights.write_text("2") if differing == "weights" else monkeypatch.setattr(work_queue, "RELEASE", "9.9")
    with pytest.raises(JobError, match=r"not those that the run planned|has latentmill 9\.9"):
        take_shards(assignment, lambda: True)
    posted.refresh()
    assert posted.owners == {}


@pytest.mark.slow
def test_a_process_for_each_device_quarantines_the_episode_that_kills_it(tmp_path, out):
    episodes = draw_many(3, 4, 5, 2, 6)
    episodes[2]["frames"][1, 0, 0, 0] = 255
    spec = job(write_hdf5(tmp_path / "a.h5", episodes), out, SUMS | {"factory": "support.models:deadly"})
    report = run(spec, device="cpu, cpu")
    [failure] = report.failed
    assert (failure["episode"], failure["stage"]) == ("2", "encode")
    assert "killed its process twice when encoded alone (Killed)" in failure["reason"]
    assert_holds(latentmill.open(report.uri), episodes[:2] + episodes[3:])
    assert not run(spec).published  # in this process, which it would kill if it were tried again


@pytest.mark.slow
def test_a_wrong_job_on_several_devices_exits_2(tmp_path, out):
    spec = job(write_hdf5(tmp_path / "a.h5", draw_many(3, 4)), out, SUMS | {"options": {"unknown": 1}})
    result = command("run", save_job(tmp_path / "job.yaml", spec), "--device", "cpu,cpu")
    assert (result.exit_code, "unexpected keyword argument 'unknown'" in result.stderr) == (2, True)
    assert "no device `cuda:99`" in command("run", tmp_path / "job.yaml", "--device", "cpu,cuda:99").stderr


def test_two_preemptions_set_no_episode_aside(tmp_path, out):
    deaths = ["killed", "killed"]

    def preempted(worker, shard):
        if deaths:
            raise Ending(deaths.pop(), "preempted")
        worker.encode(shard)

    report = run_on(Threads(a=preempted), job(write_hdf5(tmp_path / "a.h5", draw_many(3)), out))
    assert (counts(report), deaths) == ((1, 0, 0, 0), [])


def test_the_summary_shows_each_child_s_device(spec):
    report = run_on(Threads(a=healthy, b=healthy), spec)
    assert {worker["device"].partition(":")[0] for worker in report.workers.values()} <= {"cpu", "cuda"}
    [line] = (line for line in dataset_summary(report, dry_run=False) if "Encoded on" in line)
    assert all(re.match("[ab] #1 on ", name) and name in line for name in report.workers)


def test_a_worker_with_no_gpu_refuses_a_job_that_asks_for_one(spec, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    plan = make_plan(load_job(spec | {"deploy": {"device": "cuda"}}), Request(), "run")
    queue = work_queue.WorkQueue.post(plan, [plan.episodes], 0, Crew())
    with pytest.raises(JobError, match=f"gpu #2 on {socket.gethostname()} finds no GPU.*`deploy.device: cuda`"):
        take_shards(queue.assignment("gpu #2"), lambda: True)
    queue.refresh()
    assert queue.owners == {}
    assert run(spec | {"deploy": {"device": "cuda"}}).encoded == 30  # the key concerns the pools alone


@pytest.mark.parametrize(
    ("device", "visible", "expected"),
    [("cuda:1", None, ("cuda:0", "1")), ("cuda:1", "4, GPU-7", ("cuda:0", "GPU-7")), ("cpu", "4", ("cpu", ""))],
)
def test_a_child_process_sees_only_its_own_gpu(monkeypatch, device, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible) if visible else monkeypatch.delenv(
        "CUDA_VISIBLE_DEVICES", False
    )
    monkeypatch.setattr(processes, "Subprocess", started := mock.Mock())
    processes.Processes([device], None).start(device, mock.Mock())
    assert (started.call_args.args[2], started.call_args.kwargs["environment"]["CUDA_VISIBLE_DEVICES"]) == expected


@pytest.fixture
def gpu_pool(monkeypatch):
    """Children of the pool `gpu` say that they have one, after `before()`. They still encode on the CPU."""

    def answer(claims, worker, has_gpu, real=child._Claims.answer_roll_call):
        if worker.startswith("gpu"):
            hooks.before()
        real(claims, worker, worker.startswith("gpu"))

    hooks = SimpleNamespace(before=lambda: time.sleep(0.3))
    monkeypatch.setattr(child._Claims, "answer_roll_call", answer)
    return hooks


def test_a_worker_with_no_gpu_leaves_the_work_to_one_that_has_though_it_starts_first(spec, gpu_pool):
    pools = Threads(cpu=healthy, gpu=healthy_after(lambda: pools.has_ended("cpu #1")))
    report = run_on(pools, spec)
    assert (counts(report), {name[:3] for name in report.workers}) == ((30, 0, 0, 0), {"gpu"})
    assert "finds no GPU, and other workers of this run have one" in " ".join(report.warnings)


def test_it_gives_its_shard_back_when_a_gpu_turns_up_late(spec, episodes, gpu_pool, monkeypatch):
    def stalls(worker, shard):
        has_claimed.set()
        while True:
            worker._observe(None)
            time.sleep(0.01)

    has_claimed = threading.Event()
    gpu_pool.before = has_claimed.wait
    monkeypatch.setattr(child, "ROLL_CALL_SECONDS", 0)
    monkeypatch.setattr(child, "REPORT_SECONDS", 0.01)
    assert_holds(latentmill.open(run_on(Threads(cpu=stalls, gpu=healthy), spec).uri), episodes)


def test_with_device_any_it_works_beside_a_gpu(spec, gpu_pool):
    pools = Threads(cpu=healthy, gpu=healthy_after(lambda: pools.has_ended("cpu #1")))
    report = run_on(pools, spec | {"deploy": {"device": "any"}})
    assert (counts(report), "cpu" in {name[:3] for name in report.workers}) == ((30, 0, 0, 0), True)
    assert "GPU" not in " ".join(report.warnings)


def test_a_child_that_exits_with_0_in_a_shard_has_died(spec, episodes):
    exits = partial(ends, "finished", on={"17"})
    assert [failure["episode"] for failure in run_on(Threads(a=exits), spec).failed] == ["17"]
