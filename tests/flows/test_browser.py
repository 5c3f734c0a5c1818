"""An operator's morning, in Chromium, on a real Prefect server with real workers. Tests run in order."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect
from prefect.automations import AutomationCore, EventTrigger, RunDeployment
from prefect.states import Cancelling

import latentmill
from latentmill.store import log
from latentmill.store.folder import Folder
from support.calls import SUMS, assert_holds, save_job
from support.data import draw_many, write_hdf5
from support.fleet import Fleet, browser_page, eventually

pytestmark = pytest.mark.slow
PATIENCE = 120_000  # milliseconds
ODD = "z <img src=x onerror=alert(1)> **b** [a](b) `c` | _d_ &amp; '$HOME'"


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
        fleet.environment |= {"PREFECT_WORKER_QUERY_SECONDS": "1", "OMP_NUM_THREADS": "1"}
        add_training_and_alert(fleet.client)
        assert fleet.call("latentmill", "deploy", save_job(folder / "discs.yaml", job)).returncode == 0
        fleet.server.shorten_starts("latentmill", "gpu")
        fleet.serve("latentmill", "gpu")
        with browser_page() as page:
            page.set_default_timeout(PATIENCE)
            expect.set_options(timeout=PATIENCE)
            good = {f"day_0/{number}": episode for number, episode in enumerate(episodes) if number != 1}
            uri = str(folder / "store/discs")
            yield SimpleNamespace(fleet=fleet, page=page, folder=folder, episodes=good, uri=uri, job=job)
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


def shown(lab, text):
    """Wait for the text, and return all that the page shows."""
    expect(lab.page.get_by_text(text).locator("visible=true").first).to_be_visible()
    return lab.page.inner_text("main")


def open_artifact(lab, run, key, text):
    visit(lab, f"artifacts/artifact/{lab.fleet.artifacts(run)[key].id}")
    return shown(lab, text)


def printed_commands(lab):
    return [text.strip() for text in lab.page.locator("pre:visible").all_inner_texts()]


def paste(lab, command):
    """Run it in a shell, as printed, and wait for the flow run that it starts."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | lab.fleet.environment | {"PATH": path}
    lab.page.goto("about:blank")  # an open page keeps polling the server
    result = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return lab.fleet.ended(lab.fleet.runs("discs")[-1])


def submit_form(lab, typed):
    """Type into the form's JSON editor, submit it, and wait for the flow run."""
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
    return lab.fleet.ended(run)


def open_form(lab):
    visit(lab, f"deployments/deployment/{lab.fleet.client.read_deployment_by_name('encode/discs').id}/run")
    return shown(lab, "Job keys to change for this run")


def test_a_run_shows_its_failures_rate_and_end_while_it_goes_and_keeps_them_when_cancelled(lab):
    fleet, run = lab.fleet, lab.fleet.start("discs")
    eventually(lambda: (now := fleet.artifacts(run).get("progress")) and now.data >= 40 and "ends" in now.description)
    visit(lab, f"runs/flow-run/{run.id}")
    lab.page.get_by_role("tab", name="Artifacts").click()
    assert re.search(r"[4-9]\d of 102 episodes, 1 failed\s+\d+ frames/s\s+ends about \d\d:\d\d UTC", shown(lab, "ends"))
    lab.page.get_by_role("tab", name="Task Runs").click()
    shown(lab, "episode day_0/1")
    lab.page.get_by_role("link", name="episode day_0/1", exact=True).click()
    assert "NoneType" not in shown(lab, re.compile("Finished in state Failed.*NaN in row 3"))

    fleet.client.set_flow_run_state(run.id, Cancelling())
    assert fleet.ended(run).state.is_cancelled()
    (lab.folder / "gate.open").touch()
    assert "day_0/1" in open_artifact(lab, run, "failed-episodes", "NaN in row 3")
    assert fleet.artifacts(run)["progress"].description.endswith("stopped early")
    for child in fleet.children(run):
        fleet.ended(child)


def test_a_blocked_run_prints_commands_that_work_and_alerts(lab):
    blocked = lab.fleet.ended(lab.fleet.start("discs"))
    assert blocked.state.is_failed()
    assert "--" not in open_artifact(lab, blocked, "summary", "3 of 102 episodes failed")  # nor in the state
    assert "`" not in lab.page.get_by_test_id("markdown-display").inner_text().replace(ODD, "")
    lab.again, anyway = printed_commands(lab)
    lab.night = paste(lab, anyway)
    assert_holds(latentmill.open(f"{lab.uri}@v1"), lab.episodes)
    [alert] = eventually(lambda: lab.fleet.runs("operator"))
    assert alert.parameters == {"episodes": ["day_0/1", "interrupted", ODD]}


