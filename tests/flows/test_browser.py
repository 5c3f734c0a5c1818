"""An operator's morning, in Chromium, on a real Prefect server. Tests run in order. test_fleet.py has real workers."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect
from prefect.automations import AutomationCore, EventTrigger, RunDeployment
from prefect.client.schemas.filters import LogFilter
from prefect.context import FlowRunContext
from prefect.settings import temporary_settings
from prefect_pages import artifact, follow, page_text
from thread_worker import thread_worker

import latentmill
from latentmill.flows.deploying import deploy
from latentmill.flows.overview import overview_key
from latentmill.store import log
from latentmill.store.folder import Folder
from support.calls import SUMS, assert_holds, save_job
from support.data import draw, draw_many, write_folder, write_folders, write_hdf5
from support.fleet import Fleet, browser_page, eventually

pytestmark = pytest.mark.slow
PATIENCE = 60_000  # milliseconds
ODD = "z <img src=x onerror=alert(1)> **b** [a](b) `c` | _d_ &amp; '$HOME'"
# A second job, whose pool `idle` has no worker.
SMALL = {"store": "store", "datasets": {"small": SUMS}, "deploy": {"pools": {"gpu": 1, "idle": 1}, "device": "any"}}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A file of 100 episodes with a NaN action in the second, and two files that are cut short."""
    folder = tmp_path_factory.mktemp("morning")
    episodes = draw_many(*[10] * 100, size=(64, 64))
    episodes[1]["actions"][3] = np.nan
    episodes[45]["frames"][0, 0, 0, 0] = 255
    (source := folder / "source").mkdir()
    start = write_hdf5(source / "day_0.h5", episodes).read_bytes()[:5000]
    for name in ("interrupted", ODD):
        (source / f"{name}.h5").write_bytes(start)
    model = {"factory": "support.models:gated", "options": {"gate": str(folder / "gate")}, "precision": "float32"}
    job = {"source": {"path": "source"}, "store": "store", "datasets": {"discs": SUMS | model}}
    job |= {"checks": {"max_failed": 1}, "deploy": {"then": {"discs": "train/model"}}}
    fleet = Fleet(folder, os.environ["AWS_ENDPOINT_URL"])
    try:
        add_training_and_alert(fleet.client)
        with temporary_settings({"api.url": fleet.environment["PREFECT_API_URL"]}):
            deploy(str(save_job(folder / "discs.yaml", job)))
            deploy(str(save_job(folder / "small.yaml", SMALL | {"source": {"path": "wrong"}})))
        with thread_worker(fleet), browser_page() as page:
            page.set_default_timeout(PATIENCE)
            expect.set_options(timeout=PATIENCE)
            good = {f"day_0/{number}": episode for number, episode in enumerate(episodes) if number != 1}
            uri = str(folder / "store/discs")
            yield SimpleNamespace(fleet=fleet, page=page, folder=folder, episodes=good, uri=uri, job=job)
            (folder / "gate.open").touch()  # a run that a failed test left waiting would keep pytest from ending
    finally:
        fleet.stop()


def add_training_and_alert(client):
    """Neither has a worker, so their runs stay scheduled."""
    client.create_deployment(client.create_flow_from_name("train"), "model")
    alert = client.create_deployment(client.create_flow_from_name("alert"), "operator")
    trigger = EventTrigger(expect={"latentmill.episodes-failed"}, match={"prefect.resource.id": "latentmill.dataset.*"})
    action = RunDeployment(deployment_id=alert, parameters={"episodes": "{{ event.payload.episodes }}"})
    client.create_automation(AutomationCore(name="alert", trigger=trigger, actions=[action]))


def visit(lab, path):
    lab.page.goto(f"{lab.fleet.server.ui}/v2/{path}")


def shown(lab, pattern):
    return page_text(lab.page, pattern)


def open_artifact(lab, run, key, pattern):
    visit(lab, f"artifacts/artifact/{lab.fleet.artifacts(run)[key].id}")
    return artifact_with(lab, pattern)


def artifact_with(lab, pattern):
    found = artifact(lab.page)
    assert re.search(pattern, found.text), found.text
    return found


