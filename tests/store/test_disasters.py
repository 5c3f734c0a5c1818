"""Real signals, racing processes, full disks and a server that goes away."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest

import latentmill
from latentmill.filesystems import bucket
from latentmill.pipeline.publishing import publish
from latentmill.pipeline.worker import writer
from latentmill.store import log
from latentmill.store.folder import Folder
from support.calls import IDENTITY, SUMS, allow_ctrl_c, assert_holds, command, counts, job, joined, run, save_job
from support.children import start_run
from support.data import draw, draw_many, write_folder, write_folders
from support.servers import SeaweedFS, fill, small_disk

pytestmark = pytest.mark.slow
KILLS = 50


def slow(seconds_per_frame):
    return SUMS | {"options": {"seconds_per_frame": seconds_per_frame}}


def assert_settles(described, episodes):
    cache = latentmill.open(run(described).uri)
    assert_holds(cache, episodes)
    assert not cache.failures
    assert command("verify", cache.uri).exit_code == 0
    assert not run(described).published


def test_sigkill_at_random_moments_never_shows_a_wrong_version(tmp_path, store):
    chance, source, episodes, snapshots = random.Random(0), tmp_path / "source", {}, {}
    described, kills, survived, window = job(source, store), 0, 0, 0.2
    while kills < KILLS:
        earlier = dict(episodes)
        for index in chance.sample(range(12), 4):
            episodes[f"ep_{index}"] = draw(chance.randint(2, 9), chance.randrange(10**6))
            write_folder(source / f"ep_{index}", episodes[f"ep_{index}"])
        process = start_run(described)
        process.join(chance.uniform(0, window))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        is_killed = process.exitcode != 0
        kills, survived = kills + is_killed, survived + (not is_killed)
        window *= 1.1 if is_killed else 0.7  # so that the moments cover a whole run, on any machine
        with suppress(FileNotFoundError):
            cache = latentmill.open(f"{store}/set")
            # The server may finish a killed run's last request only after we have looked.
            is_late = {name: cache[name]["actions"].tobytes() for name in cache.episode_ids} != {
                name: episode["actions"].tobytes() for name, episode in episodes.items()
            }
            assert_holds(cache, snapshots.setdefault(cache.version, earlier if is_late else dict(episodes)))
            assert not cache.failures
    assert survived
    assert_settles(described, episodes)
    assert command("gc", f"{store}/set", "--keep", 1, "--keep-days", 0).exit_code == 0
    assert_settles(described, episodes)


def wait_for_a_receipt(uri):
    deadline = time.monotonic() + 90
    while not Folder(uri).list("receipts"):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_killed_run_s_finished_shards_are_adopted(tmp_path, store):
    described = job(write_folders(tmp_path / "source", episodes := draw_many(*[20] * 20)), store, slow(0.005))
    process = start_run(described, batch_size=20)
    wait_for_a_receipt(f"{store}/set")
    process.kill()
    process.join()
    saved = 2 * len(Folder(f"{store}/set").list("receipts"))
    assert counts(run(described)) in [(20 - n, n, 0, 0) for n in (saved, saved + 2)]  # one may have been in flight
    assert_settles(described, episodes)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_model_that_hangs_and_saves_the_finished_episodes(tmp_path, out, stop):
    (tmp_path / "stalling.py").write_text(
        "import os, time\nfrom support.models import Lambda, channel_sums\n"
        "def load(weights):\n"
        "    def encode(frames):\n"
        "        if len(calls) >= 5 and 'STALL' in os.environ:\n"
        "            time.sleep(1)\n"  # the worker collects a few batches behind the model
        "            print('stalled', flush=True)\n"
        "            time.sleep(600)\n"
        "        return calls.append(1) or channel_sums(frames)\n"
        "    calls = []\n"
        "    return Lambda(encode)\n"
    )
    source = write_folders(tmp_path / "source", episodes := draw_many(*[5] * 100))
    path = save_job(
        tmp_path / "job.yaml", job(source, out, SUMS | {"factory": "stalling:load", "precision": "float32"})
    )
    arguments = [sys.executable, "-m", "latentmill", "run", path, "--batch-size", "5"]
    # With one reading thread, an episode is read to its end before the next one reaches the model.
    options = {"env": os.environ | {"STALL": "", "OMP_NUM_THREADS": "1"}, "text": True, "preexec_fn": allow_ctrl_c}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as process:
        assert process.stdout.readline() == "stalled\n"
        process.send_signal(stop)
        _, said = process.communicate(timeout=60)
    assert (process.returncode, said) == (
        128 + stop,
        "Stopped. Finished episodes are saved: run the same command again to continue.\n",
    )
    assert 4 <= run(path).reused < 12  # five were through, and the signal may land while one is handed over
    assert_settles(path, episodes)


def test_eight_racing_publishers_lose_nothing_and_never_go_back(tmp_path, store):
    source, episodes, processes = tmp_path / "source", {}, []
    described = job(source, store, slow(0.1))
    source.mkdir()
    for index in range(8):
        write_folder(tmp_path / "staged", episodes.setdefault(f"ep_{index}", draw(4, index)))
        (tmp_path / "staged").rename(source / f"ep_{index}")
        processes.append(start_run(described))
    for process in processes:
        process.join(240)
    assert [process.exitcode for process in processes] == [0] * 8
    assert len({path.split(".")[0] for path in Folder(f"{store}/set").list("receipts")}) > 1, "they did not overlap"
    caches = [latentmill.open(f"{store}/set@v{number}") for number in log.head(Folder(f"{store}/set")).versions]
    assert [len(cache) for cache in caches] == sorted({len(cache) for cache in caches})
    for cache in caches:
        assert_holds(cache, list(episodes.values())[: len(cache)])
    assert_holds(caches[-1], episodes)


def test_the_loser_of_a_race_fails_if_the_winner_brought_another_recipe(tmp_path, out, monkeypatch):
    def publish_late(*arguments):
        monkeypatch.undo()
        run(described, overrides={"source.frame_stride": 2})
        return publish.write_stamps(*arguments)

    described = job(write_folders(tmp_path / "source", draw_many(4)), out)
    monkeypatch.setattr(publish, "write_stamps", publish_late)
    with pytest.raises(latentmill.Error, match="with another recipe meanwhile"):
        run(described)
    assert latentmill.open(out / "set").recipe["frame_stride"] == 2


def assert_survives_a_full_disk(tmp_path, store, disk, complaint, recover=lambda: None):
    episodes = draw_many(*[10] * 12, size=(64, 64))
    described = job(write_folders(tmp_path / "source", episodes[:2]), store, IDENTITY)
    run(described)
    write_folders(tmp_path / "source", episodes)
    ballast = fill(disk, leave=700_000)
    with pytest.raises(latentmill.Error, match=complaint):
        run(described)
    assert latentmill.open(f"{store}/set").version == 1
    assert command("verify", f"{store}/set").exit_code == 0
    ballast.unlink()
    recover()
    report = run(described)
    assert (report.version, report.failed) == (2, [])
    assert report.reused > 2
    assert joined(latentmill.open(report.uri), "latents").tobytes() == b"".join(e["frames"].tobytes() for e in episodes)


def test_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_EPISODES", 2)
    with small_disk(tmp_path / "disk", 8) as disk:
        assert_survives_a_full_disk(tmp_path, disk, disk, "No space left on device. Free some space")
        assert not list(disk.rglob(".partial*"))


def test_a_full_disk_under_the_s3_server(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_EPISODES", 2)
    monkeypatch.setattr(bucket, "PATIENCE_SECONDS", 0)
    with small_disk(tmp_path / "disk", 16) as disk:
        server = SeaweedFS(tmp_path, volumes=disk)
        try:
            store = server.new_prefix(monkeypatch)
            assert_survives_a_full_disk(tmp_path, store, disk, "Cannot write", lambda: (server.stop(), server.start()))
        finally:
            server.stop()


@pytest.mark.parametrize("returns_in_time", [True, False])
def test_an_s3_server_that_goes_away_and_comes_back(tmp_path, seaweedfs, monkeypatch, returns_in_time):
    def outage():
        wait_for_a_receipt(f"{prefix}/out/set")
        seaweedfs.stop()
        ended.wait(12 if returns_in_time else 240)  # longer than botocore's own retries
        seaweedfs.start()

    monkeypatch.setattr(writer, "SHARD_EPISODES", 2)
    monkeypatch.setattr(bucket, "PATIENCE_SECONDS", 120 if returns_in_time else 0)
    prefix, episodes, ended = seaweedfs.new_prefix(monkeypatch), draw_many(*[10] * 24), threading.Event()
    source = seaweedfs.upload(write_folders(tmp_path / "source", episodes), f"{prefix}/source")
    described = job(source, f"{prefix}/out", slow(0.01), checks={"max_failed": "100%"})
    (thread := threading.Thread(target=outage)).start()
    try:
        if returns_in_time:
            assert counts(run(described, batch_size=10)) == (24, 0, 0, 0)
        else:
            with pytest.raises(latentmill.Error, match="Check the server"):
                run(described, batch_size=10)
    finally:
        ended.set()
        thread.join()
    monkeypatch.setattr(bucket, "PATIENCE_SECONDS", 120)
    assert run(described).reused >= 2
    assert_settles(described, episodes)
