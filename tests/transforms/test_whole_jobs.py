"""Pixel, time and condition keys together: with real VAEs, on videos, and in the commands that read a dataset."""

import json

import numpy as np
import pytest

import latentmill
from latentmill.core.recipe import Recipe
from latentmill.pipeline.planning.jobs import load_job, recipe_of
from latentmill.pipeline.worker import encoded_episode
from latentmill.sources.filetypes import frame_chunks
from latentmill.transforms.framing import CameraJoiner
from support import formats
from support.calls import IDENTITY, SUMS, assert_close, command, job, publish
from support.data import draw_many, write_folders
from support.reports import pixels_of, players_in
from support.vaes import save_vae


def test_conditions_and_single_frames_equal_the_vaes_own(tmp_path, out, monkeypatch):
    monkeypatch.setattr(encoded_episode, "STREAMED_BYTES", 0)
    tiny, _ = save_vae(tmp_path / "model", "wan 2.1")
    [episode] = episodes = tiny.episodes(9)
    keys = {"grey": {"condition": "first_frame", "chunk_frames": 4}, "frame": {"condition": "frame"}}
    datasets = {name: tiny.dataset | own for name, own in (keys | {"each": {"each_frame": True}}).items()}
    latentmill.run(job(write_folders(tmp_path / "source", episodes), out) | {"datasets": datasets})
    alone = np.concatenate([tiny.expected({"frames": frame[None]})["mu"] for frame in episode["frames"]])
    greyed = np.concatenate([episode["frames"][:1], np.full((8, *tiny.size, 3), 127.5)], dtype=np.float32)
    whole = tiny.expected(episode)["mu"]
    expected = {
        "grey": {"mu": whole, "condition": tiny.expected({"frames": greyed})["mu"]},
        "frame": {"mu": whole, "condition": alone[:1]},
        "each": {"mu": alone},
    }
    for name, fields in expected.items():
        cache = latentmill.open(out / name)
        for found in (cache[0], cache.encoder()(episode["frames"])):
            for field, values in fields.items():
                assert_close(found[field], values, atol=1e-4)
    assert cache[0]["steps"].tolist() == list(range(9))
    assert cache.decoder()(cache[0]["mu"]).shape == episode["frames"].shape
    assert command("verify", out / "frame", "--parity", 1).exit_code == 0


def test_parity_and_the_report_know_every_key(tmp_path, out):
    tiny, _ = save_vae(tmp_path / "model", "flux")
    episodes = [{"a": own["frames"], "b": 255 - own["frames"], "actions": own["actions"]} for own in draw_many(12, 13)]
    dataset = tiny.dataset | {
        "cameras": {"a": {"crop": [0, 0, 8, 8]}, "b": {"crop": [8, 8, 8, 8], "normalize": {"mean": 0.4, "std": 0.3}}},
        "tile": [["a", "b"]],
        "augment": {"views": 1, "color": 0.1},
        "clip": {"frames": 3, "stride": 2, "last": "pad"},
        "condition": "frame",
    }
    source = write_folders(tmp_path / "source", episodes)
    cache = publish(source, out, dataset, cameras=["a", "b"], fps=20, recorded_fps=30)
    assert command("verify", cache.uri, "--parity", 2).exit_code == 0
    assert command("report", cache.uri, "--out", tmp_path / "page.html").exit_code == 0
    [screen] = players_in(tmp_path / "page.html")["ep_0"]["screens"]
    shown = pixels_of(screen["seen"][screen["frames"].index(3)])
    np.testing.assert_array_equal(shown, np.hstack([episodes[0]["a"][3, :8, :8], episodes[0]["b"][3, 8:, 8:]]))


@pytest.mark.parametrize("as_yuv", [False, True])
def test_tiled_videos_are_read_in_step(tmp_path, out, monkeypatch, as_yuv):
    monkeypatch.setattr("latentmill.pipeline.worker.model.YUV_DEVICES", ("cpu",) * as_yuv)
    monkeypatch.setattr(frame_chunks, "CHUNK_BYTES", 2 * 64 * 96 * 3)
    held, add = [], CameraJoiner.add

    def counting_add(joiner, *arguments):
        held.append(max(map(len, joiner._held.values())))
        return add(joiner, *arguments)

    monkeypatch.setattr(CameraJoiner, "add", counting_add)
    [episode] = episodes = formats.counting(30, sizes=((64, 96), (32, 96)))
    source = formats.lerobot_v2(tmp_path / "source", episodes, "h264")
    stored = publish(source, out, IDENTITY | {"tile": [["cam0"], ["cam1"]]}, fps=5)[0]
    whole = np.concatenate(list(episode["cameras"].values()), axis=1)[::2]
    np.testing.assert_array_equal(stored["latents"][:, :, 4::8] > 127, whole[:, :, 4::8] > 127)
    assert max(held) == 1


