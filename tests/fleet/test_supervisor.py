"""A run on one device, whose model dies, hangs or is interrupted."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import latentmill
from latentmill.config.job import Request
from latentmill.core.errors import JobError, MachineError
from latentmill.fleet import sharding, supervisor
from latentmill.pipeline.planning.jobs import load_job
from latentmill.pipeline.planning.planner import make_plan
from latentmill.sources import registry
from support import faulty
from support.calls import LENIENT, SUMS, allow_ctrl_c, assert_holds, counts, job, run
from support.data import draw, draw_many, write_folders, write_hdf5
from support.needs import lacking

pytestmark = pytest.mark.supervised

# As people write it: with no `__main__` guard, and with the model in the script itself.
SCRIPT = """
import json, sys
import av, latentmill, torch
from support import faulty, models

def load(weights, **options):
    return faulty.harmful(weights, **options) if options else models.sums(weights)

torch.ones(512, 512).sum()  # starts OpenMP's threads, which a fork lacks
av.VideoFrame(640, 480, "yuv420p").to_ndarray(format="rgb24")  # and FFmpeg's
print("started")
print(latentmill.run(json.loads(sys.argv[1])).datasets["set"].encoded)
"""


def harmful(harm, **options):
    return SUMS | {"factory": "support.faulty:harmful", "options": {"harm": harm, **options}}


@pytest.mark.slow
@pytest.mark.parametrize(("harm", "cause"), [("abort", "Killed"), ("exit", "exit status 0"), ("hang", "no progress")])
def test_an_episode_that_ends_the_model_s_process_is_set_aside_alone(tmp_path, out, monkeypatch, harm, cause):
    monkeypatch.setattr(sharding, "MOST_EPISODES", 3)
    episodes = draw_many(*[3] * 10)
    episodes[4]["frames"][1, 0, 0, 0] = 255
    spec = job(write_hdf5(tmp_path / "a.h5", episodes), out, harmful(harm))
    report = run(spec | {"deploy": {"claim_timeout": "0.7s" if harm == "hang" else "15m"}})
    [failure] = report.failed
    assert (failure["episode"], cause in failure["reason"]) == ("4", True)
    assert_holds(latentmill.open(report.uri), episodes[:4] + episodes[5:])


@pytest.mark.parametrize(("harm", "when"), [("abort", "loading"), ("exit", "loading"), ("hang", "loading")])
def test_a_model_that_does_not_load_stops_the_run_and_blames_no_episode(tmp_path, out, monkeypatch, harm, when):
    monkeypatch.setattr(supervisor, "STARTING_SECONDS", 0)
    spec = job(write_hdf5(tmp_path / "a.h5", draw_many(3, 4)), out, harmful(harm, when=when))
    with pytest.raises(MachineError, match="process keeps failing"):
        run(spec | {"deploy": {"claim_timeout": "0.5s" if harm == "hang" else "15m"}})
    assert not list(out.glob("set/receipts/*"))


def test_a_model_that_dies_on_everything_stops_the_run(tmp_path, out, monkeypatch):
    monkeypatch.setattr(supervisor, "MOST_DEATHS_FIRST", 3)
    with pytest.raises(MachineError, match=r"keeps failing.*died: Killed"):
        run(job(write_hdf5(tmp_path / "a.h5", draw_many(3, 4)), out, harmful("abort", when="always")))


def test_the_next_shard_is_read_before_this_one_is_written(tmp_path, out, monkeypatch):
    def encode(worker, shard):
        worker.encode(shard)
        read_by_then.append(len(faulty.reads_in(tmp_path)))

    read_by_then, real = [], supervisor.supervise
    monkeypatch.setattr(sharding, "MOST_EPISODES", 2)
    monkeypatch.setattr(registry, "formats", lambda: registry.FORMATS | {"harmful": "support.faulty:Harmful"})
    monkeypatch.setattr(supervisor, "supervise", lambda plan, observe, **flags: real(plan, observe, encode, **flags))
    source = write_folders(tmp_path / "source", episodes := draw_many(*[3] * 6))
    report = run(job(source, out, format="harmful"), batch_size=4)
    assert read_by_then[0] > 2
    assert_holds(latentmill.open(report.uri), episodes)


@pytest.mark.slow
def test_a_caller_that_has_started_cuda_gets_a_new_interpreter(tmp_path, out, monkeypatch):
    monkeypatch.setattr(supervisor, "_has_started_cuda", lambda: True)
    monkeypatch.setattr(torch, "from_numpy", None)  # a fork would inherit this
    source = write_hdf5(tmp_path / "a.h5", episodes := draw_many(3, 4))
    assert_holds(latentmill.open(run(job(source, out)).uri), episodes)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", faulty.__file__, raising=False)
    with pytest.raises(JobError, match="Move it to a file of its own"):
        run(job(source, out, SUMS | {"factory": "__main__:load"}), as_name="other")


def test_so_does_one_that_has_imported_tensorflow(tmp_path, out, monkeypatch):
    plan = make_plan(load_job(job(write_hdf5(tmp_path / "a.h5", draw_many(3)), out)), Request(), "run")
    assert supervisor._environment_for(plan) is None
    monkeypatch.setitem(sys.modules, "tensorflow", object())
    assert supervisor._environment_for(plan) == os.environ


@pytest.fixture
def script(tmp_path, out):
    """Gives the command that runs SCRIPT on a source that is large enough for decode processes."""
    episodes = [draw(12, seed, size=(160, 160)) for seed in range(6)]
    episodes[5]["frames"][11, 0, 0, 0] = 255
    source = write_folders(tmp_path / "source", episodes)
    (tmp_path / "script.py").write_text(SCRIPT)

    def command(**options):
        dataset = SUMS | {"factory": "__main__:load", "options": options, "precision": "float32"}
        spec = job(source, out, dataset, LENIENT)
        return [sys.executable, str(tmp_path / "script.py"), json.dumps(spec, default=str)]

    command.episodes = episodes
    return command


@pytest.mark.slow
def test_a_script_with_no_guard_runs_once_and_needs_no_room_in_dev_shm(script, out):
    mounting = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64k none /dev/shm && "$@"',
        "-",
    ]
    if subprocess.run([*mounting, "true"], check=False).returncode:
        lacking("the right to make a mount namespace")
    assert subprocess.run([*mounting, *script()], capture_output=True, text=True, check=True).stdout == "started\n6\n"
    assert_holds(latentmill.open(out / "set"), script.episodes)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["Ctrl-C", "kill -9"])
def test_nothing_is_left_behind(script, tmp_path, out, ending):
    command = script(harm="hang", marker=tmp_path / "hanging")
    options = {"start_new_session": True, "preexec_fn": allow_ctrl_c}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            while not (tmp_path / "hanging").exists():
                assert process.poll() is None
                time.sleep(0.05)
            family = psutil.Process(process.pid).children(recursive=True)
            assert len(family) >= min(3, len(os.sched_getaffinity(0)))
            os.killpg(process.pid, signal.SIGINT) if ending == "Ctrl-C" else process.kill()
            said = process.communicate(timeout=60)[1]  # its end waits for every process that has the pipe
        finally:
            process.kill()
    assert all(member.status() == psutil.STATUS_ZOMBIE for member in psutil.wait_procs(family, 5)[1])
    if ending == "Ctrl-C":
        assert said.count("Traceback") == 1
        assert list(out.glob("set/receipts/*")), "the finished episodes are saved"
    assert counts(run(job(tmp_path / "source", out))) == (6, 0, 0, 0)
