"""Batching, statistics and the executors."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import latentmill
from latentmill.encoders.encoder import Encoder
from latentmill.encoders.runtime import batching, outputs
from latentmill.encoders.runtime.batching import CameraStream, ContextBatcher, VideoBatcher
from latentmill.encoders.runtime.outputs import moments_of
from latentmill.encoders.runtime.runner import Runner
from latentmill.pipeline.worker import writer
from latentmill.transforms.model_input import ModelInput
from support import checkpoints
from support.calls import SUMS, assert_holds, job, publish, run
from support.data import draw, draw_many, sums_of, write_folders
from support.needs import DEVICES
from support.runners import RECIPE, runner_of


@pytest.mark.parametrize("device", DEVICES)
def test_batches_are_packed_across_episodes_and_reach_the_device_as_bytes(device):
    seen, frames = [], {CameraStream(frames=length): draw(length)["frames"] for length in (3, 1, 9, 4)}
    found = {stream: [] for stream in frames}
    with runner_of(lambda x: seen.append((len(x), x.dtype)) or x.sum((2, 3)), device, 5) as runner:
        batches = [batch for item in frames.items() for batch in runner.batcher.add(*item)]
        for batch in [*batches, *runner.batcher.flush()]:
            for stream, result in zip(batch.parts, runner.submit(batch).result(), strict=True):
                found[stream].append(result["latents"].values)
    assert seen == [(size, torch.uint8) for size in (5, 5, 5, 2)]
    for stream, parts in found.items():
        np.testing.assert_array_equal(np.concatenate(parts), sums_of(frames[stream]))


def batches_of(batcher, chunks):
    numbers, stream = np.arange(sum(chunks), dtype=np.uint8)[:, None], CameraStream(frames=sum(chunks))
    found = [batch for part in np.split(numbers, np.cumsum(chunks)[:-1]) for batch in batcher.add(stream, part)]
    assert not stream.waiting
    return [(batch, np.concatenate(batch.chunks)[:, 0].tolist()) for batch in found]


@settings(max_examples=100)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 8), st.none() | st.integers(1, 20))
def test_a_video_model_gets_1_plus_ks_frames_and_then_multiples_of_s(chunks, stride, chunk_frames):
    frames, batches = sum(chunks), [numbers for _, numbers in batches_of(VideoBatcher(stride, chunk_frames), chunks)]
    assert [number for batch in batches for number in batch] == [
        *range(frames),
        *[frames - 1] * (-(frames - 1) % stride),
    ]
    sizes = [len(batches[0]) - 1, *map(len, batches[1:])]
    assert not any(size % stride for size in sizes)
    assert max(sizes) <= max(chunk_frames, stride) if chunk_frames else len(sizes) == 1


def test_a_video_model_s_chunks_are_bounded_by_host_memory(monkeypatch):
    monkeypatch.setattr(batching, "MOST_BATCH_BYTES", 9)
    assert [len(numbers) for _, numbers in batches_of(VideoBatcher(4, 1000), [25])] == [9, 8, 8]


@settings(max_examples=100)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(0, 8), st.integers(1, 12))
def test_a_context_model_gets_each_frame_once_after_its_history(chunks, history, most):
    new = []
    for batch, numbers in batches_of(ContextBatcher(history, most), chunks):
        assert (batch.history, numbers[0]) == (min(history, len(new)), batch.start)
        assert numbers[: batch.history] == new[len(new) - batch.history :]
        new += numbers[batch.history :]
    assert new == list(range(sum(chunks)))


@pytest.mark.parametrize("device", DEVICES)
@given(
    st.sampled_from(["float16", "float32", "int64", "uint8"]), array_shapes(max_dims=3), st.integers(1, 9), st.data()
)
def test_statistics_on_the_device_are_numpy_s(device, dtype, shape, block, data):
    values = data.draw(arrays(dtype, shape, elements=st.integers(200, 250)))
    table = values.reshape(-1, shape[-1] if len(shape) > 1 else 1).astype(np.float64)
    with mock.patch.object(outputs, "_CPU_BLOCK_VALUES", block):
        found = moments_of(torch.from_numpy(values.copy()).to(device)).cpu()
    np.testing.assert_allclose(found, [table.mean(0), table.var(0), table.min(0), table.max(0)], rtol=1e-11)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_the_statistics_show_a_value_that_is_not_finite(bad):
    values = torch.zeros(3000, 200, dtype=torch.float16)
    values[2777, 5] = bad
    assert not moments_of(values)[2:].isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_latents_depend_on_no_batch_shard_or_neighbour(tmp_path, family, device):
    tiny = checkpoints.FAMILIES[family](tmp_path / "weights")

    @settings(max_examples=3)
    @given(st.lists(st.integers(1, 21), min_size=2, max_size=3), st.integers(1, 25), st.integers(1, 3))
    def check(lengths, batch, shard):
        episodes = tiny.episodes(*lengths)
        with tempfile.TemporaryDirectory() as scratch, mock.patch.object(writer, "SHARD_EPISODES", shard):
            spec = job(write_folders(Path(scratch, "source"), episodes), scratch, tiny.dataset)
            cache = latentmill.open(run(spec, batch_size=batch, device=device).uri)
            for stored, episode in zip(cache, episodes, strict=True):
                for name, expected in tiny.expected(episode).items():
                    np.testing.assert_allclose(stored[name], expected, rtol=1e-3, atol=2e-4)

    check()


def test_a_run_leaves_torch_s_settings_as_they_were(tmp_path, out):
    before = torch.get_num_threads(), torch.is_grad_enabled()
    Runner(Encoder(torch.nn.Identity(), ModelInput()), RECIPE, torch.device("cpu")).close()
    publish(write_folders(tmp_path / "source", draw_many(3)), out)
    assert (torch.get_num_threads(), torch.is_grad_enabled()) == before


def test_episodes_of_many_frame_sizes_all_get_through(tmp_path, out):
    episodes = [draw(3, seed, size=(8 + seed % 11, 8)) for seed in range(24)]
    assert_holds(latentmill.open(run(job(write_folders(tmp_path / "source", episodes), out, SUMS)).uri), episodes)


def test_the_live_encoder_names_an_argument_that_it_does_not_read(tmp_path, out):
    encode = publish(write_folders(tmp_path / "source", [episode := draw(3)]), out).encoder(trust=True)
    with pytest.warns(UserWarning, match="ignores `task`"):
        latents = encode(episode["frames"], task="open the drawer")["latents"]
    np.testing.assert_array_equal(latents, sums_of(episode["frames"]))
