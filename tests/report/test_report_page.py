"""The report in a real browser. Set SCREENSHOTS to a folder to keep a picture of each page."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import latentmill
from latentmill.report import page as report_page
from latentmill.report.audited_episodes import AuditedEpisode
from latentmill.report.episode_table import packed_table
from support import checkpoints
from support.calls import LENIENT, assert_close, command, job, run
from support.data import write_folder, write_folders
from support.fleet import browser_page
from support.formats import counting, droid, write_json
from support.planted import by_hand, paused, shifted, with_value
from support.processes import unsupervised
from support.reports import THUMBNAIL, pixels_of, players_in, reported
from support.vaes import save_vae

pytestmark = pytest.mark.slow

ODD_NAME = "<img src=x onerror=alert(1)> &amp; {{ 7 }} `a`"
SHELL_NAME = "-it's $HOME, 1"
LONG = "observation_images_left_wrist_camera_with_a_very_long_name_and_no_spaces_0123456789"


@pytest.fixture(scope="module")
def page():
    with browser_page() as page:
        yield page


def opened(page, path, width=1400):
    """Fails on a console error, on any request but for the page itself, and on anything wider than the window."""
    events = []
    for kind in ("console", "pageerror", "request"):
        page.on(kind, lambda event: events.append(getattr(event, "url", event)))
    page.set_viewport_size({"width": width, "height": 1000})
    page.goto("about:blank")
    page.goto(path.as_uri())
    page.locator("#episodes td").first.wait_for()
    page.evaluate("document.querySelector('details')?.toggleAttribute('open')")
    page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
    assert [event for event in events if not str(event).startswith("data:")] == [path.as_uri()]
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{path.stem}-{width}.png", full_page=True)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    return page.inner_text("body")


def test_names_stay_text_and_the_page_outlives_its_source(page, tmp_path, out, discs):
    spec = job(source := write_folders(tmp_path / "source", discs[:2]), out, THUMBNAIL | {"resize": [24, 32]}, LENIENT)
    run(spec)
    write_folder(source / ODD_NAME, discs[0])
    write_folder(source / f"bad {ODD_NAME}", {"actions": discs[0]["actions"]})
    reported(uri := run(spec).uri, path := tmp_path / "names.html")
    text = opened(page, path)
    for expected in (f"{ODD_NAME}, frame", f"bad {ODD_NAME}\n", f"added (1)\n{ODD_NAME}", f"{ODD_NAME} = ep_0"):
        assert expected in text
    assert "`" not in text.replace(ODD_NAME, "")
    assert "state" in page.locator("code").all_inner_texts()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth == 32 && image.naturalHeight == 24)")
    shutil.rmtree(source)
    reported(uri, path := tmp_path / "gone.html")
    text = opened(page, path, 390)
    assert "There are no frames" in text
    assert "What the encoder saw" not in text
    assert page.locator(".player .line[d^=M]").count() == 6


def test_long_names_fit_and_the_player_plays(page, tmp_path):
    source, task = tmp_path / LONG / "source", f"Put </script><b>{LONG * 2} down"
    episodes = counting(*[9] * 10, sizes=[(64, 96)] * 3)
    droid(source, [e | {"cameras": {LONG + name: x for name, x in e["cameras"].items()}} for e in episodes])
    for index, episode in enumerate(episodes):
        actions = episode["actions"] * [1, 0] if index < 3 else np.zeros((2, 2))
        notes = {"texts": [task], f"action.{LONG}": actions, f"state_{LONG}": np.sin(episode["actions"])}
        write_json(source / f"annotation/val/{LONG}{index}.json", notes)
        (source / f"annotation/val/{index}.json").unlink()
        (source / f"videos/val/{index}").rename(source / f"videos/val/{LONG}{index}")
    dataset = save_vae(tmp_path / LONG / "model", "wan 2.1")[0].dataset | {"resize": [16, 24]}
    reported(run(job(source, tmp_path / LONG / "out", dataset, LENIENT)).uri, path := tmp_path / "long.html")
    [screen, *_] = next(iter(players_in(path).values()))["screens"]
    for width in (390, 1400):
        assert task in opened(page, path, width)
        assert [page.locator(f".player .{kind} img").count() for kind in ("seen", "decoded")] == [9, 9]
        player = page.locator(".player").first
        plot = player.locator(".plot").last
        plot.click(position={"x": plot.bounding_box()["width"] * 5 / 8, "y": 5})
        assert player.locator("output").inner_text().startswith("frame 5 · row 5 · latent step 2")
        for kind in ("seen", "decoded"):
            assert player.locator(f".{kind} img").first.get_attribute("src") == screen[kind][5]
        assert player.locator(".psnr").first.inner_text() == f"PSNR {screen['psnrs'][5]} dB"
        assert player.locator(".marks").get_attribute("d").count("M") == 3


@pytest.fixture(scope="module")
def curated(tmp_path_factory):
    """Its episodes have 40 frames at 50 a second. The one with a spike also rests from frame 11 to 20."""
    folder, episodes = tmp_path_factory.mktemp("curated"), [by_hand(seed, 40) for seed in range(14)]
    episodes[7] = with_value(paused(by_hand(7, 30), 10, 10), "state", (33, 1), 3)
    write_folder(write_folders(folder / "source", episodes) / SHELL_NAME, shifted(by_hand(20, 40), 2))
    (folder / "labels.csv").write_text("id,success\nep_7,false\nep_1,true\n")
    keys = {"recorded_fps": 50, "annotations": folder / "labels.csv"}
    with unsupervised():
        uri = run(job(folder / "source", folder / "the store's folder", THUMBNAIL, **keys)).uri
    reported(uri, folder / "curated.html")
    return folder / "curated.html"


def listed(page):
    return page.locator("#episodes tbody tr:visible td:first-child").all_inner_texts()


def play_to_the_end(page, path, name):
    player = page.locator(".player.chosen")
    assert player.locator("h3 .name").inner_text() == f"Episode {name}"
    player.get_by_role("button", name="Play").click()
    player.get_by_text("frame 39 · row 39 · latent step 39 · 0.78 s").wait_for()
    assert player.locator(".controls button").inner_text() == "Play"
    assert player.locator("img").get_attribute("src") == players_in(path)[name]["screens"][0]["seen"][39]


@pytest.mark.parametrize("width", [390, 1400])
def test_an_episode_is_found_by_its_oddness_and_plays_to_its_end(page, curated, width):
    assert "No warnings" not in opened(page, curated, width)
    for column in ("episode", "outlier"):
        page.get_by_role("button", name=column).click()
    page.locator("#episodes tbody button").first.click()
    play_to_the_end(page, curated, "ep_7")
    player = page.locator(".player.chosen")
    assert "success false" in player.inner_text()
    assert "50 frames/s" in player.inner_text()
    for frame, is_idle in ((15, True), (33, False)):
        player.get_by_role("slider").fill(str(frame))
        assert player.locator("output").inner_text().endswith("idle") == is_idle
    state = player.locator(".column").last
    assert [state.locator(part).last.inner_text() for part in (".high", ".name", ".legend b")] == [
        "3",
        "channel 1",
        "3",
    ]
    state.get_by_role("button", name="channel 0").click()
    assert float(state.locator(".high").inner_text()) < 1.5


@pytest.mark.parametrize("width", [390, 1400])
def test_an_episode_is_found_by_its_id_and_its_command_works_as_printed(page, curated, tmp_path, monkeypatch, width):
    opened(page, curated, width)
    page.get_by_role("searchbox").fill("ep_1")
    assert (listed(page)[0], len(listed(page))) == ("ep_1", 5)
    page.get_by_role("searchbox").fill(SHELL_NAME)
    page.locator("#episodes tbody button").first.click()
    printed = page.locator("#episodes pre").inner_text()
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {printed}"], text=True).splitlines()
    monkeypatch.chdir(tmp_path)
    assert (words[0], command(*words[1:]).exit_code) == ("latentmill", 0)
    opened(page, path := tmp_path / "episode.html", width)
    page.get_by_role("searchbox").fill(SHELL_NAME)
    page.locator("#episodes tbody button").first.click()
    play_to_the_end(page, path, SHELL_NAME)


def test_a_table_of_100000_episodes_is_small_and_draws_few_rows(page, curated, tmp_path):
    random = np.random.default_rng(0)
    scores = random.random(100_000).round(2).tolist()
    episodes = [
        AuditedEpisode(
            f"lab/{random.bytes(16).hex()}/{n}", f"Pick up item {n}", {}, 300, [[n % 90, 300]], str(n), score
        )
        for n, score in enumerate(scores)
    ]
    table = packed_table(episodes)
    assert len(table) < report_page.TABLE_AND_PLAYER_BYTES - report_page.FEWEST_PLAYER_BYTES
    html = re.sub('(?<=application/gzip">)[^<]*', lambda match: table, curated.read_text())
    (path := tmp_path / "large.html").write_text(html)
    opened(page, path, 390)
    page.locator(".window").evaluate("view => view.scrollTop = view.scrollHeight")
    last = [each.id for each in episodes if each.outlier == 0][-1]
    page.get_by_role("button", name=last).wait_for()
    assert page.locator("#episodes tr").count() == 11
    page.get_by_role("searchbox").fill("item /99999")
    assert listed(page) == [episodes[-1].id]


CHARTS = {"lewm": "dimensions are dead", "diffusers": "KL per", "gaussian": "KL per", "vq": "codebook use"}


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_each_family_has_a_page_parity_windows_and_a_live_encoder(page, tmp_path, out, family):
    tiny = checkpoints.FAMILIES[family](tmp_path / "model")
    episodes = tiny.episodes(9, 10, 11)
    report = run(job(write_folders(tmp_path / "source", episodes), out, tiny.dataset))
    reported(report.uri, path := tmp_path / f"{family}.html")
    assert CHARTS.get(family, "spread per dimension") in opened(page, path)
    [screen] = players_in(path)["ep_0"]["screens"]
    np.testing.assert_array_equal(list(map(pixels_of, screen["seen"])), episodes[0]["frames"])
    assert len(screen["decoded"]) == 9 * (tiny.dataset["encoder"] in ("diffusers", "cosmos"))
    assert command("verify", report.uri, "--parity", 1).exit_code == 0

    cache = latentmill.open(report.uri)
    window = latentmill.Windows(cache, 1, sample=False)[0]
    for name, values in cache.encoder()(episodes[0]["frames"]).items():
        allowed = 0.02 * cache[0][name].std(dtype=float) * (name != "tokens")
        assert_close(values, cache[0][name], atol=allowed)
        np.testing.assert_array_equal(window[name], cache[window["episode"]][name][:2])
