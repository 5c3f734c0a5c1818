"""Tests that set up the pretend GPU, or look inside it. `test_pretend_gpu.py` runs them."""

import gc
import mmap
import threading
import weakref

import numpy as np
import pytest
import torch

import latentmill
from latentmill.core.errors import MachineError
from latentmill.encoders.runtime import outputs
from latentmill.encoders.runtime.batching import Batch, CameraStream
from latentmill.encoders.runtime.calibration import calibrate
from latentmill.encoders.runtime.cuda import pin
from latentmill.encoders.runtime.devices import choose_device, devices_named
from latentmill.transforms.framing import Framed, Framing
from support import formats
from support.calls import IDENTITY, NUMBERS, SUMS, job, publish, run
from support.data import draw, draw_many, sums_of, write_folders
from support.pretend_cuda import CARD, GPU, Card, used_bytes
from support.processes import unsupervised, with_decoders
from support.runners import latents_of, runner_of, sums

FRAMES = draw(32, size=(32, 32))["frames"]


@pytest.fixture(autouse=True)
def fresh_card():
    yield
    vars(CARD).update(vars(Card()))
    torch.backends.cuda.matmul.allow_tf32 = False


def leave_free(size):
    gc.collect()
    CARD.memory = used_bytes() + size


def batch_of(*chunks):
    return Batch({CameraStream(frames=sum(map(len, chunks))): list(chunks)})


