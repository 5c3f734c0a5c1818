"""Faults that take several runs, and models that fail on some episodes."""

import shutil

import numpy as np
import pytest

import latentmill
from latentmill.encoders.runtime import precision
from latentmill.pipeline.worker import model
from support.calls import SUMS, assert_holds, assert_statistics, command, counts, job, publish, run
from support.data import draw, draw_many, write_folder, write_folders
from support.flaky import FLAKY

RAISING = SUMS | {"factory": "support.models:raising"}


@pytest.fixture
def episodes():
    return draw_many(5, 6, 7)


@pytest.fixture
def source(tmp_path, episodes):
    return write_folders(tmp_path / "source", episodes)


def test_a_repaired_misfit_is_published(source, out, episodes):
    write_folder(source / "ep_1", episodes[1] | {"actions": np.zeros((6, 3), np.float32)})
    assert counts(run(spec := job(source, out))) == (3, 0, 0, 1)
    write_folder(source / "ep_1", episodes[1])
    assert counts(report := run(spec)) == (0, 3, 0, 0)
    assert_holds(latentmill.open(report.uri), episodes)


@pytest.mark.parametrize("kind", ["latents", "columns"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_shard_file_that_was_cut_short_is_never_adopted(source, out, episodes, kind, is_deleted):
    write_folder(source / "bad", {"frames": np.zeros(3)})
    with pytest.raises(latentmill.Error, match="max_failed"):
        run(spec := job(source, out, checks={"max_failed": 0}))
    [file] = out.glob(f"set/shards/*.{kind}.*")
    file.unlink() if is_deleted else file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    shutil.rmtree(source / "bad")
    assert_holds(cache := latentmill.open(run(spec).uri), episodes)
    assert command("verify", cache.uri).exit_code == 0


def test_no_version_is_built_on_a_published_file_that_was_cut_short(source, out, episodes):
    run(spec := job(source, out))
    [file] = out.glob("set/shards/*.latents.*")
    file.write_bytes(file.read_bytes()[:-1])
    write_folder(source / "ep_3", new := draw(4))
    with pytest.raises(latentmill.Error, match=r"failed check: whole_file.*latentmill verify"):
        run(spec)
    assert command("verify", out / "set").exit_code == 1
    assert_holds(latentmill.open(run(spec).uri), [*episodes, new])


def test_actions_vanish_only_if_the_job_says_so(source, out):
    run(job(source, out))
    for path in source.glob("*/actions.npy"):
        path.unlink()
    with pytest.raises(latentmill.Error, match="the last version has `actions`, and no episode would now"):
        run(job(source, out))
    report = run(job(source, out, actions="none"))
    assert (report.version, report.encoded) == (2, 0)
    assert "The last version has `actions`, and this one does not." in report.warnings


def test_a_camera_that_vanishes_stops_the_publish_and_a_column_warns(tmp_path, out):
    def write(*keys):
        for index, episode in enumerate(draw_many(3, 4)):
            arrays = {"images/left": episode["frames"], "images/right": episode["frames"][::-1], **episode}
            np.savez(tmp_path / f"source/ep_{index}.npz", **{key: arrays[key] for key in keys})

    (tmp_path / "source").mkdir()
    write("images/left", "images/right", "actions", "state")
    run(spec := job(tmp_path / "source", out))
    write("images/left", "images/right", "actions")
    assert "The last version has `state`, and this one does not." in run(spec).warnings
    write("images/left", "actions")
    with pytest.raises(latentmill.Error, match=r"the last version has the camera `.*right`"):
        run(spec)


def test_another_source_cannot_take_over_the_name_but_the_same_data_may_move(tmp_path, source, out):
    run(job(source, out))
    moved = source.rename(tmp_path / "moved")
    assert (report := run(job(moved, out))).version == 1
    assert not report.warnings
    other = write_folders(tmp_path / "other", others := draw_many(4, 4, 4))
    with pytest.raises(latentmill.Error, match=f"it was made from {moved}, and the new source has other frames for 3"):
        run(job(other, out))
    report = run(job(other, out, checks={"max_removed": "100%"}))
    assert_holds(latentmill.open(report.uri), others)
    assert str(moved) in report.warnings[0]


def test_missing_keep_loses_no_episode_to_new_settings(tmp_path, out):
    run(spec := job(source := write_folders(tmp_path / "source", draw_many(*[2] * 10)), out, missing="keep"))
    shutil.rmtree(source / "ep_0")
    with pytest.raises(latentmill.Error, match=r"1 of its 10 episodes would be removed \(ep_0\): `missing: keep`"):
        run(spec, overrides={"datasets.set.dtype": "float16"})
    assert counts(run(spec, force=True)) == (9, 1, 0, 0)


@pytest.mark.parametrize("gone", ["frames.npy", "actions.npy", None])
def test_missing_keep_outlives_data_that_expires_in_parts(source, out, episodes, gone):
    run(spec := job(source, out, missing="keep"))
    (source / "ep_0" / gone).unlink() if gone else (source / "ep_0/frames.npy").write_bytes(b"")
    write_folder(source / "ep_3", new := draw(2))
    report = run(spec)
    assert_holds(latentmill.open(report.uri), [*episodes, new])
    assert not report.failed
    assert any("ep_0" in warning for warning in report.warnings)


@pytest.mark.parametrize("clip", [None, {"frames": 3}])
def test_the_filler_of_arriving_actions_is_not_in_the_statistics(source, out, episodes, clip):
    cache = publish(source, out, SUMS | {"clip": clip}, alignment="arriving")
    assert_statistics(cache.stats["actions"], np.concatenate([episode["actions"][1:] for episode in episodes]))
    assert_statistics(cache.stats["state"], np.concatenate([episode["state"] for episode in episodes]))


@pytest.mark.parametrize("video", [{}, {"time_stride": 1}])
def test_a_model_that_fails_on_one_episode_sets_it_aside(source, out, episodes, monkeypatch, video):
    monkeypatch.setattr(precision, "native_precisions", lambda device: ["float16"])  # so the probe meets it first
    episodes[1]["frames"][2, 0, 0, 0] = 255
    write_folder(source / "ep_1", episodes.pop(1))
    report = run(job(source, out, RAISING | video))
    [failure] = report.failed
    assert (failure["episode"], failure["stage"], "on purpose" in failure["reason"]) == ("ep_1", "encode", True)
    assert_holds(latentmill.open(report.uri), episodes)


def test_a_model_that_fails_on_all_fails_the_run_however_few_they_are(source, out, episodes, monkeypatch):
    run(spec := job(source, out, RAISING))
    poison = {"frames": np.full((2, 16, 16, 3), 255, np.uint8)}
    write_folder(source / "bad_0", poison)
    with pytest.raises(latentmill.Error, match=r"the model failed on every episode.*Episode bad_0: .*on purpose"):
        run(spec)
    assert not latentmill.open(out / "set").failures
    monkeypatch.setattr(model, "MOST_FAILURES_FIRST", 2)
    write_folder(source / "bad_1", poison)
    with pytest.raises(latentmill.Error, match="failed on all of its first 2 episodes"):
        run(spec)


def test_an_episode_that_the_model_failed_on_is_tried_again_with_the_next_work(tmp_path, source, out):
    spec = job(source, out, FLAKY | {"options": {"switch": str(tmp_path / "switch"), "on": 30}})
    write_folder(source / "ep_2", draw(30))
    (tmp_path / "switch.on").touch()
    assert counts(run(spec)) == (2, 0, 0, 1)
    (tmp_path / "switch.on").unlink()
    assert counts(run(spec)) == (0, 2, 0, 1)
    write_folder(source / "ep_3", draw(2))
    assert counts(run(spec)) == (2, 2, 0, 0)
