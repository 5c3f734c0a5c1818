"""Decode processes, and the ring through which their frames travel."""

import os
import tempfile
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import latentmill
from latentmill.core import machine
from latentmill.core.errors import MachineError
from latentmill.encoders.runtime import executors, precision
from latentmill.pipeline.worker import decoders, memory, ring
from latentmill.sources import registry
from latentmill.transforms.pixel_steps import Resize
from support import containers, faulty, formats, labs
from support.calls import IDENTITY, LENIENT, SUMS, assert_holds, counts, job, joined, publish, run
from support.data import draw, draw_many, write_folders, write_hdf5
from support.processes import unsupervised, with_decoders

FRAME_BYTES = draw(1)["frames"].nbytes
VIDEO_SUMS = SUMS | {"factory": "support.models:video_sums", "options": {"stride": 1}, "time_stride": 1}


@pytest.fixture
def lab(tmp_path, out, monkeypatch):
    """A job on six episodes in a plugin's format, and those episodes."""
    monkeypatch.setattr(registry, "formats", lambda: registry.FORMATS | {"harmful": "support.faulty:Harmful"})
    source = write_folders(tmp_path / "source", episodes := draw_many(5, 6, 7, 8, 9, 10))
    return job(source, out, checks=LENIENT, format="harmful"), episodes


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=8),
    st.sampled_from([FRAME_BYTES - 1, FRAME_BYTES, 3 * FRAME_BYTES + 5]),
    st.integers(1, 4),
    st.sampled_from([1, 7, 100]),
    st.sampled_from([SUMS, VIDEO_SUMS]),
)
def test_frames_arrive_whole_however_small_the_ring_and_however_many_the_model_holds(
    lengths, slot_bytes, processes, batch_size, dataset
):
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch, with_decoders(processes):
        patch.setattr(ring, "SLOT_BYTES", slot_bytes)
        patch.setattr("latentmill.sources.filetypes.chunked.CHUNK_BYTES", 2 * FRAME_BYTES)
        source = write_hdf5(Path(scratch, "a.h5"), episodes := draw_many(*lengths))
        assert_holds(latentmill.open(run(job(source, scratch, dataset), batch_size=batch_size).uri), episodes)


def test_a_slot_is_not_filled_again_while_a_view_of_it_lives():
    def sent(number):
        (frames := slots.allocate((9,))[:2])[:] = number
        return slots.take(slots.put(frames))

    slots = ring.Ring()
    held = [sent(number)[1:] for number in range(3 * ring.SLOTS)]
    assert [own[0, 0] for own in held] == list(range(3 * ring.SLOTS))
    assert sum(np.shares_memory(own, slots.memory) for own in held) == ring.MOST_LENT
    held.clear()
    assert np.shares_memory(sent(0), slots.memory)


def test_only_a_job_that_pays_for_them_gets_decode_processes(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, "cores", lambda: 3)
    run(lab[0])
    assert {process for _, process in faulty.reads_in(tmp_path)} == {str(os.getpid())}
    write_folders(tmp_path / "source", episodes := [draw(12, seed, size=(160, 160)) for seed in range(6)])
    (tmp_path / "reads").unlink()
    assert_holds(latentmill.open(run(lab[0]).uri), episodes)
    names, processes = zip(*faulty.reads_in(tmp_path), strict=True)
    assert (sorted(names), len(set(processes))) == ([f"ep_{index}" for index in range(6)], 3)
    assert not any(psutil.pid_exists(int(process)) for process in processes)


@pytest.mark.supervised
@pytest.mark.parametrize(
    ("harm", "precisions"),
    [("abort", []), ("abort", ["float16"]), ("exit", []), pytest.param("hang", [], marks=pytest.mark.slow)],
)
def test_an_episode_that_ends_its_decoder_twice_is_set_aside_alone(lab, tmp_path, monkeypatch, harm, precisions):
    """With a choice of precisions, as on any GPU, the model's own process first reads a sample."""
    monkeypatch.setattr(precision, "native_precisions", lambda device: precisions)
    spec, episodes = lab
    for name in (f"ep_1.{harm}", f"ep_4.{harm}.once"):
        (tmp_path / name).touch()
    with with_decoders():
        report = run(spec | {"deploy": {"claim_timeout": "3s" if harm == "hang" else "15m"}})
    [failure] = report.failed
    assert (failure["episode"], "its decoder twice" in failure["reason"]) == ("ep_1", True)
    assert_holds(latentmill.open(report.uri), episodes[:1] + episodes[2:])


@pytest.mark.slow
@pytest.mark.supervised
def test_an_episode_that_takes_long_to_hash_is_not_taken_for_a_hang(lab, tmp_path):
    run(spec := lab[0])
    for path in (tmp_path / "slow", tmp_path / "source/ep_5/frames.npy"):
        path.touch()
    with with_decoders():
        report = run(spec | {"deploy": {"claim_timeout": "2s"}})
    assert (counts(report), faulty.reads_in(tmp_path)[6:][0][0], len(faulty.reads_in(tmp_path))) == (
        (0, 6, 0, 0),
        "ep_5",
        7,
    )


def test_decoders_that_die_on_everything_stop_the_run(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, "MOST_DEATHS_FIRST", 3)
    for index in range(6):
        (tmp_path / f"ep_{index}.abort").touch()
    with with_decoders(), pytest.raises(MachineError, match=r"Every decode process dies or hangs \(Killed\)"):
        run(lab[0])


