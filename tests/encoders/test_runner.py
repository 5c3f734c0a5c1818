"""Batching, memory and precision."""

import itertools
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import latentmill
from latentmill.core.recipe import Recipe
from latentmill.encoders.encoder import Encoder
from latentmill.encoders.runtime import precision
from latentmill.encoders.runtime.runner import Runner
from latentmill.pipeline.encoding import writer
from latentmill.transforms.resize import Resize
from support.calls import SUMS, command, job, publish, run
from support.data import draw, draw_many, sums_of, write_folders
from support.models import Lambda

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
RECIPE = Recipe(encoder="python", revision=1, weights=None, options={}, dtype="float32", precision="auto")
FAMILIES = {
    "lewm": {"weights": "lewm/model", "resize": "none"},
    "cosmos": {"weights": "cosmos/encoder_state.pt"},
    "navdreams": {"weights": "navdreams/transformer", "output": "sequence"},
    "gaussian": {"weights": "vae/vae.pt"},
    "vq": {"weights": "vq/iris_last.pt"},
}


def encode(function, episodes, device, batch_size):
    encoder = Encoder(Lambda(lambda frames: {"latents": function(frames)}), Resize(), reentrant=False)
    with closing(Runner(encoder, RECIPE, torch.device(device), batch_size)) as runner:
        tracks = [runner.track(len(episode["frames"]), {}) for episode in episodes]
        for track, episode in zip(tracks, episodes, strict=True):
            track.feed(episode["frames"])
        runner.flush()
        return [track.result()["latents"] for track in tracks]


@pytest.mark.parametrize("device", DEVICES)
def test_batches_are_packed_across_episodes_and_reach_the_device_as_bytes(device):
    batches, episodes = [], draw_many(3, 1, 9, 4)
    outputs = encode(lambda x: batches.append((len(x), x.dtype)) or x.sum((2, 3)), episodes, device, 5)
    assert sorted(batches) == [(size, torch.uint8) for size in (2, 5, 5, 5)]
    for output, episode in zip(outputs, episodes, strict=True):
        np.testing.assert_array_equal(output, sums_of(episode["frames"]))


@pytest.mark.parametrize("device", DEVICES)
def test_the_batch_shrinks_for_good_after_memory_runs_out(device):
    refused = []

    def model(frames, fits=5):
        if len(frames) > fits:
            refused.append(len(frames))
            raise torch.OutOfMemoryError
        return frames.sum((2, 3))

    [output] = encode(model, episodes := draw_many(70), device, 16)
    np.testing.assert_array_equal(output, sums_of(episodes[0]["frames"]))
    assert refused == [16, 8]
    with pytest.raises(latentmill.Error, match="out of memory on one frame"):
        encode(lambda frames: model(frames, fits=0), episodes, device, 16)


def family_latents(reference, family, episodes, precision="float32", **flags):
    dataset = FAMILIES[family] | {"encoder": family, "dtype": "float32", "precision": precision}
    dataset["weights"] = reference / dataset["weights"]
    with tempfile.TemporaryDirectory() as scratch:
        uri = run(job(write_folders(Path(scratch, "source"), episodes), scratch, dataset), **flags).uri
        return [next(iter(episode.values())) for episode in latentmill.open(uri)]


def with_states(length, seed):
    episode = draw(length, seed)
    return {"frames": episode["frames"], "actions": episode["state"], "robotstates": episode["actions"]}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=6)
