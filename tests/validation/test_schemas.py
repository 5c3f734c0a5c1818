"""Each check is made to fail, and the episode is then shown not to be published."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import latentmill
from latentmill.pipeline.publishing.contents import Contents
from support.calls import SUMS, job, publish, run, save_job
from support.data import draw_many, write_folders


def assert_only_the_second_fails(cache, reason):
    assert cache.episode_ids == ["ep_0", "ep_2"]
    [failure] = cache.failures
    assert (failure["episode"], failure["stage"]) == ("ep_1", "validate")
    assert reason in failure["reason"]
    with pytest.raises(KeyError, match="It failed"):
        cache["ep_1"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("nan", "mu: NaN in row 0 of 6"),
        ("infinity", "mu: infinity in row 0 of 6"),
        ("overflow", "overflow float16: set `dtype: float32`"),
        ("steps", "mu: has 5 steps, but 6 frames at a time stride of 1 make 6"),
        ("empty", "mu: has the shape (6, 0), which holds nothing"),
        ("dtype", "mu: is bool"),
        ("unpaired", "mu: has the shape (6, 3), but `logvar` has (6, 2)"),
        ("alone", "`logvar` is missing"),
        ("width", "its rows are float16 (2,), but those of most episodes are float16 (3,)"),
    ],
)
def test_bad_outputs(tmp_path, out, fault, reason):
    episodes = draw_many(5, 6, 7)
    episodes[1]["frames"][0, 0, 0, 0] = 255
    model = {"factory": "support.models:faulty", "options": {"fault": fault}, "time_stride": 1, "dtype": "float16"}
    assert_only_the_second_fails(publish(write_folders(tmp_path / "source", episodes), out, SUMS | model), reason)


def with_value(row, value):
    return (
        np.where(np.arange(6)[:, None] == np.reshape(row, (-1, 1, 1)), value, 0).sum(0).repeat(2, 1).astype(np.float32)
    )


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("actions", with_value(2, np.nan), "actions: NaN in row 2 of 6"),
        ("actions", with_value(0, np.nan), "actions: NaN in row 0 of 6"),
        ("actions", with_value([4, 5], np.nan), "actions: NaN in row 4"),
        ("actions", with_value(5, np.inf), "actions: infinity in row 5 of 6"),
        ("rewards", np.array([0, -np.inf, 0, 0, 0]), "rewards: infinity in row 1 of 5"),
        ("actions", np.zeros((4, 2), np.float32), "actions: has 4 rows for 6 frames, which need 5 to 6"),
        ("actions", np.zeros((7, 2), np.float32), "actions: has 7 rows for 6 frames"),
        ("actions", np.zeros((16, 2), np.float32), "set `source.rows_per_frame: 3`"),
        ("actions", np.zeros((6, 2), np.complex64), "not rows of numbers or text"),
        ("actions", np.float32(1), "not rows of numbers or text"),
        (
            "actions",
            np.zeros((6, 3), np.float32),
            "its rows are float32 (3,), but those of most episodes are float32 (2,)",
        ),
        ("state", np.zeros((6, 3), np.int8), "its rows are int8 (3,), but those of most episodes are float64 (3,)"),
        ("state", np.zeros(6, "datetime64[s]"), "state: is datetime64[s] (6,), not rows of numbers or text"),
    ],
)
def test_bad_columns(tmp_path, out, name, values, reason):
    episodes = draw_many(5, 6, 7)
    episodes[1][name] = values
    assert_only_the_second_fails(publish(write_folders(tmp_path / "source", episodes), out, columns="state"), reason)


def without(row, name):
    return replace(row, slices={key: stored for key, stored in row.slices.items() if key != name})


def with_other_actions(row):
    stored = row.slices["actions"]
    return replace(row, slices=row.slices | {"actions": replace(stored, field=replace(stored.field, dtype="int8"))})


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda a, b: [a, replace(b, id=a.id)], "check of `id`"),
        (lambda a, b: [a, replace(b, length=0)], "check of `length`"),
        (lambda a, b: [a, without(b, "latents.frames")], "ep_1 fails the table's check of `has_every_latent`"),
        (lambda a, b: [a, replace(b, length=9)], "ep_1 fails the table's check of `steps_follow_length`"),
        (lambda a, b: [a, with_other_actions(b)], "ep_1 fails the table's check of `fields_agree`"),
        (lambda a, b: [], "no episodes"),
    ],
)
def test_a_bad_table_publishes_nothing(tmp_path, out, monkeypatch, spoil, complaint):
    rows = Contents.rows.fget
    monkeypatch.setattr(Contents, "rows", property(lambda contents: spoil(*rows(contents))))
    with pytest.raises(latentmill.Error, match=complaint):
        run(job(write_folders(tmp_path / "source", draw_many(3, 4)), out))
    with pytest.raises(FileNotFoundError):
        latentmill.open(out / "set")


@pytest.mark.parametrize("setting", ["PANDERA_VALIDATION_ENABLED=False", "PANDERA_VALIDATION_DEPTH=SCHEMA_ONLY"])
def test_no_variable_switches_the_checks_off(tmp_path, out, monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))
    episodes = draw_many(5, 6, 7)
    episodes[1]["actions"][2] = np.nan
    path = save_job(tmp_path / "job.yaml", job(write_folders(tmp_path / "source", episodes), out))
    subprocess.run([sys.executable, "-m", "latentmill", "run", path], check=True)
    assert_only_the_second_fails(latentmill.open(out / "set"), "NaN in row 2")
