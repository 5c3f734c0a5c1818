"""A deployed job, on a real Prefect server with two pools of real workers and SeaweedFS. Tests run in order."""

import json
import os
import re
import shlex
import time
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from prefect.automations import AutomationCore
from prefect.client.schemas.schedules import RRuleSchedule
from prefect.settings import temporary_settings
from prefect.states import Cancelling

import latentmill
from latentmill.flows import deploying
from latentmill.store import log
from latentmill.store.folder import Folder
from support.calls import SUMS, assert_holds, joined, run, save_job
from support.data import draw, write_folder
from support.fleet import Fleet, eventually

pytestmark = pytest.mark.slow
OUTAGE_SECONDS = float(os.environ.get("LATENTMILL_TEST_OUTAGE", "0"))  # on top of the time that a restart takes
ODD_NAME = "<img src=x onerror=alert(1)> **b** [a](b) `c` | _d_ &amp;"


@pytest.fixture(scope="module")
def lab(seaweedfs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    episodes = {str(number): draw(20, number) for number in range(24)}
    for name, episode in episodes.items():
        write_folder(folder / "source" / name, episode)
    (folder / "weights.txt").write_text("0")
    with pytest.MonkeyPatch.context() as patch:
        job = {
            "source": {"path": "source"},
            "store": seaweedfs.new_prefix(patch),
            "datasets": {"pusht": SUMS | {"options": {"seconds_per_frame": 0.04}, "weights": "weights.txt"}},
            "deploy": {"schedule": "0 2 1 1 *", "timezone": "Asia/Tokyo", "pools": {"gpu-a": 1, "gpu-b": 1}},
        }
        job["deploy"]["then"] = {"pusht": "train/model"}
        fleet = Fleet(folder, seaweedfs.endpoint)
        fleet.environment["PREFECT_WORKER_QUERY_SECONDS"] = "1"
        try:
            yield SimpleNamespace(fleet=fleet, job=job, folder=folder, episodes=episodes, uri=f"{job['store']}/pusht")
        finally:
            fleet.stop()


def deploy(lab, **changes):
    path = save_job(lab.folder / "pusht.yaml", lab.job | {"deploy": lab.job["deploy"] | changes})
    with temporary_settings({"api.url": lab.fleet.environment["PREFECT_API_URL"]}):
        return asdict(deploying.deploy(str(path)))


def trained(lab, versions):
    file = lab.folder / "training.log"
    eventually(lambda: file.exists() and len(file.read_text().splitlines()) >= versions)
    assert len(lab.fleet.runs("model")) == versions
    return [json.loads(line) for line in file.read_text().splitlines()]


def shards_done(lab):
    return [path for path in Folder(lab.uri).list("plans") if path.endswith(".done")]


def busy_pools(lab, parent):
    return {child.work_pool_name for child in lab.fleet.children(parent) if lab.fleet.tasks(child)}


def task_kinds(lab, parent):
    tasks = [task for run in (parent, *lab.fleet.children(parent)) for task in lab.fleet.tasks(run)]
    return {task.name.split()[0] for task in tasks if not task.state.state_details.child_flow_run_id}


def replace_episodes(lab, seed):
    for name in lab.episodes:
        lab.episodes[name] = draw(20, seed + int(name))
        write_folder(lab.folder / "source" / name, lab.episodes[name])


def summary_of(lab, parent):
    return lab.fleet.artifacts(parent)["summary"].data


def test_deploying_twice_changes_nothing(lab):
    first = deploy(lab)
    assert list(first["changes"].values()) == ["created"] * 7
    assert "CUDA_VISIBLE_DEVICES=0 prefect worker start --pool gpu-b --limit 1" in first["workers"]
    assert re.search("may not see the source.*weights.*code.*not deployed yet", " ".join(first["warnings"]))
    before = lab.fleet.client.read_deployment_by_name("encode/pusht")
    second = lab.fleet.call("latentmill", "deploy", lab.folder / "pusht.yaml", "--json")
    assert set(json.loads(second.stdout)["changes"].values()) == {"unchanged"}
    after = lab.fleet.client.read_deployment_by_name("encode/pusht")
    assert (after.updated, after.schedules) == (before.updated, before.schedules)
    assert after.schedules[0].schedule.timezone == "Asia/Tokyo"
    assert after.parameter_openapi_schema["properties"]["force"]["type"] == "boolean"
    assert len(lab.fleet.client.read_automations()) == 1


def test_a_scheduled_run_publishes_from_both_pools_and_starts_training(lab, out):
    fleet = lab.fleet
    training = fleet.client.create_flow_from_name("train")
    fleet.client.create_deployment(training, "model", entrypoint="support.training.train", work_pool_name="latentmill")
    assert deploy(lab, schedule="0 3 1 1 *")["changes"]["deployment encode/pusht"] == "updated"
    fleet.server.shorten_starts("latentmill", "gpu-b")  # gpu-a keeps the command that `deploy` gave it
    deployment = fleet.client.read_deployment_by_name("encode/pusht")
    # Several are due before the coordinator starts. They end, since its worker asks for each waiting run's turn.
    burst = RRuleSchedule(rrule=f"DTSTART:{datetime.now(UTC):%Y%m%dT%H%M%SZ}\nRRULE:FREQ=SECONDLY;INTERVAL=2;COUNT=14")
    [extra] = fleet.client.create_deployment_schedules(deployment.id, [(burst, True)])
    fleet.serve("gpu-a", "gpu-b")
    eventually(lambda: sum(run.expected_start_time < datetime.now(UTC) for run in fleet.runs("pusht")) >= 5)
    fleet.serve("latentmill")
    parent = eventually(lambda: next((run for run in fleet.runs("pusht") if run.state.is_running()), None))
    by_hand = fleet.start("pusht", dry_run=True)
    eventually(lambda: fleet.children(parent))
    fleet.client.delete_deployment_schedule(deployment.id, extra.id)
    deploy(lab)

    assert fleet.ended(parent).state.is_completed()
    assert parent.auto_scheduled
    assert busy_pools(lab, parent) == {"gpu-a", "gpu-b"}
    assert fleet.artifacts(parent)["progress"].data == 100
    assert re.search("Encoded on .* by gpu-a .#1 on .*, gpu-b .#1 on ", summary_of(lab, parent))
    eventually(lambda: task_kinds(lab, parent) == {"plan", "encode-shard", "validate", "publish", "announce"}, 30)
    assert_holds(cache := latentmill.open(lab.uri), lab.episodes)
    plain = run(lab.job | {"source": {"path": lab.folder / "source"}, "store": out, "datasets": {"pusht": SUMS}})
    np.testing.assert_array_equal(joined(cache, "latents"), joined(latentmill.open(plain.uri), "latents"))
    assert trained(lab, 1) == [[f"{lab.uri}@v1", 24]]

    assert fleet.ended(by_hand).state.is_completed()
    ended = [fleet.ended(run) for run in fleet.runs("pusht") if run.expected_start_time < datetime.now(UTC)]
    ran = sorted((run for run in ended if run.state.is_completed()), key=lambda run: run.start_time)
    assert len(ran) < sum(run.state.name == "Skipped" for run in ended) == len(ended) - len(ran)
    assert all(before.end_time <= after.start_time for before, after in pairwise(ran))
    assert not Folder(lab.uri).list("plans")


def test_an_operator_re_encodes_one_episode_and_no_version_is_trained_on_twice(lab):
    folder = Folder(lab.uri)
    log.append(folder, log.head(folder), kind="tag", announced=0)  # as if the parent died once training had started
    options = ("-p", "force=true", "-p", 'episodes=["3"]', "--watch", "--watch-interval", "1")
    result = lab.fleet.call("prefect", "deployment", "run", "encode/pusht", *options)
    assert result.returncode == 0, result.stdout
    parent = next(run for run in lab.fleet.runs("pusht") if run.parameters.get("force"))
    assert re.fullmatch(r"pusht [-\d]+ [:\d]+ \(force, episodes\) [a-z]+-[a-z]+", parent.name)
    assert f"Published {lab.uri}@v2: 1 encoded, 23 reused" in summary_of(lab, parent)
    assert_holds(latentmill.open(lab.uri), lab.episodes)
    assert trained(lab, 2)[1] == [f"{lab.uri}@v2", 24]


def test_the_run_after_a_killed_parent_adopts_its_shards_and_outlives_a_stopped_server(lab):
    write_folder(lab.folder / "source/24", lab.episodes.setdefault("24", draw(2)))
    run(lab.folder / "pusht.yaml")  # a commit with no announcement. The next run makes up for it
    replace_episodes(lab, 100)
    parent = lab.fleet.start("pusht")
    eventually(lambda: len(shards_done(lab)) >= 2)
    for process in psutil.Process(lab.fleet.workers["latentmill"].process.pid).children(recursive=True):
        if process.environ().get("PREFECT__FLOW_RUN_ID") == str(parent.id) and not process.children():
            process.kill()
    assert lab.fleet.ended(parent).state.is_crashed()
    for child in lab.fleet.children(parent):
        lab.fleet.ended(child)
    finished = len(shards_done(lab))

    second = lab.fleet.start("pusht")
    eventually(lambda: len(shards_done(lab)) > finished)
    lab.fleet.server.stop()
    time.sleep(OUTAGE_SECONDS)
    lab.fleet.server.start()
    assert lab.fleet.ended(second).state.is_completed()
    encoded, reused = map(int, re.search(r"(\d+) encoded, (\d+) reused", summary_of(lab, second)).groups())
    assert (encoded + reused, encoded > 0, reused >= finished) == (25, True, True)
    assert_holds(latentmill.open(lab.uri), lab.episodes)
    assert [uri for uri, _ in trained(lab, 4)][2:] == [f"{lab.uri}@v3", f"{lab.uri}@v4"]
    Folder(lab.uri).delete(set(Folder(lab.uri).list("plans")))


def test_cancelling_the_parent_stops_its_children(lab):
    parent = lab.fleet.start("pusht", as_name="slow", overrides={"datasets.pusht.options.seconds_per_frame": 30})
    busy = eventually(lambda: busy_pools(lab, parent))
    lab.fleet.client.set_flow_run_state(parent.id, Cancelling())
    assert lab.fleet.ended(parent).state.is_cancelled()
    assert "stopped early" in lab.fleet.artifacts(parent)["progress"].description
    for child in map(lab.fleet.ended, lab.fleet.children(parent)):
        assert child.state.is_cancelled() or child.work_pool_name not in busy  # one that was starting finds no work
    workers = [psutil.Process(lab.fleet.workers[pool].process.pid) for pool in ("gpu-a", "gpu-b")]
    eventually(lambda: not any(worker.children() for worker in workers), 90)


def test_a_run_outlives_a_killed_worker_and_names_its_failures(lab):
    fleet = lab.fleet
    replace_episodes(lab, 200)
    write_folder(lab.folder / "source" / ODD_NAME, draw(3))
    (lab.folder / "source" / ODD_NAME / "frames.npy").write_bytes(b"\x93NUMPY")
    # The same automation, which does not wait for minutes. Only the pool that is about to die may have it.
    [watch] = fleet.client.read_automations()
    pool = {"prefect.resource.role": "work-pool", "prefect.resource.name": "gpu-a"}
    trigger = watch.trigger.model_dump() | {"within": timedelta(seconds=15)}
    trigger["match_related"] = [trigger["match_related"], pool]
    fleet.client.create_automation(AutomationCore(name="sooner", trigger=trigger, actions=watch.actions))
    parent = fleet.start("pusht")
    eventually(lambda: "gpu-a" in busy_pools(lab, parent))
    fleet.workers["gpu-a"].stop()
    assert fleet.ended(parent).state.is_completed()
    assert_holds(latentmill.open(lab.uri), lab.episodes)
    assert "A child in `gpu-a` died" in (summary := summary_of(lab, parent))
    command = shlex.split(re.search("prefect deployment run.*", summary)[0])
    assert json.loads(command[-1].removeprefix("episodes=")) == [ODD_NAME]
    assert len(trained(lab, 5)) == 5
    assert not any(child.state.is_cancelled() for child in fleet.children(parent))
