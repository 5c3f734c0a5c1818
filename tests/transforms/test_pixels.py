"""The pixel keys, through a model that returns its input, against torch, Pillow and NumPy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

import latentmill
from latentmill.core.specs import FrameSpec
from latentmill.transforms.framing import Framing
from latentmill.transforms.model_input import ModelInput
from latentmill.transforms.pixel_steps import Resize
from latentmill.transforms.preprocessing import Preprocessing
from support import checkpoints
from support.calls import IDENTITY, assert_statistics, job, publish, run
from support.data import draw_many, write_folders

SEEN = IDENTITY | {"input": "float"}  # stores (T, 3, H, W), from 0 to 1
SIDES = st.tuples(st.integers(1, 14), st.integers(1, 14))


def floats(frames):
    return torch.from_numpy(frames).permute(0, 3, 1, 2) / 255


def bilinear(pixels, *size, antialias=True):
    return F.interpolate(pixels, size, mode="bilinear", antialias=antialias)


def noise(size):
    return np.random.default_rng(size).integers(0, 256, (1, 3, *size)).astype(np.float32)


@settings(max_examples=40)
@given(SIDES, SIDES)
def test_lanczos_equals_pillow_on_floats(old, new):
    planes = [Image.fromarray(plane).resize(new[::-1], Image.Resampling.LANCZOS) for plane in noise(old)[0]]
    np.testing.assert_allclose(Resize(new, "pillow_float", "lanczos")(torch.tensor(noise(old)))[0], planes, atol=1e-3)


@settings(max_examples=40)
@given(st.tuples(SIDES, SIDES).map(lambda pair: (tuple(map(max, *pair)), tuple(map(min, *pair)))))
@example(((4, 6), (7, 8)))
def test_area_weighs_partial_pixels(sizes):
    old, new = sizes
    fine = noise(old).repeat(new[0], 2).repeat(new[1], 3).reshape(1, 3, new[0], old[0], new[1], old[1])
    np.testing.assert_allclose(
        Resize(new, "opencv_float", "area")(torch.tensor(noise(old))), fine.mean((3, 5)), atol=1e-3
    )


@settings(max_examples=60)
@given(
    SIDES, SIDES, st.sampled_from(["crop", "stretch", "pad", "keep"]), st.lists(SIDES | st.integers(1, 9), max_size=2)
)
def test_a_resize_gives_the_size_that_it_announces(old, new, fit, later):
    preprocessing = Preprocessing.of(FrameSpec(resize=[new, *later], fit=fit, kernel="nearest"), ModelInput())
    size = preprocessing(torch.zeros((1, *old, 3), dtype=torch.uint8), Framing()).shape[2:]
    is_fixed = fit != "keep" or any(isinstance(step, tuple) for step in later)
    assert preprocessing.fixed_size() == (size if is_fixed else None)


STRETCH = {"resize": [9, 10], "fit": "stretch"}
CASES = {
    "crop": ({"crop": [1, 2, 8, 9]}, lambda x: x[..., 1:9, 2:11]),
    "plain": (STRETCH | {"antialias": False}, lambda x: bilinear(x, 9, 10, antialias=False)),
    "bicubic": (STRETCH | {"kernel": "bicubic"}, lambda x: F.interpolate(x, (9, 10), mode="bicubic", antialias=True)),
    "nearest": (STRETCH | {"kernel": "nearest"}, lambda x: F.interpolate(x, (9, 10))),
    "short side": ({"resize": 6, "fit": "keep", "kernel": "bilinear"}, lambda x: bilinear(x, 6, 9)),
    "pad": ({"resize": 9, "fit": "pad", "kernel": "bilinear"}, lambda x: F.pad(bilinear(x, 6, 9), (0, 0, 1, 2))),
    "steps": (
        {"resize": [6, [5, 5]], "kernel": "bilinear", "normalize": {"mean": 0.5, "std": [0.5, 0.25, 1]}},
        lambda x: (bilinear(bilinear(x, 6, 9)[..., 2:8], 5, 5) - 0.5) / torch.tensor([0.5, 0.25, 1]).view(3, 1, 1),
    ),
}


def test_stored_and_live_pixels_equal_torch(tmp_path, out):
    [episode] = episodes = draw_many(3, size=(12, 18))
    described = job(write_folders(tmp_path / "source", episodes), out)
    latentmill.run(described | {"datasets": {name: SEEN | keys for name, (keys, _) in CASES.items()}})
    for name, (_, expected) in CASES.items():
        cache = latentmill.open(out / name)
        for found in (cache[0], cache.encoder(trust=True)(episode["frames"])):
            np.testing.assert_allclose(found["latents"], expected(floats(episode["frames"])), atol=1e-5, err_msg=name)


def test_normalize_replaces_the_models_own(tmp_path, out):
    tiny = checkpoints.gaussian(tmp_path / "model")  # which takes 0 to 1
    [episode] = episodes = tiny.episodes(3)
    episode["frames"] //= 2
    keys = {"normalize": {"mean": 0, "std": 0.5}}
    cache = publish(write_folders(tmp_path / "source", episodes), out, tiny.dataset | keys)
    np.testing.assert_allclose(cache[0]["mu"], tiny.expected({"frames": episode["frames"] * 2})["mu"], atol=1e-4)


@pytest.fixture
def cameras(tmp_path):
    sizes = {"high": (12, 16), "left": (8, 8), "right": (10, 6)}
    frames = {name: draw_many(7, size=size)[0]["frames"] for name, size in sizes.items()}
    write_folders(tmp_path / "source", [frames | {"actions": np.zeros((7, 2))}])
    return frames


def test_cameras_have_their_own_keys_and_tile_into_one_frame(tmp_path, out, cameras):
    wrists = {"left": {"resize": [4, 8]}, "right": {"resize": [4, 8], "crop": [0, 0, 5, 6]}}
    common = SEEN | {"fit": "stretch", "kernel": "bilinear"}
    datasets = {
        "tiled": common | {"cameras": {"high": None} | wrists, "tile": [["high"], ["left", "right"], [None, "left"]]},
        "wrists": common | {"cameras": wrists},
        "one": SEEN | {"cameras": ["right"]},
    }
    latentmill.run(job(tmp_path / "source", out, cameras=list(cameras)) | {"datasets": datasets})
    tiled, apart, one = (latentmill.open(out / name) for name in datasets)
    left, right = bilinear(floats(cameras["left"]), 4, 8), bilinear(floats(cameras["right"])[..., :5, :], 4, 8)
    whole = torch.cat([floats(cameras["high"]), torch.cat([left, right], 3), torch.cat([0 * left, left], 3)], 2)
    assert (tiled.cameras, apart.cameras, one.cameras) == (["tiled"], ["left", "right"], ["right"])
    for found in (tiled[0], tiled.encoder(trust=True)(cameras)):
        np.testing.assert_allclose(found["latents"], whole, atol=1e-5)
    for found in (apart[0], apart.encoder(trust=True)({name: cameras[name] for name in wrists})):
        np.testing.assert_allclose([found["latents.left"], found["latents.right"]], np.stack([left, right]), atol=1e-5)
    with pytest.raises(latentmill.Error, match=r"Give {'left': frames, 'right': frames}"):
        apart.encoder(trust=True)(cameras["left"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"crop": [2, 0, 8, 8]}, r"`crop: \[0, 0, 8, 8\]` would fit"),
        ({"tile": [["high"], ["left"]]}, r"differ in width.*`cameras.left.resize: \[16, 16\]`"),
        ({"tile": [["high", "left"]]}, r"`cameras.left.resize: \[12, 8\]`"),
        ({"cameras": ["top"]}, "Choose from: high, left, right"),
        ({"cameras": ["high", "left"], "tile": [["high"]]}, "it lacks `left`"),
        ({"cameras": {"left": {"resiz": 4}}}, "Did you mean `resize`"),
        ({"tile": ["high", "left"]}, "write a list of rows"),
        ({"kernel": "area"}, "need a size"),
        ({"input": "uint8", "normalize": {"mean": 0, "std": 1}}, "takes bytes"),
        ({"each_frame": True}, "is for video models"),
        ({"condition": "first_frame"}, "Set `condition: frame`"),
        ({"segments": "spans"}, "`segments` names `spans`"),
        ({"clip": {"frames": 9, "last": "drop"}}, "`clip.frames` to 7"),
    ],
)
def test_a_key_that_does_not_fit_is_refused_before_any_encoding(tmp_path, out, cameras, keys, message):
    with pytest.raises(latentmill.Error, match=message) as refusal:
        run(job(tmp_path / "source", out, SEEN | keys, cameras=list(cameras)))
    assert refusal.value.exit_status == 2
    assert not list(out.rglob("*.safetensors"))


def test_one_odd_episode_fails_alone(tmp_path, out):
    source = write_folders(tmp_path / "source", [*draw_many(3, size=(4, 4)), *draw_many(3, 4)])
    report = run(job(source, out, SEEN | {"crop": [0, 0, 8, 8]}))
    assert (report.encoded, [failure["episode"] for failure in report.failed]) == (2, ["ep_0"])


def test_a_view_has_one_draw_that_follows_from_the_episodes_content(tmp_path, out):
    episodes = draw_many(4, 5)
    for episode in episodes:
        episode["frames"][-1] = episode["frames"][0]
    dataset = SEEN | {"augment": {"views": 2, "crop": 0.75, "color": 0.2}}
    cache = publish(write_folders(tmp_path / "source", episodes), out, dataset)
    assert cache.episode_ids == ["ep_0", "ep_0~1", "ep_0~2", "ep_1", "ep_1~1", "ep_1~2"]
    np.testing.assert_allclose(cache["ep_0"]["latents"], floats(episodes[0]["frames"]), atol=1e-6)
    first, second = cache["ep_0~1"]["latents"], cache["ep_0~2"]["latents"]
    np.testing.assert_allclose(first[0], first[-1], atol=1e-6)
    assert min(np.abs(first - second).mean(), np.abs(first - cache["ep_0"]["latents"]).mean()) > 0.01
    np.testing.assert_array_equal(cache["ep_1~2"]["actions"], episodes[1]["actions"])
    assert_statistics(cache.stats["actions"], np.concatenate([episode["actions"] for episode in episodes]))
    renamed = publish(write_folders(tmp_path / "other", episodes[::-1]), out / "other", dataset)
    np.testing.assert_allclose(renamed["ep_1~1"]["latents"], first, atol=1e-6)


def test_an_augmenting_crop_is_a_window_of_the_frames(tmp_path, out):
    [episode] = episodes = draw_many(3)
    keys = {"augment": {"views": 1, "crop": 0.5}, "resize": 8}
    view = publish(write_folders(tmp_path / "source", episodes), out, IDENTITY | keys)[1]["latents"]
    windows = (episode["frames"][:, top : top + 8, left : left + 8] for top in range(9) for left in range(9))
    assert sum(np.array_equal(view, window) for window in windows) == 1