def test_a_run_with_failed_episodes_says_so_in_its_state(lab):
    visit(lab, "runs")
    shown(lab, "CompletedWithFailures")
    open_artifact(lab, lab.night, "failed-episodes", "discs has 3 failed episodes, 0 new: day_0/1, interrupted")
    assert "`" not in lab.page.get_by_role("row").filter(has_text="interrupted.h5").inner_text()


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
        lab.page.get_by_test_id("markdown-display").get_by_role("link", name=other.name).click()
        lab.page.wait_for_url(f"**/v2/runs/flow-run/{other.id}*")


def test_the_printed_command_encodes_a_mended_file_and_the_overview_follows(lab):
    open_artifact(lab, lab.night, "summary", "is truncated")
    [retry] = printed_commands(lab)
    lab.page.get_by_role("link", name="Overview of discs").click()
    assert re.search(r"v1\t.* UTC\t99\t990\t3\n(?s:.*)interrupted\t[-\d]+ [:\d]+ UTC", shown(lab, "Failing now"))
    assert printed_commands(lab) == [retry]
    overview = lab.page.url

    write_hdf5(lab.folder / "source/interrupted.h5", mended := draw_many(4, 5, size=(64, 64)))
    run = paste(lab, retry)
    lab.episodes |= {f"interrupted/{number}": episode for number, episode in enumerate(mended)}
    assert_holds(latentmill.open(f"{lab.uri}@v2"), lab.episodes)
    for key in ("summary", "failed-episodes"):
        assert "interrupted.h5" not in open_artifact(lab, run, key, "NaN in row 3")
    lab.page.goto(overview)
    assert re.search(r"v2\t.* UTC\t101\t999\t2\n", text := shown(lab, "Failing now"))
    assert "interrupted" not in text
    visit(lab, "artifacts")
    shown(lab, "v2, 101 episodes, 2 failing")

    assert paste(lab, lab.again).state.name == "CompletedWithFailures"
    assert len(lab.fleet.runs("operator")) == 1  # no failure was new


def test_the_form_explains_its_parameters_and_takes_overrides(lab):
    text = open_form(lab)
    for parameter in (
        lab.fleet.client.read_deployment_by_name("encode/discs").parameter_openapi_schema["properties"].values()
    ):
        assert parameter["description"] in text
    for name in ("force", "dry_run"):
        lab.page.get_by_role("switch", name=f"{name} (Optional)").click()
    run = submit_form(lab, {"source.include": "interrupted/*"})
    assert run.parameters["overrides"] == {"source.include": "interrupted/*"}
    open_artifact(lab, run, "summary", "2 episodes (forced): interrupted/0, interrupted/1")


def test_forcing_an_empty_list_of_episodes_is_refused(lab):
    open_form(lab)
    lab.page.get_by_role("switch", name="force (Optional)").click()
    lab.page.get_by_role("tab", name="list").click()
    items = lab.page.get_by_role("tabpanel", name="list")
    items.get_by_role("button", name="Add item").click()  # the form leaves out a list that was never edited
    items.get_by_role("button", name="Open menu").click()
    lab.page.get_by_role("menuitem", name="Delete").click()
    run = submit_form(lab, {"checks.max_failed": 5})
    assert run.parameters["episodes"] == []
    assert run.state.is_failed()
    visit(lab, f"runs/flow-run/{run.id}")
    shown(lab, "has nothing to encode")


def test_editing_the_job_in_the_form_cannot_replace_the_dataset(lab):
    before = log.head(Folder(lab.uri))
    open_form(lab)
    lab.page.get_by_role("tab", name="JSON").first.click()
    shown(lab, "support.models:gated")
    edited = lab.job | {"folder": str(lab.folder), "source": {"path": "source", "frame_stride": 2}}
    visit(lab, f"runs/flow-run/{submit_form(lab, {'job': edited}).id}")
    shown(lab, re.compile("These parameters change frame_stride, and would replace .*discs"))
    assert log.head(Folder(lab.uri)) == before
