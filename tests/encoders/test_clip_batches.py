"""Several clips in one call of a video model."""

from itertools import chain
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import latentmill
from latentmill.core.errors import ModelError
from latentmill.encoders.encoder import Encoder
from latentmill.encoders.runtime import batching, precision
from latentmill.encoders.runtime import runner as runners
from latentmill.encoders.runtime.batching import CameraStream, VideoBatcher
from latentmill.encoders.runtime.runner import Runner
from latentmill.encoders.runtime.video_forward import VideoForward
from latentmill.pipeline.worker import encoded_episode
from latentmill.transforms.model_input import ModelInput
from support import checkpoints
from support.calls import SUMS, assert_close, job, run
from support.data import draw, draw_many, write_folders
from support.needs import DEVICES
from support.runners import RECIPE
from support.vaes import save_vae

BAD, LARGE = 255, 254  # a frame's first value. `draw` gives neither once it is halved


class RunningSum(torch.nn.Module):
    """Of each frame's first pixel. It raises on a bad frame or on too many, and overflows in 16 bits on a large one."""

    def __init__(self, fits=1000):
        super().__init__()
        self.fits, self.calls = fits, []

    def forward(self, clips, state):
        self.calls.append(tuple(clips.shape[:2]))
        pixels = clips[..., 0, 0].float()
        state["sum"] = (sums := state.get("sum", 0) + pixels.cumsum(1))[:, -1:].clone()
        if clips.shape[0] * clips.shape[1] > self.fits:
            raise torch.OutOfMemoryError
        if (pixels == BAD).any():
            raise RuntimeError("a bad frame")
        overflows = (pixels == LARGE) & torch.is_autocast_enabled(clips.device.type)
        return {"latents": sums.masked_fill(overflows, torch.inf)}


def encode_in_step(model, videos, device, chunk=4, **recipe):
    """A chunk of each video in turn. Returns each one's latents or first error."""
    encoder = Encoder(model, ModelInput(takes_bytes=True), time_stride=1, chunk_frames=chunk)
    runner = Runner(encoder, RECIPE.model_copy(update=recipe), torch.device(device), chunk)
    runner.batcher.most_clips = 4
    streams, found = {CameraStream(frames=len(video)): video for video in videos}, {}
    pieces = [(stream, video[n : n + 1]) for n in range(len(videos[0])) for stream, video in streams.items()]
    for batch in chain((batch for piece in pieces for batch in runner.batcher.add(*piece)), runner.batcher.flush()):
        for stream, result in zip(batch.parts, runner.submit(batch).result(), strict=True):
            found.setdefault(stream, []).append(result)
    runner.close()
    assert not any(stream.state for stream in streams)
    errors = [[part for part in found[stream] if isinstance(part, Exception)] for stream in streams]
    return [
        own[0] if own else np.concatenate([part["latents"].values for part in found[stream]])
        for stream, own in zip(streams, errors, strict=True)
    ]


def videos_of(count, frames):
    return [episode["frames"] // 2 for episode in draw_many(*[frames] * count, size=(2, 2))]


def assert_running_sums(found, videos):
    for latents, video in zip(found, videos, strict=True):
        np.testing.assert_array_equal(latents, video[:, 0, 0].cumsum(0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("frame", [0, 6])
def test_a_clip_that_fails_costs_only_itself(device, frame):
    videos, model = videos_of(4, 13), RunningSum()
    videos[0][frame, 0, 0, 0] = BAD
    error, *found = encode_in_step(model, videos, device)
    assert isinstance(error, ModelError)
    assert "a bad frame" in str(error)
    assert_running_sums(found, videos[1:])
    assert model.calls[0] == (4, 5)


@pytest.mark.parametrize("device", DEVICES)
def test_only_a_clip_that_overflows_is_computed_again(device, monkeypatch):
    monkeypatch.setattr(precision, "native_precisions", lambda device: ["float16"])
    videos, model = videos_of(3, 13), RunningSum()
    videos[1][6, 0, 0, 0] = LARGE
    assert_running_sums(encode_in_step(model, videos, device, precision="float16"), videos)
    assert model.calls == [(3, 5), (3, 4), (1, 4), (3, 4)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("fits", "last_call"), [(20, (2, 8)), (4, (1, 3)), (2, (1, 2))])
def test_batches_and_then_chunks_shrink_for_good_when_memory_runs_out(device, fits, last_call):
    videos, model = videos_of(4, 57), RunningSum(fits)
    assert_running_sums(encode_in_step(model, videos, device, chunk=8), videos)
    assert model.calls[-4:] == [last_call] * 4


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 2)), min_size=1, max_size=8), st.integers(1, 4))
def test_clips_keep_their_order_and_share_a_batch_only_with_their_like(clips, most_clips):
    batcher = VideoBatcher(2, 4, most_clips=most_clips)
    streams = {CameraStream(frames=frames): np.zeros((frames, width), np.uint8) for frames, width in clips}
    batches = [*(batch for item in streams.items() for batch in batcher.add(*item)), *batcher.flush()]
    numbers = [list(streams).index(stream) for batch in batches for stream in batch.parts]
    assert numbers == sorted(numbers)
    sent = dict.fromkeys(streams, 0)
    for batch in batches:
        assert len(set(batch.sizes)) == len({chunk.shape[1] for chunk in batch.chunks}) == 1
        assert len(batch.parts) <= most_clips
        for stream in batch.parts:
            assert batch.start == sent[stream]
            sent[stream] += batch.sizes[0]
    assert list(sent.values()) == [frames | 1 for frames, _ in clips]


