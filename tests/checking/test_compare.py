import json
import shutil
import sys
from types import ModuleType

import lab_scripts as lab
import numpy as np
import pytest
import safetensors.numpy
import torch
import yaml

import latentmill
from latentmill.checking.compare import candidates
from latentmill.checking.compare.trials import Trials
from latentmill.core.specs import CameraSpec
from support import checkpoints
from support.calls import command, job, run, save_job
from support.data import write_folders
from support.text import plain_embedding, save_text_model, write_tasks
from support.vaes import save_vae

BILINEAR = {"resize": [32, 32], "kernel": "bilinear"}
STRETCHED = BILINEAR | {"fit": "stretch"}
THUMBNAIL = {"encoder": "python", "factory": "support.models:thumbnail"}


def scenes(length, seed=0, size=(70, 96)):
    """Blocks of colour with some grain, so that both geometry and kernels matter."""
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (length, 14, 16, 3)).repeat(size[0] // 14 + 1, 1).repeat(size[1] // 16 + 1, 2)
    return (blocks[:, : size[0], : size[1]] + random.normal(0, 12, (length, *size, 3))).clip(0, 255).astype(np.uint8)


def episodes(*lengths, **options):
    actions = [np.random.default_rng(length).normal(size=(length, 2)) for length in lengths]
    return [{"frames": scenes(len(own), seed, **options), "actions": own} for seed, own in enumerate(actions)]


class Lab:
    """A source, a dataset that was published from it, and a script to compare it with."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.module = folder, ModuleType("the_lab")
        monkeypatch.setitem(sys.modules, "the_lab", self.module)
        monkeypatch.setattr(sys, "path", list(sys.path))
        (folder / "script.py").write_text("print('loading')\nfrom the_lab import encode\n")

    def publish(self, dataset, data=None, **source):
        if data:
            write_folders(self.folder / "source", data)
        self.dataset, self.source = dataset, source
        self.job = save_job(
            self.folder / "job.yaml", job(self.folder / "source", self.folder / "out", dataset, **source)
        )
        self.uri = run(self.job).uri

    def command(self, against, *flags):
        if callable(against):
            self.module.encode, against = against, "script.py:encode"
        return command("compare", self.uri, "--against", self.folder / against, *flags)

    def compare(self, against, *flags):
        result = self.command(against, "--json", *flags)
        printed = json.loads(result.stdout)
        assert result.exit_code == (0 if printed["equal"] else 1)
        return printed | {"said": result.stderr}

    def assert_mended(self, against, *flags):
        """The printed keys are pasted into the job, as a user would."""
        result = self.command(against, *flags)
        assert (result.exit_code, "on all compared frames" in result.stderr) == (1, True)
        keys = yaml.safe_load(result.stdout)
        replaced = CameraSpec.model_fields if "transforms" in keys else ()
        self.publish({key: own for key, own in self.dataset.items() if key not in replaced} | keys, **self.source)
        assert self.compare(against, *flags)["equal"]
        return keys


@pytest.fixture
def mill(tmp_path, monkeypatch):
    return Lab(tmp_path, monkeypatch)


@pytest.fixture(scope="module")
def vae(tmp_path_factory):
    tiny, model = save_vae(tmp_path_factory.mktemp("vae"), "flux")
    return tiny.dataset | {"dtype": "float16"}, lambda pixels: model.encode(pixels).latent_dist


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    tiny = checkpoints.vit(tmp_path_factory.mktemp("vit"))
    return tiny.dataset | {"dtype": "float16"}, lambda pixels: tiny.forward((pixels + 1) / 2, None)["latents"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "script"),
    [
        (BILINEAR, lab.rounds_the_long_side),
        (BILINEAR, lab.floors_the_margin),
        (STRETCHED, lab.pillow_bilinear),
        (STRETCHED, lab.opencv_bytes),
        (STRETCHED, lab.opencv_area),
        (STRETCHED, lab.interpolates),
        ({"resize": 32}, lab.stretches_and_clamps),
        ({"resize": 32}, lab.crops_a_border_for_imagenet),
        (BILINEAR | {"resize": [[40, 64], [32, 32]]}, lab.crops_after_each_resize),
        ({"resize": 32}, lab.halves_first),
        (STRETCHED, lab.is_larger),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_from_latents_alone_it_prints_keys_that_match(mill, vae, keys, script):
    dataset, posterior = vae
    mill.publish(dataset | keys, episodes(3, 2))
    mill.assert_mended(lambda frames: posterior(script(frames)).mean)


@pytest.mark.slow
@pytest.mark.parametrize("script", [lab.casts_to_bytes, lab.casts_levels_to_bytes])
def test_it_finds_a_cast_to_bytes_and_whether_the_script_divided_first(mill, vae, script):
    """In a flat area, the last bit decides whether a cast loses a level."""
    dataset, posterior = vae
    flat = [own | {"frames": own["frames"][:, ::10, ::12].repeat(10, 1).repeat(12, 2)} for own in episodes(3, 2)]
    mill.publish(dataset | STRETCHED, flat)
    assert {"round": "down"} in mill.assert_mended(lambda frames: posterior(script(frames)).mean)["transforms"]


@pytest.mark.slow
def test_with_pixels_the_model_hardly_runs(mill, vit, monkeypatch):
    dataset, model = vit
    mill.publish(dataset, episodes(3))
    runs, match_latents = [], Trials.match_latents
    monkeypatch.setattr(Trials, "match_latents", lambda *arguments: runs.append(1) or match_latents(*arguments))

    def script(frames):
        return {"pixels": (pixels := lab.halves_first(frames)), "latents": model(pixels)}

    assert mill.compare(script)["stage"] == "pixels"
    assert len(runs) == 2  # the probe, and then all frames
    mill.assert_mended(script)


def test_the_error_is_the_rms_over_the_deviation(mill, vit):
    dataset, model = vit
    mill.publish(dataset | STRETCHED, [episode := episodes(3)[0]])
    printed = mill.compare(lambda frames: model(lab.interpolates(frames)))
    theirs, ours = model(lab.interpolates(episode["frames"])).detach().numpy(), latentmill.open(mill.uri)[0]["latents"]
    assert printed["error"] == pytest.approx(np.sqrt(np.mean((theirs - ours) ** 2)) / theirs.std(), rel=1e-4)
    resize = {"resize": {"size": [32, 32], "like": "torch", "mode": "bilinear"}}
    assert printed["suggestion"] == {"transforms": [resize, {"normalize": {"mean": 0.5, "std": 0.5}}]}


def test_keys_of_the_family_are_tried_too(mill, vit, monkeypatch):
    dataset, model = vit
    monkeypatch.setattr(candidates, "OPTIONS", [("unknown", 1), ("output", "mean")])
    mill.publish(dataset | STRETCHED | {"output": "cls"}, episodes(2))
    assert mill.assert_mended(lambda frames: model(lab.plain(frames)).mean(1)) == {"output": "mean"}


def test_it_says_which_axes_and_scaling_it_applied(mill, vae):
    dataset, posterior = vae
    mill.publish(dataset | STRETCHED, episodes(4, 3))  # as many frames as channels
    for arrange, said in [
        (lambda x: x.mean, "(time, channel, height, width), ours unscaled"),
        (lambda x: x.mean.transpose(0, 1)[None], "(channel, time, height, width)"),
        (lambda x: x.mean.flatten(2).mT.bfloat16(), "(time, height, width, channel)"),
        (lambda x: (x.mean - 0.11) * 0.36, "the VAE's own constants"),
        (lambda x: x.mean * 0.36, "without subtracting"),
        (lambda x: x.parameters, "`mu` and `logvar` joined"),
        (lambda x: {"mu": x.mean, "logvar": x.logvar, "fps": 3}, "no such field: fps"),
    ]:
        printed = mill.compare(lambda frames: arrange(posterior(lab.plain(frames))))  # noqa: B023
        assert (printed["equal"], printed["suggestion"], said in printed["said"]) == (True, None, True)
    assert mill.compare(lambda frames: {"logvar": posterior(lab.plain(frames)).mean})["stage"] == "logvar"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "stage", "said"),
    [
        (lambda model, frames: model(frames[1:]).mean, "frames", "shifted by one frame: theirs are one later"),
        (lambda model, frames: model(frames).mean.roll(1, 0), "frames", "shifted by one frame: theirs are one earlier"),
        (lambda model, frames: model(frames[::2]).mean, "frames", "one frame in 2"),
        (lambda model, frames: model(frames[..., ::-1]).mean, "pixels", "colours are swapped"),
        (lambda model, frames: model(frames.swapaxes(1, 2)).mean, "pixels", "picture is transposed"),
        (lambda model, frames: model(frames).mean.mT, "latents", "grid is transposed"),
        (lambda model, frames: model(frames).sample(torch.Generator().manual_seed(0)), "latents", "a sample"),
        (lambda model, frames: model(frames).mean * 1.025, "latents", "A fitted scale (1.02"),
    ],
)
def test_other_causes_are_named_and_never_equal(mill, vae, script, stage, said):
    dataset, posterior = vae
    mill.publish(dataset | STRETCHED, episodes(5))
    printed = mill.compare(lambda frames: script(lambda own: posterior(lab.plain(own)), frames))
    assert (printed["equal"], printed["stage"], printed["suggestion"]) == (False, stage, None)
    assert said in printed["said"]


@pytest.mark.slow
@pytest.mark.parametrize("gives_pixels", [False, True])
def test_another_checkpoint_is_named(mill, vit, tmp_path, gives_pixels):
    import transformers

    dataset, _ = vit
    mill.publish(dataset | STRETCHED, episodes(3))
    tuned = transformers.Dinov2Model.from_pretrained(dataset["weights"]).requires_grad_(False)
    for weight in tuned.parameters():
        weight += 0.01 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))

    def script(frames):
        latents = {"latents": tuned(lab.plain(frames)).last_hidden_state[:, 1:]}
        return latents | ({"pixels": lab.plain(frames)} if gives_pixels else {})

    printed = mill.compare(script)
    assert (printed["stage"], printed["suggestion"], "another checkpoint" in printed["said"]) == ("latents", None, True)


@pytest.mark.slow
def test_clips_of_a_video_vae(mill, tmp_path):
    tiny, model = save_vae(tmp_path / "model", "wan 2.1")
    mill.publish(tiny.dataset | STRETCHED | {"clip": {"frames": 5, "hop": 3, "last": "drop"}}, data := episodes(9))

    def clips(frames, prepare=lab.plain, offset=0):
        videos = torch.stack([prepare(frames[start + offset :][:5]).transpose(0, 1) for start in (0, 3)])
        return model.encode(videos).latent_dist.mean

    assert "(clip, channel, time, height, width)" in mill.compare(clips)["said"]
    assert mill.compare(lambda frames: {"frames": range(3, 8), "latents": clips(frames)[1]})["equal"]
    for start, latents in zip((0, 3), clips(data[0]["frames"]).detach(), strict=True):
        torch.save(latents.clone(), tmp_path / f"ep_0-{start}.pt")
    assert mill.compare("{id}-{first_frame}.pt")["equal"]
    assert "shifted by one frame" in mill.compare(lambda frames: clips(frames, offset=1))["said"]
    mill.assert_mended(lambda frames: clips(frames, lab.interpolates))


@pytest.mark.slow
@pytest.mark.parametrize("is_tiled", [False, True])
def test_each_camera_gets_its_own_list(mill, vae, is_tiled):
    dataset, posterior = vae
    keys = {"tile": [["a", "b"]]} if is_tiled else {"cameras": {"a": {}, "b": {"fit": "crop"}}}
    mill.publish(
        dataset | STRETCHED | keys, [episodes(2)[0] | {"a": scenes(2, 2), "b": scenes(2, 1)}], cameras=["a", "b"]
    )

    def script(frames):
        a, b = lab.interpolates(frames["a"]), lab.opencv_bytes(frames["b"])
        return posterior(torch.cat([a, b], 3)).mean if is_tiled else {"a": posterior(a).mean, "b": posterior(b).mean}

    assert mill.assert_mended(script)["cameras"]["b"]["transforms"][0]["resize"]["like"] == "opencv"


def test_tokens(mill, tmp_path):
    tiny = checkpoints.vq(tmp_path / "model")
    mill.publish(tiny.dataset, tiny.episodes(3))

    def tokens(frames):
        own = tiny.expected({"frames": frames})["tokens"]
        return own.reshape(3, *latentmill.open(mill.uri).fields["tokens"].grid)

    assert mill.compare(tokens)["error"] == 0
    assert "transposed" in mill.compare(lambda frames: tokens(frames).swapaxes(1, 2))["said"]


def thumbnails(frames):
    return torch.nn.functional.adaptive_avg_pool2d(lab.floats(frames), 6).flatten(1).numpy()


def test_files_need_neither_the_source_nor_the_model(mill, tmp_path):
    mill.publish(THUMBNAIL, data := episodes(*[2] * 6))
    latents = thumbnails(data[1]["frames"])
    shutil.rmtree(tmp_path / "source")
    np.save(tmp_path / "ep_1.npy", latents)
    np.savez(tmp_path / "ep_1.npz", latents=latents, actions=data[1]["actions"])
    torch.save({"z": torch.from_numpy(latents)}, tmp_path / "ep_1.pt")
    safetensors.numpy.save_file({"latents": latents.astype(np.float16)}, tmp_path / "ep_1.safetensors")
    for suffix in ("npy", "npz", "pt", "safetensors"):
        printed = mill.compare(f"{{id}}.{suffix}")
        assert (printed["equal"], printed["episodes"]) == (True, ["ep_1"])
    np.save(tmp_path / "ep_1.npy", latents * np.nan)
    assert (mill.compare("{id}.npy")["error"], mill.compare("{id}.npy")["equal"]) == (None, False)


def test_a_python_encoder_runs_only_with_its_job(mill):
    mill.publish(THUMBNAIL, episodes(2))

    def script(frames):
        return 2 * thumbnails(frames) - 1

    printed = mill.compare(script)
    assert (printed["suggestion"], "give --job" in printed["said"]) == (None, True)
    assert mill.assert_mended(script, "--job", mill.job) == {"transforms": [{"normalize": {"mean": 0.5, "std": 0.5}}]}


def test_a_call_runs_only_with_its_job_and_stays_in_the_list(mill, tmp_path):
    (tmp_path / "darken.py").write_text("def square(pixels):\n    return pixels**2\n")
    mill.publish(THUMBNAIL | {"transforms": [{"call": "darken:square"}]}, episodes(2))

    def script(frames):
        return {"pixels": 2 * lab.floats(frames) ** 2 - 1}

    assert "give --job" in mill.command(script).stderr
    assert "darken:square" in command("show", mill.uri).stdout
    assert mill.assert_mended(script, "--job", mill.job)["transforms"][0] == {"call": "darken:square"}


def test_pixels_may_be_bytes_or_not_yet_normalised(mill):
    mill.publish(THUMBNAIL | {"normalize": {"mean": 0.5, "std": 0.5}}, episodes(2))
    assert mill.compare(lambda frames: {"pixels": frames})["equal"]
    assert mill.compare(lambda frames: {"pixels": frames / 255, "latents": 2 * thumbnails(frames) - 1})["equal"]
    assert mill.compare(lambda frames: {"pixels": frames / 255, "latents": thumbnails(frames)})["stage"] == "pixels"
    assert mill.compare(lambda frames: {"pixels": frames / 255})["suggestion"] == {"transforms": []}


def test_the_script_gets_the_frames_as_the_source_stores_them(mill):
    mill.publish(THUMBNAIL, episodes(2), pixels={"order": "bgr", "flip": "vertical"})
    assert mill.compare(lambda frames: thumbnails(frames[:, ::-1, :, ::-1]))["equal"]


def test_other_frames_and_rows_are_named(mill):
    mill.publish(THUMBNAIL, episodes(9), fps=20, recorded_fps=30)
    ticks = np.arange(6) * 1.5
    ours = np.floor(ticks).astype(int)
    assert mill.compare(lambda frames, actions: {"frames": ours, "actions": actions[ours]})["equal"]
    printed = mill.compare(
        lambda frames: {"frames": ticks.round(), "latents": thumbnails(frames[ticks.round().astype(int)])}
    )
    assert (printed["stage"], "frame 2 in place of 1" in printed["said"], "tie" in printed["said"]) == (
        "frames",
        True,
        True,
    )
    printed = mill.compare(
        lambda frames, actions: {"latents": thumbnails(frames[ours]), "actions": actions[ours[1:] - 1]}
    )
    assert (printed["stage"], "shifted by one row: earlier" in printed["said"]) == ("actions", True)


def test_actions_that_lack_their_first_row_are_shifted(mill):
    mill.publish(THUMBNAIL, episodes(5))
    assert mill.compare(lambda frames, actions: {"actions": actions[:-1]})["equal"]
    assert "shifted by one row: later" in mill.compare(lambda frames, actions: {"actions": actions[1:]})["said"]


@pytest.mark.slow
def test_text_is_compared_without_its_padding(mill, tmp_path):
    model, tokenizer = save_text_model(tmp_path / "text", "t5")
    write_tasks(tmp_path / "source", episodes(2), ["open it"])
    mill.publish(THUMBNAIL | {"text": {"weights": tmp_path / "text", "max_length": 16}})

    def embedded(masked):
        return lambda frames, task: {"text": plain_embedding(model, tokenizer, task, 16, masked)}

    assert mill.compare(lambda frames, task: {"text": np.pad(embedded(True)(frames, task)["text"], [(0, 5), (0, 0)])})[
        "equal"
    ]
    assert mill.compare(embedded(False))["stage"] == "text"


class Marks:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_bad_input_is_refused_and_nothing_is_unpickled(mill, tmp_path):
    mill.publish(THUMBNAIL, episodes(2))
    torch.save({"latents": Marks(tmp_path / "ran")}, tmp_path / "ep_0.pt")
    np.save(tmp_path / "ep_0.npy", np.array([Marks(tmp_path / "ran")]))
    (tmp_path / "ep_0.safetensors").write_bytes(b"short")
    for against, flags, said in [
        ("{id}.pt", (), "Python objects"),
        ("{id}.npy", (), "Python objects"),
        ("{id}.safetensors", (), "cannot be read"),
        ("{id}.npz", (), "There is no file"),
        ("ep_0.npy", (), "A pattern has {id}"),
        ("{id}.npy", ("--episodes", "7"), "has no episode 7"),
        ("other.py:encode", (), "There is no script"),
        (lambda frames: 1 / 0, (), "raised ZeroDivisionError"),
        (lambda frames: None, (), "nothing to compare"),
        (lambda frames: {"a": 1, "b": 2}, (), "nothing to compare"),
    ]:
        result = mill.command(against, *flags)
        assert (result.exit_code, said in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "ran").exists()
