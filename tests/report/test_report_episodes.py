"""Which episodes the report lists and plays, and where it gets the audit's columns."""

import numpy as np
import pytest

from latentmill.report import audited_episodes as listing
from latentmill.report import page as report_page
from latentmill.report import player
from latentmill.report.failure_groups import by_cause
from support.calls import command, job, run
from support.data import draw, write_folder, write_folders
from support.planted import by_hand, paused, shifted, with_value
from support.reports import THUMBNAIL, pixels_of, players_in, reported, table_in


def states(shown):
    return {check["name"]: check["state"] for check in shown["checks"]}


def test_a_large_dataset_gets_the_audits_columns_from_its_annotations(tmp_path, out, monkeypatch):
    episodes = [by_hand(seed) for seed in range(6)]
    episodes[1:4] = shifted(episodes[1], 2), paused(episodes[2], 30, 20), with_value(episodes[3], "state", (33, 1), 3)
    source, page, labels = write_folders(tmp_path / "source", episodes), tmp_path / "a.html", tmp_path / "audit.csv"
    reported(uri := run(job(source, out, THUMBNAIL)).uri, page)
    audited = table_in(page)
    assert (audited["ep_1"]["shift"], audited["ep_2"]["idle %"], next(iter(players_in(page)))) == (2, 20, "ep_3")

    monkeypatch.setattr(listing, "MAX_AUDITED_RECORDS", 5)
    monkeypatch.setattr(listing, "audit", None)
    monkeypatch.setattr("latentmill.checking.sample.MAX_EPISODES", 2)  # so the shifted episode is not sampled
    assert states(reported(uri, page))["Audit"] == "unknown"
    assert table_in(page)["ep_2"] == {"episode": "ep_2", "frames": 100}
    assert "No warnings" not in page.read_text()
    assert "Write audit.csv" in page.read_text()

    command("audit", uri, "--out", labels)
    [warning] = reported(run(job(source, out, THUMBNAIL, annotations=labels)).uri, page)["warnings"]
    assert "ep_1 (2 rows late)" in warning
    assert table_in(page) == audited

    write_folder(source / "new", by_hand(9))
    shown = reported(run(job(source, out, THUMBNAIL, annotations=labels, shift_actions="shift")).uri, page)
    assert (shown["warnings"], states(shown)["Audit"]) == ([], "unknown")
    assert [table_in(page)[name]["shift"] for name in ("ep_1", "new")] == [0, None]


def test_a_long_episode_plays_to_its_end_within_the_pages_size_and_keeps_its_spike(tmp_path, out, monkeypatch):
    monkeypatch.setattr(report_page, "TABLE_AND_PLAYER_BYTES", 0)
    monkeypatch.setattr(report_page, "FEWEST_PLAYER_BYTES", 100_000)
    monkeypatch.setattr(player, "MAX_POINTS", 500)
    episode = with_value(draw(1200), "actions", (777, 0), 50)
    episode["frames"][0] = 0  # it compresses far better than the others
    reported(run(job(write_folders(tmp_path / "source", [episode]), out)).uri, page := tmp_path / "a.html")
    [[screen], [actions, _]] = (players_in(page)["ep_0"][key] for key in ("screens", "plots"))
    assert 50_000 < sum(map(len, screen["seen"])) < 100_000
    assert (screen["frames"][0], screen["frames"][-1]) == (0, 1199)
    np.testing.assert_array_equal(list(map(pixels_of, screen["seen"])), episode["frames"][screen["frames"]])
    rows, values = (actions["lines"][0][key][:-1] for key in ("rows", "values"))
    assert (777 in rows, rows[-1], len(rows) <= 100) == (True, 1199, True)
    np.testing.assert_allclose(values, episode["actions"][rows, 0], rtol=1e-4)


def test_episodes_are_named_with_commas_and_a_wrong_list_is_refused(tmp_path, out):
    uri = run(job(write_folders(tmp_path / "source", [draw(3, seed) for seed in range(13)]), out)).uri
    reported(uri, page := tmp_path / "a.html", "--episodes", "ep_9, ep_2", "--episodes", "ep_5")
    assert list(players_in(page)) == ["ep_9", "ep_2", "ep_5"]
    for names, message in (("ep_1,ep_77", "has no episode ep_77"), (",".join(table_in(page)), "plays up to 12")):
        result = command("report", uri, "--out", page, "--episodes", names)
        assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.parametrize("names", [("a", "b", "c"), ("1", "2", "3"), ("left arm", "right arm", "both arms")])
def test_reasons_that_differ_only_in_ids_paths_and_numbers_are_one_cause(names):
    reasons = ["/data/{}/x.mp4 is empty.", "/data/{}/x.mp4 has 20 frames.", "/data/{}/y.mp4 has 1,300 frames."]
    failures = [{"episode": n, "stage": "read", "reason": r.format(n)} for n, r in zip(names, reasons, strict=True)]
    assert by_cause(failures) == [failures[1:], failures[:1]]
