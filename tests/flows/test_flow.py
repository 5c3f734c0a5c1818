"""The flow, on a real Prefect server."""

import re
import runpy
import time
from contextlib import nullcontext
from datetime import UTC, datetime
from unittest import mock
from uuid import uuid4

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from prefect import get_client
from prefect.artifacts import Artifact
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter
from prefect.testing.utilities import prefect_test_harness

import latentmill
from latentmill.cli.drawing import draw_episodes
from latentmill.core.errors import JobError, MachineError
from latentmill.fleet import sharding
from latentmill.fleet.work_queue import Assignment
from latentmill.flows import deploying, encode, failures, overview
from latentmill.flows.children import Children
from latentmill.flows.encoding import encode_shards
from latentmill.flows.guard import check_parameters
from latentmill.pipeline.planning.jobs import load_job
from latentmill.pipeline.publishing import validate as validating
from latentmill.pipeline.worker import encoded_episode
from latentmill.store.records import FileRef
from support.calls import LENIENT, SUMS, assert_holds, counts, job, run, save_job
from support.data import draw_many, write_hdf5
from support.needs import ROOT, hub_model
from support.processes import with_decoders
from support.text import save_text_model, write_tasks
from support.vaes import save_vae

pytestmark = pytest.mark.supervised


@pytest.fixture(scope="module")
def server():
    with prefect_test_harness(server_startup_timeout=120), get_client(sync_client=True) as client:
        yield client


def completed_tasks(client, state, expected):
    """Prefect records task runs in the background."""
    deadline, of_the_run = time.monotonic() + 60, FlowRunFilter(id={"any_": [state.state_details.flow_run_id]})
    while True:
        tasks = client.read_task_runs(flow_run_filter=of_the_run)
        names = sorted(task.name for task in tasks if task.state and task.state.is_completed())
        if len(names) >= expected or time.monotonic() > deadline:
            return names
        time.sleep(0.2)


def test_the_flow_publishes_what_run_does_with_a_task_for_each_shard(server, tmp_path, out, monkeypatch):
    monkeypatch.setattr(sharding, "MOST_FRAMES", 6)
    source = write_hdf5(tmp_path / "a.h5", episodes := draw_many(3, 4, 5, 2, 1))
    path = str(save_job(tmp_path / "job.yaml", job(source, out)))
    state = encode(path, return_state=True)
    assert counts(state.result().datasets["set"]) == (5, 0, 0, 0)
    assert_holds(latentmill.open(out / "set"), episodes)
    names = ["plan", "validate set", "publish set", "announce set"]
    names += ["encode-shard episodes 0 to 1", "encode-shard episodes 2 to 3", "encode-shard episode 4"]
    assert completed_tasks(server, state, 7) == sorted(names)
    assert not latentmill.run(path).datasets["set"].published
    assert counts(encode(path, force=True, episodes=["3"]).datasets["set"]) == (1, 4, 0, 0)
    for none in ([], None):
        with pytest.raises(latentmill.Error, match=r'“episodes” is empty.*\["\(all\)"\] in the parameter “episodes”'):
            encode(path, force=True, episodes=none)


def test_the_overview_remembers_since_when_an_episode_fails(server, tmp_path, out, monkeypatch):
    def night(day, broken, **parameters):
        """Return the state, and since when each episode has failed."""
        for number, own in enumerate(episodes := draw_many(3, 4, 5)):
            own["actions"][0] = np.nan if number in broken else 0
        write_hdf5(tmp_path / "a.h5", episodes)
        monkeypatch.setattr(overview, "datetime", mock.Mock(now=lambda zone: datetime(2031, 1, day, tzinfo=UTC)))
        state = encode(spec, return_state=True, **parameters)
        [shown] = server.read_artifacts(artifact_filter=ArtifactFilter(key={"any_": [key]}))
        return state, dict(re.findall(r"\| (\d) \| 2031-01-0(\d)", shown.data))

    spec, key = job(str(tmp_path / "a.h5"), str(out), checks=LENIENT), overview.overview_key(str(out / "set"))
    assert night(1, {0})[1] == {"0": "1"}
    state, since = night(2, {0, 2})
    assert (state.name, state.message) == ("CompletedWithFailures", "set has 2 failed episodes, 1 new: 2.")
    assert (since, len(state.result().datasets["set"].failed)) == ({"0": "1", "2": "2"}, 2)
    state, since = night(3, set(), episodes=["(failed)"])
    assert (state.name, since, len(latentmill.open(out / "set"))) == ("Completed", {}, 3)
    assert "UTC" not in Artifact.get("failed-episodes").data
    assert "No episode is failing" in night(4, set(), episodes=["(failed)"], force=True)[0].message
    assert night(5, {0})[1] == {"0": "5"}


