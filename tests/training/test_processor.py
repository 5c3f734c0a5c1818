"""A saved processor gives what the windows held, from the source's frames, tasks and columns."""

import json
import math
import pickle
import shutil
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import latentmill
from latentmill import Mixture, PoseDelta, Processor, Windows
from latentmill.encoders.runtime.forward import Forward
from support import checkpoints
from support.calls import SUMS, assert_close, publish
from support.data import draw, draw_many, write_folders
from support.text import save_text_model, write_tasks
from support.vaes import save_vae

pytestmark = pytest.mark.filterwarnings("ignore:.*comes from a video model")

RUNNING_SUM = """
from support.models import Lambda, channel_sums
def make(weights, backwards):
    return Lambda(lambda video: channel_sums(video.flip(1) if backwards else video).cumsum(1))
"""
STREAMING = {
    "wan": lambda folder: save_vae(folder, "wan 2.1")[0],
    "cosmos": checkpoints.cosmos,
    "sequence": partial(checkpoints.navdreams, output="sequence"),
    "gaussian": checkpoints.gaussian,
}


@pytest.fixture
def saved(tmp_path):
    def save_and_load(processor, **options):
        processor.save(tmp_path / "processor")
        return Processor.load(tmp_path / "processor", **options)

    return save_and_load


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    """The episode, and its dataset."""
    folder, random = tmp_path_factory.mktemp("robot"), np.random.default_rng(0)
    columns = {name: random.uniform(-1.5, 1.5, (12, 7)).astype(np.float32) for name in ("actions", "pose")}
    episode = draw(12) | columns | {"mode": random.integers(0, 3, 12)}
    return episode, publish(write_folders(folder / "source", [episode]), folder, SUMS)


def assert_same(found, expected, atol=0.0):
    assert type(found) is type(expected)
    assert_close(found, expected, rtol=0, atol=atol)


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_encode_equals_a_windows_latents_in_each_family(tmp_path, out, saved, family):
    tiny = checkpoints.FAMILIES[family](tmp_path / "model")
    [episode] = tiny.episodes(9)
    cache = publish(write_folders(tmp_path / "source", [episode]), out, tiny.dataset)
    name, is_vae = "tokens" if family == "vq" else "latents", family == "diffusers"
    options = {"scale": True, "layout": "cthw"} if is_vae else {} if family == "vq" else {"normalize": [name]}
    window = Windows(cache, len(cache[0]["steps"]) - 1, sample=False, **options)[0]
    processor = saved(Windows(cache, 1, **options).processor())
    shutil.rmtree(out)
    assert_same(processor.encode(episode["frames"]), window[name], atol=1e-3)


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        ({"tile": [["a", "b"]]}, {"layout": "tchw"}),
        ({}, {"join_cameras": "width", "layout": "cthw", "goal": (0, 0)}),
        ({"store_logvar": False, "dtype": "float16"}, {"join_cameras": "stack", "framework": "numpy"}),
        ({"cameras": {"a": {}, "b": {"crop": [0, 0, 8, 8]}}}, {}),
    ],
)
def test_tiled_joined_and_separate_cameras(tmp_path, out, saved, dataset, options):
    tiny, cameras = checkpoints.image_vae(tmp_path / "model"), {"a": draw(5)["frames"], "b": draw(5, 1)["frames"]}
    source = write_folders(tmp_path / "source", [cameras | {"actions": np.zeros((5, 2))}])
    cache = publish(source, out, tiny.dataset | dataset, cameras=["a", "b"], frame_stride=2, pixels={"order": "bgr"})
    windows = Windows(cache, 2, sample=False, scale=True, **options)
    processor, window = saved(windows.processor()), windows[0]
    assert "give it 1 in 2 of the source's frames" in repr(processor)
    frames = {name: own[:: processor.frame_stride] for name, own in cameras.items()}
    found = processor.encode(frames | {"unused": None})
    for name, values in (found if "latents" not in window else {"latents": found}).items():
        assert_same(values, window[name], atol=1e-3)
        assert_same(processor.denormalize(name, values), windows.denormalize(name, values))
    if "goal" in options:
        assert_same(processor.encode(frames, "goal"), window["goal"], atol=1e-3)
    with pytest.raises(latentmill.Error, match="dict by camera, with 'a', 'b'"):
        processor.encode(frames["a"])
    if "join_cameras" in options:
        with pytest.raises(latentmill.Error, match="size that the dataset's source has"):
            processor.encode({name: own[:, :8] for name, own in frames.items()})