def test_slots_are_uploaded_directly_and_let_go_while_the_model_still_runs():
    ring = np.frombuffer(mmap.mmap(-1, FRAMES.nbytes), np.uint8)
    unpin, may_go_on, freed = pin(ring, GPU), threading.Event(), threading.Semaphore(0)
    ring[:] = FRAMES.ravel()
    slots = [np.frombuffer(ring.data[part], np.uint8) for part in (slice(ring.size // 2), slice(ring.size // 2, None))]
    for index in range(2):
        weakref.finalize(slots[index], freed.release)
    batch = batch_of(*(slot.reshape(-1, *FRAMES.shape[1:]) for slot in slots))
    del slots
    with runner_of(lambda pixels: may_go_on.wait(20) and sums(pixels), GPU) as runner:
        future = runner.submit(batch)
        are_free = [freed.acquire(timeout=10) for _ in range(2)]
        ring[:] = 0
        may_go_on.set()
        np.testing.assert_array_equal(future.result()[0]["latents"].values, sums_of(FRAMES))
    assert (are_free, batch.sizes, CARD.direct_uploads, CARD.pinned_allocations) == ([True, True], [32], 2, 0)
    unpin()
    assert not CARD.registered


def test_planes_go_from_the_decoders_pinned_slots_to_the_gpu(tmp_path, out):
    source = formats.lerobot_v2(tmp_path / "source", formats.counting(9, 20, 4, sizes=[(64, 96)] * 2), "h264")
    dataset = IDENTITY | {"precision": "float32"}
    host = latentmill.open(run(job(source, out / "host", dataset), device="cpu").uri)
    with with_decoders(), unsupervised():
        found = latentmill.open(run(job(source, out, dataset), device="cuda:0").uri)
    assert (CARD.direct_uploads >= 6, CARD.pinned_allocations, CARD.registered) == (True, 0, {})
    for own, expected in zip(found, host, strict=True):
        assert np.abs(own["latents.cam1"].astype(int) - expected["latents.cam1"]).max() <= 2  # FFmpeg's rounding varies


def test_memory_that_cannot_be_pinned_leaves_no_error_behind():
    CARD.can_register = False
    for device in (GPU, torch.device("cpu")):
        pin(FRAMES, device)()
    assert torch.ones(2, device=GPU).sum().item() == 2


@pytest.mark.filterwarnings("error")
def test_chunks_may_be_read_only_or_strided():
    chunks = [np.broadcast_to(FRAMES[0], FRAMES[:3].shape), FRAMES[::-2]]
    with runner_of(sums, GPU) as runner:
        [result] = runner.submit(batch_of(*chunks)).result()
    np.testing.assert_array_equal(result["latents"].values, sums_of(np.concatenate(chunks)))


@pytest.mark.parametrize("share", [0.3, 0.6, 1.2, 1.5, 2.5, 4, 6, 9, 14, 25])
def test_the_result_is_the_same_wherever_memory_runs_out(share):
    """With more room it gets further: the upload, the model, the cast, and then the statistics."""
    with runner_of(lambda pixels: pixels.permute(0, 2, 3, 1).float(), GPU, dtype="float16") as runner:
        leave_free(share * FRAMES.nbytes)
        [result] = runner.submit(batch_of(FRAMES[:20], FRAMES[20:])).result()
    np.testing.assert_array_equal(result["latents"].values, FRAMES.astype(np.float16), strict=True)
    table = FRAMES.reshape(-1, 3)
    if (moments := result["latents"].moments) is not None:  # the worker reduces a small output on the host itself
        np.testing.assert_allclose(moments, [table.mean(0), table.var(0), table.min(0), table.max(0)])


def test_the_statistics_copy_a_block_at_a_time(monkeypatch):
    monkeypatch.setattr(outputs, "_GPU_BLOCK_VALUES", 4096)
    values = torch.from_numpy(FRAMES).half().to(GPU)
    CARD.largest_block = 0
    np.testing.assert_allclose(outputs.moments_of(values)[0].cpu(), FRAMES.mean((0, 1, 2)))
    assert CARD.largest_block <= 4096 * 8


def test_a_model_that_does_not_fit_is_the_machine_s_fault():
    leave_free(1000)
    with pytest.raises(MachineError, match="does not fit in the memory of cuda:0"):
        runner_of(torch.nn.Linear(100, 100), GPU)


@pytest.mark.parametrize(("fault", "message"), [({"memory": 0}, "out of memory"), ({"is_broken": True}, "illegal")])
def test_a_card_that_fills_or_breaks_is_the_machine_s_fault(fault, message):
    with runner_of(sums, GPU) as runner:
        latents_of(runner, FRAMES)
        vars(CARD).update(fault)
        with pytest.raises(MachineError, match=message):
            latents_of(runner, FRAMES)


def test_an_old_driver_is_named_unless_the_cpu_is_asked_for():
    CARD.has_usable_driver, CARD.is_initialised = False, False
    assert (devices_named("cpu,cuda"), choose_device("cpu").type) == (["cpu", "cuda:0"], "cpu")
    assert not CARD.is_initialised
    for name in (None, "cuda", "cuda:0"):
        with pytest.raises(MachineError, match=r"CUDA 13.0. Update the NVIDIA driver"):
            choose_device(name)


def test_calibration_times_the_work_that_the_model_queues_and_no_copies():
    def model(pixels):
        latents = pixels.float().mean(2).flatten(1) @ torch.eye(96, device=GPU)
        CARD.queued_seconds += 0.005 if latents.dtype == torch.float16 else 0.06
        return latents

    CARD.download_seconds = 0.04  # twice for each batch. If that counted, the gain would be under 1.7
    with runner_of(model, GPU, 32, precision="auto", tolerance=0.1) as runner:
        trials = calibrate(runner, lambda: [Framed(FRAMES, Framing())], 1000)
    assert runner.precision == "float16"
    assert max(trial["speedup"] for trial in trials) > 2


def test_resizing_uses_no_tf32_whatever_the_process_has_set():
    CARD.capability, torch.backends.cuda.matmul.allow_tf32 = (9, 0), True
    with runner_of(sums, GPU, resize=(8, 8), kernel="lanczos", precision="tf32") as runner:
        latents_of(runner, FRAMES)
    assert CARD.tf32_products == 0
    with runner_of(lambda pixels: pixels.float() @ pixels.float(), GPU, 32, precision="tf32") as runner:
        latents_of(runner, FRAMES)
    assert CARD.tf32_products == 1


def test_the_live_encoder_keeps_its_thread(tmp_path, out):
    encode = publish(write_folders(tmp_path / "source", draw_many(2)), out).encoder(trust=True)
    threads = set()
    encode._own.encoder.model.register_forward_hook(lambda *_: threads.add(threading.current_thread()))
    for frames in np.split(FRAMES, 2):
        np.testing.assert_array_equal(encode(frames)["latents"], sums_of(frames))
    assert len(threads) == 1


def test_a_module_s_plain_tensors_move_with_it(tmp_path, out):
    source = write_folders(tmp_path / "source", [episode := draw(3)])
    cache = publish(source, out, SUMS | {"factory": "support.models:with_plain_tensors"})
    np.testing.assert_array_equal(cache[0]["latents"], sums_of(episode["frames"]) + 4 * np.arange(3))


def test_the_tests_own_models_run_on_a_gpu(tmp_path, out):
    source = write_folders(tmp_path / "source", draw_many(3))
    report = run(job(source, out, NUMBERS), device="cuda:0")
    assert [worker["device"] for worker in report.workers.values()] == ["cuda:0 (pretend GPU)"]
    assert latentmill.open(report.uri)[0]["latents"].shape == (3, 1)
