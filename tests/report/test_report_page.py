"""The report in a real browser. Set SCREENSHOTS to a folder to keep a picture of each page."""

import os
import shutil

import numpy as np
import pytest

import latentmill
from support import checkpoints
from support.calls import LENIENT, command, job, run
from support.data import write_folder, write_folders
from support.fleet import browser_page
from support.formats import counting, droid, write_json
from support.reports import THUMBNAIL, pixels_of, players_in, reported
from support.vaes import save_vae

pytestmark = pytest.mark.slow

ODD_NAME = "<img src=x onerror=alert(1)> &amp; {{ 7 }} `a`"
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
    for expected in (f"{ODD_NAME}, frame", f"bad {ODD_NAME}\nread", f"added (1)\n{ODD_NAME}", f"{ODD_NAME} = ep_0"):
        assert expected in text
    assert "`" not in text.replace(ODD_NAME, "")
    assert "state" in page.locator("code").all_inner_texts()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth == 32 && image.naturalHeight == 24)")
    shutil.rmtree(source)
    reported(uri, path := tmp_path / "gone.html")
    text = opened(page, path, 390)
    assert "There are no frames" in text
    assert "What the encoder saw" not in text
    assert page.locator(".player polyline").count() == 6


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
    [screen, *_] = players_in(path)[0]["screens"]
    for width in (390, 1400):
        assert task in opened(page, path, width)
        assert [page.locator(f".player .{kind} img").count() for kind in ("seen", "decoded")] == [9, 9]
        player = page.locator(".player").first
        plot = player.locator(".plot").last
        plot.click(position={"x": plot.bounding_box()["width"] * 5 / 8, "y": 5})
        assert player.locator("output").inner_text() == "frame 5 · row 5 · latent step 2"
        for kind in ("seen", "decoded"):
            assert player.locator(f".{kind} img").first.get_attribute("src") == screen[kind][5]
        assert player.locator(".psnr").first.inner_text() == f"PSNR {screen['psnrs'][5]} dB"
        assert player.locator(".steps path").get_attribute("d").count("M") == 3
    player.get_by_role("button", name="Play").click()
    player.get_by_text("frame 5 ·").wait_for(state="detached")
    player.get_by_role("button", name="Pause").click()


CHARTS = {"lewm": "dimensions are dead", "diffusers": "KL per", "gaussian": "KL per", "vq": "codebook use"}


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_each_family_has_a_page_parity_windows_and_a_live_encoder(page, tmp_path, out, family):
    tiny = checkpoints.FAMILIES[family](tmp_path / "model")
    episodes = tiny.episodes(9, 10, 11)
    report = run(job(write_folders(tmp_path / "source", episodes), out, tiny.dataset))
    reported(report.uri, path := tmp_path / f"{family}.html")
    assert CHARTS.get(family, "spread per dimension") in opened(page, path)
    [screen] = players_in(path)[0]["screens"]
    np.testing.assert_array_equal(list(map(pixels_of, screen["seen"])), episodes[0]["frames"])
    assert len(screen["decoded"]) == 9 * (tiny.dataset["encoder"] in ("diffusers", "cosmos"))
    assert command("verify", report.uri, "--parity", 1).exit_code == 0

    cache = latentmill.open(report.uri)
    window = latentmill.Windows(cache, 1, sample=False)[0]
    for name, values in cache.encoder()(episodes[0]["frames"]).items():
        allowed = 0.02 * cache[0][name].std(dtype=float) * (name != "tokens")
        np.testing.assert_allclose(values, cache[0][name], atol=allowed, strict=True)
        np.testing.assert_array_equal(window[name], cache[window["episode"]][name][:2])
