"""The job files of examples/recipes that have their loader in their header, against each pipeline's own steps.

The expected values come from torch, Pillow, SciPy, diffusers and transformers alone.
"""

import pickle
import re
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
import zarr
from PIL import Image
from scipy.spatial.transform import Rotation

import latentmill
from support import formats
from support.checkpoints import MEAN, SMALL, STD, like_torch_hub, seeded
from support.needs import ROOT
from support.recipes import decoded, draw_rows, draw_video, save_pipeline
from support.text import plain_embedding
from support.vaes import save_vae

pytestmark = pytest.mark.slow
# In place of the repositories' classes: small models with the same way in and out.
CLIP = """\
import torch

class WanImageEncoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.ModuleDict({"visual": torch.nn.Conv2d(3, 5, 8, 8)})

    def encode_image(self, videos):
        return self.model.visual(torch.cat(list(videos))).flatten(2).mT
"""
TOKENIZER = """\
import torch

class VideoTokenizer(torch.nn.Conv2d):
    def __init__(self, patch_size, latent_dim, **others):
        super().__init__(3, latent_dim, patch_size, patch_size)

    def tokenize(self, videos):
        return torch.stack([self(video).cumsum(0).argmax(1).flatten(1) for video in videos])
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.no_grad():
        yield


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def load_recipe(name, changes=()):
    """Run a job file with `changes` to its text, and the folder `model` for hub ids. Returns its header's loader."""
    text = (ROOT / f"examples/recipes/{name}.yaml").read_text()
    text = re.sub(r"weights: \w[\w./-]+", "weights: ../../model", text)
    for old, new in dict(changes).items():
        assert old in text
        text = text.replace(old, new)
    write(job := f"examples/recipes/{name}.yaml", text)
    assert not latentmill.run(job).datasets[name].failed
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(latentmill, "Windows", partial(latentmill.Windows, sample=False))
        exec("\n".join(re.findall("(?m)^#     (.*)", text)), names := {"latentmill": latentmill, "np": np})
    return names["windows"]


def assert_same(found, expected):
    """The tolerance allows for storing in float16."""
    expected = torch.as_tensor(expected).float()
    torch.testing.assert_close(found.float(), expected, rtol=1e-3, atol=1e-3 * float(expected.std()))


def as_floats(frames):
    """Map uint8 [T, H, W, 3] to float32 [T, 3, H, W] in 0..1."""
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2) / 255


def resized(frames, size, mode="bilinear"):
    return F.interpolate(frames, size, mode=mode, antialias=True)


def by_pillow(pictures, size):
    return as_floats([picture.resize(size[::-1], Image.BILINEAR) for picture in pictures])


def cast_to_bytes(frames):
    return (frames * 255).byte() / 255


def image_latents(vae, frames):
    return vae.encode(2 * frames - 1).latent_dist.mean * vae.config.scaling_factor


def video_latents(vae, frames):
    """Map [T, 3, H, W] in 0..1 to scaled [C, t, h, w]. LTX keeps its constants among its weights."""
    constants = vae.config if "latents_mean" in vae.config else vae
    mean, std = (torch.as_tensor(x).view(-1, 1, 1, 1) for x in (constants.latents_mean, constants.latents_std))
    return (vae.encode(2 * frames.transpose(0, 1)[None] - 1).latent_dist.mean[0] - mean) / std


def padded_text(model, text, length):
    rows = torch.tensor(plain_embedding(*model, text, length))
    return F.pad(rows, (0, 0, 0, length - len(rows)))


