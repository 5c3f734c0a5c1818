"""The `diffusers` encoder, its scaling and its decoder, against diffusers' own models and pipelines."""

import json
from types import SimpleNamespace
from unittest.mock import Mock

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import latentmill
from latentmill.core.recipe import Recipe
from latentmill.core.scaling import Scaling
from latentmill.encoders.models.wan.network import WanEncoder
from latentmill.store.version import Version
from support import checkpoints
from support.calls import LENIENT, assert_close, job, publish, run
from support.checkpoints import as_stored, as_video
from support.data import draw, write_folders
from support.vaes import VAES, as_grids, save_vae


@pytest.fixture(scope="module", params=VAES)
def case(request, tmp_path_factory):
    """Episodes of 1 and 22 frames. The longer spans several of CogVideoX's groups and HunyuanVideo's tiles."""
    name, folder = request.param, tmp_path_factory.mktemp("vae")
    tiny, vae = save_vae(folder / "model", name)
    episodes = tiny.episodes(22 if VAES[name][2] else 3, 1)
    cache = publish(write_folders(folder / "source", episodes), folder / "out", tiny.dataset)
    field = "mu" if "mu" in cache.fields else "latents"
    stored, grid = cache[0][field], cache.fields[field].grid
    return SimpleNamespace(**locals(), stride=VAES[name][2])


def test_latents_equal_the_forward_pass(case):
    for stored, episode in zip(case.cache, case.episodes, strict=True):
        for name, expected in case.tiny.expected(episode).items():
            assert_close(stored[name], expected, rtol=1e-4, atol=2e-5)
    steps = {None: [0, 1, 2], 4: [0, 4, 8, 12, 16, 20, 21], 8: [0, 8, 16, 21]}
    assert case.cache[0]["steps"].tolist() == steps[case.stride]
    assert case.cache.recipe["causal"] is (case.name not in ("cogvideox", "hunyuanvideo"))


@torch.no_grad()
def denoiser_input(name, vae, pixels):
    """What the model's pipeline makes of pixels from 0 to 1, by calling the pipeline's own code."""
    pipeline = Mock(vae=vae, vae_scale_factor_temporal=4, vae_scale_factor_spatial=8)
    pipeline.scheduler.add_noise = lambda latents, *_: latents
    pipeline.scheduler.init_noise_sigma = 1
    images, cpu = 2 * pixels - 1, {"dtype": torch.float32, "device": torch.device("cpu")}
    match name:
        case "wan 2.1" | "wan 2.2":
            return diffusers.WanVideoToVideoPipeline.prepare_latents(pipeline, as_video(pixels, 4), **cpu)
        case "qwen-image":
            return diffusers.QwenImageImg2ImgPipeline._encode_vae_image(pipeline, images[:, :, None], None)[:, :, 0]
        case "ltx":
            latents = vae.encode(as_video(pixels, 8)).latent_dist.mode()
            return diffusers.LTXPipeline._normalize_latents(latents, vae.latents_mean, vae.latents_std)
        case "cogvideox":
            pipeline.vae_scaling_factor_image = vae.config.scaling_factor
            prepare = diffusers.CogVideoXVideoToVideoPipeline.prepare_latents
            return prepare(pipeline, as_video(pixels, 4), 1, 4, *pixels.shape[2:], **cpu)[0]
        case "flux2":
            pipeline._patchify_latents = diffusers.Flux2Pipeline._patchify_latents
            return torch.pixel_shuffle(diffusers.Flux2Pipeline._encode_vae_image(pipeline, images, None), 2)
        case "flux" | "taesd":
            return diffusers.FluxImg2ImgPipeline._encode_vae_image(pipeline, images, None)
    # These pipelines have no method that encodes a video. They divide by the factor before they decode.
    result = vae.encode(as_video(pixels, 4) if name == "hunyuanvideo" else images)[0]
    return (result if name == "dc-ae" else result.mode()) * vae.config.scaling_factor