def test_a_clip_waits_for_others_only_while_so_many_bytes_arrive(monkeypatch):
    monkeypatch.setattr(batching, "MOST_BATCH_BYTES", 20)
    batcher, short, long = VideoBatcher(1, None, most_clips=4), CameraStream(frames=5), CameraStream(frames=100)
    frames = np.zeros((15, 1), np.uint8)
    assert not [*batcher.add(short, frames[:5]), *batcher.add(long, frames)]
    assert batcher.holds(short)
    assert [list(batch.parts) for batch in batcher.add(long, frames)] == [[short]]


@pytest.fixture
def calls(monkeypatch):
    """The clips and frames of each call of a video model. On the CPU too, clips are joined."""
    seen, call, make = [], VideoForward._call, Runner._make_video_batcher

    def joining(runner, stride, batch_size, most_pixels):
        batcher = make(runner, stride, batch_size, 2**20)
        batcher.most_clips = runners._GPU_CLIPS if runner.encoder.joins_clips else 1
        return batcher

    def counted(self, clips, *arguments, **options):
        seen.append((len(clips), len(clips[0].frames)))
        return call(self, clips, *arguments, **options)

    monkeypatch.setattr(Runner, "_make_video_batcher", joining)
    monkeypatch.setattr(VideoForward, "_call", counted)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in ("wan 2.1", "wan 2.2", "cosmos", "ltx", "cogvideox", "hunyuanvideo")]
    + [(name, "cuda:0") for name in ("wan 2.1", "wan 2.2") if torch.cuda.is_available()],
)
def test_joined_clips_and_cameras_equal_diffusers_on_each_alone(tmp_path, out, calls, name, device):
    tiny = checkpoints.cosmos(tmp_path / "model") if name == "cosmos" else save_vae(tmp_path / "model", name)[0]
    episode = {"a": draw(18, 1, tiny.size)["frames"], "b": draw(18, 2, tiny.size)["frames"]}
    source = write_folders(tmp_path / "source", [episode | {"actions": np.zeros((18, 2))}])
    whole = {"clip": {"frames": 9}} | ({"chunk_frames": 8} if name.startswith("wan") else {})  # as on a GPU
    with mock.patch.object(encoded_episode, "STREAMED_BYTES", 0):
        report = run(job(source, out, tiny.dataset | whole, cameras=["a", "b"]), device=device)
    assert calls[-1] == (4, 9)
    for stored, start in zip(latentmill.open(report.uri), (0, 9), strict=True):
        for camera, frames in episode.items():
            for field, expected in tiny.expected({"frames": frames[start : start + 9]}).items():
                assert_close(stored[f"{field}.{camera}"], expected, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("each_frame", [False, True])
def test_a_user_s_module_gets_one_clip_at_a_time(tmp_path, out, device, each_frame):
    shapes, source = set(), write_folders(tmp_path / "source", draw_many(5, 5))
    own = {"factory": "support.models:video_sums", "options": {"stride": 2}, "time_stride": 2, "each_frame": each_frame}
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda _, inputs: shapes.add(inputs[0].shape)):
        assert run(job(source, out, SUMS | own), device=device).encoded == 2
    assert {shape[0] for shape in shapes if len(shape) == 5} == {1}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("free", "chunk"), [(2**30, 16), (1_100_000, 8), (1, 4)])
def test_wan_s_chunks_are_as_long_as_the_device_has_room_for(tmp_path, out, calls, monkeypatch, device, free, chunk):
    monkeypatch.setattr(runners, "free_bytes", lambda device: free)
    tiny, _ = save_vae(tmp_path / "model", "wan 2.1")
    source = write_folders(tmp_path / "source", [episode := tiny.episodes(33)[0]])
    report = run(job(source, out, tiny.dataset | {"chunk_frames": 16}), device=device)
    assert calls == [(1, chunk + 1)] + [(1, chunk)] * (32 // chunk - 1)
    np.testing.assert_allclose(latentmill.open(report.uri)[0]["mu"], tiny.expected(episode)["mu"], atol=1e-4)


@pytest.mark.parametrize(("name", "is_shared"), [("wan 2.1", True), ("ltx", True), ("cogvideox", False)])
def test_a_causal_model_s_condition_is_the_clip_s_first_step(tmp_path, out, calls, name, is_shared):
    tiny, _ = save_vae(tmp_path / "model", name)
    source = write_folders(tmp_path / "source", [episode := tiny.episodes(12)[0]])
    keys = {"condition": "frame", "clip": {"frames": 9, "hop": 3, "last": "drop"}}
    report = run(job(source, out, tiny.dataset | keys | ({"chunk_frames": 4} if "wan" in name else {})))
    assert any(frames == 1 for _, frames in calls) != is_shared
    for stored, start in zip(latentmill.open(report.uri), (0, 3), strict=True):
        expected = tiny.expected({"frames": episode["frames"][[start]]})["mu"]
        assert_close(stored["condition"], expected, atol=1e-4)