def test_a_run_that_stops_early_shows_what_the_model_failed_on(server, tmp_path, out, monkeypatch):
    def stop(*arguments):
        raise MachineError("The disk is full.")

    monkeypatch.setattr(failures, "RECEIPT_SECONDS", 0)
    monkeypatch.setattr(validating, "validate", stop)
    episodes = draw_many(3, 4)
    episodes[1]["frames"][0, 0, 0, 0] = 255
    source, dataset = str(write_hdf5(tmp_path / "a.h5", episodes)), SUMS | {"factory": "support.models:raising"}
    state = encode(job(source, str(out), dataset), return_state=True)
    table = Artifact.get("failed-episodes")
    assert (state.is_failed(), table.flow_run_id) == (True, state.state_details.flow_run_id)
    assert re.findall(r"\| (\d) \| Failed to (\w+)", table.data) == [("1", "encode")]


@pytest.mark.parametrize(
    ("edit", "as_name", "refused"),
    [
        ({}, None, None),
        ({"source.exclude": "3", "checks.max_failed": 9}, None, None),
        ({"source.frame_stride": 2}, "trial", None),
        ({"source.frame_stride": 2, "store": "/elsewhere"}, None, None),
        ({"source.frame_stride": 2}, None, "frame_stride.*encode/nightly"),
        ({"source.frame_stride": 2}, "set", "frame_stride.*encode/nightly"),
        ({"source.path": "/other.h5"}, None, "/other.h5 does not exist"),
        ({"source.path": __file__, "store": "/lab/x/../latents/"}, None, "source.path.*encode/nightly"),
        ({}, "theirs", "dtype.*/lab/latents/theirs, which encode/another"),
    ],
)
def test_no_parameter_can_replace_a_deployed_dataset(server, edit, as_name, refused):
    nightly, flow = job("/a.h5", "/lab/latents"), server.create_flow_from_name("guarded")
    another = nightly | {"datasets": {"theirs": SUMS | {"dtype": "float16"}}}
    for name, parameters in (("another", {"job": another}), ("empty", {}), ("nightly", {"job": nightly})):
        deployment = server.read_deployment(server.create_deployment(flow, name, parameters=parameters))
    with pytest.raises(JobError, match=refused) if refused else nullcontext():
        check_parameters(server, deployment, load_job(nightly, edit, as_name))


def test_new_tasks_are_encoded_in_a_shard_of_their_own(server, tmp_path, out):
    save_text_model(tmp_path / "text", "t5")
    source = write_tasks(tmp_path / "source", draw_many(3), ["push"])
    path = save_job(tmp_path / "job.yaml", job(source, out, SUMS | {"text": {"weights": "text"}}))
    state = encode(str(path), return_state=True)
    assert state.result().datasets["set"].texts == 2
    assert "encode-shard text" in completed_tasks(server, state, 6)


