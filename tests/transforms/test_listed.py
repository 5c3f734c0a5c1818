"""`transforms`: each step against the library that it names, and lists through whole jobs."""

import dataclasses
import json

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

import latentmill
from latentmill.core.specs import FrameSpec
from latentmill.transforms import kernels, listed, short_keys
from latentmill.transforms.model_input import IMAGENET, ModelInput
from latentmill.transforms.pixel_steps import MODES, as_floats
from latentmill.transforms.pixel_steps import run as run_steps
from support import checkpoints
from support.calls import IDENTITY, job, publish, run
from support.data import draw_many, write_folders
from support.oracles import torchvision_functional

SEEN = IDENTITY | {"input": "float"}  # stores the model's input, (T, 3, H, W)
SIDE = st.integers(1, 70)
SIDES = st.tuples(SIDE, SIDE)
MANY = settings(max_examples=40)


def noise(size):
    return torch.from_numpy(np.random.default_rng(size).integers(0, 256, (2, *size, 3), np.uint8)).permute(0, 3, 1, 2)


def through(pixels, **step):
    return run_steps(listed.read_steps([step]), pixels)


def each_picture(pixels, function):
    pictures = [np.asarray(function(np.ascontiguousarray(frame))) for frame in pixels.permute(0, 2, 3, 1).numpy()]
    return np.stack(pictures).transpose(0, 3, 1, 2).astype(int)


@pytest.mark.parametrize("mode", MODES["torch"])
@MANY
@given(SIDES, SIDES | SIDE, st.booleans(), st.booleans(), st.booleans())
def test_like_torch(mode, old, size, antialias, align_corners, as_float):
    keys = {"antialias": antialias, "align_corners": align_corners} if mode.startswith("bi") else {}
    keys = {key: True for key, value in keys.items() if value}
    pixels = noise(old) / 255 if as_float else noise(old)
    found = through(pixels, resize={"size": size, "like": "torch", "mode": mode, **keys})
    np.testing.assert_allclose(as_floats(found), F.interpolate(noise(old) / 255, size, mode=mode, **keys), atol=1e-5)


@pytest.mark.parametrize("mode", MODES["torchvision"])
@MANY
@given(SIDES, SIDES | SIDE, st.sampled_from([{}, {"antialias": False}, {"antialias": True}]))
def test_like_torchvision(mode, old, size, keys):
    library = torchvision_functional()
    expected = library.resize(noise(old) / 255, size, library.InterpolationMode(mode), **keys)
    found = through(noise(old), resize={"size": size, "like": "torchvision", "mode": mode, **keys})
    np.testing.assert_allclose(as_floats(found), expected, atol=1e-5)


@pytest.mark.parametrize("mode", MODES["pillow"])
@MANY
@given(SIDES, SIDES)
def test_like_pillow_on_the_host_and_as_a_gpu_does_it(mode, old, size):
    kind = Image.Resampling[mode.upper()]
    expected = each_picture(noise(old), lambda frame: Image.fromarray(frame).resize(size[::-1], kind))
    np.testing.assert_array_equal(through(noise(old), resize={"size": size, "like": "pillow", "mode": mode}), expected)
    assert np.abs(kernels.pillow_by_weights(noise(old), size, mode).numpy() - expected).max() <= 1


@given(SIDES, SIDE)
def test_one_number_is_the_short_side_for_pillow_as_torchvision_has_it(old, side):
    expected = each_picture(noise(old), lambda frame: torchvision_functional().resize(Image.fromarray(frame), side))
    found = through(noise(old), resize={"size": side, "like": "pillow", "mode": "bilinear"})
    np.testing.assert_array_equal(found, expected)


@MANY
@given(SIDES, SIDES, st.sampled_from([("cover", max), ("inside", min)]))
def test_the_other_side_may_be_rounded_to_the_nearest(old, size, fit):
    scale = fit[1](size[0] / old[0], size[1] / old[1])
    keys = {"size": size, "like": "pillow", "mode": "box", "fit": fit[0], "other_side": "nearest"}
    assert through(noise(old), resize=keys).shape[2:] == tuple(max(1, round(side * scale)) for side in old)


