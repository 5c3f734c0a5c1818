"""A run encodes only the parts that are missing: extra fields, `logvar`, and clips at drawn starts."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch

import latentmill
from latentmill.config.job import Request
from latentmill.core.errors import JobError
from latentmill.encoders.runtime.runner import Runner
from latentmill.pipeline.planning.jobs import load_job
from latentmill.pipeline.run import Stages, run_job
from latentmill.pipeline.worker import encoded_episode, worker
from latentmill.store.version import Version
from support.calls import IDENTITY, SUMS, assert_statistics, command, job, joined, publish, run, save_job
from support.data import draw_many, sums_of, write_folders
from support.vaes import save_vae

ENDS = IDENTITY | {"frames": [-1, 0], "crop": [0, 0, 2, 2]}
SECOND = SUMS | {"frames": [1]}


@pytest.fixture
def episodes():
    return draw_many(9, 12, 14)


@pytest.fixture
def source(tmp_path, episodes):
    return write_folders(tmp_path / "source", episodes)


@pytest.fixture
def encoded(monkeypatch):
    """Call it for the frames that each model was given since the last call, by its factory or family."""
    counts, submit = {}, Runner.submit

    def counting(runner, batch, trial=None):
        name = runner.recipe.options.get("factory", runner.recipe.encoder).rpartition(":")[2]
        counts[name] = counts.get(name, 0) + (0 if trial else sum(map(len, batch.chunks)))
        return submit(runner, batch, trial)

    monkeypatch.setattr(Runner, "submit", counting)
    return lambda: {name: counts.pop(name) for name in list(counts)}


def build(source, out, dataset, **keys):
    """In this process, so that the models' calls can be counted."""

    def encode(plan):
        with closing(worker.Worker(plan)) as own:
            own.encode(plan.episodes)
        return []

    return latentmill.open(
        run_job(load_job(job(source, out, dataset, **keys)), Request(), Stages(encode)).datasets["set"].uri
    )


def slices(cache, prefix):
    records = Version.named(cache.uri).records
    return {(own.id, name): stored for own in records for name, stored in own.slices.items() if name.startswith(prefix)}