@pytest.mark.parametrize("write", [formats.robomimic, formats.aloha, formats.replay_buffer, formats.rlds])
def test_cameras_that_share_a_file_can_be_tiled(tmp_path, out, write):
    [episode] = episodes = formats.counting(20, sizes=((64, 96), (32, 96)))
    (tmp_path / "source").mkdir()
    source = write(tmp_path / "source", episodes)
    cameras = publish(source, out / "apart").cameras
    stored = publish(source, out, IDENTITY | {"tile": [[camera] for camera in cameras]})[0]
    whole = np.concatenate(list(episode["cameras"].values()), axis=1)
    np.testing.assert_array_equal(stored["latents"][:, :, 4::8] > 127, whole[:, :, 4::8] > 127)


def test_a_job_file_cuts_lerobot_episodes_at_their_spans(tmp_path, out):
    source = formats.lerobot_v2(tmp_path / "source", formats.counting(12), "h264")
    spans = [{"start_frame": 0, "end_frame": 5, "action_text": "reach"}, {"start_frame": 5, "end_frame": 12}]
    listed = {"episode_index": 0, "tasks": ["pick"], "length": 12, "action_config": spans}
    (source / "meta/episodes.jsonl").write_text(json.dumps(listed))
    (tmp_path / "job.yaml").write_text(f"""
source: {{path: source, fps: 5}}
store: {out}
datasets:
  set:
    encoder: python
    factory: support.models:identity
    segments: action_config
    resize: [8, 8]
    antialias: false
    cameras:
      cam0:
      cam1: {{resize: [8, 16]}}
    tile: [[cam0, null], [cam1]]
""")
    assert command("run", tmp_path / "job.yaml").exit_code == 0
    cache = latentmill.open(out / "set")
    assert (cache.episode_ids, cache.episodes["task"].tolist()) == (["0#0", "0#6"], ["reach", "pick"])
    assert cache[1]["latents"].shape == (3, 3, 16, 16)
    assert cache[1]["actions"][cache[1]["steps"], 0].tolist() == [6, 8, 10]


def test_a_tiled_frame_that_the_vae_cannot_take_is_refused(tmp_path, out):
    tiny, _ = save_vae(tmp_path / "model", "dc-ae")
    dataset = tiny.dataset | {"tile": [["frames", None]], "resize": [8, 5]}
    with pytest.raises(latentmill.Error, match=r"multiples of 4, and the frames are 8 x 10.*`tile`"):
        publish(write_folders(tmp_path / "source", draw_many(2)), out, dataset)


def hash_of(dataset, **source):
    checked = load_job(job("source", "store", SUMS | dataset, **source))
    recipe = recipe_of(checked.datasets["set"], checked, None)
    assert Recipe.model_validate_json(recipe.model_dump_json()).hash == recipe.hash
    return recipe.hash


def test_every_key_changes_the_hash_unless_it_is_at_its_default():
    changes = [
        {},
        *({"crop": [0, left, 4, 4]} for left in (0, 1)),
        *({"resize": size} for size in (8, [8, 4], [8, [4, 4]], [[8, 8], 4])),
        *({"fit": fit} for fit in ("pad", "keep")),
        *({"kernel": kernel} for kernel in ("area", "bilinear")),
        *({"antialias": value} for value in (True, False)),
        *({"normalize": {"mean": 0, "std": std}} for std in (1, 2)),
        *({"cameras": value} for value in (["a"], ["b"], {"a": {"resize": 8}})),
        *({"tile": rows} for rows in ([["a", "b"]], [["b", "a"]], [["a", "b", None]])),
        *({"augment": {"views": 1, "crop": 0.9} | own} for own in ({}, {"views": 2}, {"crop": 0.8}, {"color": 0.1})),
        *({"clip": {"frames": 4} | own} for own in ({}, {"stride": 2}, {"count": 1}, {"last": "pad"})),
        *({"segments": value} for value in ("a", {"key": "a", "end": "to"})),
        *({"condition": kind} for kind in ("frame", "first_frame")),
        {"each_frame": True},
    ]
    hashes = [*map(hash_of, changes), hash_of({}, fps=5), hash_of({}, fps=6), hash_of({}, fps=5, recorded_fps=30)]
    assert len(set(hashes)) == len(hashes)
    defaults = {"clip": {"frames": 4, "stride": 1, "last": "keep"}, "each_frame": False}
    assert hash_of(defaults) == hash_of({"clip": {"frames": 4}})


def test_a_recipe_with_the_earlier_keys_keeps_its_hash():
    keys = {"encoder": "vit", "revision": 1, "weights": "ab", "options": {}, "dtype": "float16", "precision": "auto"}
    assert Recipe(**keys, resize=224, fit="crop", clip={"frames": 4}).hash == "c7304060d9c9b6806ac6f3b419f299ec"
