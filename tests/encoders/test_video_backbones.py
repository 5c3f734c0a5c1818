"""V-JEPA 2 and VideoMAE against transformers. Their first step holds two frames, where a VAE's holds one."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import latentmill
from support.calls import assert_close, command, job, publish, run
from support.checkpoints import EXACT, MEAN, SMALL, STD, seeded
from support.data import draw_many, write_folders

SIDE = 32


def save_vjepa(folder):
    predictor = {"pred_hidden_size": 12, "pred_num_attention_heads": 1, "pred_num_hidden_layers": 1}
    config = transformers.VJEPA2Config(crop_size=SIDE, frames_per_clip=8, **SMALL, **predictor)
    (model := seeded(transformers.VJEPA2Model, config)).save_pretrained(folder)
    (folder / "video_preprocessor_config.json").write_text(json.dumps({"crop_size": {"height": SIDE, "width": SIDE}}))
    return model, EXACT | {"encoder": "transformers", "weights": folder, "output": "patches"}


def save_videomae(folder):
    config = transformers.VideoMAEConfig(image_size=SIDE, num_frames=8, intermediate_size=32, **SMALL)
    (model := seeded(transformers.VideoMAEModel, config)).save_pretrained(folder)
    processor = transformers.VideoMAEImageProcessorPil(size={"shortest_edge": SIDE}, crop_size=SIDE)
    processor.save_pretrained(folder)
    return model, processor, EXACT | {"encoder": "transformers", "weights": folder, "clip": {"frames": 8}}


@torch.no_grad()
def test_vjepa_2_equals_transformers(tmp_path, out):
    model, dataset = save_vjepa(tmp_path / "model")
    episodes = draw_many(8, 5, 1, size=(36, 48))  # its processor scales the short side to 36, and keeps the centre
    report = run(job(write_folders(tmp_path / "source", episodes), out, dataset))
    cache = latentmill.open(report.uri)
    assert [stored["steps"].tolist() for stored in cache] == [[1, 3, 5, 7], [1, 3, 4], [0]]
    for stored, episode, rows in zip(cache, episodes, [range(8), [0, 1, 2, 3, 4, 4], [0]], strict=True):
        pixels = torch.from_numpy(episode["frames"][rows, 2:34, 8:40]).permute(0, 3, 1, 2) / 255
        expected = model.get_vision_features(((pixels - MEAN) / STD)[None]).view(-1, 4, 32)
        assert_close(stored["latents"], expected, atol=1e-4)
    np.testing.assert_allclose(cache.encoder()(episodes[1]["frames"])["latents"], cache[1]["latents"], atol=1e-5)
    assert cache.recipe["causal"] is False
    assert any("not causal" in warning for warning in report.warnings)
    assert command("verify", cache.uri).exit_code == 0


@torch.no_grad()
def test_videomae_equals_transformers_and_fills_a_short_last_clip(tmp_path, out):
    model, processor, dataset = save_videomae(tmp_path / "model")
    [episode] = draw_many(11, size=(SIDE, 40))
    cache = publish(write_folders(tmp_path / "source", [episode]), out, dataset)
    for stored, rows, steps in zip(cache, [range(8), [8, 9, *[10] * 6]], [4, 2], strict=True):
        inputs = processor([Image.fromarray(frame) for frame in episode["frames"][rows]], return_tensors="pt")
        expected = model(**inputs).last_hidden_state.view(4, 4, 32).mean(1)[:steps]
        assert_close(stored["latents"], expected, atol=1e-4)


@pytest.mark.parametrize("save", [save_vjepa, save_videomae])
def test_frames_that_share_a_batch_equal_each_frame_alone(tmp_path, out, save):
    dataset = save(tmp_path / "model")[-1] | {"each_frame": True, "clip": None}
    source = write_folders(tmp_path / "source", draw_many(3, size=(36, 48)))
    alone, joined = (latentmill.open(run(job(source, out / str(n), dataset), batch_size=n).uri) for n in (1, 3))
    assert_close(joined[0]["latents"], alone[0]["latents"], atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"clip": None}, "clip: {frames: 8}"),
        ({"resize": [48, 48]}, r"\(32, 32\)"),
        ({"output": "cls"}, "patches or mean"),
    ],
)
def test_keys_that_do_not_fit_are_refused_with_the_fix(tmp_path, out, keys, advice):
    *_, dataset = save_videomae(tmp_path / "model")
    with pytest.raises(latentmill.Error, match=advice):
        run(job(write_folders(tmp_path / "source", draw_many(2)), out, dataset | keys))
    assert not out.exists()


@pytest.mark.parametrize(("alignment", "stride"), [("leaving", 1), ("arriving", 1), ("leaving", 3)])
def test_windows_start_on_the_row_where_the_first_step_ends(tmp_path, out, alignment, stride):
    _, dataset = save_vjepa(tmp_path / "model")
    [episode] = draw_many(7 * stride)
    source = write_folders(tmp_path / "source", [episode])
    cache = publish(source, out, dataset, alignment=alignment, frame_stride=stride, columns=["state"])
    windows = latentmill.Windows(cache, 1, allow_non_causal=True)
    assert len(windows) == 2  # the fourth step was filled with a repeated frame
    for step, window in enumerate(windows[index] for index in range(2)):
        start, stop, shift = (2 * step + 1) * stride, (2 * step + 3) * stride, alignment == "arriving"
        np.testing.assert_array_equal(window["latents"], cache[0]["latents"][step : step + 2])
        np.testing.assert_array_equal(window["actions"][0], episode["actions"][start + shift : stop + shift])
        np.testing.assert_allclose(window["state"], episode["state"][[start, stop]], rtol=1e-6)