def paste(lab, command):
    """Run it in a shell, as printed, and wait for the flow run that it starts, if any."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | lab.fleet.environment | {"PATH": path}
    lab.page.goto("about:blank")  # an open page keeps polling the server
    result = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    started = re.search(r"UUID: (\S+)", result.stdout)
    return started and lab.fleet.ended(SimpleNamespace(id=started[1]))


def submit_form(lab, typed):
    """Type into the form's JSON editor, submit it, and return the flow run."""
    editor = lab.page.locator(".cm-content:visible").first

    def is_typed():
        """An editor that is still starting may undo the selection or the text."""
        editor.press("Control+A")
        lab.page.keyboard.insert_text(json.dumps(typed))
        lab.page.wait_for_timeout(500)
        return "".join(editor.inner_text().split()) == "".join(json.dumps(typed).split())

    def submitted():
        """The server answers 503 while its SQLite database is locked, and the form does not try again."""
        with lab.page.expect_response("**/create_flow_run") as sent:
            lab.page.get_by_role("button", name="Submit").click()
        assert sent.value.status in (201, 503), sent.value.text()
        return sent.value.ok and lab.fleet.client.read_flow_run(sent.value.json()["id"])

    eventually(is_typed)
    run = eventually(submitted)
    lab.page.goto("about:blank")
    return run


def open_form(lab, name="discs"):
    visit(lab, f"deployments/deployment/{lab.fleet.client.read_deployment_by_name(f'encode/{name}').id}/run")
    shown(lab, "Job keys to change for this run")


def open_overview(lab, name, pattern):
    visit(lab, f"artifacts/key/{overview_key(str(lab.folder / 'store' / name))}")
    follow(lab.page.locator("a[href*='artifacts/artifact/']").first)
    return artifact_with(lab, pattern)


def assert_no_backticks(lab, run):
    """In the states of the run and of its tasks."""
    tasks = eventually(lambda: [task for task in lab.fleet.tasks(run) if task.state and task.state.is_failed()])
    assert "`" not in " ".join(own.state.message for own in (run, *tasks)).replace(ODD, "")


def test_a_run_keeps_its_name_and_shows_its_failures_rate_and_end_while_it_goes(lab):
    open_form(lab)
    lab.page.get_by_role("textbox").first.fill("Before the demo")
    fleet, run = lab.fleet, submit_form(lab, {})
    eventually(lambda: (now := fleet.artifacts(run).get("progress")) and now.data >= 40 and "ends" in now.description)
    visit(lab, f"runs/flow-run/{run.id}")
    lab.page.get_by_role("tab", name="Artifacts").click()
    card = (
        r"[4-9]\d of 102 episodes, 1 failed\s+\d+ frames/s\s+ends about \d\d:\d\d UTC.*\s+written [:\d]+ UTC\s+Reload"
    )
    assert "Before the demo" in shown(lab, card)
    lab.page.get_by_role("tab", name="Task Runs").click()
    follow(lab.page.get_by_role("link", name="episode day_0/1", exact=True))
    assert "NoneType" not in shown(lab, "Finished in state Failed.*NaN in row 3")
    open_overview(lab, "discs", "The last run started")
    (lab.folder / "gate.open").touch()
    lab.blocked = fleet.ended(run)


def test_a_blocked_run_prints_commands_that_work_and_alerts(lab):
    assert lab.blocked.state.is_failed()
    assert_no_backticks(lab, lab.blocked)
    summary = open_artifact(lab, lab.blocked, "summary", "3 of 102 episodes failed")
    assert "--" not in summary.page
    assert "`" not in summary.text.replace(ODD, "")
    anyway, _, lab.again = summary.commands
    lab.night = paste(lab, anyway)
    assert_holds(latentmill.open(f"{lab.uri}@v1"), lab.episodes)
    [alert] = eventually(lambda: lab.fleet.runs("operator"))
    assert alert.parameters == {"episodes": ["day_0/1", "interrupted", ODD]}


def test_a_run_with_failed_episodes_says_so_on_the_home_page_and_shows_whole_reasons(lab):
    assert lab.night.state.name == "CompletedWithFailures"
    # It opens on the failed runs. Its usual range ends at the last whole minute.
    start, end = (f"{datetime.now(UTC) + timedelta(hours=hours):%Y-%m-%dT%H:%M:%SZ}" for hours in (-1, 1))
    visit(lab, f"dashboard?rangeType=range&start={start}&end={end}")
    lab.page.get_by_role("button", name=re.compile("failed episodes")).get_by_text(re.compile(r"^\d+$")).click()
    shown(lab, f"failed episodes of {lab.night.name}")
    table = open_artifact(lab, lab.night, "failed-episodes", "NaN in row 3")
    [reason] = [cell for cell in table.whole_cells if "interrupted.h5" in cell]
    assert "`" not in reason
    shown(lab, "discs has 3 failed episodes, 0 new: day_0/1, interrupted")


