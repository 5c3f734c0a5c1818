"""The optional runtime on the CPU: when it is used, and that it changes nothing."""

import h5py
import numpy as np
import onnxruntime
import pytest

import latentmill
from latentmill.encoders import onnx
from support.calls import job, joined, run
from support.data import write_hdf5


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


def test_tokens_are_the_same_on_both_runtimes(reference, tmp_path, out, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    spec, tokens = job(reference / "vq/train64", out, {"encoder": "vq", "weights": reference / "vq/iris_last.pt"}), []
    for seconds in (1e9, 0):
        monkeypatch.setattr(onnx, "SECONDS_THAT_REPAY_AN_EXPORT", seconds)
        tokens.append(joined(latentmill.open(run(spec, force=True, device="cpu").uri), "tokens"))
    assert list(tmp_path.glob("latentmill/onnx/*.onnx"))
    np.testing.assert_array_equal(*tokens)
