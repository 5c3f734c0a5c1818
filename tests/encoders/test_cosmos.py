import json
import shutil
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLCosmos

import latentmill
from support.calls import LENIENT, command, job, publish, run
from support.data import draw, draw_many, write_folders

LENGTHS = (1, 2, 8, 9, 64, 65, 66, 129, 400)


@pytest.fixture(scope="module")
def vae(tmp_path_factory):
    torch.manual_seed(0)
    model = AutoencoderKLCosmos(encoder_block_out_channels=(8, 16, 32, 32), decode_block_out_channels=(8, 8, 8, 8))
    for name, tensor in model.state_dict().items():
        tensor += 0.1 * torch.randn_like(tensor) if "norm" in name else 0
    model.eval().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer") / "vae")
    return model, {"encoder": "cosmos", "weights": folder.parent, "dtype": "float32", "precision": "float32"}


@torch.no_grad()
def at_once(model, frames):
    """[T_lat, 16, h, w] from frames [T, 3, H, W] that run to 255."""
    padded = torch.cat([frames, frames[-1:].expand(-(len(frames) - 1) % 8, -1, -1, -1)])
    return model.encode(padded.transpose(0, 1)[None] / 127.5 - 1).latent_dist.mode()[0].transpose(0, 1)


def channels_first(episode):
    return torch.from_numpy(episode["frames"]).permute(0, 3, 1, 2).float()


@pytest.mark.parametrize("chunk_frames", [1, 8, 20, 64, 1000])
def test_streaming_equals_diffusers_on_the_whole_episode(vae, tmp_path, out, chunk_frames):
    model, dataset = vae
    episodes = draw_many(*LENGTHS, size=(16, 24))
    cache = publish(write_folders(tmp_path / "source", episodes), out, dataset | {"chunk_frames": chunk_frames})
    assert [len(stored["latents"]) for stored in cache] == [1, 2, 2, 2, 9, 9, 10, 17, 51]
    assert cache.fields["latents"].grid == (2, 3)
    for stored, episode in zip(cache, episodes, strict=True):
        np.testing.assert_allclose(stored["latents"], at_once(model, channels_first(episode)).flatten(2).mT, atol=1e-4)


def test_chunk_frames_is_no_part_of_the_recipe(vae, tmp_path, out):
    source = write_folders(tmp_path / "source", draw_many(20))
    run(job(source, out, vae[1]))
    assert not run(job(source, out, vae[1] | {"chunk_frames": 8})).published


def test_resizing_and_pooling(vae, tmp_path, out):
    model, dataset = vae
    episode = draw(10, size=(20, 30))
    cache = publish(write_folders(tmp_path / "source", [episode]), out, dataset | {"resize": 32, "pool_tokens": 4})
    resized = F.interpolate(channels_first(episode), (32, 32), mode="bicubic").clamp(0, 255)
    np.testing.assert_allclose(cache[0]["latents"], F.avg_pool2d(at_once(model, resized), 2).flatten(2).mT, atol=1e-4)


def test_clips_are_encoded_on_their_own(vae, tmp_path, out):
    model, dataset = vae
    episode = draw(30)
    cache = publish(write_folders(tmp_path / "source", [episode]), out, dataset | {"clip": {"frames": 17, "hop": 8}})
    assert cache.episode_ids == ["ep_0#0", "ep_0#8", "ep_0#16"]
    for stored, start in zip(cache, (0, 8, 16), strict=True):
        expected = at_once(model, channels_first(episode)[start : start + 17])
        np.testing.assert_allclose(stored["latents"], expected.flatten(2).mT, atol=1e-4)
        np.testing.assert_array_equal(stored["actions"], episode["actions"][start : start + 17])


def test_a_size_that_is_no_multiple_of_8_names_the_fix(vae, tmp_path, out):
    source = write_folders(tmp_path / "source", [draw(3), draw(3, size=(60, 60))])
    [failure] = run(job(source, out, vae[1], LENIENT)).failed
    assert failure == {
        "episode": "ep_1",
        "stage": "encode",
        "reason": "Frames of 60 x 60 are no multiples of 8. Set `resize`.",
    }


def test_another_compression_is_refused(vae, tmp_path, out):
    folder = shutil.copytree(vae[1]["weights"] / "vae", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"spatial_compression_ratio": 16}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(latentmill.Error, match="space 16 times"):
        run(job(write_folders(tmp_path / "source", draw_many(2)), out, vae[1] | {"weights": folder}))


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


@pytest.mark.parametrize("form", ["state dict", "torchscript"])
def test_the_reference_is_reproduced(reference, tmp_path, out, form, monkeypatch):
    weights = reference / "cosmos/encoder_state.pt"
    if form == "torchscript":
        extra = {"encoder.patcher3d.wavelets": torch.ones(2, dtype=torch.bfloat16)}
        save_torchscript(torch.load(weights) | extra, tmp_path / "encoder.jit")
        weights = tmp_path
        monkeypatch.delattr(torch.jit, "load")
    dataset = {"encoder": "cosmos", "weights": weights, "dtype": "float32", "precision": "float32"}
    cache = publish(reference / "cosmos/episodes", out, dataset)
    assert cache.episode_ids == ["ep_2", "ep_9", "ep_20", "ep_65", "ep_131"]
    for name, expected in np.load(reference / "cosmos/expected.npz").items():
        np.testing.assert_allclose(cache[name]["latents"], expected, rtol=0, atol=1e-4, strict=True)


def test_the_export_is_read_as_the_original_s_trainer_does(reference, tmp_path, out):
    source = reference / "cosmos/episodes"
    cache = publish(source, out, {"encoder": "cosmos", "weights": reference / "cosmos/encoder_state.pt"})
    assert command("export", cache.uri, folder := tmp_path / "export", "--layout", "cosmos").exit_code == 0
    expected = np.load(reference / "cosmos/expected.npz")
    for episode, length in zip(sorted(folder.glob("episode_*")), (2, 9, 20, 65, 131), strict=True):
        name = f"ep_{length}"
        latents, actions = torch.load(episode / "latents.pt"), torch.load(episode / "actions.pt")
        assert latents.dtype == torch.float16
        np.testing.assert_allclose(latents, expected[name], rtol=0, atol=4e-3)
        assert torch.load(episode / "info.pt") == {"num_frames": length, "num_latent_steps": len(expected[name])}
        assert actions.keys() == {"forward", "camera"}
        for key, values in actions.items():
            np.testing.assert_array_equal(values, np.load(source / name / "actions.npz")[f"action${key}"], strict=True)
        np.testing.assert_array_equal(torch.load(episode / "rewards.pt"), np.load(source / name / "rewards.npy"))
    assert torch.load(folder / "metadata.pt") == {
        "num_episodes": 5,
        "total_frames": 227,
        "total_latent_steps": 35,
        "pool_tokens": None,
        "latent_dim": 16,
        "temporal_formula": "T_lat = 1 + ceil((T - 1) / 8)",
        "failed_episodes": [],
        "source_path": str(source),
    }