@pytest.mark.parametrize("ui", ["/v2", ""])
def test_a_name_stays_text_in_both_of_prefect_s_uis(lab, ui):
    for key in ("summary", "failed-episodes"):
        lab.page.goto(f"{lab.fleet.server.ui}{ui}/artifacts/artifact/{lab.fleet.artifacts(lab.night)[key].id}")
        expect(lab.page.get_by_text(f"{ODD}.h5 is truncated").locator("visible=true").first).to_be_visible()
        assert lab.page.locator("img[src=x]").count() == 0


def test_a_run_and_its_training_link_to_each_other(lab):
    [training] = lab.fleet.runs("model")
    for run, key, other in ((lab.night, "training-run", training), (training, "encoding-run", lab.night)):
        open_artifact(lab, run, key, "Started")
        follow(lab.page.get_by_test_id("markdown-display").get_by_role("link", name=other.name))
        lab.page.wait_for_url(f"**/v2/runs/flow-run/{other.id}*")


def test_the_printed_command_encodes_a_mended_file_and_the_overview_follows(lab):
    [retry] = open_artifact(lab, lab.night, "summary", "is truncated").commands
    follow(lab.page.get_by_role("link", name="Overview of discs"))
    found = artifact_with(lab, r"v1\t.* UTC\t\d+ minutes?\t99\t990\t3\n(?s:.*)interrupted\t[-\d]+ [:\d]+ UTC")
    assert found.commands == [retry]
    overview = lab.page.url

    write_hdf5(lab.folder / "source/interrupted.h5", mended := draw_many(4, 5, size=(64, 64)))
    run = paste(lab, retry)
    lab.episodes |= {f"interrupted/{number}": episode for number, episode in enumerate(mended)}
    assert_holds(latentmill.open(f"{lab.uri}@v2"), lab.episodes)
    for key in ("summary", "failed-episodes"):
        assert "interrupted.h5" not in open_artifact(lab, run, key, "NaN in row 3").page
    lab.page.goto(overview)
    assert "interrupted" not in artifact_with(lab, r"v2\t.* UTC\t\d+ minutes?\t101\t999\t2\n(?s:.*)Failing now").page
    visit(lab, "artifacts")
    assert "101 episodes, 2 failing" in shown(lab, r"Last run published\s+.* UTC\s+v2 was 0 minutes old")

    assert paste(lab, lab.again).state.name == "CompletedWithFailures"
    assert len(lab.fleet.runs("operator")) == 1  # no failure was new


def test_the_form_explains_its_parameters_and_takes_overrides(lab):
    open_form(lab)
    for parameter in (
        lab.fleet.client.read_deployment_by_name("encode/discs").parameter_openapi_schema["properties"].values()
    ):
        shown(lab, re.escape(parameter["description"]))
    for name in ("force", "dry_run"):
        lab.page.get_by_role("switch", name=f"{name} (Optional)").click()
    run = lab.fleet.ended(submit_form(lab, {"source.include": "interrupted/*"}))
    assert run.parameters["overrides"] == {"source.include": "interrupted/*"}
    open_artifact(lab, run, "summary", r"2 episodes \(forced\): interrupted/0, interrupted/1")


def test_editing_the_job_in_the_form_cannot_replace_the_dataset(lab):
    before = log.head(Folder(lab.uri))
    open_form(lab)
    lab.page.get_by_role("tab", name="JSON").first.click()
    shown(lab, "support.models:gated")
    edited = lab.job | {"folder": str(lab.folder), "source": {"path": "source", "frame_stride": 2}}
    run = lab.fleet.ended(submit_form(lab, {"job": edited, "limit_episodes": 1}))
    summary = open_artifact(lab, run, "summary", "These parameters change frame_stride, and would replace .*discs")
    trial = paste(lab, summary.commands[0])
    assert len(latentmill.open(lab.folder / "store" / trial.parameters["as_name"])[0]["latents"]) == 5
    assert log.head(Folder(lab.uri)) == before


def small_version(lab):
    cache = latentmill.open(lab.folder / "store/small")
    return int(cache.uri.rpartition("@v")[2]), len(cache)


def break_small(lab, *numbers):
    for number in numbers:
        (lab.folder / f"small/ep_{number}/frames.npy").write_bytes(b"\x93NUMPY")


