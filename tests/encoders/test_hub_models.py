"""`vit`, `transformers` and `diffusers`, against those libraries themselves."""

import json

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import latentmill
from latentmill.transforms.kernels import torch_uint8, torch_uint8_by_floats
from support import checkpoints
from support.calls import job, publish, run
from support.checkpoints import EXACT, MEAN, SMALL, STD, seeded
from support.data import draw, write_folders
from support.needs import hub_model


def scenes(count, size):
    """Smooth colours with sharp edges, as in real frames."""
    coarse = draw(count, size=(6, 8))["frames"]
    frames = np.stack([np.asarray(Image.fromarray(frame).resize(size[::-1])) for frame in coarse])
    frames[:, size[0] // 4 : size[0] // 2, size[1] // 3 : size[1] // 2] = 250
    return frames


def encode(tmp_path, frames, **datasets):
    source = write_folders(tmp_path / "source", [{"frames": frames}])
    described = {name: EXACT | dataset for name, dataset in datasets.items()}
    report = latentmill.run({"source": {"path": source}, "store": tmp_path / "out", "datasets": described})
    return {name: latentmill.open(dataset.uri) for name, dataset in report.datasets.items()}


@torch.no_grad()
def through_transformers(weights, frames, **options):
    processor = transformers.AutoImageProcessor.from_pretrained(weights, backend="pil")
    model = transformers.AutoModel.from_pretrained(weights)
    pixels = processor(list(frames), return_tensors="pt", **options)["pixel_values"]
    return getattr(model, "vision_model", model)(pixels)


def assert_close(cache, expected, share):
    """The error's size next to the latents'. Resizing may round a few pixels the other way than Pillow does."""
    latents, expected = cache[0]["latents"], expected.numpy()
    assert latents.shape == expected.shape
    assert np.linalg.norm(latents - expected) <= share * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "side"), [("facebook/dinov2-small", 16), ("google/vit-base-patch16-224", 14)])
def test_vit_matches_transformers_on_real_models(tmp_path, name, side):
    frames, dataset = scenes(1, (224, 224)), {"encoder": "vit", "weights": hub_model(name), "output": "patches"}
    cache = encode(tmp_path, frames, a=dataset | {"resize": [224, 224]})["a"]
    assert_close(cache, through_transformers(name, frames, do_resize=False).last_hidden_state[:, 1:], 1e-5)
    assert cache.fields["latents"].grid == (side, side)


@pytest.mark.parametrize("size", [(20, 20), (60, 80), (75, 45)])
def test_vit_scales_and_crops_as_its_processor_does(tmp_path, size):
    weights, frames = checkpoints.vit(tmp_path / "model").dataset["weights"], scenes(2, size)
    sizes = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
    transformers.BitImageProcessorPil(**sizes).save_pretrained(weights)  # DINOv2's
    cache = encode(tmp_path, frames, a={"encoder": "vit", "weights": weights})["a"]
    assert_close(cache, through_transformers(weights, frames).pooler_output, 1e-2)


@pytest.mark.parametrize("scale", [torch_uint8, torch_uint8_by_floats])
@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(24, 24), (100, 131)])
def test_resizing_on_each_kind_of_device_follows_pillow(scale, method, size):
    frame = draw(1, size=(60, 80))["frames"]
    expected = np.asarray(Image.fromarray(frame[0]).resize(size[::-1], Image.Resampling[method.upper()]))
    scaled = scale(torch.from_numpy(frame).permute(0, 3, 1, 2), size, method)[0].permute(1, 2, 0)
    gap = np.abs(scaled.int().numpy() - expected)
    assert gap.max() <= 2
    assert gap.mean() < 0.02


