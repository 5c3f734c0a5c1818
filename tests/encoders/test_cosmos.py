import json
import re
import shutil
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import latentmill
from support import checkpoints
from support.calls import LENIENT, job, publish, run
from support.data import draw, draw_many, write_folders

# From diffusers' tensor names to NVIDIA's.
RENAMED = {
    r"down_blocks\.(\d)\.resnets": r"down.\1.block",
    r"down_blocks\.(\d)\.downsamplers\.0": r"down.\1.downsample",
    r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
    "mid_block.attentions.0": "mid.attn_1.0",
    "mid_block.temp_attentions.0": "mid.attn_1.1",
    "conv_shortcut": "nin_shortcut",
    r"conv_s\b": "0",
    r"conv_t\b": "1",
    "to_out.0": "proj_out",
    "to_([qkv])": r"\1",
    r"(?<!\.norm)\.(weight|bias)": r".conv3d.\1",
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return checkpoints.cosmos(tmp_path_factory.mktemp("tokenizer"))


@pytest.mark.slow
def test_streaming_equals_diffusers_on_the_whole_episode(tiny, tmp_path, out):
    episodes = tiny.episodes(1, 2, 8, 9, 64, 65, 66, 137)
    datasets = {str(chunk): tiny.dataset | {"chunk_frames": chunk} for chunk in (1, 20, 64, 1000)}
    report = latentmill.run(job(write_folders(tmp_path / "source", episodes), out) | {"datasets": datasets})
    expected = [tiny.expected(episode)["latents"] for episode in episodes]
    caches = [latentmill.open(dataset.uri) for dataset in report.datasets.values()]
    assert len({cache.recipe["hash"] for cache in caches}) == 1
    for cache in caches:
        assert [len(stored["latents"]) for stored in cache] == [1, 2, 2, 2, 9, 9, 10, 18]
        assert cache.fields["latents"].grid == (2, 3)
        for stored, latents in zip(cache, expected, strict=True):
            np.testing.assert_allclose(stored["latents"], latents, atol=1e-4)


def test_resizing_and_pooling(tiny, tmp_path, out):
    episode = draw(10, size=(20, 30))
    cache = publish(write_folders(tmp_path / "source", [episode]), out, tiny.dataset | {"resize": 32, "pool_tokens": 4})
    resized = F.interpolate(torch.from_numpy(episode["frames"]).permute(0, 3, 1, 2).float(), (32, 32), mode="bicubic")
    grid = tiny.expected({"frames": resized.clamp(0, 255).permute(0, 2, 3, 1).numpy()})["latents"]
    pooled = grid.reshape(3, 2, 2, 2, 2, 16).mean((2, 4)).reshape(3, 4, 16)
    np.testing.assert_allclose(cache[0]["latents"], pooled, atol=1e-4)


def test_clips_are_encoded_on_their_own(tiny, tmp_path, out):
    episode = draw(30)
    cache = publish(
        write_folders(tmp_path / "source", [episode]), out, tiny.dataset | {"clip": {"frames": 17, "hop": 8}}
    )
    assert cache.episode_ids == ["ep_0#0", "ep_0#8", "ep_0#16"]
    for stored, start in zip(cache, (0, 8, 16), strict=True):
        expected = tiny.expected({"frames": episode["frames"][start : start + 17]})["latents"]
        np.testing.assert_allclose(stored["latents"], expected, atol=1e-4)
        np.testing.assert_array_equal(stored["actions"], episode["actions"][start : start + 17])


def test_a_size_that_is_no_multiple_of_8_names_the_fix(tiny, tmp_path, out):
    source = write_folders(tmp_path / "source", [draw(3), draw(3, size=(60, 60))])
    [failure] = run(job(source, out, tiny.dataset, LENIENT)).failed
    assert failure == {
        "episode": "ep_1",
        "stage": "encode",
        "reason": "The model takes sides that are multiples of 8, and the frames are 60 x 60. Set `resize: [64, 64]`.",
    }


def test_another_compression_is_refused(tiny, tmp_path, out):
    folder = shutil.copytree(tiny.dataset["weights"] / "vae", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"spatial_compression_ratio": 16}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(latentmill.Error, match="space 16 times"):
        run(job(write_folders(tmp_path / "source", draw_many(2)), out, tiny.dataset | {"weights": folder}))


class Traced(torch.nn.Module):
    def forward(self, x):
        return x + 1


def save_torchscript(tensors, path):
    root = Traced()
    for name, tensor in tensors.items():
        *parents, leaf = name.split(".")
        module = root
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, torch.nn.Module())
            module = getattr(module, parent)
        module.register_parameter(leaf, torch.nn.Parameter(tensor))
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(root, torch.zeros(1)).save(path)


def test_a_torchscript_archive_is_read_without_running_it(tiny, tmp_path, out, monkeypatch):
    tensors = {"encoder.patcher3d.wavelets": torch.ones(2, dtype=torch.bfloat16)}
    for name, tensor in load_file(tiny.dataset["weights"] / "vae/diffusion_pytorch_model.safetensors").items():
        for pattern, replacement in RENAMED.items():
            name = re.sub(pattern, replacement, name)
        if name.startswith(("encoder.", "quant_conv.")):
            tensors[name] = tensor
    save_torchscript(tensors, tmp_path / "encoder.jit")
    monkeypatch.delattr(torch.jit, "load")
    [episode] = tiny.episodes(10)
    cache = publish(write_folders(tmp_path / "source", [episode]), out, tiny.dataset | {"weights": tmp_path})
    np.testing.assert_allclose(cache[0]["latents"], tiny.expected(episode)["latents"], atol=1e-4)