@pytest.mark.parametrize("size", [(9, 12), (20, 31), (7, 5)])
def test_rounding_down_equals_a_cast_to_bytes_also_on_flat_areas(size):
    pixels = noise((3, 4)).repeat_interleave(3, 2).repeat_interleave(3, 3)
    expected = (torchvision_functional().resize(pixels / 255, size) * 255).to(torch.uint8)
    resized = through(pixels, resize={"size": size, "like": "torchvision", "mode": "bilinear"})
    np.testing.assert_array_equal(through(resized, round="down"), expected)


@pytest.mark.parametrize("mode", MODES["opencv"])
@MANY
@given(SIDES, SIDES)
@example((48, 64), (24, 32))
@example((48, 63), (16, 21))
@example((480, 640), (224, 224))
def test_like_opencv(mode, old, size):
    kind = getattr(cv2, "INTER_" + mode.removeprefix("bi").upper())
    expected = each_picture(noise(old), lambda frame: cv2.resize(frame, size[::-1], interpolation=kind))
    found = through(noise(old), resize={"size": size, "like": "opencv", "mode": mode})
    assert np.abs(found.numpy() - expected).max() <= (0 if mode in ("nearest", "bilinear") else 1)


@MANY
@given(SIDES, SIDES | st.floats(0.05, 1))
def test_a_central_crop_lies_where_torchvision_puts_it(old, size):
    whole = size if isinstance(size, tuple) else [max(1, int(side * size)) for side in old]
    expected = torchvision_functional().center_crop(noise(old), list(whole))
    np.testing.assert_array_equal(through(noise(old), center_crop=size), expected)


@MANY
@given(
    SIDES,
    st.fixed_dictionaries(
        {"resize": st.tuples(SIDES, SIDE | SIDES).map(list) | SIDES},
        optional={
            "fit": st.sampled_from(["crop", "stretch", "pad", "keep"]),
            "kernel": st.sampled_from(["bilinear", "nearest", "lanczos", "area"]),
            "antialias": st.booleans(),
            "crop": st.just([0, 0, 1, 1]),
        },
    ),
)
def test_the_list_that_short_keys_stand_for_can_be_written_into_a_job(old, keys):
    steps = short_keys.pixel_steps(FrameSpec(**keys), ModelInput(normalize=IMAGENET))[None]
    assert listed.read_steps(json.loads(json.dumps(listed.write_steps(steps)))) == steps


LIST = [
    {"center_crop": 0.9},
    {"resize": {"size": [16, 20], "like": "torch", "mode": "bicubic", "align_corners": True}},
    {"crop": [0, 3, 16, 14]},
    "clamp",
    "round",
    {"pad": [18, 14]},
    {"normalize": {"mean": 0.5, "std": [0.5, 0.25, 1]}},
    {"resize": {"size": 7, "like": "torchvision", "mode": "bilinear"}},
]


def test_stored_and_live_pixels_follow_the_list_in_its_order(tmp_path, out):
    [episode] = episodes = draw_many(3, size=(12, 18))
    x = torch.from_numpy(episode["frames"]).permute(0, 3, 1, 2)[..., 1:11, 1:17] / 255
    x = F.interpolate(x, (16, 20), mode="bicubic", align_corners=True)[..., 3:17].clamp(0, 1)
    x = (F.pad((x * 255).round() / 255, (0, 0, 1, 1)) - 0.5) / torch.tensor([0.5, 0.25, 1]).view(3, 1, 1)
    expected = F.interpolate(x, (9, 7), mode="bilinear", antialias=True)
    cache = publish(write_folders(tmp_path / "source", episodes), out, SEEN | {"transforms": LIST})
    for found in (cache[0], cache.encoder(trust=True)(episode["frames"])):
        np.testing.assert_allclose(found["latents"], expected, atol=1e-5)


