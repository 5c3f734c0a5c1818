"""Jobs on Wan's weights, in the forms in which people have them."""

import json
import re

import diffusers
import numpy as np
import pytest
import safetensors.torch
import torch

import latentmill
from latentmill.core.errors import JobError
from support.calls import job, publish, run
from support.data import write_folders
from support.vaes import save_vae

# From diffusers' tensor names to Wan's own.
RENAMED = {
    r"(resnets\.\d|down_blocks\.\d+)\.(norm1|conv1|norm2|conv2)": lambda match: (
        f"{match[1]}.residual.{ {'norm1': 0, 'conv1': 2, 'norm2': 3, 'conv2': 6}[match[2]] }"
    ),
    r"mid_block\.resnets\.(\d)": lambda match: f"middle.{2 * int(match[1])}",
    r"mid_block\.attentions\.0": "middle.1",
    "downsampler": "downsamples.2",
    "down_blocks|resnets": "downsamples",
    "conv_shortcut": "shortcut",
    "conv_in|^quant_conv": "conv1",
    "post_quant_conv": "conv2",
    "norm_out": "head.0",
    "conv_out": "head.2",
}


def save_original(vae, path, prefix=""):
    tensors = vae.state_dict()
    for pattern, replacement in RENAMED.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    torch.save({prefix + name: tensor for name, tensor in tensors.items()}, path)
    return path


@pytest.mark.parametrize(("name", "channels", "prefix"), [("wan 2.1", 16, ""), ("wan 2.2", 48, "model.")])
def test_an_original_checkpoint_gives_the_same_latents_and_wan_s_scaling(tmp_path, out, name, channels, prefix):
    tiny, vae = save_vae(tmp_path / "model", name, z_dim=channels, num_res_blocks=2)
    (config := tmp_path / "config.json").write_text(json.dumps({"_class_name": "WanModel"}))
    dataset = tiny.dataset | {"weights": save_original(vae, tmp_path / "Wan_VAE.pth", prefix)}
    source = write_folders(tmp_path / "source", [episode := tiny.episodes(5)[0]])
    cache = publish(source, out, dataset)
    for found in (cache[0], cache.encoder()(episode["frames"])):
        np.testing.assert_allclose(found["mu"], tiny.expected(episode)["mu"], atol=1e-4)
    scaling = cache.recipe["scaling"]
    assert [len(values) for values in scaling.values()] == [channels] * 2
    if channels == 16:  # diffusers has 2.1's constants as its defaults
        defaults = diffusers.AutoencoderKLWan(base_dim=2, num_res_blocks=1).config
        assert scaling == {key: defaults[key] for key in ("latents_mean", "latents_std")}
    config.unlink()
    assert not run(job(source, out, dataset)).published
    with pytest.raises(latentmill.Error, match="diffusers version of these weights"):
        cache.decoder()


def test_a_pth_that_is_not_wan_s_is_refused(tmp_path, out):
    tiny, vae = save_vae(tmp_path / "model", "wan 2.1")
    path = save_original(vae, tmp_path / "vae.pth")
    spec = job(write_folders(tmp_path / "source", tiny.episodes(1)), out, tiny.dataset | {"weights": path})
    with pytest.raises(JobError, match="has 4 latent channels"):
        run(spec)
    for spoil in (lambda: path.write_bytes(path.read_bytes()[:-99]), lambda: torch.save(torch.nn.Linear(1, 1), path)):
        spoil()
        with pytest.raises(JobError, match="is not the original VAE"):
            run(spec)


def test_sharded_weights_load_and_a_missing_layer_is_noticed(tmp_path, out):
    tiny, vae = save_vae(tmp_path / "model", "wan 2.1")
    vae.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    source = write_folders(tmp_path / "source", [episode := tiny.episodes(5)[0]])
    cache = publish(source, out, tiny.dataset | {"weights": tmp_path / "shards"})
    np.testing.assert_allclose(cache[0]["mu"], tiny.expected(episode)["mu"], atol=1e-4)
    tensors = {name: x for name, x in vae.state_dict().items() if "down_blocks.6." not in name}
    safetensors.torch.save_file(tensors, tmp_path / "model/diffusion_pytorch_model.safetensors")
    with pytest.raises(JobError, match="has 5 residual blocks"):
        publish(source, out, tiny.dataset)
