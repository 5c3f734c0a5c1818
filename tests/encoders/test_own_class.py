"""A repository's own class, and a user's own transform, against calling them directly."""

import importlib
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model

import latentmill
from latentmill.core.errors import ChangedError, JobError
from latentmill.encoders.weights.files import Weights
from latentmill.encoders.weights.state_dicts import load_strictly
from support import checkpoints
from support.calls import SUMS, command, job, run, save_job
from support.checkpoints import EXACT
from support.data import draw_many, write_folders

NETWORKS = """\
import dataclasses
import importlib

import torch
from torch import nn

from lab_models.layers import GAIN

@dataclasses.dataclass
class Encoded:
    posterior: torch.distributions.Normal

class Vae(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(3, 2 * width, 4, 4)

    def forward(self, images):
        return self.conv(images) * GAIN * importlib.import_module("lab_models." + "late").GAIN

    def encode(self, images):
        mean, log_std = self(images).chunk(2, 1)
        return "loss", Encoded(torch.distributions.Normal(mean, log_std.exp()))

    def tokenize(self, video):
        return self(video.flatten(0, 1)).argmax(1).flatten(1).unflatten(0, video.shape[:2])

    def tubelets(self, video):
        pairs = video.unflatten(2, (-1, 2)).mean(3)[0].transpose(0, 1)
        return self(pairs).permute(0, 2, 3, 1).flatten(0, 2)[None]

def load(weights, width):
    model = Vae(width)
    model.load_state_dict(torch.load(weights)["ema"])
    return model
"""
STEPS = """\
import pathlib

pathlib.Path("ran").touch()

def mirror(pixels):
    from lab_models.layers import GAIN

    assert len(pixels)
    return pixels.mul_(GAIN).flip(3)

def grey(pixels):
    return pixels.mean(1)
"""
VAE = EXACT | {"encoder": "python", "class": "lab_models.networks:Vae", "code": "clone", "options": {"width": 2}}
VAE |= {"weights": "last.pt", "weights_key": "ema"}
GRID = {"axes": {"input": "bchw", "output": "bchw"}}


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """A job's folder with a source, a checkpoint, and a repository whose package has no __init__.py."""
    monkeypatch.chdir(tmp_path)
    write_folders(tmp_path / "source", draw_many(6, 4, size=(8, 12)))
    (package := tmp_path / "clone/lab_models").mkdir(parents=True)
    files = {"networks": NETWORKS, "steps": STEPS, "layers": "GAIN = 0.5\n", "late": "GAIN = 2\n", "train": ""}
    for name, source in files.items():
        (package / f"{name}.py").write_text(source)
    before = list(sys.path)
    monkeypatch.setattr(sys, "path", [str(package.parent), *before])
    torch.manual_seed(0)
    model, other = (importlib.import_module("lab_models.networks").Vae(2).requires_grad_(False) for _ in range(2))
    torch.save({"model": other.state_dict(), "ema": model.state_dict(), "step": 3}, "last.pt")
    expected = {"pixels": (pixels := pixels_of("source/ep_0")), "features": model(pixels)}
    sys.path[:] = before
    forget_the_repository()
    yield expected
    forget_the_repository()


def forget_the_repository():
    for name in [name for name in sys.modules if name.startswith("lab_models")]:
        del sys.modules[name]


def pixels_of(episode):
    return torch.from_numpy(np.load(f"{episode}/frames.npy")).permute(0, 3, 1, 2) / 255


def saved(dataset):
    return save_job(Path("job.yaml"), job("source", "out", dataset))


def published(dataset):
    return latentmill.open(run(saved(dataset)).uri)


def rows(grids):
    return grids.flatten(2).mT


def append(name):
    with Path(name).open("a") as file:
        file.write("# edited\n")


@pytest.mark.parametrize("keys", [{}, {"class": None, "weights_key": None, "factory": "lab_models.networks:load"}])
def test_fields_are_taken_from_a_distribution_in_a_dataclass_in_a_tuple_and_get_a_grid(model, keys):
    take = {"mu": "1.posterior.mean", "logvar": "-1.posterior.scale"}
    cache = published(VAE | GRID | keys | {"method": "encode", "take": take})
    mean, log_std = model["features"].chunk(2, 1)
    np.testing.assert_allclose(cache[0]["mu"], rows(mean), atol=1e-6)
    np.testing.assert_allclose(cache[0]["logvar"], rows(log_std.exp()), atol=1e-6)
    np.testing.assert_allclose(
        latentmill.Windows(cache, length=2, layout="tchw", sample=False)[0]["latents"], mean[:3], atol=1e-6
    )


def test_a_video_model_s_integer_tokens_are_stored_exactly(model):
    cache = published(VAE | {"method": "tokenize", "time_stride": 1, "axes": {"input": "btchw", "output": "bt(hw)"}})
    np.testing.assert_array_equal(cache[0]["latents"], model["features"].argmax(1).flatten(1), strict=True)