def test_scaled_latents_are_what_the_pipeline_feeds_its_denoiser(case, monkeypatch):
    posterior = diffusers.models.autoencoders.vae.DiagonalGaussianDistribution
    monkeypatch.setattr(posterior, "sample", lambda self, generator=None: self.mean)
    pixels = torch.from_numpy(case.episodes[0]["frames"]).permute(0, 3, 1, 2) / 255
    scaling = Scaling.of(Version.named(case.cache.uri).manifest.recipe, case.grid)
    scaled, expected = scaling.apply(case.stored), as_stored(denoiser_input(case.name, case.vae, pixels)).numpy()
    assert_close(scaled, expected, rtol=1e-4, atol=5e-5)
    np.testing.assert_allclose(scaling.invert(scaled), case.stored, rtol=1e-5, atol=1e-5)


@given(rows=st.integers(1, 6), columns=st.integers(1, 6), channels=st.integers(1, 3))
def test_folded_scaling_equals_pixel_unshuffle_on_an_even_grid_and_refuses_others(rows, columns, channels):
    random = np.random.default_rng(0)
    (mean, std), stored = random.uniform(1, 2, (2, 4 * channels, 1, 1)), random.random((2, rows * columns, channels))
    constants = {"latents_mean": mean.ravel().tolist(), "latents_std": std.ravel().tolist(), "fold": 2}
    recipe = Recipe.model_construct(scaling={}, full_scaling=constants)
    if rows % 2 or columns % 2:
        with pytest.raises(latentmill.Error, match="`resize`"):
            Scaling.of(recipe, (rows, columns))
        return
    folded = (torch.pixel_unshuffle(as_grids(stored, (rows, columns)), 2).numpy() - mean) / std
    expected = as_stored(torch.pixel_shuffle(torch.from_numpy(folded), 2))
    np.testing.assert_allclose(Scaling.of(recipe, (rows, columns)).apply(stored), expected, atol=1e-6)


@torch.no_grad()
def test_the_decoder_equals_diffusers(case):
    latents = as_grids(case.stored[:3], case.grid)
    if case.stride:
        timestep = [torch.zeros(1)] if case.name == "ltx" else []
        pixels = case.vae.decode(latents.transpose(0, 1)[None], *timestep).sample[0].transpose(0, 1)
    elif case.name == "qwen-image":
        pixels = torch.cat([case.vae.decode(step[None, :, None]).sample[:, :, 0] for step in latents])
    else:
        pixels = case.vae.decode(latents, *[3] * (case.name == "svd")).sample
    expected = diffusers.image_processor.VaeImageProcessor().postprocess(pixels, "np") * 255
    decode = case.cache.decoder()
    frames = decode(case.stored[:3])
    assert (frames.dtype, frames.shape) == (np.uint8, (1 + 2 * (case.stride or 1), *case.tiny.size, 3))
    np.testing.assert_allclose(frames, expected, atol=0.51)
    assert len(decode(latents[:2].permute(0, 2, 3, 1))) == 1 + (case.stride or 1)