@pytest.mark.parametrize("family", STREAMING)
def test_pushed_frames_give_the_stored_latents_with_no_growing_work(tmp_path, out, saved, monkeypatch, family):
    tiny, stride = STREAMING[family](tmp_path / "model"), {"wan": 4, "cosmos": 8}.get(family, 1)
    [episode] = tiny.episodes(1 + 4 * stride if stride > 1 else 9)
    cache = publish(write_folders(tmp_path / "source", [episode]), out, tiny.dataset, columns=["robotstates"])
    processor = saved(Windows(cache, 1, rename={"robotstates": "state"}, framework="numpy").processor())
    columns = {"actions": episode["actions"], "state": episode["robotstates"]} if family == "sequence" else {}
    operations, call = [], Forward.__call__

    def counted(*arguments):
        with FlopCounterMode(display=False) as counter:
            results = call(*arguments)
        operations.append(counter.get_total_flops())
        return results

    with monkeypatch.context() as patch:
        patch.setattr(Forward, "__call__", counted)
        stream, buffer, steps = processor.stream(), np.empty_like(episode["frames"][0]), []
        for row, frame in enumerate(episode["frames"]):
            buffer[:] = frame  # as a camera's driver does
            steps.append(stream.push(buffer, **{name: own[row] for name, own in columns.items()}))
            assert (steps[-1] is None) == bool(row % stride)
    stored = cache[0]["mu" if "mu" in cache.fields else "latents"]
    assert_same(np.concatenate(steps[::stride]), stored, atol=1e-4)
    # Cosmos attends to all earlier steps in one layer.
    assert 0 < operations[-1] <= operations[-3] * (1.01 if family == "cosmos" else 1)

    stream, parts = processor.stream(), (slice(0, 3), slice(3, None))
    steps = [stream.push(episode["frames"][part], **{n: own[part] for n, own in columns.items()}) for part in parts]
    assert_same(np.concatenate(steps), stored, atol=1e-4)
    with pytest.raises(latentmill.Error, match=r"needs `actions=`" if columns else "Start a new `stream"):
        stream.push(buffer[:8])


def test_what_cannot_stream_is_refused(tmp_path, out):
    wan, source = STREAMING["wan"](tmp_path / "model"), write_folders(tmp_path / "source", [episode := draw(5)])
    windows = Windows(publish(source, out, wan.dataset | {"clip": {"frames": 5}, "condition": "first_frame"}), 1)
    processor = windows.processor()
    assert_same(processor.encode(episode["frames"], "condition"), windows[0]["condition"], atol=1e-4)
    with pytest.warns(UserWarning, match=r"takes 1 \+ 4k frames"):
        processor.encode(episode["frames"][:3])
    (stream := processor.stream()).push(episode["frames"])
    with pytest.raises(latentmill.Error, match="each clip of 5 frames"):
        stream.push(episode["frames"][0])

    (tmp_path / "running_sum.py").write_text(RUNNING_SUM)
    dataset = SUMS | {"factory": "running_sum:make", "time_stride": 1, "code": str(tmp_path)}
    for backwards, problem in ((True, "not causal"), (False, "keeps no state")):
        cache = publish(source, out, dataset | {"options": {"backwards": backwards}})
        processor = Windows(cache, 1, allow_non_causal=True).processor()
        processor.save(tmp_path / "processor")
        with pytest.raises(latentmill.Error, match=problem):
            Processor.load(tmp_path / "processor", trust=True).stream()