def test_the_flat_tokens_of_a_tubelet_model_are_split_into_steps_and_a_grid(model):
    keys = {"method": "tubelets", "time_stride": 2, "first_step_frames": 2, "axes": {"output": "b(thw)c"}}
    episode = published(VAE | keys)[0]
    assert episode["steps"].tolist() == [1, 3, 5]
    np.testing.assert_allclose(episode["latents"], rows(model["features"].unflatten(0, (3, 2)).mean(1)), atol=1e-6)
    np.testing.assert_allclose(
        published(VAE | keys | {"each_frame": True})[0]["latents"], rows(model["features"]), atol=1e-6
    )


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"code": "clown"}, "has: clone, job.yaml"),
        ({"class": "lab_models.nets:Vae"}, "has: late.py, layers.py, networks.py"),
        ({"class": "lab_models.networks:VAE2"}, "Choose from: Encoded, Vae, load"),
        ({"factory": "a:b"}, "either a `factory` or a `class`"),
        ({"options": {"depth": 2}}, "unexpected keyword argument 'depth'"),
        ({"options": {"width": 3}}, "size mismatch for conv.weight"),
        ({"weights": None}, "would stay random"),
        ({"weights_key": None}, "Set `weights_key` to model or ema"),
        ({"weights_key": "emma"}, "Its names start with: model, ema"),
        ({"method": "encoder"}, "a Vae with: encode, tokenize, tubelets, conv"),
        ({"method": "encode"}, "returned a tuple with: 0 (str), 1 (Encoded)"),
        ({"method": "encode", "take": "1.latent_dist"}, "`1` is a Encoded with: posterior"),
        ({"method": "encode", "take": "1.posterior"}, "mean, mode, scale, stddev"),
        ({"take": "0"}, "it is a tensor of shape (2, 4, 2, 3)"),
        ({"take": "mean()"}, "with dots between them"),
        ({"axes": {"output": "bnc"}}, "it has 4 axes, not 3"),
        ({"axes": {"output": "cbhw"}}, "`b` should have the size 2"),
        ({"axes": {"output": "bcxy"}}, "write some of b, t, c, h, w and n"),
        ({"axes": {"output": {"mu": "bchw"}}}, "the fields are ['latents']"),
        ({"axes": {"input": "bhwc"}}, "to have 3 channels, but got 8"),
        ({"axes": {"input": "btchw"}}, "needs `time_stride`"),
        ({"method": "tokenize", "time_stride": 2, "axes": {"input": "btchw", "output": "btn"}}, "`t` should have"),
        ({"transforms": [{"call": "lab_models.steps:miror"}]}, "Did you mean `mirror`?"),
        ({"transforms": [{"call": "lab_models.steps:grey"}]}, "returned torch.float32 (2, 8, 12)"),
        ({"transforms": [{"call": "lab_models.networks:load"}]}, "Also check"),
    ],
)
def test_a_wrong_key_is_refused_before_any_encoding_with_what_was_found(keys, complaint):
    with pytest.raises(JobError) as refusal:
        run(saved(VAE | keys))
    assert complaint in str(refusal.value)
    assert not list(Path("out").glob("*/shards/*"))


def test_an_edit_encodes_again_only_if_the_class_imports_the_file_and_a_move_never_does(model):
    assert run(saved(VAE)).encoded == 2
    shutil.move("clone", "moved")
    moved = saved(VAE | {"code": "moved"})
    append("moved/lab_models/train.py")
    assert run(moved).encoded == 0
    frames, cache = np.load("source/ep_0/frames.npy"), latentmill.open("out/set")
    np.testing.assert_allclose(cache.encoder(trust=True)(frames)["latents"], model["features"], atol=1e-6)
    for name in ("networks", "layers", "late"):
        append(f"moved/lab_models/{name}.py")
        with pytest.raises(ChangedError, match=name):
            latentmill.open("out/set").encoder(trust=True)
        assert run(moved).encoded == 2
    Path("moved/lab_models/layers.py").write_text("GAIN = 1.5\n")
    np.testing.assert_allclose(latentmill.open(run(moved).uri)[0]["latents"], 3 * model["features"], atol=1e-5)