def test_a_list_replaces_the_models_own_preprocessing(tmp_path, out):
    tiny = checkpoints.vq(tmp_path / "model")  # which takes -1 to 1
    [episode] = episodes = tiny.episodes(3)
    source, own = write_folders(tmp_path / "source", episodes), [{"normalize": {"mean": 0.5, "std": 0.5}}]
    expected = tiny.expected(episode)["tokens"]
    np.testing.assert_array_equal(publish(source, out, tiny.dataset | {"transforms": own})[0]["tokens"], expected)
    assert (publish(source, out, tiny.dataset | {"transforms": []})[0]["tokens"] != expected).any()


def test_an_edit_encodes_again_and_another_spelling_does_not(tmp_path, out):
    source = write_folders(tmp_path / "source", draw_many(3, 4))
    spellings = [{"center_crop": 8}], [{"center_crop": {"size": ["8", "8"]}}], [{"center_crop": [8, 6]}]
    assert [run(job(source, out, SEEN | {"transforms": own})).encoded for own in spellings] == [2, 0, 2]


def test_a_camera_may_have_a_list_of_its_own(tmp_path, out):
    frames = {name: draw_many(3, size=size)[0]["frames"] for name, size in (("high", (8, 8)), ("left", (6, 10)))}
    source = write_folders(tmp_path / "source", [frames | {"actions": np.zeros((3, 2))}])
    keys = {"crop": [0, 0, 4, 4], "cameras": {"high": None, "left": {"transforms": [{"crop": [1, 2, 3, 4]}]}}}
    [stored] = publish(source, out, IDENTITY | keys, cameras=list(frames))
    np.testing.assert_array_equal(stored["latents.high"], frames["high"][:, :4, :4])
    np.testing.assert_array_equal(stored["latents.left"], frames["left"][:, 1:4, 2:6])


def test_a_new_step_is_one_class_and_one_row(tmp_path, out, monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Flip:
        axis: int

        def __call__(self, pixels):
            return pixels.flip(self.axis)

    monkeypatch.setitem(listed.STEPS, "flip", Flip)
    [episode] = episodes = draw_many(3)
    cache = publish(write_folders(tmp_path / "source", episodes), out, IDENTITY | {"transforms": [{"flip": 3}]})
    for found in (cache[0], cache.encoder(trust=True)(episode["frames"])):
        np.testing.assert_array_equal(found["latents"], episode["frames"][:, :, ::-1])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"transforms": [{"resize": 8}]}, "`resize` needs `like` and `mode`"),
        ({"transforms": [{"resize": {"size": 8, "like": "pil", "mode": "box"}}]}, "torch, torchvision, pillow, opencv"),
        ({"transforms": [{"resize": {"size": 8, "like": "torch", "mode": "box"}}]}, "torch has no mode 'box'"),
        ({"transforms": [{"resize": {"size": 8, "like": "opencv", "mode": "area"}}]}, "no single number"),
        (
            {"transforms": [{"resize": {"size": 8, "like": "pillow", "mode": "box", "antialias": True}}]},
            "no `antialias`",
        ),
        ({"transforms": ["clamp", {"centre_crop": 8}]}, "Did you mean `center_crop`"),
        ({"transforms": [{"normalize": {"mean": 0, "sd": 1}}]}, "Did you mean `std`"),
        ({"transforms": [{"normalize": {"mean": 0, "std": 0}}]}, "`normalize.std` cannot be 0"),
        ({"transforms": [{"center_crop": 1.5}]}, r"write \[height, width\]"),
        ({"transforms": [{"clamp": 1}]}, "Write its name alone"),
        ({"transforms": [{"pad": 8, "clamp": None}]}, "one transform in each item"),
        ({"transforms": [{"crop": [0, 0, 99, 8]}]}, r"`crop: \[0, 0, 16, 8\]` would fit"),
        ({"transforms": ["clamp"], "resize": 8}, "takes the place of"),
        ({"transforms": [{"normalize": {"mean": 0, "std": 1}}], "input": "uint8"}, "takes bytes"),
    ],
)
def test_a_wrong_list_is_refused_before_any_encoding(tmp_path, out, keys, message):
    with pytest.raises(latentmill.Error, match=message) as refusal:
        run(job(write_folders(tmp_path / "source", draw_many(3)), out, SEEN | keys))
    assert refusal.value.exit_status == 2
    assert not list(out.rglob("*.safetensors"))