def test_text_extra_fields_and_weights_that_moved(tmp_path, out, saved):
    save_text_model(tmp_path / "wan/text_encoder", "t5", tmp_path / "wan/tokenizer")
    text = {"weights": tmp_path / "wan", "subfolder": "text_encoder", "max_length": 16, "template": "Do: {task}"}
    last = checkpoints.gaussian(tmp_path / "last").dataset | {"frames": [-1, 0], "resize": 64}
    extra = {"last": last, "words": text | {"input": "task", "layer": 1}}
    [episode], vae = draw_many(3), checkpoints.image_vae(tmp_path / "vae").dataset
    cache = publish(write_tasks(tmp_path / "source", [episode], ["open"]), out, vae | {"text": text, "extra": extra})
    windows = Windows(cache, 2, sample=False)
    processor, window = saved(windows.processor()), windows[0]
    for name in ("wan", "last", "vae"):
        (tmp_path / name).rename(tmp_path / f"new-{name}")
    for call, argument in (
        (partial(processor.encode, episode["frames"]), "PATH"),
        (cache.encoder, "PATH"),
        (cache.decoder, "PATH"),
        (partial(processor.encode, episode["frames"], "last"), "{'last': PATH}"),
        (partial(processor.text, "open"), "{'task_embedding': PATH"),
    ):
        with pytest.raises(latentmill.Error, match=f"have moved, pass `weights={argument}"):
            call()

    moved = {"latents": tmp_path / "new-vae", "last": tmp_path / "new-last/vae.pt"}
    assert_close(cache.encoder(moved)(episode["frames"])["last"], window["last"], atol=1e-5)
    moved |= dict.fromkeys(("task_embedding", "words"), tmp_path / "new-wan")
    processor = pickle.loads(pickle.dumps(saved(processor, weights=moved)))
    found = processor.text("open") | {name: processor.encode(episode["frames"], name) for name in ("latents", "last")}
    assert found.keys() == {"task_embedding", "task_mask", "words", "words_mask", "latents", "last"}
    for name, values in found.items():
        assert_same(values, window[name], atol=1e-4)
    with pytest.warns(UserWarning, match="is cut to 16"):
        processor.text("open the drawer on the left")

    save_text_model(tmp_path / "other/text_encoder", "umt5", tmp_path / "other/tokenizer")
    checkpoints.gaussian(tmp_path / "other", clamp=(-1, 1))
    for other in ({"words": tmp_path / "other"}, {"last": tmp_path / "other/vae.pt"}):
        with pytest.raises(latentmill.Error, match="are not those that"):
            saved(processor, weights=other)


def test_columns_go_to_a_windows_units_and_back(robot, saved):
    episode, cache = robot
    delta = PoseDelta("arm", "euler_xyz")
    windows = Windows(
        cache,
        3,
        rename={"pose": "arm"},
        derive={"moves": delta},
        relative={"actions": "arm"},
        absolute={"actions": [-1]},
        angles={"actions": {5: math.tau / 4}},
        normalize={"actions": "quantile", "moves": "zscore", "state": "minmax"},
        clamp={"state": 0.5},
        one_hot={"mode": 3},
        pad_to={"actions": 9, "moves": 8, "mode": 4},
    )
    processor, batch = saved(windows.processor()), next(windows.batches(2, [1, 5]))
    rows = {name: np.stack([own[1:5], own[5:9]]) for name, own in episode.items()}
    before, state = rows["pose"].copy(), rows["pose"][:, 0]
    given = {"actions": rows["actions"][:, :3], "moves": rows["pose"][:, 1:], "mode": rows["mode"]}
    for name, values in (given | {"state": rows["state"], "arm": rows["pose"]}).items():
        origin = state if name in ("actions", "moves") else None
        assert_same(processor.normalize(name, torch.from_numpy(values), origin), batch[name])
        one = processor.normalize(name, values[0, 0].tolist(), None if origin is None else origin[0])
        assert_same(np.asarray(one), batch[name][0, 0].numpy(), atol=1e-6)
    assert_same(rows["pose"], before)

    assert_same(processor.denormalize("mode", batch["mode"].numpy()), rows["mode"])
    assert_same(processor.denormalize("moves", batch["moves"].numpy(), state), given["moves"], atol=1e-4)
    assert_same(processor.denormalize("moves", batch["moves"].numpy()), delta({"arm": rows["pose"]}), atol=1e-5)
    candidates = processor.denormalize("moves", batch["moves"][[0, 0]].requires_grad_(), state[0])
    assert_same(candidates, torch.from_numpy(given["moves"][[0, 0]]), atol=1e-4)
    error = processor.denormalize("actions", batch["actions"].numpy(), state) - given["actions"]
    error[..., 5] -= np.rint(error[..., 5] / (math.tau / 4)) * math.tau / 4
    assert abs(error).max() < 1e-5

    for call, message in (
        (partial(processor.denormalize, "actions", batch["actions"]), "Pass its present value as `state=`"),
        (partial(processor.denormalize, "actions", batch["actions"], state[:, :3]), "Give one row of"),
        (partial(processor.denormalize, "state", [1.0]), r"has the shape \(3,\)"),
        (partial(processor.normalize, "state", rows["state"], state), "Leave `state` out"),
        (partial(processor.normalize, "mode", 3), "from 0 to 2"),
        (partial(processor.normalize, "pose", state), "no column `pose`"),
        (partial(processor.text, "open"), "no text embeddings"),
    ):
        with pytest.raises(latentmill.Error, match=message):
            call()