def test_a_call_runs_in_its_place_with_a_built_in_encoder_and_is_watched(tmp_path):
    tiny = checkpoints.FAMILIES["gaussian"](tmp_path / "weights")
    resize = {"resize": {"size": 64, "like": "torch", "mode": "nearest"}}
    dataset = tiny.dataset | EXACT | {"code": "clone", "transforms": [resize, {"call": "lab_models.steps:mirror"}]}
    frames, large = np.load("source/ep_0/frames.npy"), torch.nn.functional.interpolate(pixels_of("source/ep_0"), 64)
    for gain in (0.5, 0.25):
        Path("clone/lab_models/layers.py").write_text(f"GAIN = {gain}\n")
        cache, expected = published(dataset), tiny.forward(gain * large.flip(3), {})["mu"].detach()
        np.testing.assert_allclose(cache[0]["mu"], expected, atol=1e-5)
        np.testing.assert_allclose(cache.encoder(trust=True)(frames)["mu"], expected, atol=1e-5)
    append("clone/lab_models/networks.py")
    assert run(saved(dataset)).encoded == 0
    append("clone/lab_models/steps.py")
    assert run(saved(dataset)).encoded == 2

    Path("ran").unlink()
    forget_the_repository()
    with pytest.raises(JobError, match=r"lab_models.steps:mirror.*trust=True"):
        latentmill.open("out/set").encoder()
    assert command("show", "out/set").exit_code == command("report", "out/set", "--out", "page.html").exit_code == 0
    assert "shown without lab_models.steps:mirror" in Path("page.html").read_text()
    assert "give --job" in command("verify", "out/set", "--parity", 1).stderr
    assert not Path("ran").exists()


def test_a_call_of_one_camera_can_feed_a_model_that_takes_bytes():
    Path("beside_the_job.py").write_text("def invert(pixels):\n    return 1 - pixels\n")
    (camera,) = published(SUMS).cameras
    keys = {
        "factory": "support.models:identity",
        "cameras": {camera: {"transforms": [{"call": "beside_the_job:invert"}]}},
    }
    found = published(SUMS | keys)[0]["latents"]
    np.testing.assert_array_equal(found.ravel(), 255 - np.load("source/ep_0/frames.npy").ravel())


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2), "norm": torch.nn.BatchNorm1d(2)})


def prefixed(prefix, seed=0):
    return {prefix + name: tensor for name, tensor in network(seed).state_dict().items()}


OPTIMIZER = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": []}


@pytest.mark.parametrize(
    ("content", "key", "unused"),
    [
        (prefixed(""), None, []),
        (prefixed("module._orig_mod."), None, []),
        ({"state_dict": prefixed("net."), "optimizer_states": [OPTIMIZER], "epoch": 1}, None, []),
        ({"state_dict": prefixed("module.vae.") | prefixed("module.dit.", 1)}, "state_dict.vae", []),
        ({"target": prefixed("module.backbone."), "online": prefixed("module.backbone.", 1)}, "target", []),
        ({"module": prefixed(""), "ema": prefixed("", 1)}, "module", []),
        (prefixed("") | prefixed("loss.", 1), None, ["loss"]),
    ],
)
def test_weights_are_found_as_people_save_them(content, key, unused):
    torch.save(content, "saved.pt")
    load_strictly(module := network(2), Weights("", Path("saved.pt"), ""), key, unused)
    torch.testing.assert_close(module.state_dict(), network(0).state_dict())


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (prefixed("") | {"head.bias": torch.ones(1)}, "does not use head.bias"),
        ({name: x for name, x in prefixed("").items() if name != "norm.bias"}, "lacks norm.bias"),
        ({"model": prefixed(""), "ema": {"shadow_params": [torch.ones(1)]}}, "Set `weights_key` to model"),
        ({"model": prefixed(""), "args": Path("config")}, "trust_pickle"),
    ],
)
def test_weights_that_do_not_fit_or_could_mean_two_models_are_refused(content, complaint):
    torch.save(content, "saved.pt")
    with pytest.raises(JobError, match=complaint):
        load_strictly(network(2), Weights("", Path("saved.pt"), ""), None, [])


def test_a_folder_s_one_checkpoint_may_hold_tied_weights_once():
    tied, other = (torch.nn.Sequential(layer := torch.nn.Linear(2, 2), layer) for _ in range(2))
    save_model(tied, "clone/model.safetensors")
    load_strictly(other, folder := Weights("clone", Path("clone"), ""), None, [])
    torch.testing.assert_close(other.state_dict(), tied.state_dict())
    save_file({}, "clone/ema.safetensors")
    with pytest.raises(JobError, match="several checkpoints"):
        load_strictly(other, folder, None, [])


def test_two_repositories_with_the_same_module_names_share_a_job(model):
    shutil.copytree("clone", "fork")
    Path("fork/lab_models/layers.py").write_text("GAIN = 1.5\n")
    datasets = {"clone": VAE, "fork": VAE | {"code": "fork"}}
    latentmill.run({"source": {"path": "source"}, "store": "out", "datasets": datasets})
    for name, gain in (("clone", 1), ("fork", 3)):
        np.testing.assert_allclose(latentmill.open(f"out/{name}")[0]["latents"], gain * model["features"], atol=1e-5)
