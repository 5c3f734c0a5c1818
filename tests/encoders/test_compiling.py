"""`compile: true`, with backends that only run the traced graph, on the CPU."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import latentmill
from latentmill.encoders.encoder import Encoder
from latentmill.encoders.runtime import compiling
from latentmill.encoders.runtime.calibration import calibrate
from latentmill.encoders.runtime.runner import Runner
from latentmill.transforms.framing import Framed, Framing
from latentmill.transforms.model_input import ModelInput
from support.calls import job, run
from support.checkpoints import EXACT, SMALL, seeded
from support.data import draw, write_folders
from support.runners import RECIPE, latents_of
from support.vaes import save_vae

FRAMES = draw(30, size=(2, 2))["frames"]


@pytest.fixture
def backend(tmp_path, monkeypatch):
    """Counts its graphs and their calls. `after` may change a call's results, and gets the graph's number."""
    seen = SimpleNamespace(graphs=0, calls=0, after=lambda number, results: results)

    def compile_graph(graph, _):
        seen.graphs = number = seen.graphs + 1

        def call(*inputs):
            seen.calls += 1
            return seen.after(number, graph(*inputs))

        return call

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiling, "BACKENDS", {"cpu": compile_graph})
    monkeypatch.setattr(compiling, "SECONDS_THAT_REPAY", 0)
    yield seen
    torch.compiler.reset()


class Differences(torch.nn.Module):
    """From each frame's first pixel to the next frame's."""

    def forward(self, clips, state):
        pixels = clips[..., 0, 0].float()
        before = torch.cat([state.get("last", 0 * pixels[:, :1]), pixels[:, :-1]], dim=1)
        state["last"] = pixels[:, -1:].clone()
        return {"latents": pixels - before}


def calibrated(frames_to_come=1000):
    encoder = Encoder(Differences(), ModelInput(takes_bytes=True), time_stride=1, chunk_frames=4)
    runner = Runner(encoder, RECIPE, torch.device("cpu"))
    calibrate(runner, lambda: [Framed(FRAMES, Framing())], frames_to_come, may_compile=True)
    return closing(runner)


def assert_is_right(runner):
    expected = np.diff(FRAMES[:, 0, 0].astype(int), axis=0, prepend=0)
    np.testing.assert_array_equal(latents_of(runner, FRAMES), expected)


def test_only_the_checked_shapes_run_compiled(backend):
    with calibrated() as runner:
        backend.calls = 0
        assert_is_right(runner)
    assert (backend.graphs, backend.calls) == (2, 7)  # of 5 frames and then 4. The last frame is left over


@pytest.mark.parametrize("frames", [4, 1], ids=["latents", "state"])
def test_a_graph_that_is_wrong_only_in_later_chunks_is_refused(backend, tmp_path, caplog, frames):
    backend.after = lambda number, results: [x + (number == 2 and x.shape[1] == frames) for x in results]
    with calibrated() as runner:
        assert_is_right(runner)
    assert "differ too much" in caplog.text
    assert not list(tmp_path.glob("latentmill/compiled/*"))


@pytest.mark.parametrize("good_calls", [0, 6], ids=["at once", "in the run"])
def test_the_eager_model_takes_over_when_compiled_code_fails(backend, caplog, good_calls):
    backend.after = lambda _, results: results if backend.calls <= good_calls else 1 / 0
    with calibrated() as runner:
        assert_is_right(runner)
    assert (backend.calls, caplog.text.count("it failed")) == (good_calls + 1, 1)


def test_a_short_job_compiles_only_from_another_worker_s_cache(backend, tmp_path, monkeypatch):
    loaded = []
    monkeypatch.setattr(torch.compiler, "save_cache_artifacts", lambda: (b"code", None))
    monkeypatch.setattr(torch.compiler, "load_cache_artifacts", loaded.append)
    monkeypatch.setattr(compiling, "SECONDS_THAT_REPAY", 1e6)
    monkeypatch.setattr(compiling, "SECONDS_THAT_REPAY_FROM_CACHE", 1e-6)
    for frames_to_come, compiles in [(1000, False), (10**15, True), (1000, True), (0, False)]:
        with calibrated(frames_to_come) as runner:
            assert bool(runner.forward.compiled) == compiles
    assert loaded == [b"code"]


def save_dinov2(folder):
    seeded(transformers.Dinov2Model, transformers.Dinov2Config(patch_size=7, image_size=28, **SMALL)).save_pretrained(
        folder
    )
    transformers.ViTImageProcessorPil().save_pretrained(folder)
    return EXACT | {"encoder": "vit", "weights": folder, "output": "patches", "resize": [14, 21]}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "graphs", "calls"), [("wan", 2, 3 + 3), ("dinov2", 1, 1 + 3)])
def test_a_compiled_job_gives_the_same_dataset(backend, tmp_path, out, monkeypatch, family, graphs, calls):
    if family == "dinov2" and torch.__version__ < "2.8":
        pytest.skip("torch 2.7 says that it is exporting while it compiles, so a ViT runs eagerly")
    folder, source = tmp_path / "model", write_folders(tmp_path / "source", [draw(13)])
    dataset = save_vae(folder, "wan 2.1")[0].dataset if family == "wan" else save_dinov2(folder)
    if family == "wan":  # as on a GPU, where there is less to trace
        monkeypatch.setattr("latentmill.encoders.models.wan.convolution.TILES", {})
    flags = {"device": "cpu", "batch_size": 4}
    eager = latentmill.open(run(job(source, out / "eager", dataset), **flags).uri)
    assert not backend.graphs
    found = latentmill.open(run(job(source, out, dataset | {"compile": True}), **flags).uri)
    assert (backend.graphs, backend.calls) == (graphs, calls)
    for name in {"mu", "logvar", "latents"} & set(eager.fields):
        np.testing.assert_allclose(found[0][name], eager[0][name], atol=1e-5)
    assert not run(job(source, out, dataset)).published


def test_other_vaes_refuse_it(tmp_path, out):
    tiny, _ = save_vae(tmp_path / "model", "taesd")
    with pytest.raises(latentmill.Error, match="Remove `compile`"):
        run(job(write_folders(tmp_path / "source", tiny.episodes(1)), out, tiny.dataset | {"compile": True}))
