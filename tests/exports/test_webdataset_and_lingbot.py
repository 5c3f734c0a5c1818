"""The two layouts that hold several cameras and text, read as their own loaders read them."""

import io
import json
import re
import tarfile

import numpy as np
import pytest
import torch

from latentmill.exports import tar_layout
from support import formats
from support.calls import SUMS, command, job, publish, run
from support.data import sums_of
from support.text import plain_embedding, save_text_model
from support.vaes import save_vae

KEYS = ["observation.images.High", "observation.images.wrist"]


def write_source(root, lengths, spans=None):
    random = np.random.default_rng(0)
    episodes = [
        {
            "cameras": {key: random.integers(0, 256, (length, 16, 24, 3), np.uint8) for key in KEYS},
            "actions": np.stack([np.arange(length)] * 2, 1).astype(np.float32),
        }
        for length in lengths
    ]
    formats.lerobot_v2(root, episodes, codec=None)
    listed = [{"episode_index": n, "tasks": ["lift " + "abc"[n]], "length": size} for n, size in enumerate(lengths)]
    for entry, own in zip(listed, spans or (), strict=False):
        entry["action_config"] = [{"start_frame": a, "end_frame": b, "action_text": text} for a, b, text in own]
    formats.write_json(root / "meta/episodes.jsonl", listed)
    return episodes


def samples_in(path):
    """WebDataset's convention: consecutive members with the same name up to the first dot make one sample."""
    samples = []
    with tarfile.open(path, "r|") as tar:
        for member in tar:
            key, suffix = re.fullmatch(r"((?:.*/)?[^.]+)\.([^/]*)", member.name).groups()
            if not samples or samples[-1]["__key__"] != key:
                samples.append({"__key__": key})
            data = tar.extractfile(member).read()
            samples[-1][suffix.lower()] = json.loads(data) if suffix == "json" else np.load(io.BytesIO(data))
    return samples


def test_webdataset(tmp_path, out, monkeypatch):
    monkeypatch.setattr(tar_layout, "TAR_BYTES", 400)
    episodes, text = write_source(tmp_path / "source", [3, 9, 4]), save_text_model(tmp_path / "text", "t5")
    cache = publish(tmp_path / "source", out, SUMS | {"text": {"weights": tmp_path / "text"}})
    assert command("export", cache.uri, folder := tmp_path / "tars", "--layout", "webdataset").exit_code == 0
    index = json.loads((folder / "dataset.json").read_text())
    tars = [samples_in(folder / shard["url"]) for shard in index["shardlist"]]
    assert list(map(len, tars)) == [shard["nsamples"] for shard in index["shardlist"]] == [2, 1]
    for number, (sample, episode) in enumerate(zip([*tars[0], *tars[1]], episodes, strict=True)):
        assert (sample["json"]["id"], sample["json"]["task"]) == (str(number), "lift " + "abc"[number])
        np.testing.assert_array_equal(sample["actions.npy"], episode["actions"], strict=True)
        for key in KEYS:
            np.testing.assert_array_equal(sample[index["members"][f"latents.{key}"]], sums_of(episode["cameras"][key]))
        expected = plain_embedding(*text, sample["json"]["task"], 16)
        np.testing.assert_allclose(sample["task_embedding.npy"], expected, atol=1e-5)
    np.testing.assert_allclose(np.load(folder / "empty_task_embedding.npy"), plain_embedding(*text, "", 4), atol=1e-5)
    assert index["statistics"]["actions"]["max"] == [8, 8]


class Lingbot:
    def __init__(self, folder):
        self.folder, self.source = folder, folder / "source"
        _, self.vae = save_vae(folder / "vae", "wan 2.1")
        self.text = save_text_model(folder / "text", "umt5")
        self.keys = {"encoder": "diffusers", "weights": folder / "vae", "dtype": "float32", "precision": "float32"}
        self.keys["text"] = {"weights": folder / "text"}

    def export(self, keys=None, **source):
        cameras = {"high": KEYS[0], "wrist": "wrist"}
        uri = run(job(self.source, self.folder / "out", self.keys | (keys or {}), cameras=cameras, **source)).uri
        return command("export", uri, self.source, "--layout", "lingbot")

    def assert_loads(self, episodes, stride):
        """Find each span's files as LingBot-VA's loader does, and compare them with its server's own steps."""
        mean, std = (torch.tensor(self.vae.config[f"latents_{name}"]) for name in ("mean", "std"))
        for line in (self.source / "meta/episodes.jsonl").read_text().splitlines():
            index = (entry := json.loads(line))["episode_index"]
            for span, key in ((span, key) for span in entry["action_config"] for key in KEYS):
                start, end = span["start_frame"], span["end_frame"]
                name = f"latents/chunk-{index // 2:03d}/{key}/episode_{index:06d}_{start}_{end}.pth"
                found = torch.load(self.source / name, weights_only=True)
                ids = list(range(start, end, stride))
                assert found["frame_ids"] == (ids := ids[: (len(ids) - 1) // 4 * 4 + 1])
                video = torch.from_numpy(episodes[index]["cameras"][key][ids]).permute(3, 0, 1, 2)[None] / 127.5 - 1
                with torch.no_grad():
                    expected = (self.vae.encode(video)[0].mean[0].permute(1, 2, 3, 0) - mean) / std
                shape = [found[f"latent_{side}"] for side in ("num_frames", "height", "width")]
                assert found["latent"].dtype == found["text_emb"].dtype == torch.bfloat16
                torch.testing.assert_close(found["latent"].float().reshape(*shape, -1), expected, rtol=2**-8, atol=1e-4)
                self.assert_text(found["text_emb"], span["action_text"])
        self.assert_text(torch.load(self.source / "empty_emb.pt", weights_only=True), "")

    def assert_text(self, found, text):
        tokens = torch.from_numpy(plain_embedding(*self.text, text, 32))
        expected = torch.cat([tokens, torch.zeros(512 - len(tokens), 8)])
        torch.testing.assert_close(found.float(), expected, rtol=2**-8, atol=1e-4)


@pytest.fixture
def lingbot(tmp_path):
    return Lingbot(tmp_path)


def test_lingbot_with_one_span_for_each_episode(lingbot):
    lengths = [10, 14, 18]  # the second has a padded last step
    episodes = write_source(
        lingbot.source, lengths, [[(0, n, "lift " + c)] for n, c in zip(lengths, "abc", strict=True)]
    )
    assert lingbot.export(frame_stride=2).exit_code == 0
    lingbot.assert_loads(episodes, 2)


def test_lingbot_with_segments(lingbot):
    episodes = write_source(lingbot.source, [26], [[(0, 12, "reach"), (12, 26, "pull")]])
    assert lingbot.export({"segments": "action_config"}, frame_stride=2).exit_code == 0
    lingbot.assert_loads(episodes, 2)


def test_lingbot_refuses_unevenly_spaced_frames(lingbot):
    write_source(lingbot.source, [24])
    assert "needs evenly spaced frames" in lingbot.export(fps=formats.FPS * 0.4).stderr


@pytest.mark.parametrize(
    ("length", "spans", "keys", "message"),
    [
        (9, None, {"text": None}, "needs text embeddings"),
        (4, None, {}, "needs 5 frames in each span"),
        (10, [[(0, 5, "a"), (5, 10, "b")]], {}, "segments: action_config"),
    ],
)
def test_lingbot_refuses_what_its_loader_would_skip(lingbot, length, spans, keys, message):
    write_source(lingbot.source, [length], spans)
    assert message in lingbot.export(keys).stderr
    assert not (lingbot.source / "empty_emb.pt").exists()