@pytest.mark.parametrize(
    ("sample", "source", "videos"),
    [
        ("droid_mp4_3cam", {"rows_per_frame": 3}, {f"latents.{n}": f"videos/val/199/{n}.mp4" for n in "012"}),
        ("lerobot_v21_g1_partial", {"include": ["29", "30"]}, {"latents": "videos/*/*/episode_000029.mp4"}),
    ],
)
def test_robot_video_becomes_dinov2_patches_on_s3(server, real, seaweedfs, monkeypatch, sample, source, videos):
    name, stride = hub_model("facebook/dinov2-small"), 4 if len(videos) > 1 else 25
    monkeypatch.setattr(encoded_episode, "STREAMED_BYTES", 2**20)  # as at full length
    dataset = {"encoder": "vit", "weights": name, "output": "patches", "precision": "float32"}
    spec = job(str(real / sample), seaweedfs.new_prefix(monkeypatch), dataset, frame_stride=stride, **source)
    with with_decoders():
        stored = latentmill.open(encode(spec).datasets["set"].uri)[0]
    model = transformers.AutoModel.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    for field, pattern in videos.items():
        with av.open(next((real / sample).glob(pattern))) as container:
            frames = [frame.to_image() for frame in container.decode(video=0)][::stride]
        with torch.no_grad():
            expected = model(**processor(frames[::4], return_tensors="pt")).last_hidden_state[:, 1:].numpy()
        assert stored[field].shape == (len(frames), 256, 384)
        # A few pixels round differently from Pillow's.
        assert np.linalg.norm(stored[field][::4] - expected) < 0.01 * np.linalg.norm(expected)


def test_a_parent_can_tell_that_its_child_refused_the_work(server, tmp_path):
    posting = FileRef(path="plans/0.json", checksum="")
    assignment = Assignment(child="gpu #1", dataset=str(tmp_path), posting=posting, release="9.9")
    state = encode_shards(assignment, uuid4(), return_state=True)
    run = server.read_flow_run(state.state_details.flow_run_id)
    children = Children(server, "nightly", {"gpu": 1}, lambda: None)
    with mock.patch("latentmill.flows.children.run_deployment", return_value=run) as started:
        children.start("gpu", assignment)
    assert list(started.call_args.kwargs["parameters"]) == encode_shards.parameters.required
    [status] = children.poll(["gpu #1"]).values()
    assert (run.state.is_failed(), status.state) == (True, "refused")
    assert re.fullmatch(r"This worker has latentmill .*, and the plan is from 9\.9\. Install that\.", status.message)


def test_the_automation_knows_every_state_in_which_a_run_ends(server, tmp_path):
    path, name = str(save_job(tmp_path / "job.yaml", job("a.h5", "out"))), f"automation {deploying.AUTOMATION}"
    assert [deploying.deploy(path).changes[name] for _ in range(2)] == ["created", "unchanged"]
    [automation] = server.read_automations()
    assert {"prefect.flow-run.CompletedWithFailures", "prefect.flow-run.Refused"} <= automation.trigger.expect


def test_an_episode_that_kills_the_model_does_not_end_the_flow(server, tmp_path, out):
    episodes = draw_many(3, 4, 5)
    episodes[1]["frames"][0, 0, 0, 0] = 255
    spec = job(str(write_hdf5(tmp_path / "a.h5", episodes)), str(out), SUMS | {"factory": "support.models:deadly"})
    report = encode(spec).datasets["set"]
    assert (report.encoded, [failure["episode"] for failure in report.failed]) == (2, ["1"])


def test_a_blocked_publish_is_a_failed_run(server, tmp_path, out):
    episodes = draw_many(3, 4)
    episodes[0]["actions"][0] = float("nan")
    state = encode(
        job(str(write_hdf5(tmp_path / "a.h5", episodes)), str(out), checks={"max_failed": 0}), return_state=True
    )
    assert state.is_failed()
    assert "actions: NaN in row 0 of 3" in state.message
    assert state.message.endswith('run with {"checks.max_failed": "100%"} in the parameter “overrides”.')
    assert "--" not in Artifact.get("summary").data


def test_the_training_example_beats_no_change_and_shuffled_actions(server, tmp_path, out):
    (tmp_path / "discs.h5").write_bytes(draw_episodes([10] * 100, side=20))
    uri = run(job(tmp_path / "discs.h5", out, save_vae(tmp_path / "vae", "flux")[0].dataset)).uri
    losses = runpy.run_path(ROOT / "examples/train.py")["train"](str(out / "set"), str(tmp_path), 300, 16)
    assert np.shape(Image.open(tmp_path / "dynamics-v1.png")) == (2 * 20, 5 * 20, 3)
    assert losses["model"] < 0.85 * min(losses["no change"], losses["shuffled actions"])
    assert torch.load(tmp_path / "dynamics-v1.pt", weights_only=True)["dataset"] == uri
