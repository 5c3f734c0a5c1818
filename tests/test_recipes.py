"""The job files of examples/recipes and the loaders of docs/recipes.md, against each pipeline's own steps.

The expected values come from torch, diffusers, transformers, OpenCV and PyAV alone.
"""

import html
import pickle
import re
import runpy
from pathlib import Path

import cv2
import ftfy
import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
import yaml
from scipy.spatial.transform import Rotation
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

import latentmill
from support import formats
from support.calls import command, publish
from support.checkpoints import MEAN, SMALL, STD, like_torch_hub, seeded
from support.data import write_folders
from support.needs import ROOT, hub_model
from support.recipes import decoded, draw_rows, draw_video, save_pipeline, write_robot
from support.text import plain_embedding, save_text_model

pytestmark = pytest.mark.slow
ROBOTWIN = [f"observation.images.cam_{name}" for name in ("high", "left_wrist", "right_wrist")]
CLIP_MEAN, CLIP_STD = torch.tensor([OPENAI_CLIP_MEAN, OPENAI_CLIP_STD]).view(2, 3, 1, 1)
UNTIDY = " lift  the cup &amp;amp; \uff4cid "  # each step of Wan's cleaning changes it
# In place of the repository's class: transformers' model, with the same way in and out.
VJEPA = """\
import transformers

class vit_giant_xformers(transformers.VJEPA2Model):
    def __init__(self, img_size, **others):
        super().__init__(transformers.VJEPA2Config(crop_size=img_size, **{}))

    def forward(self, video):
        return self.encoder(pixel_values_videos=video.transpose(1, 2)).last_hidden_state
"""
# In place of musubi-tuner's class: a small model with the same options and as many blocks.
CLIP = """\
import torch

class VisionTransformer(torch.nn.Module):
    def __init__(self, patch_size, num_layers, **others):
        super().__init__()
        self.patch_embedding = torch.nn.Conv2d(3, 4, patch_size, patch_size)
        self.transformer = torch.nn.Sequential(*(torch.nn.PReLU(init=1) for _ in range(num_layers)))

    def forward(self, pixels):
        return self.transformer(self.patch_embedding(pixels).flatten(2).mT)
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.no_grad():
        yield


def run_recipe(name, source="source", text=None, sizes=None, **keys_to_set):
    """Run a job file on the weights in the folder `model`. `sizes` maps each of its sizes to a smaller one."""

    def smaller(value):
        if isinstance(value, dict):
            return {key: smaller(own) for key, own in value.items()}
        if isinstance(value, list):
            return next((new for old, new in sizes.items() if list(old) == value), list(map(smaller, value)))
        return value

    here, file = Path.cwd(), ROOT / f"examples/recipes/{name}.yaml"
    datasets = yaml.safe_load(file.read_text())["datasets"]
    overrides = {"source.path": str(here / source), "store": str(here / "out")}
    for dataset, keys in datasets.items():
        changes = (smaller(keys) if sizes else {}) | {"weights": str(here / "model")} | keys_to_set
        changes |= {"text.weights": str(here / text)} if "text" in keys else {}
        overrides |= {f"datasets.{dataset}.{key}": value for key, value in changes.items()}
    report = latentmill.run(file, overrides=overrides)
    return [latentmill.open(report.datasets[dataset].uri) for dataset in datasets]


def loader(heading, **changes):
    """The manual's `windows` with a seed, and with these arguments changed."""
    sections = (ROOT / "docs/recipes.md").read_text().split("\n## ")
    (own,) = (section for section in sections if section.startswith(heading))
    with pytest.MonkeyPatch.context() as patch:
        windows = latentmill.Windows
        patch.setattr(latentmill, "Windows", lambda *a, **k: windows(*a, **k | {"seed": 0} | changes))
        exec("".join(re.findall("```python\n(.*?)```", sections[0] + own, re.DOTALL)), names := {})
    return names["windows"]


