"""The colour conversion that a GPU does, run on CPU tensors against FFmpeg's on the host."""

import av
import numpy as np
import pytest
import torch

from latentmill.core.episode import Yuv
from latentmill.transforms import preprocessing
from latentmill.transforms.yuv import yuv_to_rgb
from support.calls import IDENTITY, counts, job, joined, publish, run

MATRICES = {"bt601": 5, "bt709": 1}  # FFmpeg's numbers


def write_video(path, planes, matrix, full_range, pixel_format="yuv420p"):
    """Lossless, so that every value reaches the conversion."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"qp": "0", "preset": "ultrafast"})
        stream.height, stream.width, stream.pix_fmt = planes.shape[1] * 2 // 3, planes.shape[2], pixel_format
        stream.codec_context.colorspace, stream.codec_context.color_range = MATRICES[matrix], 2 if full_range else 1
        for values in planes:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(values, format="yuv420p")))
        container.mux(stream.encode())
    return path


def noise(frames, height=36, width=50):
    return np.random.default_rng(0).integers(0, 256, (frames, height * 3 // 2, width), np.uint8)


@pytest.fixture
def on_device(monkeypatch):
    """Call it to hand the planes over on a CPU too. It returns the list of colour formats that are then converted."""

    def switch():
        converted = []
        monkeypatch.setattr("latentmill.pipeline.worker.model.YUV_DEVICES", ("cpu", "cuda"))
        monkeypatch.setattr(
            preprocessing, "yuv_to_rgb", lambda planes, yuv: converted.append(yuv) or yuv_to_rgb(planes, yuv)
        )
        return converted

    return switch


@pytest.mark.parametrize("size", [(36, 50), (34, 64)])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", MATRICES)
def test_the_device_gives_the_host_s_pixels(tmp_path, out, on_device, matrix, full_range, size):
    video = write_video(tmp_path / "a.mp4", noise(7, *size), matrix, full_range)
    spec = job(video, out, IDENTITY, frame_stride=2)
    host = publish(video, out / "host", IDENTITY, frame_stride=2)[0]["latents"]
    converted = on_device()
    device = publish(video, out, IDENTITY, frame_stride=2)[0]["latents"]
    assert set(converted) == {Yuv(matrix, full_range)}
    assert device.shape == (4, *size, 3)
    assert np.abs(device.astype(int) - host).max() <= 2  # FFmpeg's rounding differs between processors
    video.touch()
    assert counts(run(spec)) == (0, 1, 0, 0)


@pytest.mark.parametrize(("matrix", "red", "blue"), [("bt601", 0.299, 0.114), ("bt709", 0.2126, 0.0722)])
def test_colours_return_from_the_standard_s_own_equations(matrix, red, blue):
    rgb = np.random.default_rng(0).uniform(0, 1, (500, 3))
    luma = rgb @ [red, 1 - red - blue, blue]
    u, v = (rgb[:, 2] - luma) / (2 - 2 * blue), (rgb[:, 0] - luma) / (2 - 2 * red)
    planes = np.rint(np.stack([*[16 + 219 * luma] * 4, 128 + 224 * u, 128 + 224 * v], 1)).astype(np.uint8)
    found = yuv_to_rgb(torch.from_numpy(planes).view(-1, 3, 2), Yuv(matrix, False))[:, 0, 0].numpy()
    assert np.abs(found - 255 * rgb).max() < 4


def test_the_device_resizes_what_it_converted(tmp_path, out, on_device):
    video, dataset = write_video(tmp_path / "a.mp4", noise(3), "bt709", False), IDENTITY | {"resize": [16, 16]}
    host = joined(publish(video, out / "host", dataset), "latents")
    assert on_device() == []
    assert np.abs(joined(publish(video, out, dataset), "latents").astype(int) - host).max() <= 2


@pytest.mark.parametrize(("pixel_format", "pixels"), [("yuv444p", {}), ("yuv420p", {"flip": "vertical"})])
def test_other_frames_stay_on_the_host(tmp_path, out, on_device, pixel_format, pixels):
    video = write_video(tmp_path / "a.mp4", noise(3), "bt601", False, pixel_format)
    host = publish(video, out / "host", IDENTITY, pixels=pixels)[0]["latents"]
    converted = on_device()
    np.testing.assert_array_equal(publish(video, out, IDENTITY, pixels=pixels)[0]["latents"], host)
    assert not converted


def test_black_and_frozen_cameras_are_noticed_in_the_planes(tmp_path, out, on_device):
    black = np.full_like(noise(5), 128)
    black[:, :36] = 16
    for camera, planes in {"cam_a": noise(5), "cam_b": black, "cam_c": noise(1).repeat(5, 0)}.items():
        write_video(tmp_path / f"source/ep_0/{camera}.mp4", planes, "bt601", False)
    converted = on_device()
    warnings = " ".join(run(job(tmp_path / "source", out)).warnings)
    assert converted
    assert ("`cam_b` is black" in warnings, "`cam_c` is frozen" in warnings, "cam_a" in warnings) == (True, True, False)
