"""Planted faults, the page in a real browser, parity, and the live encoder."""

import json
import os
import re
import shutil

import h5py
import numpy as np
import pytest
import torch

import latentmill
from latentmill.cli.drawing import draw_episodes
from latentmill.report.origin import SourceFrames, job_of
from latentmill.store.version import Version
from support import checkpoints
from support.calls import LENIENT, SUMS, command, job, run, save_job
from support.data import draw_many, write_folder, write_folders
from support.fleet import browser_page

THUMBNAIL = {"encoder": "python", "factory": "support.models:thumbnail"}
ODD_NAME = "<img src=x onerror=alert(1)> &amp; {{ 7 }}"


@pytest.fixture
def discs(tmp_path):
    (tmp_path / "discs.h5").write_bytes(draw_episodes([30] * 20, side=48))
    with h5py.File(tmp_path / "discs.h5") as file:
        frames, actions = (np.split(np.nan_to_num(file[key]), 20) for key in ("pixels", "action"))
    return [{"frames": own, "actions": moves} for own, moves in zip(frames, actions, strict=True)]


def reported(uri, page, *options):
    result = command("report", uri, "--out", page, "--json", *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def findings(tmp_path, episodes, **source):
    report = run(job(write_folders(tmp_path / "source", episodes), tmp_path / "out", THUMBNAIL, **source))
    shown = reported(report.uri, tmp_path / "a.html")
    assert shown["warnings"][: len(report.warnings)] == report.warnings
    return shown


def test_clean_data_raises_no_warning(tmp_path, discs):
    shown = findings(tmp_path, discs)
    assert (shown["warnings"], shown["alignment"]["best"]) == ([], 0)


@pytest.mark.parametrize(
    ("rows", "text"), [(1, "1 row late.*alignment: arriving"), (-1, "1 row early"), (2, "2 rows late")]
)
def test_shifted_actions_are_named(tmp_path, discs, rows, text):
    shown = findings(tmp_path, [episode | {"actions": np.roll(episode["actions"], rows, 0)} for episode in discs])
    assert shown["alignment"]["best"] == rows
    assert re.search(text, shown["warnings"][0])


def test_the_advice_fixes_late_actions_and_noise_tells_nothing(tmp_path, discs):
    late = [episode | {"actions": np.roll(episode["actions"], 1, 0)} for episode in discs]
    assert findings(tmp_path, late, alignment="arriving")["alignment"]["best"] == 0
    shown = findings(tmp_path, draw_many(*[30] * 20))
    assert (shown["warnings"], shown["alignment"]["verdict"][:11]) == ([], "Cannot tell")


def test_frozen_cameras_duplicates_and_constant_actions_are_named(tmp_path, discs):
    discs[1]["frames"][:] = discs[1]["frames"][0]
    discs[2]["frames"][8:] = discs[2]["frames"][8] + np.random.default_rng(0).integers(0, 3, (22, 48, 48, 3), np.uint8)
    discs[3]["frames"] //= 50
    discs[5]["frames"] = discs[4]["frames"]
    for episode in discs:
        episode["actions"][:, 1] = 2.2689
    assert findings(tmp_path, discs)["warnings"] == [
        "The camera `frames` is frozen, for half of the time or more, in 2 episodes: ep_1, ep_2.",
        "The camera `frames` is black in 1 episode: ep_3.",
        "The frames of 1 episode duplicate another's: ep_4 = ep_5.",
        "`actions` is constant in 1 column: 1 (always 2.2689).",
    ]


def test_a_constant_encoder_blocks_the_publish_unless_the_frames_are_constant_too(tmp_path, out, discs):
    spec = job(write_folders(tmp_path / "source", discs[:2]), out, THUMBNAIL | {"factory": "support.models:constant"})
    for _ in range(2):  # the second run adopts the first's shards
        with pytest.raises(latentmill.Error, match="one and the same output for all 60 frames"):
            run(spec)
    write_folders(tmp_path / "still", [{"frames": discs[0]["frames"][:1].repeat(5, 0)}])
    assert run(job(tmp_path / "still", out, THUMBNAIL)).published


def test_parity_catches_replaced_weights_changed_frames_and_a_drifting_encoder(tmp_path, out, monkeypatch):
    (weights := tmp_path / "weights.txt").write_text("1")
    source = write_folders(tmp_path / "source", episodes := draw_many(4, 5, 6))
    spec = save_job(tmp_path / "job.yaml", job(source, out, SUMS | {"weights": weights, "dtype": "float16"}))
    uri = run(spec).uri

    def verify(*options):
        result = command("verify", uri, "--parity", 2, *options)
        return result.exit_code, result.stderr.splitlines()[1]

    assert verify()[0] == 2
    assert verify("--job", spec) == (
        0,
        "Parity holds: in 2 episodes encoded again, the largest error is 0.00%, and 2% is allowed.",
    )
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "float", lambda self: self.to(torch.float32) + 200)
        assert re.search(
            r"1, 'Episode ep_0: `latents.frames` is off by .* Its frames are the same", str(verify("--job", spec))
        )
    write_folder(source / "ep_2", {"frames": episodes[2]["frames"][::-1]})
    assert re.search(r"1, 'Episode ep_2: .*Its source has changed", str(verify("--job", spec)))
    weights.write_text("2")
    assert re.search(r"1, 'The weights .*weights.txt were replaced", str(verify("--job", spec)))
    assert "were replaced" in reported(uri, tmp_path / "a.html")["warnings"][0]
    with pytest.raises(latentmill.Error, match="trust=True"):
        latentmill.open(uri).encoder()
    with pytest.raises(latentmill.Error, match="not those that encoded this version"):
        latentmill.open(uri).encoder(trust=True)
    (tmp_path / "copy.txt").write_text("1")
    live = latentmill.open(uri).encoder(tmp_path / "copy.txt", trust=True)(torch.from_numpy(episodes[0]["frames"]))
    np.testing.assert_array_equal(live["latents"], latentmill.open(uri)[0]["latents"], strict=True)