@pytest.mark.parametrize("forks", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_adding_changing_and_removing_an_extra_field(source, out, episodes, encoded, monkeypatch, forks):
    monkeypatch.setattr(worker, "are_worth_starting", lambda readings: forks)
    plain = build(source, out, SUMS)
    assert encoded() == {"sums": 35}
    added = build(source, out, SUMS | {"extra": {"ends": ENDS}})
    assert encoded() == {"identity": 6}
    both = build(source, out, SUMS | {"extra": {"ends": ENDS, "other": SECOND}})
    assert encoded() == {"sums": 3}
    changed = build(source, out, SUMS | {"extra": {"ends": ENDS, "other": SECOND | {"frames": [2, 3]}}})
    assert encoded() == {"sums": 6}
    for stored, episode in zip(changed, episodes, strict=True):
        np.testing.assert_array_equal(stored["ends"], episode["frames"][[-1, 0], :2, :2])
        np.testing.assert_array_equal(stored["other"], sums_of(episode["frames"][2:4]))
    removed = build(source, out, SUMS)
    assert (encoded(), list(removed.fields)) == ({}, list(plain.fields))
    assert slices(added, "ends") == slices(both, "ends") == slices(changed, "ends")
    assert all(
        slices(own, ("latents", "actions")) == slices(plain, ("latents", "actions")) for own in (changed, removed)
    )
    assert changed.recipe["hash"] == plain.recipe["hash"]
    assert build(source, out, SUMS).version == removed.version == 5
    assert build(source, out / "at once", SUMS | {"extra": {"ends": ENDS}}).recipe == added.recipe


def test_an_extra_field_follows_its_frames_and_its_models_files(tmp_path, source, out, episodes):
    (tmp_path / "extra_factor.py").write_text("FACTOR = 2")
    (tmp_path / "scaled_sums.py").write_text(
        "import importlib, torch\n"
        "class Scaled(torch.nn.Module):\n"
        "    def forward(self, x): return x.float().sum((1, 2)) * self.factor\n"
        "def make(*_, **__):\n"
        "    model = Scaled()\n"
        "    model.factor = importlib.import_module('_'.join(['extra', 'factor'])).FACTOR\n"
        "    return model\n"
    )
    dataset = SUMS | {"extra": {"scaled": SECOND | {"factory": "scaled_sums:make"}}}
    settings = job(source, out, dataset) | {"folder": tmp_path}
    assert [run(settings).frames, run(settings).published] == [35, False]
    (tmp_path / "extra_factor.py").write_text("FACTOR = 30")
    assert run(settings).frames == 3
    episodes[0]["frames"][1] //= 2
    np.save(source / "ep_0/frames.npy", episodes[0]["frames"])
    assert (report := run(settings)).frames == 9
    expected = np.concatenate([sums_of(own["frames"][1:2]) * 30 for own in episodes])
    np.testing.assert_array_equal(joined(latentmill.open(report.uri), "scaled"), expected)


def test_extra_fields_of_clips_cameras_and_views_in_every_command(tmp_path, out, episodes):
    cameras = [{"a": own["frames"], "b": 254 - own["frames"], "actions": own["actions"]} for own in episodes]
    source = write_folders(tmp_path / "cameras", cameras)
    extra = {
        "last": SUMS | {"frames": [-1, 0]},
        "wide": SECOND | {"tile": [["a", "b"]]},
        "one": SECOND | {"cameras": "b"},
    }
    dataset = SUMS | {"clip": {"frames": 5, "hop": 2, "last": "drop"}, "augment": {"views": 1, "color": 0.3}}
    settings = job(source, out, dataset | {"extra": extra}, cameras=["a", "b"])
    publish(source, out, dataset, cameras=["a", "b"])
    cache = latentmill.open(run(settings).uri)
    assert cache.cameras == ["a", "b"]
    for stored in cache:
        np.testing.assert_array_equal(stored["last.a"], stored["latents.a"][[-1, 0]])
        np.testing.assert_array_equal(stored["one.b"], stored["latents.b"][1:2])
        np.testing.assert_array_equal(stored["wide.tiled"], stored["latents.a"][1:2] + stored["latents.b"][1:2])
        assert "one.a" not in stored
    window = latentmill.Windows(cache, length=2)[1]
    np.testing.assert_array_equal(window["last.b"], cache[0]["last.b"])
    live = cache.encoder(trust=True)({name: cameras[0][name][:5] for name in "ab"})
    for name in ("latents.a", "last.b", "one.b", "wide.tiled"):
        np.testing.assert_array_equal(live[name], cache[0][name])
    path = save_job(tmp_path / "job.json", settings)
    assert "extra.wide" in command("show", cache.uri).output
    assert "extra.wide" in command("diff", f"{out}/set@v1", cache.uri).output
    for arguments in (["compact"], ["gc", "--keep", 1], ["verify", "--parity", 1, "--job", path]):
        assert (result := command(arguments[0], out / "set", *arguments[1:])).exit_code == 0, result.output
    np.testing.assert_array_equal(latentmill.open(out / "set")[3]["last.a"], cache[3]["latents.a"][[-1, 0]])
    assert "parts" in json.loads(max((out / "set/log").glob("0*")).read_text())["features"]
    assert not run(settings).published


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"x": SUMS}, "needs `frames`"),
        ({"mu": SECOND}, "already use that name"),
        ({"x": SECOND | {"facotry": "a:b"}}, "extra.x.facotry` is not a known key"),
        ({"x": SECOND | {"clip": {"frames": 2}}}, "is a key of the dataset"),
        ({"x": SECOND | {"transforms": ["blur"]}}, "extra.x.transforms.0"),
        ({"x": SECOND | {"frames": [-15]}}, "asks for frame -15 of 9"),
        ({"x": SECOND | {"cameras": ["wrist"]}}, "names the camera `wrist`"),
        ({"x": SECOND | {"crop": [0, 0, 99, 99]}}, "extra.x` does not fit"),
        ({"x": {"input": "task", "weights": "w", "frames": [0]}}, "extra.x.frames` is not a known key"),
    ],
)
def test_a_wrong_extra_field_is_refused_before_any_encoding(source, out, encoded, extra, message):
    with pytest.raises(JobError, match=message):
        build(source, out, SUMS | {"extra": extra})
    assert not encoded()


