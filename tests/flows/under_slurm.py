"""`workers.sbatch` under a real Slurm, with a real Prefect server. Only `make test-slurm` runs these, in order."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest

import latentmill
from slurm import Slurm
from support.calls import SUMS, assert_holds, job, save_job
from support.data import draw_many, write_folders
from support.fleet import Fleet, eventually
from support.needs import ROOT

pytestmark = pytest.mark.timeout(900)
EPISODES = draw_many(*[20] * 24)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    described = job(write_folders(folder / "source", EPISODES), folder, SUMS | {"options": {"seconds_per_frame": 0.06}})
    with ExitStack() as running:
        running.callback((slurm := Slurm(tmp_path_factory.mktemp("slurm"))).stop)
        running.callback((fleet := Fleet(folder, os.environ["AWS_ENDPOINT_URL"])).stop)
        path = save_job(folder / "nightly.yaml", described | {"deploy": {"pools": {"gpu-a": 2}}})
        assert fleet.call("latentmill", "deploy", path).returncode == 0
        fleet.server.shorten_starts("latentmill")
        fleet.serve("latentmill")
        yield SimpleNamespace(slurm=slurm, fleet=fleet, uri=str(folder / "set"))


@pytest.fixture
def submit(lab):
    """Start two workers, as the script's own comment says. Returns the job's id."""

    def submit():
        script = ROOT / "deployments/workers.sbatch"
        jobs.append(lab.slurm.call("sbatch", "--parsable", "--ntasks=2", script, "gpu-a", **lab.fleet.environment))
        eventually(lambda: len(workers_of(jobs[-1])) == 2)
        return jobs[-1]

    jobs = []
    yield submit
    lab.slurm.call("scancel", *jobs)
    eventually(lambda: not lab.slurm.call("squeue", "--noheader"))


def workers_of(job_id):
    """The PID namespace holds only what this test run started."""
    names = {f"slurm-{job_id}-{task}" for task in range(2)}
    return [process for process in psutil.process_iter(["cmdline"]) if names & set(process.info["cmdline"] or ())]


def start_and_wait_until_both_encode(lab):
    parent = lab.fleet.start("nightly", force=True)
    eventually(lambda: sum(bool(lab.fleet.tasks(child)) for child in lab.fleet.children(parent)) == 2)
    return parent


def assert_publishes(lab, parent, version):
    eventually(
        lambda: lab.fleet.client.read_flow_run(parent.id).state.is_final(), 600
    )  # a death shows after three minutes
    assert (state := lab.fleet.ended(parent).state).is_completed(), state.message
    assert_holds(cache := latentmill.open(lab.uri), EPISODES)
    assert cache.version == version


def test_each_worker_gets_its_own_gpu_cores_and_memory_and_both_encode(lab, submit):
    job_id = submit()
    environments = [worker.environ() for worker in workers_of(job_id)]
    assert {(own["CUDA_VISIBLE_DEVICES"], own["OMP_NUM_THREADS"]) for own in environments} == {("0", "8"), ("1", "8")}
    assert re.search(r"TresPerStep=cpu:16\b", lab.slurm.call("scontrol", "show", "step", f"{job_id}.0"))
    ask = [sys.executable, "-c", "from latentmill.core.machine import memory_bytes; print(memory_bytes())"]
    assert int(subprocess.check_output(ask, env=environments[0] | {"SLURM_MEM_PER_CPU": "64"})) == 8 * 64 * 2**20
    assert environments[0]["SLURM_MEM_PER_CPU"] == "4096"
    assert_publishes(lab, start_and_wait_until_both_encode(lab), version=1)


def test_a_killed_worker_leaves_the_other_running(lab, submit):
    victim, survivor = workers_of(submit())
    parent = start_and_wait_until_both_encode(lab)
    for process in (victim, *victim.children(recursive=True)):
        process.kill()
    assert_publishes(lab, parent, version=2)
    assert survivor.is_running()


def test_a_run_goes_on_in_the_next_job_when_slurm_ends_its_workers(lab, submit):
    """A time limit and a preemption send the same signals as `scancel`."""
    first = submit()
    parent = start_and_wait_until_both_encode(lab)
    processes = [process for worker in workers_of(first) for process in (worker, *worker.children(recursive=True))]
    lab.slurm.call("scancel", first)
    submit()
    assert_publishes(lab, parent, version=3)
    assert not any(process.is_running() for process in processes)
