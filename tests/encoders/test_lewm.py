import json
import shutil

import h5py
import numpy as np
import pytest
import torch
import transformers
from torch import nn

import latentmill
from support.calls import command, job, joined, publish, run
from support.data import draw_many, write_hdf5

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 7, "image_size": 28}
EPISODES, FRAMES = 5, 463  # the first of PushT, which hold every row that has a reference latent


@pytest.fixture(scope="module")
def pusht(reference, tmp_path_factory):
    uri = tmp_path_factory.mktemp("out") / "pusht"
    flags = ("--encoder", "lewm", "--weights", reference / "lewm/model", "--limit-episodes", EPISODES)
    result = command("run", reference / "lewm/pusht.h5", *flags, "--to", uri, "--json")
    assert result.exit_code == 0
    return json.loads(result.stdout)["datasets"]["pusht"]


def test_pusht_is_published_with_the_reference_latents(pusht, reference):
    assert (pusht["version"], pusht["published"], pusht["encoded"], pusht["frames"]) == (1, True, EPISODES, FRAMES)
    expected = np.load(reference / "lewm/expected.npz")
    latents = joined(latentmill.open(pusht["uri"]), "latents")
    assert (latents.shape, latents.dtype) == ((FRAMES, 192), np.float16)
    np.testing.assert_allclose(latents[expected["rows"]], expected["latents"], rtol=0, atol=2e-3)


def test_the_export_has_the_five_files_of_the_original(pusht, reference, out):
    assert command("export", pusht["uri"], out, "--layout", "lewm").exit_code == 0
    names = {"latents.npy", "actions.npy", "ep_len.npy", "ep_offset.npy", "stats.json"}
    assert {path.name for path in out.iterdir()} == names
    with h5py.File(reference / "lewm/pusht.h5") as source:
        actions = source["action"][:FRAMES]
        for name in ("ep_len", "ep_offset"):
            np.testing.assert_array_equal(
                np.load(out / f"{name}.npy"), source[name][:EPISODES].astype(np.int64), strict=True
            )
    mean, std = np.nanmean(actions, 0, np.float64), np.nanstd(actions, 0, np.float64)
    assert json.loads((out / "stats.json").read_text()) == {
        "action_mean": pytest.approx(mean.tolist(), rel=1e-9),
        "action_std": pytest.approx(std.tolist(), rel=1e-6),
        "latent_dim": 192,
        "n_frames": FRAMES,
        "n_episodes": EPISODES,
    }
    filled = np.where(np.isnan(actions), mean.astype(np.float32), actions)
    np.testing.assert_array_equal(np.load(out / "actions.npy"), filled, strict=True)
    latents = joined(latentmill.open(pusht["uri"]), "latents")
    np.testing.assert_array_equal(np.load(out / "latents.npy"), latents, strict=True)


def save_lewm(folder, norm="BatchNorm1d"):
    """A small checkpoint under the tensor names of transformers 5, and what transformers makes of frames."""
    torch.manual_seed(0)
    config = transformers.ViTConfig(intermediate_size=96, initializer_range=0.2, **SIZES)
    encoder = transformers.ViTModel(config, add_pooling_layer=False)
    layer = getattr(nn, norm or "Identity")(32)
    for tensor in layer.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    net = nn.Sequential(nn.Linear(24, 32), layer, nn.GELU(), nn.Linear(32, 8))
    model = nn.ModuleDict({"encoder": encoder, "projector": nn.ModuleDict({"net": net}), "predictor": nn.Linear(2, 2)})
    folder.mkdir()
    torch.save(model.eval().state_dict(), folder / "weights.pt")
    norm_fn = {} if norm == "LayerNorm" else {"norm_fn": norm and {"_target_": f"torch.nn.{norm}"}}
    projector = {"hidden_dim": 32, "output_dim": 8, **norm_fn}
    (folder / "config.json").write_text(json.dumps({"encoder": {"size": "tiny", **SIZES}, "projector": projector}))

    @torch.no_grad()
    def encode(frames):
        pixels = (torch.from_numpy(frames).permute(0, 3, 1, 2) / 255 - MEAN) / STD
        return net(encoder(pixels, interpolate_pos_encoding=True).last_hidden_state[:, 0]).numpy()

    return {"encoder": "lewm", "weights": folder, "dtype": "float32", "precision": "float32"}, encode