def test_a_wrong_source_path_is_in_the_overview_with_a_fix_that_works(lab):
    write_folders(lab.folder / "small", draw_many(*[2] * 10))
    assert_no_backticks(lab, lab.fleet.ended(lab.fleet.start("small")))
    overview = open_overview(lab, "small", "Not published(?s:.*)The last run failed.*wrong does not exist")
    deploy_again, run_again = overview.commands
    save_job(lab.folder / "small.yaml", SMALL | {"source": {"path": "small"}})
    paste(lab, deploy_again)
    run = paste(lab, run_again)
    assert small_version(lab) == (1, 10)
    assert {lab.fleet.ended(child).state.name for child in lab.fleet.children(run)} == {"Completed", "NotNeeded"}

    run = lab.fleet.ended(lab.fleet.start("small", overrides={"source.path": "typo"}))
    summary = open_artifact(lab, run, "summary", "typo does not exist")
    assert "as_name" not in summary.page
    assert paste(lab, summary.commands[-1]).state.is_completed()

    (lab.folder / "small").rename(lab.folder / "unmounted")
    lab.fleet.ended(lab.fleet.start("small"))
    (lab.folder / "unmounted").rename(lab.folder / "small")
    open_overview(lab, "small", r"v1\t.* UTC\t\d+ minutes?\t10\t(?s:.*)The last run failed")


def test_force_needs_all_to_be_named(lab):
    open_form(lab, "small")
    lab.page.get_by_role("switch", name="force (Optional)").click()
    run = lab.fleet.ended(submit_form(lab, {}))
    assert (run.state.is_failed(), small_version(lab), "`" in run.state.message) == (True, (1, 10), False)
    summary = open_artifact(lab, run, "summary", "has nothing to encode")
    assert "10 encoded" in lab.fleet.artifacts(paste(lab, summary.commands[0]))["summary"].data


def test_failed_retries_what_a_blocked_run_failed_on_and_is_green_with_nothing_failing(lab):
    for number in range(10, 14):
        write_folder(lab.folder / f"small/ep_{number}", draw(2, number))
    break_small(lab, 10, 11, 12)
    assert lab.fleet.ended(lab.fleet.start("small")).state.is_failed()
    shutil.rmtree(lab.folder / "small/ep_12")
    for number in (10, 11):
        write_folder(lab.folder / f"small/ep_{number}", draw(2, number))
    assert lab.fleet.ended(lab.fleet.start("small", episodes=["(failed)"])).state.name == "Completed"
    assert small_version(lab) == (3, 13)
    run = lab.fleet.ended(lab.fleet.start("small", episodes=["(failed)"]))
    assert run.state.name == "Completed"
    # Logs reach the server after the final state, and the page of a run that has ended does not refresh.
    logs = LogFilter(flow_run_id={"any_": [run.id]})
    eventually(lambda: any("No episode is failing" in own.message for own in lab.fleet.client.read_logs(logs)))
    visit(lab, f"runs/flow-run/{run.id}")
    shown(lab, "No episode is failing")


@pytest.mark.parametrize(("way", "broken", "after"), [("command", range(5), (4, 8)), ("form", range(5, 9), (5, 4))])
def test_all_guards_are_reported_at_once_with_one_fix(lab, way, broken, after):
    break_small(lab, *broken)
    run = lab.fleet.ended(lab.fleet.start("small"))
    guards = "2 checks stopped it.*checks.max_failed allows.*checks.max_removed allows"
    summary = open_artifact(lab, run, "summary", guards)
    if way == "command":
        paste(lab, summary.commands[0])
    else:
        open_form(lab, "small")
        overrides = re.search(r"run form, set overrides to (.*)\.", summary.text)[1]
        lab.fleet.ended(submit_form(lab, json.loads(overrides)))
    assert small_version(lab) == after


def test_every_call_of_a_run_outlasts_a_server_that_keeps_answering_503(lab, monkeypatch):
    """Each request is refused once more often than Prefect's client tries again by default."""

    def refuse(transport, request, send=httpx.HTTPTransport.handle_request):
        if FlowRunContext.get() and refusals[request] < 6:
            refusals[request] += 1
            return httpx.Response(503, headers={"Retry-After": "0"}, json={})
        # SQLite's own refusals are tried again here. After six others, the client would wait for minutes.
        while (response := send(transport, request)).status_code == 503:
            response.close()
            time.sleep(0.1)
        return response

    refusals = Counter()
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", refuse)
    write_folder(lab.folder / "small/ep_14", draw(2, 14))
    run = lab.fleet.ended(lab.fleet.start("small"))
    assert any(request.url.path.endswith("create_flow_run") for request in list(refusals))
    assert (run.state.name, len(lab.fleet.children(run))) == ("CompletedWithFailures", 2)
    open_artifact(lab, run, "summary", ": 1 encoded")
