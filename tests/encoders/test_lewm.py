import shutil

import numpy as np
import pytest
import torch

import latentmill
from support import checkpoints
from support.calls import job, publish, run
from support.data import draw_many, write_hdf5


def save_lewm(folder, norm="BatchNorm1d"):
    tiny = checkpoints.lewm(folder, norm)
    return tiny.dataset, lambda frames: tiny.expected({"frames": frames})["latents"]


@pytest.mark.parametrize(("norm", "size"), [("LayerNorm", (42, 35)), (None, (30, 16))])
def test_other_projectors_and_sizes_match_transformers(tmp_path, out, norm, size):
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
        ("encoder.layers.2.mlp.fc1.bias", torch.ones(96), "does not use: encoder.layers.2.mlp.fc1.bias"),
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