def load(heading, index, deviation=None, dropout=0, empty=None):
    """The number of windows of the manual's loader, and one of them with the means and its own task.

    The loader as it is written must scatter the latents around those means by `deviation`, give the `empty` text's
    embedding for a share `dropout` of its items, and leave all else as it is.
    """
    item, windows = loader(heading, sample=False, task_dropout=0)[index], loader(heading)
    count = 4000 if deviation is not None or dropout else 100
    draws = next(iter(torch.utils.data.DataLoader(windows, count, sampler=[index] * count)))
    assert {key: x.shape for key, x in draws.items()} == {key: (count, *x.shape) for key, x in item.items()}
    if deviation is not None:
        noise = (draws.pop("latents") - item["latents"]) / deviation
        assert noise.mean(0).abs().max() < 6 / count**0.5
        assert (noise.std(0) - 1).abs().max() < 6 / (2 * count) ** 0.5
    if dropout:
        embeddings, _ = draws.pop("task_embedding"), draws.pop("task_mask")
        is_dropped = (embeddings != item["task_embedding"]).flatten(1).any(1)
        assert is_dropped.float().mean() == pytest.approx(dropout, abs=4 * (dropout / count) ** 0.5)
        assert_same(embeddings[is_dropped].unique(dim=0), empty[None])
    assert [key for key, x in draws.items() if not (x == item[key]).all()] == []
    return len(windows), item


def assert_same(found, expected, tolerance=1e-3):
    """The default allows for storing in float16."""
    found, expected = (x.float() if torch.is_tensor(x) else torch.tensor(x).float() for x in (found, expected))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance * float(expected.std()))


def assert_stored(episode, camera, posterior):
    for field, values in {"mu": posterior.mean, "logvar": posterior.logvar}.items():
        assert_same(episode[f"{field}.{camera}" if camera else field], rows_of(values))


def assert_only_the_mean_is_stored(episode, posterior, tolerance=1e-3):
    assert "logvar" not in episode
    assert_same(episode["mu"], rows_of(posterior.mean), tolerance)


def rows_of(latents):
    """Map [T, C, h, w] or [1, C, T, h, w] to [T, positions, C]."""
    return (latents[0].transpose(0, 1) if latents.ndim == 5 else latents).flatten(2).mT


def bilinear(frames, size, antialias):
    return F.interpolate(frames, size, mode="bilinear", antialias=antialias)


def encode_frames(vae, frames):
    return vae.encode(2 * frames - 1).latent_dist


def encode_clip(vae, frames):
    return vae.encode(2 * frames.transpose(0, 1)[None] - 1).latent_dist


def standardised(latents, statistics):
    """Map [1, C, T, h, w] to [C, T, h, w]."""
    mean, std = (torch.as_tensor(x).view(-1, 1, 1, 1) for x in (statistics.latents_mean, statistics.latents_std))
    return (latents[0] - mean) / std


def wan_text(model, text, length):
    """Returns the tokens' rows, and those with zeros up to `length`."""
    cleaned = re.sub(r"\s+", " ", html.unescape(html.unescape(ftfy.fix_text(text)))).strip()
    rows = torch.tensor(plain_embedding(*model, cleaned, length))
    return rows, F.pad(rows, (0, 0, 0, length - len(rows)))


def by_quantiles(rows, limit):
    low, high = np.quantile(rows, [0.01, 0.99], axis=0)
    return (2 * (rows - low) / (high - low) - 1).clip(-limit, limit)


def z_scores(rows):
    return (rows - rows.mean(0)) / rows.std(0)


