"""The report shows a frame only if it is what the encoder saw, and reports a change only where there is one."""

import os
import shutil

import numpy as np
import pytest
import torch

import latentmill
from latentmill.checking.source_frames import SourceFrames
from latentmill.report import decoding
from latentmill.transforms.model_input import ModelInput
from support import checkpoints
from support.calls import SUMS, command, job, run, save_job
from support.data import draw_many, write_folder, write_folders
from support.formats import counting, droid, write_video
from support.reports import pixels_of, players_in, reported
from support.vaes import as_grids, save_vae


def first_frames(page):
    return [[pixels_of(screen["seen"][0]) for screen in own["screens"]] for _, own in sorted(players_in(page).items())]


def test_a_job_run_by_a_relative_path_has_not_changed_until_a_video_is_replaced(tmp_path, monkeypatch):
    episodes = counting(4, 5, 6)
    droid(tmp_path / "droid", episodes)
    monkeypatch.chdir(tmp_path)
    run(job("droid/videos/val", "out", side_file="../../annotation/val/{id}.json"))
    for folder in (tmp_path, tmp_path / "droid"):
        monkeypatch.chdir(folder)
        assert reported(tmp_path / "out/set", page := tmp_path / "a.html")["warnings"] == []
        assert 'class="finding unknown">Episode' not in page.read_text()
        for shown, episode in zip(first_frames(page), episodes, strict=True):
            for frame, frames in zip(shown, episode["cameras"].values(), strict=True):
                assert np.abs(frame.astype(int) - frames[0]).mean() < 3

    write_video(tmp_path / "droid/videos/val/1/cam1.mp4", 255 - episodes[1]["cameras"]["cam1"])
    [warning] = reported(tmp_path / "out/set", page)["warnings"]
    assert "1 episode changed in the source after this version was encoded: 1." in warning
    assert list(map(len, first_frames(page))) == [2, 0, 2]


def test_arrays_are_compared_by_content(tmp_path, out):
    source = write_folders(tmp_path / "source", episodes := draw_many(4, 5, 6))
    uri, page = run(job(source, out)).uri, tmp_path / "a.html"
    write_folder(source / "ep_0", episodes[0] | {"actions": -episodes[0]["actions"]})
    shutil.rmtree(source / "ep_1")
    assert reported(uri, page)["warnings"] == []
    assert "Episode ep_1 is shown without frames. The source no longer has it." in page.read_text()
    np.testing.assert_array_equal(first_frames(page)[0][0], episodes[0]["frames"][0])

    times = os.stat(path := source / "ep_2/frames.npy")
    episodes[2]["frames"][-1, 0, 0, 0] ^= 1
    np.save(path, episodes[2]["frames"])
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "encoded: ep_2." in reported(uri, page)["warnings"][0]
    assert list(map(len, first_frames(page))) == [1, 0, 0]


def test_a_job_file_finds_a_moved_source_and_cannot_alter_the_frames(tmp_path, out):
    uri, page = run(job(droid(tmp_path / "source", counting(4)), out)).uri, tmp_path / "a.html"
    reported(uri, page)
    before, moved = first_frames(page), (tmp_path / "source").rename(tmp_path / "moved")
    assert reported(uri, page, "--job", save_job(tmp_path / "job.yaml", job(moved, out)))["warnings"] == []
    flipped = save_job(tmp_path / "job.yaml", job(moved, out, pixels={"flip": "both"}))
    assert "differs in pixels" in reported(uri, page, "--job", flipped)["warnings"][0]
    np.testing.assert_equal(first_frames(page), before)


def test_files_that_change_while_they_are_read_give_no_report(tmp_path, out, monkeypatch):
    uri, frames = run(job(write_folders(tmp_path / "source", draw_many(4)), out)).uri, SourceFrames.frames

    def racing(*arguments):
        write_folder(tmp_path / "source/ep_0", {"frames": np.zeros((4, 16, 16, 3), np.uint8)})
        return frames(*arguments)

    monkeypatch.setattr(SourceFrames, "frames", racing)
    result = command("report", uri, "--out", tmp_path / "a.html")
    assert (result.exit_code, (tmp_path / "a.html").exists()) == (1, False)
    assert "changed while the report read them" in result.stderr


@pytest.mark.parametrize("is_recorded", [True, False])
def test_without_the_weights_the_frames_are_the_encoders_only_if_recorded(tmp_path, out, monkeypatch, is_recorded):
    if not is_recorded:
        monkeypatch.setattr(ModelInput, "as_record", lambda self: None)
    tiny = checkpoints.vq(tmp_path / "model")
    uri = run(job(write_folders(tmp_path / "source", tiny.episodes(3)), out, tiny.dataset)).uri
    shutil.rmtree(tmp_path / "model")
    assert reported(uri, page := tmp_path / "a.html")["warnings"] == []
    assert ("What the encoder saw" in page.read_text()) == is_recorded
    assert ("without the model&#39;s own cropping and resizing" in page.read_text()) != is_recorded


def test_the_player_follows_clips_strides_and_rows_and_skips_augmented_views(tmp_path, out):
    [episode] = draw_many(12)
    source = write_folders(tmp_path / "source", [{"frames": episode["frames"], "actions": np.arange(24.0)}])
    dataset = SUMS | {"clip": {"frames": 3}, "augment": {"views": 2, "color": 0.5}}
    reported(run(job(source, out, dataset, frame_stride=2, rows_per_frame=2)).uri, page := tmp_path / "a.html")
    [player] = players_in(page).values()
    [screen], [plot] = player["screens"], player["plots"]
    assert (player["first"], player["last"], player["rowsPerFrame"]) == (0, 10, 2)
    assert screen["frames"] == [0, 2, 4, 6, 8, 10]
    np.testing.assert_array_equal(list(map(pixels_of, screen["seen"])), episode["frames"][::2])
    points = dict(zip(plot["lines"][0]["rows"], plot["lines"][0]["values"], strict=True))
    assert points == {row: row for row in (*range(10), *range(12, 22))} | {10: None, 22: None}
    assert "There is no other episode." in page.read_text()  # its other clips are no neighbours


@pytest.mark.slow
def test_decoded_frames_and_their_psnr_are_those_of_diffusers(tmp_path, out, monkeypatch):
    tiny, vae = save_vae(tmp_path / "model", "wan 2.1")
    episodes = tiny.episodes(11, 11, 11)
    cache = latentmill.open(run(job(write_folders(tmp_path / "source", episodes), out, tiny.dataset)).uri)
    reported(cache.uri, page := tmp_path / "a.html")
    player = players_in(page)["ep_0"]
    with torch.no_grad():
        video = vae.decode(as_grids(cache[0]["mu"], cache.fields["mu"].grid).transpose(0, 1)[None]).sample
    expected = ((video[0].permute(1, 2, 3, 0)[:11] + 1) * 127.5).round().clamp(0, 255).numpy()
    [screen] = player["screens"]
    assert player["steps"] == [0, 4, 8, 10]
    np.testing.assert_allclose(list(map(pixels_of, screen["decoded"])), expected, atol=1)
    errors = np.square(expected - episodes[0]["frames"]).mean((1, 2, 3))
    np.testing.assert_allclose(np.array(screen["psnrs"], float), 20 * np.log10(255 / np.sqrt(errors)), atol=0.06)

    for budget in ("CPU_PIXELS", "GPU_PIXELS"):
        monkeypatch.setattr(decoding, budget, 1)
    reported(cache.uri, page)
    assert [len(player["screens"][0]["decoded"]) for player in players_in(page).values()] == [5, 0, 0]
