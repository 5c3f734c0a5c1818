import os
import runpy
import shutil

import numpy as np
import pytest
import torch

import latentmill
from support import models
from support.calls import SUMS, counts, job, publish, run, save_job
from support.data import draw_many, sums_of, write_folders
from support.needs import ROOT

FACTORY = """\
import torch

class Model(torch.nn.Module):
    def forward(self, frames):
        return {}

def load(weights):
    return Model()
"""


@pytest.fixture
def source(tmp_path):
    return write_folders(tmp_path / "source", draw_many(9, 1, 14))


def own_job(source, returned):
    (source.parent / "own_model.py").write_text(FACTORY.format(returned))
    dataset = {"encoder": "python", "factory": "own_model:load", "dtype": "float32"}
    return save_job(source.parent / "job.yaml", job("source", "out", dataset))


@pytest.mark.parametrize("flatten_with_view", [False, True])
@torch.no_grad()
def test_a_module_gets_floats_from_0_to_1_and_runs_in_eval_mode(source, out, flatten_with_view):
    options = {"factory": "support.models:convolutional", "options": {"flatten_with_view": flatten_with_view}}
    cache = publish(source, out, SUMS | options | {"input": "float", "precision": "float32"})
    frames = torch.from_numpy(np.load(source / "ep_2/frames.npy")).permute(0, 3, 1, 2) / 255
    np.testing.assert_allclose(cache[2]["latents"], models.convolutional(None).eval()(frames), atol=1e-5)


@pytest.mark.parametrize("layout", ["BTC", "BCT", "TC"])
def test_a_video_model_s_time_axis_is_found_even_where_sizes_coincide(source, out, layout):
    options = {"factory": "support.models:video_sums", "options": {"stride": 4, "layout": layout}, "time_stride": 4}
    cache = publish(source, out, SUMS | options)  # the first episode has three steps, and three channels
    for name, steps in (("ep_0", [0, 4, 8]), ("ep_1", [0]), ("ep_2", [0, 4, 8, 12, 13])):
        assert cache[name]["steps"].tolist() == steps
        np.testing.assert_array_equal(cache[name]["latents"], sums_of(np.load(source / name / "frames.npy"))[steps])


def test_editing_the_factory_s_file_encodes_again_with_the_new_code(source):
    for number in (1, 2):
        path = own_job(source, f"{{'code': frames[:, 0, 0, :2] * 0 + {number}, 'seen': frames[:, 0, 0]}}")
        os.utime(source.parent / "own_model.py", (0, 0))
        report = run(path)
        assert report.encoded == 3
        assert (latentmill.open(report.uri)[0]["code"] == number).all()


@pytest.mark.parametrize(
    ("returned", "complaint"),
    [
        ("(frames, frames)", "returned a tuple"),
        ("frames.mean(0)", "Return a row for each frame"),
        ("frames @ frames[0, 0, 0, :2]", "encoder failed on"),
        ("(", "raised SyntaxError"),
    ],
)
def test_a_broken_model_fails_the_run_and_blames_no_episode(source, out, returned, complaint):
    with pytest.raises(latentmill.Error, match=complaint):
        run(own_job(source, returned))
    assert not list(out.glob("*/log/*.json"))
    assert counts(run(own_job(source, "frames[:, 0, 0]"))) == (3, 0, 0, 0)


def test_the_example_plugs_in_a_model_in_under_20_lines(tmp_path, monkeypatch):
    example = shutil.copy(ROOT / "examples/my_encoder.py", tmp_path)
    assert len((tmp_path / "my_encoder.py").read_text().splitlines()) < 20
    monkeypatch.chdir(tmp_path)
    write_folders(tmp_path / "data/episodes", episodes := draw_many(3, size=(64, 64)))
    torch.save((model := runpy.run_path(example)["load"](None, 32)).state_dict(), "my_encoder.pt")
    described = shutil.copy(ROOT / "examples/my_encoder.yaml", tmp_path)
    own = {"source.path": "data/episodes", "store": "out", "datasets.own-model.weights": "my_encoder.pt"}
    expected = model(torch.from_numpy(episodes[0]["frames"]).permute(0, 3, 1, 2) / 255).detach()
    np.testing.assert_allclose(latentmill.open(run(described, overrides=own).uri)[0]["latents"], expected, atol=2e-3)