@pytest.mark.parametrize(("name", "chunk_frames"), [("wan 2.1", 1), ("wan 2.1", 18), ("wan 2.2", 16)])
def test_wan_gets_no_more_than_a_chunk_and_keeps_a_fixed_state(tmp_path, out, monkeypatch, name, chunk_frames):
    tiny, _ = save_vae(tmp_path / "model", name)
    calls, encode = [], WanEncoder.forward

    def watched(self, pixels, state):
        outputs = encode(self, pixels, state)
        calls.append((pixels.shape[1], sum(x.untyped_storage().nbytes() for x in state.values())))
        return outputs

    monkeypatch.setattr(WanEncoder, "forward", watched)
    source = write_folders(tmp_path / "source", episodes := tiny.episodes(49))
    cache = publish(source, out, tiny.dataset | {"chunk_frames": chunk_frames})
    np.testing.assert_allclose(cache[0]["mu"], tiny.expected(episodes[0])["mu"], atol=2e-5)
    assert max(frames for frames, _ in calls) == 1 + max(4, chunk_frames // 4 * 4)
    assert calls[-1][1] == calls[1][1]
    assert not run(job(source, out, tiny.dataset)).published


def test_chunks_are_refused_where_they_would_change_the_latents(tmp_path, out):
    tiny, _ = save_vae(tmp_path / "model", "cogvideox")
    with pytest.raises(latentmill.Error, match=r"Remove `chunk_frames`.*`clip"):
        run(job(write_folders(tmp_path / "source", tiny.episodes(2)), out, tiny.dataset | {"chunk_frames": 8}))


@pytest.mark.parametrize(("name", "advice"), [("wan 2.2", [32, 48]), ("ltx", [32, 64]), ("dc-ae", [32, 48])])
def test_a_size_that_the_vae_cannot_take_is_refused_with_one_that_works(tmp_path, out, name, advice):
    tiny, _ = save_vae(tmp_path / "model", name)
    source = write_folders(tmp_path / "source", [draw(1, size=advice), draw(1, size=(30, 50))])
    with pytest.raises(latentmill.Error, match="30 x 50") as refusal:
        run(job(source, out, tiny.dataset | {"resize": [30, 50]}))
    assert (refusal.value.exit_status, out.exists()) == (2, False)
    assert f"`resize: {advice}`" in str(refusal.value)
    [failure] = run(job(source, out, tiny.dataset, LENIENT)).failed
    assert (failure["episode"], failure["reason"]) == ("ep_1", str(refusal.value))


def test_statistics_are_read_from_sharded_bfloat16_weights(tmp_path, out):
    tiny, vae = save_vae(tmp_path / "unused", "ltx")
    torch.nn.Module.to(vae, torch.bfloat16).save_pretrained(tmp_path / "model", max_shard_size="50KB")
    dataset = tiny.dataset | {"weights": tmp_path / "model"}
    scaling = publish(write_folders(tmp_path / "source", tiny.episodes(1)), out, dataset).recipe["scaling"]
    expected = {"latents_mean": vae.latents_mean.tolist(), "latents_std": vae.latents_std.tolist()}
    assert scaling == {"scaling_factor": 1, **expected}


def test_a_config_with_no_scaling_factor_gets_that_of_diffusers(tmp_path, out):
    tiny = checkpoints.image_vae(tmp_path / "model")
    config = json.loads((path := tmp_path / "model/vae/config.json").read_text())
    path.write_text(json.dumps({key: value for key, value in config.items() if key != "scaling_factor"}))
    cache = publish(write_folders(tmp_path / "source", tiny.episodes(1)), out, tiny.dataset)
    default = diffusers.AutoencoderKL.from_pretrained(path.parent, low_cpu_mem_usage=False).config.scaling_factor
    assert cache.recipe["scaling"] == {"scaling_factor": default}


@torch.no_grad()
def test_cosmos_is_decoded_from_diffusers_weights(tmp_path, out):
    tiny = checkpoints.cosmos(tmp_path / "model")
    cache = publish(write_folders(tmp_path / "source", tiny.episodes(9)), out, tiny.dataset)
    vae = diffusers.AutoencoderKLCosmos.from_pretrained(tmp_path / "model/vae", low_cpu_mem_usage=False)
    pixels = vae.decode(as_grids(cache[0]["latents"], (2, 3)).transpose(0, 1)[None]).sample[0].permute(1, 2, 3, 0)
    np.testing.assert_allclose(cache.decoder()(cache[0]["latents"]), (pixels.clamp(-1, 1) + 1) * 127.5, atol=0.51)


def test_the_decoder_refuses_other_weights_shapes_and_encoders(tmp_path, out):
    tiny, _ = save_vae(tmp_path / "model", "taesd")
    cache = publish(source := write_folders(tmp_path / "source", tiny.episodes(2)), out, tiny.dataset)
    decode = cache.decoder((tmp_path / "model").rename(tmp_path / "moved"), "cpu")
    with pytest.raises(latentmill.Error, match=r"shape \(6, 4\).*\(steps, 2, 3, 4\)"):
        decode(cache[0]["latents"][0])
    save_vae(tmp_path / "model", "taesd", latent_magnitude=4)
    with pytest.raises(latentmill.Error, match="not those that encoded this version"):
        cache.decoder()
    with pytest.raises(latentmill.Error, match="`python` encoder has no decoder"):
        publish(source, tmp_path / "other").decoder()