def test_dreamzero():
    vae, text = save_pipeline("wan 2.1", "umt5")
    names = [f"observation.images.{name}_left" for name in ("exterior_image_1", "exterior_image_2", "wrist_image")]
    cameras = {name: draw_video(97, (20, 40), seed=seed) for seed, name in enumerate(names)}
    root = formats.lerobot_v2(Path("data/droid_lerobot"), [{"cameras": cameras, "actions": draw_rows(97, 2)}], "h264")
    formats.write_json(root / "meta/episodes.jsonl", [{"episode_index": 0, "tasks": ["Lift  IT"], "length": 97}])
    write("third_party/dreamzero/groot/vla/model/dreamzero/modules/wan_video_image_encoder.py", CLIP)
    clip = seeded(torch.nn.Conv2d, 3, 5, 8, 8)
    torch.save({"visual": clip.state_dict(), "textual.norm": torch.ones(1)}, "clip.pth")
    checkpoint = "checkpoints/models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth"
    (item,) = load_recipe("dreamzero", {"[176, 320]": "[8, 16]", "[176, 640]": "[8, 32]", checkpoint: "clip.pth"})

    videos = (decoded(root / f"videos/chunk-000/{name}/episode_000000.mp4")[::3, :, :19, 1:39] for name in names)
    left, right, wrist = (cast_to_bytes(resized(frames, (8, 16))) for frames in videos)
    frames = torch.cat([wrist.repeat_interleave(2, -1), torch.cat([left, right], -1)], -2)
    assert_same(item["latents"], video_latents(vae, frames))
    assert_same(item["condition"], video_latents(vae, torch.cat([frames[:1], torch.full_like(frames[1:], 0.5)])))
    assert_same(item["clip_tokens"], clip(2 * frames[:1] - 1).flatten(2).mT)
    template = (ROOT / "examples/recipes/dreamzero.yaml").read_text().partition("template: >-")[2]
    assert_same(item["task_embedding"], padded_text(text, " ".join(template.format(task="lift it").split()), 512))


def test_unified_world_model():
    vae = save_vae(Path("model"), "flux", scaling_factor=0.13025, shift_factor=None)[1]  # SDXL's class and constants
    names = [f"obs.{name}_left" for name in ("exterior_image_1", "exterior_image_2", "wrist_image")]
    arrays = {name: draw_video(19, (18, 32), seed=seed) for seed, name in enumerate(names)}
    actions, buffer = draw_rows(19, 10), zarr.create_group("data/droid/buffer.zarr", zarr_format=2)
    for name, values in (arrays | {"action": actions}).items():
        buffer.create_array(f"data/{name}", data=values)
    buffer.create_array("meta/episode_ends", data=np.array([19]))
    (item,) = load_recipe("unified-world-model", {"[240, 320]": "[24, 32]", "[224, 224]": "[20, 20]"})

    views = (resized(as_floats(arrays[name][17:]), (24, 32))[..., 2:22, 6:26] for name in names)
    assert_same(item["latents"], torch.stack([image_latents(vae, frames).transpose(0, 1) / 3 for frames in views]))
    assert_same(item["actions"], (2 * (actions - actions.min(0)) / np.ptp(actions, axis=0) - 1)[1:17])


def test_ltx_video_trainer():
    vae, (t5, tokenizer) = save_pipeline("ltx", "t5")
    video = formats.write_video(Path("data/videos/clips/a.mp4"), draw_video(27, (40, 64)))
    formats.write_json(Path("data/videos/dataset.json"), [{"caption": "pour it", "media_path": "clips/a.mp4"}])
    (item,) = load_recipe("ltx-video-trainer", {"[768, 768]": "[32, 32]"})

    frames = resized(decoded(video)[:25], (32, 51), "bicubic")[..., 9:41].clamp(0, 1)  # torchvision would start at 10
    assert_same(item["latents"], video_latents(vae, frames).flatten(1).T)
    mask = torch.arange(256) < len(tokenizer("pour it").input_ids)
    rows = torch.tensor(plain_embedding(t5, tokenizer, "pour it", 256, masked=False))
    assert torch.equal(item["task_mask"], mask)
    assert_same(item["task_embedding"], rows * mask[:, None])


def test_diffsynth_studio():
    vae, text = save_pipeline("wan 2.2", "umt5")
    video = formats.write_video(Path("data/videos/a.mp4"), draw_video(52, (36, 64)))
    write("data/videos/metadata.csv", "video,prompt\na.mp4,salt &amp;  pepper\n")
    (item,) = load_recipe("diffsynth-studio", {"[480, 832]": "[32, 48]"})

    pictures = map(Image.fromarray, (decoded(video)[:49] * 255).round().byte().permute(0, 2, 3, 1).numpy())
    assert_same(item["latents"], video_latents(vae, by_pillow(pictures, (32, 57))[..., 4:52]))  # 57 is from 56.9
    assert_same(item["task_embedding"], padded_text(text, "salt & pepper", 512))


