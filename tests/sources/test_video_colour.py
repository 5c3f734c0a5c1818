"""Decoded frames against the ffmpeg command's."""

import shutil
import subprocess
from contextvars import copy_context
from unittest import mock

import av
import numpy as np
import pytest

import latentmill
from latentmill.filesystems.disk import Disk
from latentmill.sources.filetypes import video, video_file
from latentmill.sources.filetypes.timing import Timing
from support.calls import IDENTITY, publish
from support.needs import lacking


def ffmpeg(*arguments):
    if not shutil.which("ffmpeg"):
        lacking("the ffmpeg command")
    return subprocess.check_output(["ffmpeg", "-v", "error", "-y", *map(str, arguments)])


def assert_decodes_like_ffmpeg(path, out, shape):
    expected = np.frombuffer(ffmpeg("-i", path, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"), np.uint8)
    frames = publish(path, out, IDENTITY)[0]["latents"]
    assert frames.shape == shape
    assert np.abs(frames.astype(int) - expected.reshape(shape)).max() <= 2
    return frames


@pytest.mark.parametrize("levels", ["tv", "pc"])
@pytest.mark.parametrize("matrix", ["bt470bg", "bt709"])
@pytest.mark.parametrize(("codec", "suffix"), [("libx264", "mp4"), ("libvpx-vp9", "webm")])
def test_matrix_and_range_follow_the_tags(tmp_path, out, codec, suffix, matrix, levels):
    convert = f"scale=out_color_matrix={'bt709' if matrix == 'bt709' else 'bt601'}:out_range={levels},format=yuv420p"
    tags = ("-colorspace", matrix, "-color_range", levels)
    source = ("-f", "lavfi", "-i", "testsrc=96x64:duration=0.2")
    ffmpeg(*source, "-vf", convert, *tags, "-c:v", codec, "-crf", 4, path := tmp_path / f"a.{suffix}")
    frames = assert_decodes_like_ffmpeg(path, out, (5, 64, 96, 3))
    drawn = np.frombuffer(ffmpeg(*source, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"), np.uint8).reshape(frames.shape)
    assert np.quantile(np.abs(frames.astype(int) - drawn), 0.8) <= 4  # the other matrix or range is off by 15 or more


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_rotated_video_is_upright(tmp_path, out, degrees):
    ffmpeg("-f", "lavfi", "-i", "testsrc=96x64:duration=0.2", "-pix_fmt", "yuv444p", tmp_path / "level.mp4")
    try:
        ffmpeg("-display_rotation", degrees, "-i", tmp_path / "level.mp4", "-c", "copy", tmp_path / "a.mp4")
    except subprocess.CalledProcessError:  # before ffmpeg 6
        ffmpeg("-i", tmp_path / "level.mp4", "-c", "copy", "-metadata:s:v", f"rotate={degrees}", tmp_path / "a.mp4")
    assert_decodes_like_ffmpeg(tmp_path / "a.mp4", out, (5, 64, 96, 3) if degrees == 180 else (5, 96, 64, 3))


@pytest.mark.parametrize("suffix", ["mp4", "avi", "mov"])
def test_a_clip_cut_without_encoding_shows_what_a_player_does(tmp_path, out, suffix):
    ffmpeg("-f", "lavfi", "-i", "testsrc=96x64:duration=1", "-pix_fmt", "yuv420p", whole := tmp_path / f"w.{suffix}")
    ffmpeg(*(("-ss", 0.4) if suffix != "avi" else ()), "-i", whole, "-c", "copy", path := tmp_path / f"a.{suffix}")
    assert len(publish(path, out, IDENTITY)[0]["latents"]) == (25 if suffix == "avi" else 15)


def test_a_sound_file_with_no_video_that_decodes_is_unsupported_and_not_damaged(tmp_path, out):
    ffmpeg("-f", "lavfi", "-i", "testsrc=96x64:duration=0.2", "-c:v", "mpeg4", path := tmp_path / "a.avi")
    path.write_bytes(path.read_bytes().replace(b"FMP4", b"ZZZ9"))
    with pytest.raises(latentmill.Error, match=r"a\.avi is not supported"):
        publish(path, out, IDENTITY)


@pytest.mark.parametrize("layout", ["faststart", "frag_keyframe+empty_moov"])
def test_an_mp4_is_read_whole_or_refused_as_cut(tmp_path, out, layout):
    options = ("-pix_fmt", "yuv420p", "-g", 5, "-movflags", layout)
    ffmpeg("-f", "lavfi", "-i", "testsrc=96x64:duration=1", *options, whole := tmp_path / "whole.mp4")
    assert len(publish(whole, out / "whole", IDENTITY)[0]["latents"]) == 25
    with av.open(whole) as container:
        middle_of_a_packet = [packet.pos + packet.size // 2 for packet in container.demux() if packet.size][-3]
    (cut := tmp_path / "cut.mp4").write_bytes(whole.read_bytes()[:middle_of_a_packet])
    with pytest.raises(latentmill.Error, match=r"it holds 22 of its 2[345] frames"):
        publish(cut, out / "cut", IDENTITY)


def copied_from_a_raw_stream(path):
    ffmpeg("-i", path, "-c", "copy", raw := path.with_suffix(".h264"))
    ffmpeg("-r", 25, "-i", raw, "-c", "copy", path)


@pytest.mark.parametrize(
    ("suffix", "options", "remake"),
    [
        ("mp4", ("-c:v", "libx264", "-x264-params", "b-adapt=0"), None),
        ("mkv", ("-c:v", "libx264", "-x264-params", "b-adapt=0:open-gop=1:keyint=9"), None),
        ("mp4", ("-c:v", "libx264", "-bf", 0), None),
        ("mp4", ("-c:v", "libx264", "-x264-params", "b-adapt=0"), copied_from_a_raw_stream),
        ("avi", ("-c:v", "libx264", "-x264-params", "b-adapt=0"), None),
        ("mp4", ("-c:v", "libx265", "-x265-params", "log-level=none"), None),
    ],
)
def test_skipping_frames_changes_none_of_the_others(tmp_path, suffix, options, remake):
    path = tmp_path / f"a.{suffix}"
    ffmpeg("-f", "lavfi", "-i", "testsrc=96x64:duration=1.2", "-pix_fmt", "yuv420p", *options, path)
    if remake:
        remake(path)
    with av.open(path) as container:
        every = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    for wanted, threads in ((range(0, len(every), 3), 1), (range(0, len(every), 2), 3), ([1, 1, 7, 22], 1)):
        (context := copy_context()).run(video_file.DECODER_THREADS.set, threads)
        camera = context.run(video.all_frames, Disk().stat(str(path)))
        for _ in ("from the kept packets", "from the file"):
            np.testing.assert_array_equal(np.concatenate([c.frames for c in camera.select(wanted)]), every[wanted])


@pytest.mark.parametrize(("kept_bytes", "opens"), [(2**20, 1), (1000, 2)])
@pytest.mark.parametrize("excerpt", [False, True])
def test_a_video_is_opened_once_unless_its_packets_are_too_many_to_keep(
    tmp_path, monkeypatch, excerpt, kept_bytes, opens
):
    ffmpeg("-f", "lavfi", "-i", "testsrc=90x64:duration=2", "-pix_fmt", "yuv420p", "-g", 9, path := tmp_path / "a.mp4")
    with av.open(path) as container:
        every = np.stack([frame.to_ndarray() for frame in container.decode(video=0)])
    rows, info = np.arange(20, 40) if excerpt else np.arange(50), Disk().stat(str(path))
    monkeypatch.setattr(video_file, "MOST_KEPT_BYTES", kept_bytes)
    with mock.patch.object(av, "open", wraps=av.open) as opening:
        camera = video.frames_at(info, Timing(rows / 25, 1 / 25))[0] if excerpt else video.all_frames(info)
        chunks = camera.select(range(len(rows)), allow_yuv=True, into=lambda shape: np.empty((7, *shape), np.uint8))
        np.testing.assert_array_equal(np.concatenate([chunk.frames for chunk in chunks]), every[rows])
    assert opening.call_count == opens