def save_small(folder, model, processor=None):
    torch.manual_seed(0)
    model().save_pretrained(folder)
    (processor or transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("encoder", ["vit", "transformers"])
def test_register_tokens_are_no_patches(tmp_path, encoder):
    config = transformers.Dinov2WithRegistersConfig(image_size=48, patch_size=8, use_swiglu_ffn=True, **SMALL)
    weights = save_small(tmp_path / "model", lambda: transformers.Dinov2WithRegistersModel(config))
    frames = scenes(3, (32, 32))
    cache = encode(tmp_path, frames, a={"encoder": encoder, "weights": weights, "output": "patches"})["a"]
    assert_close(cache, through_transformers(weights, frames).last_hidden_state[:, 5:], 1e-5)


@pytest.mark.slow
def test_transformers_matches_real_resnet_50(tmp_path):
    frames, dataset = scenes(1, (240, 320)), {"encoder": "transformers", "weights": hub_model("microsoft/resnet-50")}
    caches = encode(tmp_path, frames, pooled=dataset, patches=dataset | {"output": "patches"})
    expected = through_transformers(dataset["weights"], frames)
    assert_close(caches["pooled"], expected.pooler_output.flatten(1), 1e-2)
    assert_close(caches["patches"], expected.last_hidden_state.flatten(2).mT, 2e-2)
    assert caches["patches"].fields["latents"].grid == (7, 7)
    with pytest.raises(latentmill.Error, match="no CLS token"):
        encode(tmp_path, frames, cls=dataset | {"output": "cls"})


def test_a_classifier_gives_its_cls_token_and_no_random_pooler(tmp_path):
    config = transformers.ViTConfig(image_size=32, patch_size=8, intermediate_size=64, **SMALL)
    weights = save_small(tmp_path / "model", lambda: transformers.ViTForImageClassification(config))
    frames = scenes(3, (32, 32))
    cache = encode(tmp_path, frames, a={"encoder": "transformers", "weights": weights})["a"]
    assert_close(cache, through_transformers(weights, frames).last_hidden_state[:, 0], 1e-5)


def test_preprocessing_that_we_do_not_reproduce_is_left_to_the_processor(tmp_path):
    config = transformers.SwinConfig(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=2)
    lanczos = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}, resample=Image.Resampling.LANCZOS)
    weights = save_small(tmp_path / "model", lambda: transformers.SwinModel(config), lanczos)
    frames = scenes(3, (50, 70))
    cache = encode(tmp_path, frames, a={"encoder": "transformers", "weights": weights, "output": "patches"})["a"]
    assert_close(cache, through_transformers(weights, frames).last_hidden_state, 1e-5)
    assert cache.fields["latents"].grid == (4, 4)


@pytest.mark.parametrize("output", ["pooled", "patches"])
@torch.no_grad()
def test_dinov3_needs_no_torchvision(tmp_path, output):
    config = transformers.DINOv3ViTConfig(patch_size=8, num_register_tokens=4, intermediate_size=64, **SMALL)
    (model := seeded(transformers.DINOv3ViTModel, config)).save_pretrained(weights := tmp_path / "model")
    processor = {"image_processor_type": "DINOv3ViTImageProcessorFast", "size": {"height": 32, "width": 32}}
    statistics = {"image_mean": MEAN.ravel().tolist(), "image_std": STD.ravel().tolist(), "do_center_crop": None}
    (weights / "preprocessor_config.json").write_text(json.dumps(processor | statistics))
    for size, share in (((32, 32), 1e-5), ((50, 70), 1e-2)):
        frames = scenes(2, size)
        cache = encode(tmp_path, frames, a={"encoder": "transformers", "weights": weights, "output": output})["a"]
        pixels = torch.from_numpy(frames).permute(0, 3, 1, 2) / 255
        result = model(
            (torch.nn.functional.interpolate(pixels, (32, 32), mode="bilinear", antialias=True) - MEAN) / STD
        )
        assert_close(cache, result.pooler_output if output == "pooled" else result.last_hidden_state[:, 5:], share)