@pytest.mark.filterwarnings("ignore:1 of 2 episodes are too short")
def test_lingbot_va():
    vae, text = save_pipeline("wan 2.2", "umt5")
    spans = [(0, 23, UNTIDY), (23, 105, "pour")]  # the first has a tail to cut, and the second starts between strides
    listed = [{"start_frame": start, "end_frame": end, "action_text": task} for start, end, task in spans]
    videos, columns = write_robot(ROBOTWIN, 105, (72, 104), action_config=listed)
    (cache,) = run_recipe("lingbot-va", text="model", sizes={(256, 320): [64, 96], (128, 160): [32, 48]})
    assert command("export", cache.uri, "source", "--layout", "lingbot").exit_code == 0

    for (start, end, task), episode in zip(spans, cache, strict=True):
        ids = list(range(start, end, 4))
        ids, scaled = ids[: (len(ids) - 1) // 4 * 4 + 1], []
        tokens, padded = wan_text(text, task, 512)
        assert_same(episode["task_embedding"], tokens)
        for key, camera, size in zip(ROBOTWIN, cache.cameras, [(64, 96), (32, 48), (32, 48)], strict=True):
            mu = encode_clip(vae, bilinear(videos[key][ids], size, antialias=False)).mean
            assert_same(episode[f"mu.{camera}"][: mu.shape[2]], rows_of(mu))
            scaled.append(standardised(mu, vae.config))
            file = torch.load(f"source/latents/chunk-000/{key}/episode_000000_{start}_{end}.pth")
            assert file["frame_ids"] == ids
            assert_same(file["latent"], scaled[-1].flatten(1).T, 1e-2)  # bfloat16
            assert_same(file["text_emb"], padded, 1e-2)
    assert_same(torch.load("source/empty_emb.pt"), empty := wan_text(text, "", 512)[1], 1e-2)

    count, item = load("LingBot-VA", 0, dropout=0.1, empty=empty)
    assert (count, item["latents"].shape) == (2, (4, 5, 6, 6))
    assert_same(item["latents"], torch.cat([torch.cat(scaled[1:], -1), scaled[0]], -2)[:, :5])
    assert_same(item["task_embedding"], padded)
    # The statistics are those of the rows that lie in a segment, from its first frame to its last.
    actions = by_quantiles(columns["action"][[*range(21), *range(23, 104)]], 1.5)[21:85]
    assert_same(item["actions"], np.concatenate([0 * actions[:16], actions]).reshape(5, 16, 2))


def test_ctrl_world():
    vae, _ = save_pipeline("svd")
    text = save_text_model(Path("clip"), "clip")
    cameras = [f"observation.images.{name}_left" for name in ("exterior_1", "exterior_2", "wrist")]
    pose, gripper = "observation.state.cartesian_position", "observation.state.gripper_position"
    videos, columns = write_robot(cameras, 20, (32, 48), {pose: (6,), gripper: ()})
    (cache,) = run_recipe("ctrl-world", text="clip", sizes={(192, 320): [12, 20]})

    posteriors = [encode_frames(vae, bilinear(videos[key][::3], (12, 20), antialias=False)) for key in cameras]
    for camera, posterior in zip(cache.cameras, posteriors, strict=True):
        assert_stored(cache[0], camera, posterior)
    vector = plain_embedding(*text, "stack", 24, projected=True)
    assert_same(cache[0]["task_embedding"], vector)

    steps = np.clip(5 + np.array([-24, -20, -16, -12, -8, -4, 0, 1, 2, 3, 4]), 0, 6)
    deviation = torch.cat([each.std for each in posteriors], 2)[steps] * vae.config.scaling_factor
    count, item = load("Ctrl-World", 5, deviation)
    assert count == 7
    assert_same(item["latents"], torch.cat([each.mean for each in posteriors], 2)[steps] * vae.config.scaling_factor)
    assert_same(item["actions"], by_quantiles(np.column_stack([columns[pose], columns[gripper]]), 1)[3 * steps])
    assert_same(item["task_embedding"], vector)


def test_vjepa2_ac():
    predictor = {"pred_hidden_size": 12, "pred_num_attention_heads": 1, "pred_num_hidden_layers": 1}
    model = seeded(transformers.VJEPA2Model, transformers.VJEPA2Config(crop_size=256, **SMALL, **predictor))
    saved = {f"module.backbone.{name}": tensor for name, tensor in model.state_dict().items()}
    other = {name: -tensor for name, tensor in saved.items()}
    torch.save({"encoder": other, "target_encoder": saved | {"module.backbone.pos_embed": torch.ones(1)}}, "model")
    Path("clone/src/models").mkdir(parents=True)
    Path("clone/src/models/vision_transformer.py").write_text(VJEPA.format(SMALL | predictor))
    video = formats.write_video(Path("source/lab/day/recordings/MP4/22008760.mp4"), draw_video(30, (720, 1280), 16))
    formats.write_video(video.with_stem("18026681"), draw_video(30, (16, 16)))
    with h5py.File("source/lab/day/trajectory.h5", "w") as file:
        file["observation/robot_state/cartesian_position"] = poses = draw_rows(30, 6)
        file["observation/robot_state/gripper_position"] = grippers = draw_rows(30)
    (cache,) = run_recipe("vjepa2-ac", code=str(Path("clone").resolve()))

    frames = (bilinear(decoded(video, slice(1, 30, 4))[..., 154:1126], (256, 256), antialias=False) - MEAN) / STD
    tokens = model.get_vision_features(torch.stack([frames, frames], 1))
    assert_same(cache[0]["latents"][1::4], tokens)

    count, item = load("V-JEPA 2-AC", 1)
    assert (count, item["latents"].shape) == (2, (8, 256, 32))
    assert_same(item["latents"], F.layer_norm(tokens, (32,)))
    assert_same(item["pose"], poses := poses[1::4])
    rotations = Rotation.from_euler("xyz", poses[:, 3:])
    turns = (rotations[1:] * rotations[:-1].inv()).as_euler("xyz")
    assert_same(item["actions"], np.column_stack([np.diff(poses[:, :3], axis=0), turns, np.diff(grippers[1::4])]), 1e-5)


def test_dino_wm():
    model = seeded(transformers.Dinov2Model, transformers.Dinov2Config(image_size=518, patch_size=14, **SMALL))
    model.save_pretrained("model")
    processor = getattr(transformers, "BitImageProcessorPil", None) or transformers.BitImageProcessor  # in version 4
    processor(size={"shortest_edge": 256}, image_mean=MEAN.flatten().tolist()).save_pretrained("model")
    video = formats.write_video(Path("source/obses/episode_000.mp4"), draw_video(22, (240, 300), 4))
    actions, states = 100 * draw_rows(22, 2), draw_rows(22, 5)
    for name, rows in {"rel_actions": actions, "states": states}.items():
        torch.save(F.pad(torch.as_tensor(rows), (0, 0, 0, 3))[None], f"source/{name}.pth")
    Path("source/seq_lengths.pkl").write_bytes(pickle.dumps([22]))
    (cache,) = run_recipe("dino-wm")

    frames = (bilinear(decoded(video), (224, 280), antialias=True)[..., 28:252] - 0.5) / 0.5
    patches = like_torch_hub(model)(bilinear(frames, (196, 196), antialias=True)).last_hidden_state[:, 1:]
    assert_same(cache[0]["latents"], patches)

    count, item = load("DINO-WM", 1)
    assert (count, item["latents"].shape) == (2, (4, 196, 32))
    assert_same(item["latents"], patches[1:21:5])
    assert_same(item["actions"], z_scores(actions)[1:21].reshape(4, 10))
    assert_same(item["states"], z_scores(states)[1:21:5])

    # The original divides its actions by 100 before it applies its constants, so `stats` takes 100 times those.
    mean, std = np.array([0.25, -0.5]), np.array([2, 0.5])
    stats = {"actions": {"mean": 100 * mean, "std": 100 * std}, "states": cache.stats["states"]}
    assert_same(loader("DINO-WM", stats=stats)[1]["actions"], ((actions / 100 - mean) / std)[1:21].reshape(4, 10))


def test_dino_wm_with_the_real_weights_equals_the_model_of_torch_hub(reference):
    expected = np.load(reference / "dinov2_hub/expected.npz")
    write_folders(Path("source"), [{"frames": expected["frames"]}])
    dataset = yaml.safe_load((ROOT / "examples/recipes/dino-wm.yaml").read_text())["datasets"]["dino-wm"]
    hub_model(dataset["weights"])
    found, patches = publish("source", "out", dataset | {"dtype": "float32"})[0]["latents"], expected["patches"]
    assert np.sqrt(np.mean(np.square(found - patches))) < 1e-3 * patches.astype(np.float32).std()


def test_musubi_tuner():
    vae, text = save_pipeline("wan 2.1", "umt5")
    Path("clone/musubi_tuner/wan/modules").mkdir(parents=True)
    Path("clone/musubi_tuner/wan/modules/clip.py").write_text(CLIP)
    visual = seeded(runpy.run_path("clone/musubi_tuner/wan/modules/clip.py")["VisionTransformer"], 14, 32)
    saved = {f"visual.{name}": tensor for name, tensor in visual.state_dict().items()}
    torch.save(saved | {"log_scale": torch.ones(1)}, "clip.pth")
    del visual.transformer[31]
    video = formats.write_video(Path("source/clip.mp4"), draw_video(170, (24, 46)))
    Path("source/clip.txt").write_text(UNTIDY, encoding="utf-8")
    paths = {"weights": "clip.pth", "code": "clone"}
    paths = {f"extra.image_tokens.{key}": str(Path(path).resolve()) for key, path in paths.items()}
    (cache,) = run_recipe("musubi-wan-i2v", text="model", sizes={(480, 832): [16, 24]}, **paths)

    # The width comes to 30.7, which is rounded up. Of the margin of 7, the smaller half is cut on the left.
    pictures = (decoded(video) * 255).round().byte().permute(0, 2, 3, 1).numpy()
    pictures = np.stack([cv2.resize(each, (31, 16), interpolation=cv2.INTER_AREA)[:, 3:27] for each in pictures])
    frames = torch.from_numpy(pictures).permute(0, 3, 1, 2) / 255
    tolerance = 1e-2  # a pixel that lies halfway between two bytes may be rounded the other way than by OpenCV
    tokens, padded = wan_text(text, UNTIDY, 512)
    for clip, episode in zip(frames.split(81)[:2], cache, strict=True):
        posterior = encode_clip(vae, clip)
        condition = encode_clip(vae, torch.cat([clip[:1], torch.full_like(clip[1:], 0.5)])).mean
        image_tokens = visual((F.interpolate(clip[:1], 224, mode="bicubic") - CLIP_MEAN) / CLIP_STD)
        assert_only_the_mean_is_stored(episode, posterior, tolerance)
        assert_same(episode["image_tokens"], image_tokens, tolerance)
        assert_same(episode["condition"], rows_of(condition), tolerance)
        assert_same(episode["task_embedding"], tokens)

    count, item = load("musubi-tuner", 1)
    mask = torch.cat([torch.ones(4, 1, 2, 3), torch.zeros(4, 20, 2, 3)], 1)
    assert count == 2
    assert_same(item["latents"], standardised(posterior.mean, vae.config), tolerance)
    assert_same(item["condition"], torch.cat([mask, standardised(condition, vae.config)]), tolerance)
    assert_same(item["image_tokens"], image_tokens, tolerance)
    assert_same(item["task_embedding"], padded)


def test_fastwam():
    vae, text = save_pipeline("wan 2.2", "umt5")
    videos, columns = write_robot(ROBOTWIN, 34, (72, 104), {"observation.state": (3,)}, tasks=[UNTIDY])
    sizes = {(240, 320): [60, 96], (256, 320): [64, 96], (128, 160): [32, 48]}
    (cache,) = run_recipe("fastwam", text="model", sizes=sizes)

    high, *wrists = (bilinear(videos[key], (60, 96), antialias=True) for key in ROBOTWIN)
    below = torch.cat([bilinear(wrist, (32, 48), antialias=True) for wrist in wrists], -1)
    frames = torch.cat([bilinear(high, (64, 96), antialias=True), below], -2)
    sentence = f"A video recorded from a robot's point of view executing the following instruction: {UNTIDY}"
    tokens, padded = wan_text(text, sentence, 128)
    for start, episode in zip(range(2), cache, strict=True):
        assert_only_the_mean_is_stored(episode, posterior := encode_clip(vae, frames[start : start + 33 : 4]))
        assert_same(episode["task_embedding"], tokens)

    count, item = load("FastWAM", 1)
    assert (count, item["latents"].shape, item["task_mask"].tolist()) == (2, (4, 3, 6, 6), [True] * 128)
    assert_same(item["latents"], standardised(posterior.mean, vae.config))
    assert_same(item["task_embedding"], padded)
    assert_same(item["actions"], z_scores(columns["action"]).clip(-5, 5)[1:33])
    assert_same(item["observation.state"], z_scores(columns["observation.state"])[1::16])


def test_genie_envisioner():
    vae, text = save_pipeline("ltx", "t5")
    videos, columns = write_robot(ROBOTWIN, 54, (48, 80))
    clips, memory = run_recipe("genie-envisioner", text="model", sizes={(192, 256): [32, 64]})

    scaled, deviations = [], []
    for key, camera in zip(ROBOTWIN, clips.cameras, strict=True):
        frames = bilinear(videos[key], (32, 64), antialias=True)
        assert_stored(clips["0#5"], camera, posterior := encode_clip(vae, frames[5::6]))
        scaled.append(standardised(posterior.mean, vae))
        deviations.append(posterior.std[0] / vae.latents_std.view(-1, 1, 1, 1))
        assert_same(memory[0][f"mu.{camera}"], rows_of(vae.encode(2 * frames[:, :, None] - 1)[0].mean[:, :, 0]))
    # T5 sees the padding, which then becomes zeros. "stack" is 7 tokens, and the empty text is one.
    tokens, empty = (plain_embedding(*text, task, 128, masked=False) for task in ("stack", ""))
    tokens[7:], empty[1:] = 0, 0
    assert_same(clips["0#5"]["task_embedding"], tokens[:7])

    count, item = load("Genie-Envisioner", 5, torch.stack(deviations), dropout=0.06, empty=empty)
    assert (count, item["latents"].shape) == (6, (3, 4, 2, 1, 2))
    assert_same(item["latents"], torch.stack(scaled))
    assert_same(item["task_embedding"], tokens)
    assert item["task_mask"].tolist() == [True] * 7 + [False] * 121
    assert_same(item["actions"], z_scores(columns["action"])[5:53])


def test_irasim():
    vae, _ = save_pipeline("flux", scaling_factor=0.13025, shift_factor=None)  # SDXL's class and constants
    video = formats.write_video(Path("source/videos/train/0/rgb.mp4"), draw_video(17, (32, 48)))
    notes = {"action": draw_rows(16, 7), "state": draw_rows(17, 7), "continuous_gripper_state": draw_rows(17)}
    formats.write_json(Path("source/annotation/train/0.json"), notes | {"texts": ["stack"]})
    (cache,) = run_recipe("irasim", "source/videos/train", sizes={(256, 320): [16, 20]})

    assert_stored(cache[0], None, posterior := encode_frames(vae, bilinear(decoded(video), (16, 20), antialias=True)))

    count, item = load("IRASim", 1, posterior.std[1:] * 0.13025)
    assert count == 2
    assert_same(item["latents"], posterior.mean[1:] * 0.13025)
    poses = notes["state"][1:]
    rotations = Rotation.from_euler("xyz", poses[:, 3:6])
    back = rotations[:-1].inv()
    moves = np.column_stack([back.apply(np.diff(poses[:, :3], axis=0)), (back * rotations[1:]).as_euler("xyz")])
    assert_same(item["actions"], np.column_stack([20 * moves, notes["continuous_gripper_state"][2:]]), 1e-5)