@given(st.lists(st.integers(1, 45), min_size=2, max_size=4), st.integers(1, 50), st.integers(1, 3), st.data())
def test_latents_depend_on_no_batch_shard_or_neighbour(reference, family, device, lengths, batch, shard, data):
    episodes = [with_states(length, seed) for seed, length in enumerate(lengths)]
    index = data.draw(st.integers(0, len(lengths) - 1))
    [alone] = family_latents(reference, family, [episodes[index]], device="cpu")
    with mock.patch.object(writer, "SHARD_EPISODES", shard):
        together = family_latents(reference, family, episodes, batch_size=batch, device=device)[index]
    # These LeWM weights magnify float32 rounding a hundredfold.
    np.testing.assert_allclose(
        together, alone, rtol=1e-3 if family == "lewm" else 0, atol=2e-3 if family == "lewm" else 1e-4
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_within_the_tolerance_where_there_is_a_choice(reference, family, monkeypatch):
    episodes = [with_states(9, seed) for seed in range(2)]
    exact = np.concatenate(family_latents(reference, family, episodes)).astype(float)
    monkeypatch.setattr(precision, "native_precisions", lambda device: ["float16"])
    monkeypatch.setattr(precision, "time", each_try_is_faster())
    chosen = np.concatenate(family_latents(reference, family, episodes, precision="auto"))
    assert np.sqrt(np.mean((chosen - exact) ** 2)) <= 0.012 * np.sqrt(exact.var(0).mean())


def each_try_is_faster():
    ticks = itertools.count(1)
    return mock.Mock(perf_counter=lambda: -1 / next(ticks))


def test_a_run_leaves_torch_s_settings_as_they_were(tmp_path, out):
    def settings():
        return torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.conv.fp32_precision

    before = settings()
    with precision.without_tf32():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    Runner(Encoder(torch.nn.Identity(), Resize()), RECIPE, torch.device("cpu")).close()
    publish(write_folders(tmp_path / "source", draw_many(3)), out)
    assert settings() == before


@pytest.mark.parametrize(
    ("errors", "seconds", "chosen"),
    [
        ({"float16": 0.006, "bfloat16": 0.048}, {"float32": 0.06, "float16": 0.03}, "float16"),
        ({"float16": 0.006, "bfloat16": 0.007}, {"float32": 0.06, "float16": 0.03}, "bfloat16"),
        ({"float16": np.nan, "bfloat16": 0.02}, {"float32": 0.06}, "float32"),
        ({"float16": 0.001, "bfloat16": 0.001}, {"float16": 0.03, "bfloat16": 0.03}, "float32"),
    ],
)
def test_auto_takes_the_fastest_precision_whose_error_is_small_next_to_the_variation(errors, seconds, chosen):
    random, clock = np.random.default_rng(0), [0.0]
    exact = 1000 + random.normal(size=(32, 64))  # what the frames share hides any error from cosine similarity

    def model(name):
        clock[0] += seconds.get(name, 0.01)
        return {"latents": exact + errors.get(name, 0) * random.normal(size=exact.shape)}

    with mock.patch.object(time, "perf_counter", lambda: clock[0]):
        assert precision.choose(model, ["float16", "bfloat16"]) == chosen


def test_tokens_and_frames_that_do_not_vary_stay_in_float32():
    for outputs in (np.arange(12).reshape(4, 3), np.ones((4, 3))):
        assert precision.choose(lambda _, outputs=outputs: {"latents": outputs}, ["float16"]) == "float32"


def test_the_chosen_precision_is_used_and_recorded(tmp_path, out, monkeypatch):
    monkeypatch.setattr(precision, "native_precisions", lambda device: ["float16"])
    monkeypatch.setattr(precision, "time", each_try_is_faster())
    source = write_folders(tmp_path / "source", draw_many(9, 9))
    dataset = SUMS | {"factory": "support.models:convolutional", "input": "float"}
    exact, fast = publish(source, out / "a", dataset | {"precision": "float32"}), publish(source, out / "b", dataset)
    assert 0 < np.abs(fast[0]["latents"] - exact[0]["latents"]).max() < 2e-3
    assert '"precision":"float16"' in next(out.glob("b/set/receipts/*")).read_text()
    assert "computed in  float16" in command("show", fast.uri).stdout


def test_a_precision_that_the_hardware_only_emulates_is_refused(tmp_path, out, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    with pytest.raises(latentmill.Error, match="not native to this CPU"):
        run(job(write_folders(tmp_path / "source", draw_many(2)), out, SUMS | {"precision": "bfloat16"}), device="cpu")
