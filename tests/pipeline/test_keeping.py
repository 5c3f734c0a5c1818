"""Sound latents are not lost to a failure, and not encoded again when their episode comes back."""

import shutil

import numpy as np
import pytest

import latentmill
from latentmill.store import log
from latentmill.store.folder import Folder
from support.calls import LENIENT, SUMS, assert_holds, command, counts, files_below, job, run
from support.data import draw, draw_many, write_folder, write_folders, write_hdf5
from support.flaky import FLAKY

EPISODES = draw_many(21, 22, 23, 23)


@pytest.fixture
def source(tmp_path):
    return write_folders(tmp_path / "source", EPISODES)


@pytest.mark.parametrize("is_touched", [False, True])
def test_a_passing_failure_under_force_keeps_the_latents(tmp_path, out, is_touched):
    source = write_hdf5(tmp_path / "a.h5", EPISODES)
    run(spec := job(source, out, FLAKY | {"options": {"switch": str(tmp_path / "switch"), "on": 23}}))
    (tmp_path / "switch.on").touch()
    if is_touched:
        source.touch()
    with pytest.raises(latentmill.Error, match=r"2 of 4 episodes failed.*passing failure"):
        run(spec, force=True)
    report = run(spec | {"checks": {"max_failed": 2}}, force=True)
    assert (counts(report), report.deferred.keys()) == ((2, 2, 0, 0), {"2", "3"})
    assert "a passing failure" in report.warnings[0]
    assert_holds(latentmill.open(report.uri), EPISODES)
    assert counts(run(spec)) == (0, 4, 0, 0)


def test_an_edit_that_force_failed_on_is_encoded_by_the_next_run(tmp_path, source, out):
    run(spec := job(source, out, FLAKY | {"options": {"switch": str(tmp_path / "switch"), "on": 30}}))
    write_folder(source / "ep_0", edited := draw(30))
    (tmp_path / "switch.on").touch()
    run(spec, force=True)
    (tmp_path / "switch.on").unlink()
    assert_holds(latentmill.open(run(spec).uri), [edited, *EPISODES[1:]])


def test_published_episodes_that_fail_count_as_removed_and_come_back_unencoded(source, out):
    run(spec := job(source, out, checks={"max_failed": "100%"}))
    for name in ("ep_0", "ep_1"):
        np.save(source / name / "actions.npy", np.zeros((99, 2)))
    with pytest.raises(
        latentmill.Error, match=r"2 of its 4 episodes would be removed.*Episode ep_0 now fails: actions"
    ):
        run(spec)
    assert counts(run(spec | {"checks": LENIENT})) == (0, 2, 0, 2)
    write_folders(source, EPISODES)
    assert counts(report := run(spec)) == (0, 4, 0, 0)
    assert_holds(latentmill.open(report.uri), EPISODES)


@pytest.mark.parametrize(("between", "encoded"), [("nothing", 0), ("compact", 0), ("force", 1), ("gc", 1)])
def test_undoing_where_encodes_only_what_is_not_stored_or_not_trusted(tmp_path, out, between, encoded):
    (source := tmp_path / "source").mkdir()
    for index, episode in enumerate(EPISODES):
        np.savez(source / f"ep_{index}.npz", **episode, good=index != 1)
    everything, some = job(source, out), job(source, out, where={"good": True})
    run(everything, limit_episodes=2)
    run(everything)
    if between == "compact":
        assert command("compact", out / "set").exit_code == 0
    assert run(some).removed == 1
    if between == "force":
        run(some, force=True)
    if between == "gc":
        assert command("gc", out / "set", "--keep", 1, "--keep-days", 0).exit_code == 0
    assert (report := run(everything)).encoded == encoded
    assert_holds(latentmill.open(report.uri), EPISODES)


def test_clips_that_were_removed_come_back_under_another_name(tmp_path, source, out):
    before = latentmill.open(run(spec := job(source, out, SUMS | {"clip": {"frames": 7}})).uri)
    shutil.move(source / "ep_0", tmp_path / "away")
    run(spec)
    shutil.move(tmp_path / "away", source / "back")
    assert (report := run(spec)).encoded == 0
    np.testing.assert_array_equal(latentmill.open(report.uri)["back#7"]["latents"], before["ep_0#7"]["latents"])


def test_a_dataset_with_an_unknown_feature_is_read_and_never_changed(source, out):
    run(spec := job(source, out))
    head = log.head(folder := Folder(str(out / "set")))
    assert head.features == ["lots", "watched_files"]
    log.append(folder, head, features=[*head.features, "holograms"])
    write_folder(source / "ep_9", draw(3))
    before = files_below(out)
    with pytest.raises(latentmill.Error, match=r"uses holograms.*Upgrade"):
        run(spec)
    for arguments in (["gc", folder.uri, "--keep", 1], ["compact", folder.uri], ["tag", folder.uri, "paper"]):
        result = command(*arguments)
        assert (result.exit_code, "holograms" in result.stderr) == (2, True)
    assert files_below(out) == before
    assert_holds(latentmill.open(folder.uri), EPISODES)
