"""Each check is made to fail, and the episode is then shown not to be published."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from pandera.errors import SchemaError

import latentmill
from latentmill.encoders.runtime import outputs
from latentmill.pipeline.publishing import layouts
from latentmill.pipeline.worker import encoded_episode
from latentmill.validation import checks
from latentmill.validation.measuring import MeasuredArray, latent_facts
from support.calls import SUMS, command, job, publish, run, save_job
from support.data import draw_many, write_folders


def assert_only_the_second_fails(cache, reason, check):
    assert cache.episode_ids == ["ep_0", "ep_2"]
    [failure] = cache.failures
    assert (failure["episode"], failure["stage"]) == ("ep_1", "validate")
    assert reason in failure["reason"]
    assert failure["reason"].endswith(f"(failed check: {check}).")
    with pytest.raises(KeyError, match="It failed"):
        cache["ep_1"]


def faulty_job(tmp_path, out, fault):
    episodes = draw_many(5, 6, 7)
    episodes[1]["frames"][0, 0, 0, 0] = 255
    model = {"factory": "support.models:faulty", "options": {"fault": fault}, "time_stride": 1, "dtype": "float16"}
    return job(write_folders(tmp_path / "source", episodes), out, SUMS | model)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("fault", "check", "reason"),
    [
        ("nan", "finite", "mu: NaN in row 0 of 6"),
        ("infinity", "finite", "mu: infinity in row 0 of 6"),
        ("overflow", "finite", "overflow float16: set `dtype: float32`"),
        ("steps", "t_lat_formula", "mu: has 5 steps, but 6 frames at a time stride of 1 make 6"),
        ("empty", "latent_shape", "mu: has the shape (6, 0), which holds nothing"),
        ("dtype", "latent_dtype", "mu: is bool"),
        ("unpaired", "mu_logvar_alignment", "mu: has the shape (6, 3), but `logvar` has (6, 2)"),
        ("alone", "mu_logvar_alignment", "`logvar` is missing"),
        ("width", "same_shape_and_dtype", "its rows are float16 (2,), but those of most episodes are float16 (3,)"),
    ],
)
def test_bad_outputs(tmp_path, out, monkeypatch, fault, check, reason, streamed):
    if streamed:
        monkeypatch.setattr(encoded_episode, "STREAMED_BYTES", 0)
        monkeypatch.setattr(outputs, "SMALL_BYTES", 0)
    assert_only_the_second_fails(latentmill.open(run(faulty_job(tmp_path, out, fault)).uri), reason, check)
    assert not list(out.rglob(".partial*"))


@pytest.mark.parametrize(
    ("fault", "check"), [("nan", "finite"), ("steps", "t_lat_formula"), ("unpaired", "mu_logvar_alignment")]
)
def test_pandera_raises_the_error_and_nothing_else_refuses_the_episode(tmp_path, out, monkeypatch, fault, check):
    failed, fail = [], encoded_episode.EncodedEpisode.fail
    monkeypatch.setattr(
        encoded_episode.EncodedEpisode, "fail", lambda self, error: failed.append(error) or fail(self, error)
    )
    run(spec := faulty_job(tmp_path, out, fault))
    [error] = failed
    assert (type(error.__cause__), error.__cause__.check.name) == (SchemaError, check)
    monkeypatch.setattr(checks, "run_pandera", lambda schema, data: [])
    monkeypatch.setattr(checks, "_column_violations", checks._column_violations.__wrapped__)
    assert run(spec, as_name="unchecked", episodes=["ep_1"]).failed == []


def test_a_frame_model_that_returns_a_step_too_few_fails_the_formula(tmp_path, out):
    spec = job(write_folders(tmp_path / "source", draw_many(5, 6)), out, SUMS | {"factory": "support.models:one_short"})
    with pytest.raises(latentmill.Error, match=r"has 4 steps, but 5 frames.*failed check: t_lat_formula"):
        run(spec)


def test_a_token_outside_the_vocabulary_fails():
    tokens = MeasuredArray(2, 1, np.dtype("int64"), (3,))
    tokens.add(np.array([[0, 1, 2], [3, 4, 16]]), 0, 16)
    assert not checks.check_latents(list(latent_facts("a", {"tokens": tokens}, "float16", 17)))
    assert "in_vocabulary" in str(checks.check_latents(list(latent_facts("a", {"tokens": tokens}, "float16", 16)))["a"])


def with_value(row, value):
    return (
        np.where(np.arange(6)[:, None] == np.reshape(row, (-1, 1, 1)), value, 0).sum(0).repeat(2, 1).astype(np.float32)
    )


@pytest.mark.parametrize(
    ("name", "values", "check", "reason"),
    [
        ("actions", with_value(2, np.nan), "finite", "actions: NaN in row 2 of 6"),
        ("actions", with_value(0, np.nan), "finite", "actions: NaN in row 0 of 6"),
        ("actions", with_value([4, 5], np.nan), "finite", "actions: NaN in row 4"),
        ("actions", with_value(5, np.inf), "finite", "actions: infinity in row 5 of 6"),
        ("rewards", np.array([0, -np.inf, 0, 0, 0]), "finite", "rewards: infinity in row 1 of 5"),
        ("actions", np.zeros((4, 2), np.float32), "rows_fit_frames", "has 4 rows for 6 frames, which need 5 to 6"),
        ("actions", np.zeros((7, 2), np.float32), "rows_fit_frames", "actions: has 7 rows for 6 frames"),
        ("actions", np.zeros((16, 2), np.float32), "rows_fit_frames", "set `source.rows_per_frame: 3`"),
        ("actions", np.zeros((6, 2), np.complex64), "column_dtype", "not rows of numbers or text"),
        ("actions", np.float32(1), "column_dtype", "not rows of numbers or text"),
        ("actions", np.array(["1", "2", "ERR", "4", "5", "6"]), "numeric_actions", "text, such as 'ERR' in row 2"),
        ("actions", np.zeros((6, 3), np.float32), "same_shape_and_dtype", "(3,), but those of most episodes are"),
        ("state", np.zeros(6, "datetime64[s]"), "column_dtype", "state: is datetime64[s] (6,), not rows of numbers"),
    ],
)
def test_bad_columns(tmp_path, out, name, values, check, reason):
    episodes = draw_many(5, 6, 7)
    episodes[1][name] = values
    cache = publish(write_folders(tmp_path / "source", episodes), out, columns="state")
    assert_only_the_second_fails(cache, reason, check)


@pytest.mark.parametrize("values", [np.zeros((6, 3), np.int8), np.zeros((6, 5))])
def test_a_carried_column_that_differs_is_left_out_by_name(tmp_path, out, values):
    episodes = draw_many(5, 6, 7)
    episodes[1]["state"] = values
    report = run(job(write_folders(tmp_path / "source", episodes), out))
    assert ["state" in stored for stored in latentmill.open(report.uri)] == [True, False, True]
    assert any("`state` is left out" in warning and "ep_1" in warning for warning in report.warnings)
    assert "`state` is left out" in command("show", report.uri).output


def without(row, name):
    return replace(row, slices={key: stored for key, stored in row.slices.items() if key != name})


def with_other_actions(row):
    stored = row.slices["actions"]
    return replace(row, slices=row.slices | {"actions": replace(stored, field=replace(stored.field, dtype="int8"))})


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda a, b: [a, replace(b, id=a.id)], "check `unique_id`"),
        (lambda a, b: [a, replace(b, length=0)], "check `has_frames`"),
        (lambda a, b: [a, without(b, "latents.frames")], "ep_1 fails the table's check `has_every_latent`"),
        (lambda a, b: [a, replace(b, length=9)], "ep_1 fails the table's check `t_lat_formula`"),
        (lambda a, b: [a, with_other_actions(b)], "ep_1 fails the table's check `fields_agree`"),
    ],
)
def test_a_bad_table_publishes_nothing(tmp_path, out, monkeypatch, spoil, complaint):
    def spoiling(contents):
        reconcile(contents)
        contents.replace(["ep_0", "ep_1"], spoil(*contents.records()))

    reconcile = layouts.reconcile_layouts
    monkeypatch.setattr(layouts, "reconcile_layouts", spoiling)
    with pytest.raises(latentmill.Error, match=complaint):
        run(job(write_folders(tmp_path / "source", draw_many(3, 4)), out))
    with pytest.raises(FileNotFoundError):
        latentmill.open(out / "set")


@pytest.mark.slow
def test_no_variable_switches_the_checks_off(tmp_path, out, monkeypatch):
    """Either variable alone would switch them off, so one run tests both."""
    monkeypatch.setenv("PANDERA_VALIDATION_ENABLED", "False")
    monkeypatch.setenv("PANDERA_VALIDATION_DEPTH", "SCHEMA_ONLY")
    episodes = draw_many(5, 6, 7)
    episodes[1]["actions"][2] = np.nan
    path = save_job(tmp_path / "job.yaml", job(write_folders(tmp_path / "source", episodes), out))
    subprocess.run([sys.executable, "-m", "latentmill", "run", path], check=True)
    assert_only_the_second_fails(latentmill.open(out / "set"), "NaN in row 2", "finite")
