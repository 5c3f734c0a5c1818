"""Whose fault it is when a model fails: the batch size's, the episode's or the machine's."""

import sys

import numpy as np
import pytest
import torch

import latentmill
from latentmill.core.errors import JobError, MachineError, ModelError
from latentmill.encoders.runtime import devices
from support.calls import SUMS, job, run
from support.data import draw, draw_many, sums_of, write_folders
from support.needs import DEVICES
from support.runners import latents_of, runner_of, sums

ERRORS = [torch.OutOfMemoryError, RuntimeError]


class Flaky:
    """Raises if it gets more frames than `fits`, or a white one."""

    def __init__(self, error, fits=1000):
        self.error, self.fits, self.sizes = error, fits, []

    def __call__(self, pixels):
        self.sizes.append(len(pixels))
        if len(pixels) > self.fits or (pixels == 255).flatten(1).all(1).any():
            raise self.error("unable to find an engine")
        return sums(pixels)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("error", ERRORS)
def test_the_batch_shrinks_for_good_after_any_error_that_a_smaller_one_avoids(device, error):
    frames = draw(30)["frames"]
    with runner_of(model := Flaky(error, fits=5), device, 16) as runner:
        np.testing.assert_array_equal(latents_of(runner, frames), sums_of(frames))
    assert model.sizes == [16, 8, *[4] * 7, 2]


@pytest.mark.parametrize("device", DEVICES)
def test_a_bad_frame_is_the_episode_s_fault_and_leaves_the_batch_size(device):
    good, bad = draw(16)["frames"], draw(16)["frames"]
    bad[9] = 255
    with runner_of(model := Flaky(RuntimeError), device, 16) as runner:
        for _ in ("before anything has succeeded", "and after"):
            with pytest.raises(ModelError, match="unable to find an engine"):
                latents_of(runner, bad)
            np.testing.assert_array_equal(latents_of(runner, good), sums_of(good))
            assert model.sizes[-1] == 16


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("time_stride", [None, 1])
def test_it_is_the_machine_s_fault_if_an_earlier_input_fails_too(device, error, time_stride):
    with runner_of(model := Flaky(error), device, time_stride=time_stride) as runner:
        latents_of(runner, draw(2)["frames"])
        model.fits = 0
        with pytest.raises(MachineError, match="memory"):
            latents_of(runner, draw(5, size=(64, 64))["frames"])


@pytest.mark.parametrize("device", DEVICES)
def test_only_a_video_that_is_longer_than_any_before_is_blamed_for_a_lack_of_memory(device):
    with runner_of(model := Flaky(torch.OutOfMemoryError, fits=9), device, time_stride=1) as runner:
        with pytest.raises(MachineError, match=r"other processes.*or set `clip`"):
            latents_of(runner, draw(10)["frames"])
        for length in (2, 9):
            latents_of(runner, draw(length)["frames"])
        with pytest.raises(ModelError, match=r"out of memory on 10 frames.*Set `clip`"):
            latents_of(runner, draw(10)["frames"])
        model.fits = 5
        with pytest.raises(MachineError, match=r"out of memory on 9 frames.*other processes"):
            latents_of(runner, draw(9)["frames"])


def test_a_model_or_a_factory_that_exits_has_failed(tmp_path, out):
    with runner_of(lambda pixels: sys.exit(0), "cpu") as runner, pytest.raises(ModelError, match=r"sys.exit\(0\)"):
        latents_of(runner, draw(2)["frames"])
    with pytest.raises(JobError, match=r"support.models:exiting called sys.exit\(0\)"):
        run(job(write_folders(tmp_path / "source", draw_many(2)), out, SUMS | {"factory": "support.models:exiting"}))


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_that_writes_into_its_input_gets_the_true_frames_when_it_is_tried_again(tmp_path, out, device):
    source = write_folders(tmp_path / "source", [episode := draw(8)])
    spec = job(source, out, SUMS | {"factory": "support.models:overwriting", "precision": "float32"})
    uri = run(spec, device=device).uri
    np.testing.assert_array_equal(latentmill.open(uri)[0]["latents"], sums_of(episode["frames"] // 2))


@pytest.mark.parametrize("visible", [None, "1", "GPU-7", "", "-1"])
def test_a_cpu_build_of_torch_beside_a_gpu_is_refused_unless_the_gpu_is_hidden(tmp_path, monkeypatch, visible):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(devices, "_DRIVER_FILE", tmp_path / "version")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat Aug 19 2023")
    (tmp_path / "nvidiactl").touch()
    assert devices.choose_device(None).type == "cpu"
    (tmp_path / "nvidia0").touch()
    assert devices.choose_device("cpu").type == "cpu"
    if visible in ("", "-1"):
        assert devices.choose_device(None).type == "cpu"
        return
    for choose, name in [(devices.choose_device, None), (devices.devices_named, "cuda")]:
        with pytest.raises(MachineError, match=r"built without CUDA.*NVIDIA driver 535.104.05"):
            choose(name)