def test_unchanged_frames_are_reused_and_errors_keep_their_kind(lab, tmp_path):
    spec, episodes = lab
    with with_decoders():
        run(spec)
        episodes[2]["frames"][3] //= 2
        episodes[5]["actions"][0] = np.nan
        write_folders(tmp_path / "source", episodes)
        report = run(spec | {"checks": LENIENT})
    assert (report.encoded, report.frames, [each["stage"] for each in report.failed]) == (1, 7, ["validate"])


@pytest.mark.slow
def test_each_dataset_gets_its_own_size_from_the_decoders(tmp_path, out, monkeypatch):
    def resize(self, pixels, real=Resize.__call__):
        here.append(len(pixels))
        return real(self, pixels)

    source = formats.lerobot_v2(tmp_path / "source", formats.counting(9, 4, sizes=((64, 96), (64, 96))), "h264")
    exact = IDENTITY | {"factory": "support.models:identity", "precision": "float32", "fit": "stretch"}
    datasets = {"small": exact | {"resize": [16, 24]}, "large": exact | {"resize": [32, 48]}, "whole": IDENTITY}
    datasets["tiled"] = datasets["small"] | {"tile": [["cam0", "cam1"]]}
    here = []
    monkeypatch.setattr(Resize, "__call__", resize)
    monkeypatch.setattr("latentmill.pipeline.worker.model.DatasetModel.check_fit", lambda *_: None)
    with with_decoders():
        latentmill.run(job(source, out) | {"datasets": datasets})
    assert set(here) == {0}  # this process only asks for sizes

    def expected(camera, size):
        frames = []
        for path in sorted(source.glob(f"videos/*/{camera}/*.mp4")):
            with av.open(path) as video:
                frames += [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
        pixels = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
        return F.interpolate(pixels, size, mode="bilinear", antialias=True).permute(0, 2, 3, 1).numpy()

    for name, size in (("small", (16, 24)), ("large", (32, 48)), ("whole", (64, 96))):
        np.testing.assert_array_equal(joined(latentmill.open(out / name), "latents.cam1"), expected("cam1", size))
    both = np.concatenate([expected(camera, (16, 24)) for camera in ("cam0", "cam1")], axis=2)
    np.testing.assert_array_equal(joined(latentmill.open(out / "tiled"), "latents"), both)


def test_a_video_model_has_only_as_many_episodes_open_as_fit_in_memory(tmp_path, out, monkeypatch):
    def receive(self, process, real=decoders.Decoders._receive):
        item = real(self, process)
        most.append(sum(bool(each.held_bytes) for each in self._processes))
        return item

    most = []
    monkeypatch.setattr(ring, "SLOT_BYTES", FRAME_BYTES)
    monkeypatch.setattr(memory, "memory_bytes", lambda: 4 * 2 * 30 * FRAME_BYTES)
    monkeypatch.setattr(decoders.Decoders, "_receive", receive)
    with with_decoders(4):
        assert_holds(publish(write_hdf5(tmp_path / "a.h5", many := draw_many(*[30] * 12)), out, VIDEO_SUMS), many)
    assert max(most) == 2


@pytest.mark.slow
@pytest.mark.supervised
@pytest.mark.parametrize("write", [labs.swm_lance, formats.replay_buffer, containers.mcap, formats.lerobot_v3])
def test_a_library_with_threads_of_its_own_works_in_the_fork_of_a_fork(tmp_path, out, write):
    root = write(tmp_path / "source", formats.counting(5, 6, 7))
    with unsupervised():  # the library starts its threads here
        expected = publish(root, out / "here", IDENTITY)
    with with_decoders():
        found = latentmill.open(run(job(root, out, IDENTITY) | {"deploy": {"claim_timeout": "30s"}}).uri)
    assert (len(found), found.failures) == (3, [])
    for own, other in zip(found, expected, strict=True):
        np.testing.assert_equal(dict(own), dict(other))


@pytest.mark.supervised
def test_a_bucket_is_read_and_written_from_forks_of_a_process_that_has_used_it(tmp_path, store, moto, monkeypatch):
    root = formats.lerobot_v2(tmp_path / "source", formats.counting(3, 4, 5, 6), "h264")
    source = root if store.startswith("s3://") else moto.upload(root, moto.new_prefix(monkeypatch))
    with with_decoders():
        report = run(job(source, store, SUMS | {"factory": "support.models:shown_number"}))
    assert counts(report) == (4, 0, 0, 0)
    np.testing.assert_array_equal(joined(latentmill.open(report.uri), "latents.cam1")[:, 0], 1000 + np.arange(18))


@pytest.mark.parametrize(
    ("listed", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, [3]),
        ("0::/pod/own", {"pod/cpu.max": "800000 100000", "pod/own/cpu.max": "max 100000"}, [8]),
        (
            "3:cpu,cpuacct:/docker/a\n2:memory:/",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            [1],
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_a_container_s_quota_limits_the_cores(tmp_path, listed, files, expected):
    for name, text in (
        {"proc/self/cgroup": listed} | {f"sys/fs/cgroup/{n}": text for n, text in files.items()}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(machine._quotas(tmp_path)) == expected


def test_a_model_gives_up_cores_while_it_waits_and_takes_them_back_when_it_is_behind(monkeypatch):
    now, threads = [0.0], []
    monkeypatch.setattr(executors, "perf_counter", lambda: now[0])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    share = executors._CoreShare(8)
    for idle, busy in [(9, 1)] * 5 + [(4, 6)] * 2 + [(0, 10)] * 5:
        now[0] += idle
        with share.measuring():
            now[0] += busy
    assert threads == [4, 2, 1, 2, 4, 8]
