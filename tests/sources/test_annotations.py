"""`source.annotations` and `source.shift_actions`, which relabel a dataset and encode no frame."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latentmill
from latentmill.core.errors import JobError, SourceError
from latentmill.core.spreadsheet import as_text_cell, from_cell
from support.calls import LENIENT, SUMS, command, job, publish, run, save_job
from support.data import draw, draw_many, write_folder, write_hdf5

AUDIT = """id,active,group,outlier,why,shift,task,good
'007,'0:4,'007,0.5,'=frozen,2,,TRUE
7,'0:2 3:6,7,3,,,'red' block,false
"""


@pytest.fixture
def source(tmp_path):
    for seed, name in enumerate(("007", "7", "8")):
        write_folder(tmp_path / "source" / name, draw(6, seed) | {"task": np.array("old")})
    return tmp_path / "source"


@given(st.text("'=+-@07:. aeMarTRUE\t\n"))
def test_a_cell_gives_its_text_back(text):
    assert from_cell(as_text_cell(text)) == text


def test_only_what_a_spreadsheet_would_change_is_marked():
    changed = ["=1+1", "@a", "-x", "007", "0:40", "1e5", "3/4", "Mar 1", "2024-05-01T12:00", "true", "5%"]
    kept = ["ep_7", "March", "'red' block", "", "2 cups"]
    assert list(map(as_text_cell, changed + kept)) == [f"'{text}" for text in changed] + kept


def test_annotations_replace_tasks_and_add_metadata(tmp_path, source, out):
    run(job(source, out))
    (table := tmp_path / "audit.csv").write_text(AUDIT + "9,,,,,,x,\n")
    spec = save_job(tmp_path / "job.yaml", job(source, out, annotations="audit.csv"))
    assert sorted(run(spec, dry_run=True).planned) == ["007", "7"]
    report = run(spec)
    assert (report.version, report.frames) == (2, 0)
    assert "1 id that the source lacks: 9" in str(report.warnings)
    rows = latentmill.open(report.uri).episodes.set_index("id")[["task", "active", "group", "outlier", "why", "good"]]
    assert rows.loc["007"].tolist() == ["old", "0:4", "007", 0.5, "=frozen", True]
    assert rows.loc["7"].dropna().tolist() == ["'red' block", "0:2 3:6", "7", 3, False]
    assert command("verify", report.uri).exit_code == 0

    table.write_text(AUDIT.replace("'red' block", "new"))
    assert list(run(spec, dry_run=True).planned) == ["7"]
    assert run(spec).frames == 0
    assert latentmill.open(out / "set").episodes.task.tolist() == ["old", "new", "old"]
    assert latentmill.open(report.uri).episodes.task[1] == "'red' block"
    assert publish(source, out, checks=LENIENT, annotations=table, where={"good": True}).episode_ids == ["007"]


def test_several_tables_are_joined_and_the_later_cell_wins(tmp_path, source, out):
    (first := tmp_path / "first.csv").write_text("id,task,scene\n007,lift,a\n7,push,b\n")
    (second := tmp_path / "second.jsonl").write_text('{"id": "7", "task": "", "scene": "c"}\n{"id": "9", "scene": "d"}')
    report = run(spec := job(source, out, annotations=[first, second]))
    rows = latentmill.open(report.uri).episodes.set_index("id")[["task", "scene"]]
    assert rows.loc[["007", "7"]].to_numpy().tolist() == [["lift", "a"], ["push", "c"]]
    assert [warning.partition(" ")[0] for warning in report.warnings] == [str(second)]
    first.write_text("id,task,scene\n007,drop,a\n7,push,hidden\n")
    assert list(run(spec, dry_run=True).planned) == ["007"]


def test_a_file_that_is_skipped_as_unchanged_still_gains_and_loses_annotations(tmp_path, out):
    (source := tmp_path / "source").mkdir()
    write_hdf5(source / "a.h5", draw_many(4, 5))
    (table := source / "labels.csv").write_text("ID;Task;scene\na/0;;007\na/1;lift;7\n")
    assert publish(source, out).episodes.task.isna().all()
    labelled = publish(source, out, annotations=table, task="Scene {scene}").episodes
    assert (labelled.task.tolist(), labelled.scene.tolist()) == (["Scene 007", "lift"], ["007", "7"])
    assert "scene" not in publish(source, out).episodes


@pytest.mark.parametrize(
    ("text", "expected"), [("name,task\n7,a", "no column `id`"), ("id,task\n7,a\n7,b", "both have the id `7`")]
)
def test_wrong_annotations_are_refused(tmp_path, source, out, text, expected):
    with pytest.raises(JobError, match="no file"):
        run(spec := job(source, out, annotations=tmp_path / "labels.csv"))
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(SourceError, match=expected):
        run(spec)


@pytest.mark.filterwarnings("ignore:.*too short for a window")
@pytest.mark.parametrize("clip", [None, {"frames": 3, "hop": 2}])
@pytest.mark.parametrize(("alignment", "rate"), [("leaving", 1), ("arriving", 1), ("leaving", 2)])
def test_windows_pair_each_transition_with_its_own_action(tmp_path, out, alignment, rate, clip):
    """Frame t shows t, and the action of row r is r. It is recorded `late` rows after that."""
    lateness, frames = {"late": 3, "early": -4, "right": 0}, 9
    for name, late in lateness.items():
        pixels = np.broadcast_to(np.arange(frames, dtype=np.uint8)[:, None, None, None], (frames, 16, 16, 3))
        write_folder(tmp_path / "source" / name, {"frames": pixels, "actions": np.arange(frames * rate) - float(late)})
    (table := tmp_path / "audit.csv").write_text("id,shift\nlate,3\nearly,-4\nright,\n")
    spec = job(tmp_path / "source", out, SUMS | {"clip": clip}, alignment=alignment, rows_per_frame=rate)
    run(spec)
    spec["source"] |= {"annotations": table, "shift_actions": "shift"}
    report = run(spec)
    assert (report.frames, report.failed) == (0, [])
    cache = latentmill.open(report.uri)

    def rows_from(frame):
        return [frame * rate + row + (alignment == "arriving") for row in range(rate)]

    for name, late in lateness.items():
        ids = [own for own in cache.episode_ids if own.startswith(name)]
        known = [t for t in range(frames - 1) if all(0 <= row + late < frames * rate for row in rows_from(t))]
        for options in ({"length": 1}, {"length": 2, "pad": "repeat"}):
            pairs = set()
            for window in latentmill.Windows(cache, episodes=ids, fields=["latents", "actions"], **options):
                real = ~np.asarray(window.get("actions_is_pad", [False])).reshape(options["length"], -1)[:, 0]
                starts = (np.asarray(window["latents"])[:-1, 0] / 256)[real].tolist()
                actions = np.asarray(window["actions"]).reshape(options["length"], -1)[real].tolist()
                pairs |= set(zip(starts, map(tuple, actions), strict=True))
            assert pairs == {(t, tuple(rows_from(t))) for t in known}


def test_one_shift_for_all_episodes(tmp_path, source, out):
    cache = publish(source, out, shift_actions="2")
    np.testing.assert_array_equal(cache["007"]["actions"], draw(6)["actions"][2:])
    np.testing.assert_array_equal(cache["007"]["state"], draw(6)["state"])
    assert command("verify", cache.uri).exit_code == 0
    assert "shift_actions" in command("export", cache.uri, tmp_path / "export", "--layout", "lewm").output
    for shift, expected in ((-6, "leaves none of the 6"), ("shfit", "`shfit`, which its metadata lacks")):
        with pytest.raises(latentmill.Error, match=expected):
            run(job(source, out, shift_actions=shift))