@pytest.mark.parametrize("kind", ["CLIPModel", "CLIPVisionModelWithProjection", "SiglipModel"])
@torch.no_grad()
def test_projected_is_the_vector_that_is_compared_with_text(tmp_path, kind):
    text = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    vision, text = text | {"image_size": 32, "patch_size": 8}, text | {"vocab_size": 8}
    towers = {"text_config": text, "vision_config": vision}
    settings = (towers if kind.endswith("Model") else vision) | {"projection_dim": 12}
    model = seeded(model_class := getattr(transformers, kind), model_class.config_class(**settings))
    weights, frames = save_small(tmp_path / "model", lambda: model), scenes(3, (32, 32))
    cache = encode(tmp_path, frames, a={"encoder": "transformers", "weights": weights, "output": "projected"})["a"]
    pixels = torch.from_numpy(frames).permute(0, 3, 1, 2) / 127.5 - 1
    is_whole = kind.endswith("Model")
    assert_close(
        cache, model.get_image_features(pixels).pooler_output if is_whole else model(pixels).image_embeds, 1e-5
    )


def test_a_model_with_no_projection_and_a_timm_model_are_refused_with_the_fix(tmp_path):
    dataset = checkpoints.vit(tmp_path / "model", "transformers", "projected").dataset
    with pytest.raises(latentmill.Error, match=r"no projection.*`output: pooled`"):
        encode(tmp_path, scenes(1, (32, 32)), a=dataset)
    (tmp_path / "model/config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": {}}))
    with pytest.raises(latentmill.Error, match=r"timm model.*`encoder: python`"):
        encode(tmp_path, scenes(1, (32, 32)), a=dataset)


def image_vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=4, scaling_factor=0.25, **blocks)


@pytest.mark.parametrize("replacement", [None, torch.zeros(5)])
@pytest.mark.parametrize(("encoder", "tensor"), [("transformers", "layernorm.bias"), ("diffusers", "quant_conv.bias")])
def test_the_libraries_may_not_make_up_weights(tmp_path, out, encoder, tensor, replacement):
    config = transformers.ViTConfig(image_size=32, patch_size=8, intermediate_size=64, **SMALL)
    weights = save_small(
        tmp_path / "model", image_vae if encoder == "diffusers" else lambda: transformers.ViTModel(config)
    )
    tensors = load_file(path := next(weights.glob("*.safetensors"))) | {tensor: replacement}
    save_file({name: value.clone() for name, value in tensors.items() if value is not None}, path, {"format": "pt"})
    source = write_folders(tmp_path / "source", [draw(2)])
    with pytest.raises(latentmill.Error, match=f"`{tensor}`"):
        run(job(source, out, {"encoder": encoder, "weights": weights}))


def test_a_sharded_checkpoint_is_hashed_whole(tmp_path, out):
    config = transformers.ViTConfig(image_size=32, patch_size=8, intermediate_size=64, **SMALL)
    transformers.ViTModel(config).save_pretrained(weights := tmp_path / "model", max_shard_size="30KB")
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(weights)
    arguments = write_folders(tmp_path / "source", [draw(2)]), out, {"encoder": "transformers", "weights": weights}
    before = publish(*arguments)
    shard = max(weights.glob("model-*.safetensors"))
    save_file({name: tensor + 1 for name, tensor in load_file(shard).items()}, shard, {"format": "pt"})
    assert publish(*arguments).recipe["hash"] != before.recipe["hash"]


@torch.no_grad()
def test_like_torch_hub_resizes_dinov2_s_positions_by_a_factor(tmp_path):
    model = seeded(transformers.Dinov2Model, transformers.Dinov2Config(image_size=70, patch_size=14, **SMALL))
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "model/preprocessor_config.json").write_text("{}")
    frames, dataset = scenes(2, (28, 42)), {"encoder": "vit", "weights": tmp_path / "model", "output": "patches"}
    dataset["transforms"] = ["clamp"]
    caches = encode(tmp_path, frames, plain=dataset, hub=dataset | {"like": "torch_hub"})
    pixels = torch.from_numpy(frames).permute(0, 3, 1, 2) / 255
    plain, hub = model(pixels).last_hidden_state, checkpoints.like_torch_hub(model)(pixels).last_hidden_state
    assert (plain - hub).abs().max() > 0.01
    np.testing.assert_allclose(caches["plain"][0]["latents"], plain[:, 1:], atol=1e-4)
    np.testing.assert_allclose(caches["hub"][0]["latents"], hub[:, 1:], atol=1e-4)