def test_a_mixtures_part_is_padded_like_the_mixture(robot, saved):
    episode, cache = robot
    options = {"fields": ["x"], "normalize": ["x"], "framework": "numpy"}
    narrow = Windows(cache, 11, rename={"state": "x"}, pad_to={"x": 4}, **options)
    mixture = Mixture([narrow, Windows(cache, 11, rename={"pose": "x"}, **options)])
    for item in (mixture[0], mixture[1]):
        processor, values = saved(mixture.processor(item["dataset"])), episode[("state", "pose")[item["dataset"]]]
        assert_same(processor.normalize("x", values), item["x"])
        assert_same(processor.denormalize("x", item["x"]), values, atol=1e-5)


def test_caches_that_were_read_differently_need_a_choice(robot, tmp_path):
    flipped = publish(write_folders(tmp_path / "source", [robot[0]]), tmp_path, SUMS, pixels={"order": "bgr"})
    windows = Windows([robot[1], flipped], 11, framework="numpy")
    with pytest.raises(latentmill.Error, match=r"differ in their pixels.*`cache`"):
        windows.processor()
    windows.processor(cache=1).save(tmp_path / "processor")
    assert_same(Processor.load(tmp_path / "processor", trust=True).encode(robot[0]["frames"]), windows[1]["latents"])


def test_code_is_named_and_runs_only_with_trust(robot, saved):
    episode, cache = robot

    def doubled(columns):
        return 2 * columns["state"]

    windows = Windows(cache, 11, derive={"twice": doubled}, normalize=["twice"], transform=dict)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        processor, trusting = saved(made := windows.processor()), saved(made, trust=True)
    messages = [str(own.message) for own in caught]
    assert [sum(name in own for own in messages) for name in ("`transform`, `dict`", "doubled")] == [3, 3]
    assert_same(processor.normalize("twice", torch.from_numpy(2 * episode["state"])), windows[0]["twice"])
    with pytest.raises(latentmill.Error, match="doubled"):
        processor.denormalize("twice", windows[0]["twice"], episode["state"][0])
    with pytest.raises(latentmill.Error, match="trust=True"):
        processor.encode(episode["frames"])
    assert_same(trusting.encode(episode["frames"]), windows[0]["latents"])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda saved: saved.update(format=2), "Upgrade it"),
        (lambda saved: saved["steps"][0].update(step="transform"), "unknown step"),
        (lambda saved: saved["steps"][0].update(centre=["a"]), "are not numbers"),
        (lambda saved: saved["steps"][0].pop("scale"), "needs exactly the keys"),
        (lambda saved: saved["model"].update(subfolder="../other"), "leaves the folder"),
        (lambda saved: saved["model"]["recipe"].update(frame_stride=2), "recipe was edited"),
        (lambda saved: saved.pop("fields"), "at `fields`"),
    ],
)
def test_a_file_that_is_not_a_processor_is_refused(robot, tmp_path, edit, message):
    with pytest.raises(FileNotFoundError, match=r"processor\.save"):
        Processor.load(tmp_path)
    Windows(robot[1], 1, normalize=["actions"]).processor().save(tmp_path)
    [file] = tmp_path.iterdir()
    edit(content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))
    with pytest.raises(latentmill.Error, match=message):
        Processor.load(tmp_path)
