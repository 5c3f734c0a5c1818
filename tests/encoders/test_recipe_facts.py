"""What a recipe records beside its hash: `causal`, a VAE's full scaling, and the files that a factory depends on."""

import json
import os
import sys

import numpy as np
import pytest
import torch

import latentmill
from latentmill.core.hashing import hash_json
from support.calls import SUMS, job, joined, publish, run, save_job
from support.data import draw, draw_many, write_folder, write_folders
from support.models import Lambda, channel_sums
from support.vaes import save_vae

FACTORY = """\
import torch
{imports}

class Model(torch.nn.Module):
    def forward(self, frames):
        return frames[:, 0, 0] * 0 + self.value

def load(weights, tables=()):
    {lazy_imports}
    model = Model()
    model.value = {value}
    return model
"""
# The factory's imports, those inside its function, the value that it returns, and the file that holds that value.
DEPENDENCIES = {
    "import": ("import lab_layers", "", "lab_layers.VALUE", "lab_layers.py"),
    "indirect import": ("from lab_blocks import VALUE", "", "VALUE", "lab_layers.py"),
    "import in a function": ("", "import lab_layers", "lab_layers.VALUE", "lab_layers.py"),
    "import by name": ("import importlib", "", "importlib.import_module('lab_layers').VALUE", "lab_layers.py"),
    "relative import": ("from lab_parts import outer", "", "outer.inner.VALUE", "lab_parts/inner.py"),
    "file in options": ("", "", "int(open(tables[0]['path']).read()[-1])", "table.txt"),
}


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)


def set_value(path, value):
    """The size and the modification time stay the same, which hides the edit from Python's bytecode cache."""
    path.write_text(f"VALUE = {value}")
    os.utime(path, (1e9, 1e9))


def lab_job(folder, dependency="import", value=1):
    imports, lazy_imports, expression, name = DEPENDENCIES[dependency]
    (folder / "lab_parts").mkdir(parents=True)
    (folder / "lab_parts/outer.py").write_text("from . import inner")
    (folder / "lab_blocks.py").write_text("from lab_layers import *")
    (folder / "lab_model.py").write_text(FACTORY.format(imports=imports, lazy_imports=lazy_imports, value=expression))
    set_value(folder / name, value)
    write_folders(folder / "source", draw_many(1, 1))
    options = {"tables": [{"path": str(folder / "table.txt")}]} if name == "table.txt" else {}
    dataset = {"encoder": "python", "factory": "lab_model:load", "options": options}
    return save_job(folder / "job.yaml", job("source", "out", dataset)), folder / name


def values_of(report):
    return set(joined(latentmill.open(report.uri), "latents").ravel().tolist())


@pytest.mark.parametrize("dependency", DEPENDENCIES)
def test_an_edit_to_what_a_factory_depends_on_encodes_everything_again(tmp_path, dependency):
    path, edited = lab_job(tmp_path, dependency)
    first = run(path)
    assert (values_of(first), run(path).published) == ({1}, False)
    set_value(edited, 2)
    with pytest.raises(latentmill.Error, match=f"{edited.name} has changed"):
        latentmill.open(first.uri).encoder(trust=True)
    write_folder(tmp_path / "source/ep_2", draw(1, 2))
    report = run(path)
    assert (report.encoded, values_of(report)) == (3, {2})


def test_jobs_with_modules_of_one_name_get_their_own_and_can_be_moved(tmp_path):
    paths = [lab_job(tmp_path / str(value), value=value)[0] for value in (1, 2)]
    assert [values_of(run(path)) for path in paths] == [{1}, {2}]
    assert run((tmp_path / "1").rename(tmp_path / "moved") / "job.yaml").encoded == 0


def test_latents_of_a_blocked_run_are_not_adopted_after_an_edit(tmp_path):
    path, edited = lab_job(tmp_path)
    write_folder(tmp_path / "source/ep_2", draw(4) | {"actions": np.zeros((40, 2))})
    with pytest.raises(latentmill.Error, match="max_failed"):
        run(path, overrides={"checks.max_failed": 0})
    set_value(edited, 2)
    assert values_of(run(path)) == {2}


def test_the_hash_of_a_vae_s_recipe_holds_only_the_first_release_s_keys(tmp_path, out):
    tiny, _ = save_vae(tmp_path / "model", "ltx")
    recipe = publish(write_folders(tmp_path / "source", tiny.episodes(1)), out, tiny.dataset).recipe
    keys = ("encoder", "revision", "weights", "options", "dtype", "precision", "frame_stride")
    pixels = {key: value for key, value in recipe["pixels"].items() if value is not None}
    factor = json.loads((tmp_path / "model/config.json").read_text())["scaling_factor"]
    hashed = {key: recipe[key] for key in keys} | {"pixels": pixels, "scaling": {"scaling_factor": factor}}
    assert recipe["hash"] == hash_json(hashed)


@pytest.mark.parametrize(
    ("name", "changes", "causal"),
    [
        ("ltx", {}, True),
        ("ltx", {"encoder_causal": False}, False),
        ("cogvideox", {}, False),
        ("hunyuanvideo", {}, False),
    ],
)
def test_the_probe_alone_finds_which_vaes_look_ahead(tmp_path, out, monkeypatch, name, changes, causal):
    monkeypatch.setattr("latentmill.encoders.weights.vae_facts.known_causal", lambda config: None)
    tiny, _ = save_vae(tmp_path / "model", name, **changes)
    assert publish(write_folders(tmp_path / "source", tiny.episodes(1)), out, tiny.dataset).recipe["causal"] is causal


def video_model(weights, leak, noise):
    torch.manual_seed(0)

    def encode(video):
        sums = channel_sums(video)
        return sums[:, ::2] + leak * sums[:, -1:] + noise * torch.randn_like(sums[:, ::2])

    return Lambda(encode)


@pytest.mark.parametrize(("leak", "noise"), [(0, 0), (0.01, 0), (0, 100), (0.1, 100)])
def test_the_probe_judges_a_lab_s_own_video_model_even_if_it_samples(tmp_path, out, leak, noise):
    dataset = SUMS | {"factory": f"{__name__}:video_model", "options": {"leak": leak, "noise": noise}, "time_stride": 2}
    report = run(job(write_folders(tmp_path / "source", draw_many(5)), out, dataset))
    assert latentmill.open(report.uri).recipe["causal"] is (not leak)
    assert any("not causal" in warning for warning in report.warnings) is bool(leak)
