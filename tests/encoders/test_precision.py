"""`precision`, `tolerance` and TF32."""

import json
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch

import latentmill
from latentmill.encoders.encoder import Model
from latentmill.encoders.runtime import calibration, precision
from latentmill.encoders.runtime.runner import Runner
from latentmill.pipeline.planning.jobs import find_weights, load_job, recipe_of
from latentmill.pipeline.worker import model
from latentmill.report.summary import dataset_summary
from support import checkpoints
from support.calls import SUMS, command, counts, job, joined, publish, run
from support.data import draw, draw_many, write_folders
from support.needs import DEVICES
from support.vaes import save_vae

CONVOLUTIONAL = SUMS | {"factory": "support.models:convolutional", "input": "float"}


@pytest.fixture
def fast_float16(monkeypatch):
    """As on a GPU. The arithmetic is real, and only the timing is made up."""
    monkeypatch.setattr(precision, "native_precisions", lambda device: ["float16"])
    monkeypatch.setattr(calibration._Probe, "seconds", lambda probe, name: {"float32": 3, "float16": 1}[name])


@pytest.mark.parametrize(
    ("trials", "tolerance", "chosen"),
    [
        ({"tf32": (0.004, 3), "float16": (0.006, 6), "bfloat16": (0.048, 6.1)}, 0.01, "float16"),
        ({"tf32": (0.004, 3), "float16": (0.02, 6), "bfloat16": (0.1, 6.1)}, 0.01, "tf32"),
        ({"tf32": (0.004, 3), "float16": (0.02, 6), "bfloat16": (0.1, 6.1)}, 0.2, "float16"),
        ({"float16": (0.006, 2), "bfloat16": (0.007, 6)}, 0.01, "bfloat16"),
        ({"float16": (0.001, 1.05), "bfloat16": (0.001, 0.3)}, 0.01, "float32"),
    ],
)
def test_auto_takes_the_fastest_within_the_tolerance_and_no_error_for_nothing(trials, tolerance, chosen):
    trials = [{"precision": name, "error": error, "speedup": speedup} for name, (error, speedup) in trials.items()]
    assert precision.choose(trials, tolerance) == chosen


def test_the_error_is_measured_against_the_variation_between_frames():
    random = np.random.default_rng(0)
    exact = 1000 + random.normal(size=(320, 64))  # what the frames share hides any error from cosine similarity
    noisy = exact + 0.05 * random.normal(size=exact.shape)
    assert precision.relative_error({"": noisy}, {"": exact}) == pytest.approx(0.05, rel=0.03)
    assert precision.relative_error({"": noisy * np.nan}, {"": exact}) == np.inf
    assert precision.relative_error({"": np.ones((4, 3))}, {"": np.ones((4, 3))}) == np.inf


def test_the_chosen_precision_is_used_recorded_and_explained(tmp_path, out, fast_float16):
    source = write_folders(tmp_path / "source", draw_many(9, 9))
    exact = publish(source, out / "a", CONVOLUTIONAL | {"precision": "float32"})
    report = run(job(source, out, CONVOLUTIONAL))
    assert 0 < np.abs(latentmill.open(report.uri)[0]["latents"] - exact[0]["latents"]).max() < 2e-3
    assert "computed in  float16" in command("show", report.uri).stdout
    said = " ".join(dataset_summary(report, dry_run=False))
    assert "Encoded on cpu in float16 by" in said
    assert "3.0 times as fast as float32, with an error of 0." in said


def test_a_tighter_tolerance_encodes_again_and_the_summary_says_what_a_looser_one_gains(tmp_path, out, fast_float16):
    run(spec := job(source := write_folders(tmp_path / "source", draw_many(9, 9)), out, CONVOLUTIONAL))
    report = run(spec, overrides={"datasets.set.tolerance": "0.0001%"})
    assert counts(report) == (2, 0, 0, 0)
    exact = publish(source, out / "a", CONVOLUTIONAL | {"precision": "float32"})
    np.testing.assert_allclose(joined(latentmill.open(report.uri), "latents"), joined(exact, "latents"), atol=1e-6)
    assert "With `tolerance: 0.01` the model would run 3.0 times as fast" in " ".join(dataset_summary(report, False))


def test_on_a_fixed_camera_the_probe_sees_the_whole_episodes(tmp_path, out, fast_float16, monkeypatch):
    """Each episode starts on the same still picture, against whose variation any error would be too large."""
    monkeypatch.setattr(model, "PROBE_SHARE", 1)
    episodes = draw_many(90, 90)
    for episode in episodes:
        episode["frames"][:60] = draw(1)["frames"]
    [worker] = run(job(write_folders(tmp_path / "source", episodes), out, CONVOLUTIONAL)).workers.values()
    assert worker["precision"] == "float16"


def test_it_is_timed_at_the_real_batch_size(tmp_path, out, monkeypatch):
    timed, full_batch = [], calibration._Probe.full_batch
    monkeypatch.setattr(precision, "native_precisions", lambda device: ["float16"])
    monkeypatch.setattr(calibration._Probe, "full_batch", lambda probe: timed.append(full_batch(probe)) or timed[-1])
    run(job(write_folders(tmp_path / "source", draw_many(3)), out, CONVOLUTIONAL), batch_size=50)
    assert [len(frames) for frames in timed] == [50, 50]