@pytest.mark.slow
def test_without_logvar(tmp_path, out, encoded):
    tiny, _ = save_vae(tmp_path / "model", "flux")
    source = write_folders(tmp_path / "frames", [{"frames": own["frames"]} for own in draw_many(30, 30, size=(32, 32))])

    def size(cache):
        return sum((out / "set" / file).stat().st_size for file in {own.file for own in slices(cache, "").values()})

    whole = build(source, out, tiny.dataset)
    encoded()
    halved = build(source, out, tiny.dataset | {"store_logvar": False})
    assert (encoded(), list(halved.fields), slices(halved, "mu")) == ({}, ["mu", "steps"], slices(whole, "mu"))
    assert command("compact", out / "set").exit_code == 0
    assert size(latentmill.open(out / "set")) <= 0.52 * size(whole)
    fresh = build(source, tmp_path / "fresh", tiny.dataset | {"store_logvar": False})
    np.testing.assert_allclose(joined(fresh, "mu"), joined(whole, "mu"), atol=1e-5)
    assert sum(own.size for own in slices(fresh, "").values()) <= 0.52 * size(whole)
    np.testing.assert_array_equal(latentmill.Windows(halved, length=2)[0]["latents"], whole[0]["mu"][:3])
    with pytest.raises(JobError, match="no `logvar` to draw with"):
        latentmill.Windows(halved, length=2, sample=True)
    encoded()
    again = build(source, out, tiny.dataset)
    assert encoded() == {"diffusers": 60}
    np.testing.assert_allclose(joined(again, "logvar"), joined(whole, "logvar"), atol=1e-5)


def test_the_summary_says_when_logvar_buys_nothing(tmp_path, out):
    tiny, vae = save_vae(tmp_path / "model", "flux")
    source = write_folders(tmp_path / "frames", tiny.episodes(4))
    assert "buys nothing" not in str(run(job(source, out, tiny.dataset)).warnings)
    with torch.no_grad():
        vae.quant_conv.bias[4:] = -25
    vae.save_pretrained(tmp_path / "model")
    assert "buys nothing" in str(run(job(source, out, tiny.dataset)).warnings)


@pytest.mark.parametrize("streamed_bytes", [0, 2**20])
def test_more_starts_encode_only_the_new_clips(source, out, episodes, encoded, monkeypatch, streamed_bytes):
    monkeypatch.setattr(encoded_episode, "STREAMED_BYTES", streamed_bytes)

    def with_starts(starts):
        return build(
            source, out, SUMS | {"clip": {"frames": 7, "starts": starts}, "extra": {"ends": ENDS | {"frames": 0}}}
        )

    two = with_starts(2)
    assert encoded() == {"sums": 6 * 7, "identity": 6}
    four = with_starts(4)  # the first episode has room for three
    assert (encoded(), len(four)) == ({"sums": 5 * 7, "identity": 5}, 11)
    assert slices(two, "").items() <= slices(four, "").items()
    for stored, own in zip(four, four.episodes.itertuples(), strict=True):
        episode, span = episodes[int(own.episode[-1])], slice(own.first_frame, own.first_frame + 7)
        np.testing.assert_array_equal(stored["latents"], sums_of(episode["frames"][span]))
        np.testing.assert_array_equal(stored["actions"], episode["actions"][span])
    assert_statistics(four.stats["latents"], joined(four, "latents"), quantiles=False)
    assert (slices(with_starts(2), ""), encoded()) == (slices(two, ""), {})


def test_drawn_clips_equal_the_vaes_own(tmp_path, out):
    tiny, _ = save_vae(tmp_path / "model", "wan 2.1")
    source = write_folders(tmp_path / "frames", episodes := tiny.episodes(16))
    cache = publish(source, out, tiny.dataset | {"clip": {"frames": 5, "starts": 3}})
    assert len(set(starts := cache.episodes.first_frame)) == 3
    for stored, start in zip(cache, starts, strict=True):
        expected = tiny.expected({"frames": episodes[0]["frames"][start : start + 5]})
        np.testing.assert_allclose(stored["mu"], expected["mu"], atol=1e-4)


def test_estimate_says_when_drawn_clips_have_paid(tmp_path, source, out):
    path = save_job(tmp_path / "job.json", job(source, out, SUMS | {"clip": {"frames": 3, "starts": 4}}))
    assert "pays for itself after 4 epochs" in command("estimate", path).output
    assert "both choose the clips" in command("run", path, "--set", "datasets.set.clip.hop=2").output