@pytest.fixture(scope="module")
def page():
    with browser_page() as page:
        yield page


def opened(page, path):
    """Fails on a console error, or on any request but for the page itself."""
    events = []
    for kind in ("console", "pageerror", "request"):
        page.on(kind, lambda event: events.append(getattr(event, "url", event)))
    page.goto(path.as_uri())
    assert [event for event in events if not str(event).startswith("data:")] == [path.as_uri()]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{path.stem}.png", full_page=True)
    return page.inner_text("body")


@pytest.mark.slow
def test_names_stay_text_and_the_page_outlives_its_source(page, tmp_path, out, discs):
    spec = job(source := write_folders(tmp_path / "source", discs[:2]), out, THUMBNAIL | {"resize": [24, 32]}, LENIENT)
    run(spec)
    write_folder(source / ODD_NAME, discs[0])
    write_folder(source / f"bad {ODD_NAME}", {"actions": discs[0]["actions"]})
    reported(uri := run(spec).uri, path := tmp_path / "names.html")
    text = opened(page, path)
    for expected in (f"{ODD_NAME}, frame 0", f"bad {ODD_NAME}\tread", f"added\t1\t{ODD_NAME}", f"{ODD_NAME} = ep_0"):
        assert expected in text
    assert page.evaluate("[...document.images].every(image => image.naturalWidth == 32 && image.naturalHeight == 24)")
    shutil.rmtree(source)
    reported(uri, path := tmp_path / "gone.html")
    assert "There are no frames" in opened(page, path)


CHARTS = {"lewm": "dimensions are dead", "diffusers": "KL per", "gaussian": "KL per", "vq": "codebook use"}


@pytest.mark.slow
@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_each_family_has_a_page_parity_windows_and_a_live_encoder(page, tmp_path, out, family):
    tiny = checkpoints.FAMILIES[family](tmp_path / "model")
    report = run(job(write_folders(tmp_path / "source", tiny.episodes(9, 10, 11)), out, tiny.dataset))
    reported(report.uri, path := tmp_path / f"{family}.html")
    assert CHARTS.get(family, "spread per dimension") in opened(page, path)
    assert page.locator("img").count() >= 6
    assert command("verify", report.uri, "--parity", 1).exit_code == 0

    cache, version = latentmill.open(report.uri), Version.named(report.uri)
    source = SourceFrames(job_of(version, None))
    frames = source.read(cache.episode_ids[0], cache.cameras[0], range(version.records[0].length))
    window = latentmill.Windows(cache, 1, sample=False)[0]
    for name, values in cache.encoder()(np.stack(list(frames.values()))).items():
        allowed = 0.02 * cache[0][name].std(dtype=float) * (name != "tokens")
        np.testing.assert_allclose(values, cache[0][name], atol=allowed, strict=True)
        np.testing.assert_array_equal(window[name], cache[window["episode"]][name][:2])
