"""`latentmill estimate` against what a run then stores."""

import json

import numpy as np
import pytest

import latentmill
from latentmill.pipeline.estimating import survey
from latentmill.pipeline.estimating.estimate import estimate
from latentmill.pipeline.planning.jobs import load_job
from support.calls import IDENTITY, command, job, run, save_job
from support.data import draw_many, write_folders, write_hdf5
from support.text import save_text_model, write_tasks

LENGTHS = np.random.default_rng(0).integers(8, 60, 40).tolist()


def stored(whole_job):
    cache = latentmill.open(run(whole_job).uri)
    size = sum(path.stat().st_size for path in whole_job["store"].rglob("*") if path.is_file())
    return len(cache), cache.episodes.length.sum(), size


@pytest.mark.parametrize(
    ("write", "source", "keys", "error"),
    [
        (write_hdf5, {}, {}, 0),
        (write_hdf5, {"frame_stride": 3}, {"resize": [8, 8]}, 0.1),
        (write_hdf5, {}, {"clip": {"frames": 8, "hop": 4}}, 0.1),
        (write_folders, {}, {}, 0.1),  # whose listing does not tell the lengths
    ],
)
def test_a_sample_predicts_the_dataset(tmp_path, out, monkeypatch, write, source, keys, error):
    monkeypatch.setattr(survey, "MOST_OPENED", 10)
    path = write(tmp_path / ("a.h5" if write is write_hdf5 else "a"), draw_many(*LENGTHS))
    whole_job = job(path, out, IDENTITY | keys, **source)
    found = estimate(load_job(whole_job), most_sampled=6)["set"]
    assert 4 <= found.sampled <= 6
    assert not out.exists()
    episodes, frames, size = stored(whole_job)
    assert (found.episodes, found.frames) == pytest.approx((episodes, frames), rel=error)
    assert found.bytes == pytest.approx(size, rel=0.1)


@pytest.mark.slow
def test_text_counts_once_for_each_distinct_task(tmp_path, out):
    save_text_model(tmp_path / "text", "t5")
    keys = IDENTITY | {"text": {"weights": tmp_path / "text", "masked": False, "max_length": 512}}
    for name, tasks in {"same": ["push"] * 8, "distinct": list("abcdefgh")}.items():
        whole_job = job(write_tasks(tmp_path / name, draw_many(*[2] * 8, size=(8, 8)), tasks), out / name, keys)
        found = estimate(load_job(whole_job), most_sampled=4)["set"]
        assert found.bytes == pytest.approx(stored(whole_job)[2], rel=0.1)


def test_the_command_reports_each_dataset_and_the_episodes_that_would_fail(tmp_path, out):
    source = write_folders(tmp_path / "a", draw_many(4, 6, 5))
    (source / "ep_2/frames.npy").write_bytes(b"broken")
    datasets = {"whole": IDENTITY, "clips": IDENTITY | {"clip": {"frames": 2}}}
    path = save_job(tmp_path / "job.yaml", job(source, out) | {"datasets": datasets})
    found = json.loads(command("estimate", path, "--json").stdout)["datasets"]
    assert {name: (own["episodes"], own["frames"]) for name, own in found.items()} == {
        "whole": (2, 10),
        "clips": (5, 10),
    }
    assert "Episode ep_2 would fail" in found["whole"]["warnings"][0]
    assert "whole: about 1 episode, 4 frames" in command("estimate", path, "--set", "source.include=ep_0").stdout
    assert command("estimate", path, "--set", "source.include=ep_2").exit_code == 1
    assert not out.exists()