@pytest.mark.slow
@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_every_family_keeps_within_the_tolerance_where_there_is_a_choice(tmp_path, out, family, fast_float16):
    tiny = checkpoints.FAMILIES[family](tmp_path / "weights")
    source = write_folders(tmp_path / "source", episodes := tiny.episodes(5, 5))
    cache = publish(source, out, tiny.dataset | {"precision": "auto"})
    for name in tiny.expected(episodes[0]):
        exact = np.concatenate([tiny.expected(episode)[name] for episode in episodes]).astype(float)
        assert np.sqrt(np.mean((joined(cache, name) - exact) ** 2)) <= 0.015 * np.sqrt(exact.var(0).mean())


def test_a_precision_that_the_hardware_only_emulates_is_refused(tmp_path, out, monkeypatch):
    monkeypatch.setattr(precision, "_cpu_flags", lambda: frozenset({"avx2"}))
    source = write_folders(tmp_path / "source", draw_many(2))
    with pytest.raises(latentmill.Error, match="not native to this CPU"):
        run(job(source, out, SUMS | {"precision": "bfloat16"}), device="cpu")
    [worker] = run(job(source, out, SUMS | {"precision": "tf32"}), device="cpu").workers.values()
    assert worker["precision"] == "float32"


@pytest.mark.parametrize("allowed", [False, True])
def test_a_module_can_read_the_older_tf32_flags_whichever_way_they_are_set(allowed):
    def flags():
        with torch.backends.cudnn.flags(enabled=True):
            pass
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    before = flags()
    with precision.allowing_tf32(allowed):
        assert flags() == (allowed, allowed)
        assert torch.get_float32_matmul_precision() == ("high" if allowed else "highest")
    assert flags() == before


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="this torch has only the older flags")
def test_a_caller_that_set_the_newer_tf32_flags_keeps_them():
    script = """
import torch
from latentmill.encoders.runtime.precision import allowing_tf32
matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv
matmul.fp32_precision, conv.fp32_precision = "tf32", "ieee"
with allowing_tf32(False):
    assert not matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
print(matmul.fp32_precision, conv.fp32_precision == "tf32")
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "tf32 False\n"


@pytest.mark.parametrize("device", DEVICES)
def test_only_the_frames_that_overflow_are_computed_again_in_float32(tmp_path, out, fast_float16, device):
    episode = draw(12)
    pixels = episode["frames"][:, 0, 0]
    pixels //= 2
    pixels[[3, 10], 1] = 255
    expected = (pixels * 401.0).clip(max=60_000).astype(np.float16).astype(np.float32) / 401
    expected[[3, 10]] = pixels[[3, 10]]
    dataset = SUMS | {"factory": "support.models:amplifying", "precision": "float16"}
    cache = latentmill.open(run(job(write_folders(tmp_path / "source", [episode]), out, dataset), device=device).uri)
    np.testing.assert_allclose(cache[0]["latents"], expected, rtol=1e-6)
    live = cache.encoder(device=device, trust=True)(episode["frames"])["latents"]
    assert np.abs(live - pixels).max() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["wan 2.1", "cosmos"])
def test_a_chunk_that_overflows_is_computed_again_from_the_state_before_it(tmp_path, fast_float16, family, device):
    tiny = checkpoints.cosmos(tmp_path) if family == "cosmos" else save_vae(tmp_path, family)[0]
    [episode], dataset = tiny.episodes(25), tiny.dataset | {"precision": "float16"}
    loaded = load_job(job(tmp_path, tmp_path, dataset))
    weights = find_weights(spec := loaded.datasets["set"])
    encoder, in_half = Model(recipe := recipe_of(spec, loaded, weights), weights).load(), []

    def overflow_once(module, inputs):
        in_half.append(torch.is_autocast_enabled(inputs[0].device.type))
        return (inputs[0] * torch.inf, inputs[1]) if len(in_half) == 2 else None

    encoder.model.register_forward_pre_hook(overflow_once)
    with closing(Runner(encoder, recipe, torch.device(device), 8)) as runner:
        found = runner.encode(episode["frames"], {})
    assert in_half == [True, True, False, True]
    for name, expected in tiny.expected(episode).items():
        assert precision.relative_error({name: encoder.as_stored(found[name])}, {name: expected}) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(("force_upcast", "tried"), [(True, []), (False, ["float16"])])
def test_auto_does_not_try_float16_on_a_vae_that_says_it_overflows(tmp_path, out, fast_float16, force_upcast, tried):
    tiny = checkpoints.FAMILIES["diffusers"](tmp_path / "weights")
    config = tmp_path / "weights/vae/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"force_upcast": force_upcast}))
    report = run(job(write_folders(tmp_path / "source", tiny.episodes(3)), out, tiny.dataset | {"precision": "auto"}))
    assert [trial["precision"] for worker in report.workers.values() for trial in worker["trials"]] == tried