def test_tinyworlds():
    write("third_party/tinyworlds/models/video_tokenizer.py", TOKENIZER)
    model = seeded(torch.nn.Conv2d, 3, 5, 4, 4)
    torch.save(model.state_dict(), "tokenizer.pt")
    Path("data").mkdir()
    with h5py.File("data/zelda_frames.h5", "w") as file:
        file.create_dataset("frames", data=(frames := draw_video(15, (16, 16))), compression="lzf")
    windows = load_recipe("tinyworlds", {"checkpoints/video_tokenizer/model_state_dict.pt": "tokenizer.pt"})

    assert len(windows) == 3
    assert torch.equal(windows[2]["latents"], model(2 * as_floats(frames[2::4]) - 1).cumsum(0).argmax(1).flatten(1))


def test_jepa_wms():
    model = seeded(transformers.Dinov2Model, transformers.Dinov2Config(image_size=518, patch_size=14, **SMALL))
    model.save_pretrained("model")
    formats.write_json(Path("model/preprocessor_config.json"), {"size": {"shortest_edge": 256}})
    root, actions = Path("data/pusht_noise/train"), 20 * draw_rows(21, 2)
    video = formats.write_video(root / "obses/episode_000.mp4", draw_video(21, (64, 64)))
    torch.save(torch.tensor(actions)[None], root / "rel_actions.pth")
    write(root / "seq_lengths.pkl", pickle.dumps([21]))
    (item,) = load_recipe("jepa-wms", {"[224, 224]": "[42, 42]"})

    frames = (F.interpolate(decoded(video)[:20:5], 42, mode="bilinear") - MEAN) / STD
    assert_same(item["latents"], like_torch_hub(model)(frames).last_hidden_state[:, 1:])
    assert_same(item["actions"], ((actions[:20] / 100 - [-0.0087, 0.0068]) / [0.2019, 0.2002]).reshape(4, 10))


def test_nwm():
    vae = save_vae(Path("model"), "flux", scaling_factor=0.18215, shift_factor=None)[1]
    xy, yaw = draw_rows(68, 2), draw_rows(68)
    for index, frame in enumerate(draw_video(68, (24, 32))):
        write(f"data/recon/walk/{index}.jpg", formats.picture(frame))
    write("data/recon/walk/traj_data.pkl", pickle.dumps({"position": xy.astype(object), "yaw": yaw.astype(object)}))
    write("data_splits/recon/train/traj_names.txt", "walk\n")
    (item,) = load_recipe("nwm", {"[224, 224]": "[12, 12]"})

    pictures = (Image.open(f"data/recon/walk/{index}.jpg") for index in range(68))
    assert_same(item["latents"], image_latents(vae, by_pillow(pictures, (12, 12))))
    ahead = ((xy[4:] - xy[3]) @ [1, 1j]) * np.exp(-1j * yaw[3]) / 0.25
    turns = np.angle(np.exp(1j * (yaw[4:] - yaw[3])))
    assert_same(item["actions"], np.column_stack([(ahead.real + 2.5) / 3.75 - 1, ahead.imag / 4, turns]))


def test_cosmos_predict2():
    vae, _ = save_pipeline("wan 2.1")
    video = formats.write_video(Path("data/bridge/videos/train/0/rgb.mp4"), draw_video(14, (24, 32)))
    state, gripper = 0.3 * draw_rows(14, 7), draw_rows(14)
    notes = {"action": draw_rows(13, 7), "state": state, "continuous_gripper_state": gripper}
    formats.write_json(Path("data/bridge/annotation/train/0.json"), notes)
    _, item = load_recipe("cosmos-predict2", {"[480, 640]": "[16, 24]"})

    assert_same(item["latents"], video_latents(vae, cast_to_bytes(resized(decoded(video)[1:], (16, 24)))))
    before, after = (Rotation.from_euler("xyz", rows[:, 3:6]) for rows in (state[1:-1], state[2:]))
    moves = [before.inv().apply(np.diff(state[1:, :3], axis=0)), (before.inv() * after).as_euler("xyz")]
    assert_same(item["actions"], np.column_stack([20 * np.hstack(moves), gripper[2:]]))