@pytest.mark.parametrize(("norm", "size"), [("BatchNorm1d", (28, 28)), ("LayerNorm", (42, 35)), (None, (30, 16))])
def test_transformers_5_checkpoints_match_transformers(tmp_path, out, norm, size):
    dataset, encode = save_lewm(tmp_path / "model", norm)
    episodes = draw_many(5, size=size)
    cache = publish(write_hdf5(tmp_path / "a.h5", episodes), out, dataset | {"resize": "none"})
    np.testing.assert_allclose(cache[0]["latents"], encode(episodes[0]["frames"]), atol=1e-5)


def test_a_training_checkpoint_loads(tmp_path, out):
    dataset, encode = save_lewm(tmp_path / "model")
    tensors = {f"model.{name}": tensor for name, tensor in torch.load(tmp_path / "model/weights.pt").items()}
    torch.save({"epoch": 3, "state_dict": tensors}, path := tmp_path / "model/lewm_weights.ckpt")
    episodes = draw_many(2, size=(28, 28))
    cache = publish(write_hdf5(tmp_path / "a.h5", episodes), out, dataset | {"weights": path})
    np.testing.assert_allclose(cache[0]["latents"], encode(episodes[0]["frames"]), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "tensor", "complaint"),
    [
        ("encoder.layers.1.mlp.fc1.bias", None, "no tensor `encoder.layers.1.mlp.fc1.bias`"),
        ("projector.net.1.running_var", None, "no tensor `projector.net.1.running_var`"),
        ("encoder.layernorm.weight", torch.ones(25), r"`encoder.layernorm.weight` has the shape \(25,\), not \(24\)"),
        ("encoder.layers.2.mlp.fc1.bias", torch.ones(96), "no place for: encoder.layers.2.mlp.fc1.bias"),
    ],
)
def test_weights_load_strictly(tmp_path, out, name, tensor, complaint):
    dataset, _ = save_lewm(tmp_path / "model")
    tensors = torch.load(path := tmp_path / "model/weights.pt") | {name: tensor}
    torch.save({key: value for key, value in tensors.items() if value is not None}, path)
    with pytest.raises(latentmill.Error, match=complaint):
        run(job(write_hdf5(tmp_path / "a.h5", draw_many(2)), out, dataset))
    assert not out.exists()


def test_several_checkpoints_in_a_folder_are_not_guessed_at(tmp_path, out):
    dataset, _ = save_lewm(tmp_path / "model")
    shutil.copy(tmp_path / "model/weights.pt", tmp_path / "model/weights_epoch_2.pt")
    with pytest.raises(latentmill.Error, match=r"several checkpoints: weights.*Name one"):
        run(job(write_hdf5(tmp_path / "a.h5", draw_many(2)), out, dataset))


def test_weights_on_s3_are_the_same_recipe_as_on_disk(tmp_path, out, moto, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    dataset, encode = save_lewm(tmp_path / "model")
    uri = moto.upload(tmp_path / "model", moto.new_prefix(monkeypatch))
    source = write_hdf5(tmp_path / "a.h5", episodes := draw_many(2, size=(28, 28)))
    cache = publish(source, out, dataset | {"weights": uri})
    np.testing.assert_allclose(cache[0]["latents"], encode(episodes[0]["frames"]), atol=1e-5)
    for weights in (f"{uri}/weights.pt", tmp_path / "model"):
        assert not run(job(source, out, dataset | {"weights": weights})).published
