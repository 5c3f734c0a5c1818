"""The optional runtime on the CPU: when it is used, and that it changes nothing."""

import h5py
import numpy as np
import onnxruntime
import pytest
import torch
import transformers

import latentmill
from latentmill.encoders.runtime import onnx
from support.calls import job, joined, run
from support.data import draw_many, write_hdf5

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="the export needs torch 2.9")


@pytest.fixture
def encode(reference, tmp_path, out, monkeypatch):
    """Returns the latents, and how many batches ONNX Runtime ran."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    calls, real = [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *arguments: calls.append(1) or real(*arguments))
    with h5py.File(reference / "lewm/pusht.h5") as file:
        source = write_hdf5(tmp_path / "a.h5", [{"frames": file["pixels"][:90:10], "actions": np.zeros((9, 2))}])
    dataset = {"encoder": "lewm", "weights": reference / "lewm/model", "resize": [56, 70], "dtype": "float32"}

    def encode():
        calls.clear()
        report = run(job(source, out, dataset | {"precision": "float32"}), force=True, batch_size=4, device="cpu")
        return latentmill.open(report.uri)[0]["latents"], len(calls)

    return encode


def test_only_a_long_job_exports_and_later_ones_use_that(encode, tmp_path, monkeypatch, caplog):
    expected, batches = encode()
    assert batches == 0
    for seconds in (0, 1e9):
        monkeypatch.setattr(onnx, "SECONDS_THAT_REPAY_AN_EXPORT", seconds)
        latents, batches = encode()
        assert batches == 1 + 2  # the trial, and the full batches
        np.testing.assert_allclose(latents, expected, atol=2e-3 * expected.std())
    [cached] = tmp_path.glob("latentmill/onnx/*.onnx")
    cached.write_bytes(b"spoilt")
    latents, batches = encode()
    np.testing.assert_array_equal(latents, expected)
    assert (batches, cached.exists(), "ONNX Runtime is not used" in caplog.text) == (0, False, True)


@pytest.mark.slow
def test_a_vit_s_patches_are_the_same_on_both_runtimes(tmp_path, out, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 7, "image_size": 28}
    config = transformers.Dinov2WithRegistersConfig(initializer_range=0.2, **sizes)
    for part in (transformers.Dinov2WithRegistersModel(config), transformers.ViTImageProcessorPil()):
        part.save_pretrained(tmp_path / "model")
    dataset = {"encoder": "vit", "weights": tmp_path / "model", "output": "patches", "resize": [21, 35]}
    spec = job(write_hdf5(tmp_path / "a.h5", draw_many(8)), out, dataset | {"dtype": "float32", "precision": "float32"})
    latents = []
    for seconds in (1e9, 0):
        monkeypatch.setattr(onnx, "SECONDS_THAT_REPAY_AN_EXPORT", seconds)
        latents.append(latentmill.open(run(spec, force=True, device="cpu", batch_size=4).uri)[0]["latents"])
    assert 0 < np.abs(latents[0] - latents[1]).max() < 1e-4, caplog.text  # equal bits would mean one runtime


def test_tokens_are_the_same_on_both_runtimes(reference, tmp_path, out, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    spec, tokens = job(reference / "vq/train64", out, {"encoder": "vq", "weights": reference / "vq/iris_last.pt"}), []
    for seconds in (1e9, 0):
        monkeypatch.setattr(onnx, "SECONDS_THAT_REPAY_AN_EXPORT", seconds)
        tokens.append(joined(latentmill.open(run(spec, force=True, device="cpu").uri), "tokens"))
    assert list(tmp_path.glob("latentmill/onnx/*.onnx"))
    np.testing.assert_array_equal(*tokens)
