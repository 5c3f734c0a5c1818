"""What a release stored opens whole, and its job encodes again only what that release got wrong."""

import sys

import diffusers
import numpy as np
import pytest
import torch

import latentmill
from support.calls import assert_close, command, counts, files_below, joined, run
from support.checkpoints import as_stored, as_video
from support.data import draw, write_folder
from support.samples import unpack, values_in

pytestmark = pytest.mark.filterwarnings("ignore:.*comes from a video model")


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def opened(job):
    return latentmill.open(job.parent / "out/set")


def assert_reads_as_its_release_did(job):
    found = values_in(opened(job), latentmill.Windows)
    with np.load(job.with_name("read.npz")) as expected:
        assert {"fields/condition", "fields/task_embedding", "episodes/scene", "normalised/latents"} <= set(expected)
        for name, values in expected.items():
            if name.startswith("normalised/") and values.dtype.kind == "f":  # another processor may round differently
                assert_close(found[name], values, rtol=1e-5, atol=1e-6, err_msg=name)
            else:
                np.testing.assert_array_equal(found[name], values, name, strict=True)


def test_clips_with_text_a_condition_and_metadata_open_whole(tmp_path):
    assert_reads_as_its_release_did(job := unpack("ce613e0_clips_and_text", tmp_path))
    assert opened(job).episode_ids == ["ep_0#0", "ep_0#4", "ep_0#8", "ep_1#0", "ep_1#4", "ep_2#0"]
    assert command("verify", opened(job).uri).exit_code == 0


def test_their_job_encodes_no_frame_and_no_text_again(tmp_path):
    job = unpack("ce613e0_clips_and_text", tmp_path)
    before, recipe = set(tmp_path.glob("out/**/*.safetensors")), opened(job).recipe
    assert counts(run(job)) == (0, 3, 0, 0)
    assert all("columns" in path.name for path in set(tmp_path.glob("out/**/*.safetensors")) - before)
    assert opened(job).recipe["hash"] == recipe["hash"]
    assert_reads_as_its_release_did(job)


def test_their_job_still_makes_the_same_latents(tmp_path):
    old = opened(job := unpack("ce613e0_clips_and_text", tmp_path))
    new = latentmill.open(run(job, overrides={"store": str(tmp_path / "new")}).uri)
    assert (new.recipe["hash"], new.episode_ids) == (old.recipe["hash"], old.episode_ids)
    for name in ("mu", "logvar", "condition", "task_embedding"):
        assert_close(joined(new, name), joined(old, name), rtol=0, atol=1e-4, err_msg=name)
    live = old.encoder(weights=tmp_path / "vae")(np.load(tmp_path / "source/ep_2.npz")["frames"])
    for name in ("mu", "logvar", "condition"):
        assert_close(live[name], old["ep_2#0"][name], rtol=0, atol=1e-4, err_msg=name)


def test_a_dataset_with_no_record_of_its_model_s_imports_is_kept_until_the_next_edit(tmp_path):
    old = opened(job := unpack("219f009_factory", tmp_path))
    assert (run(job).encoded, opened(job).recipe["hash"]) == (0, old.recipe["hash"])
    write_folder(tmp_path / "source/ep_2", draw(1, 2))
    assert run(job).encoded == 1
    (tmp_path / "lab_layers.py").write_text("VALUE = 2")
    assert (run(job).encoded, np.unique(joined(opened(job), "latents")).tolist()) == (3, [2])


@pytest.mark.parametrize("name", ["ltx", "flux2", "cogvideox"])
def test_a_vae_s_dataset_gains_its_scaling_and_causality_with_no_encoding(tmp_path, name):
    old, causal = opened(job := unpack(f"219f009_{name}", tmp_path)), name != "cogvideox"
    if causal:
        with pytest.raises(latentmill.Error, match="Run its job again"):
            latentmill.Windows(old, offsets={"latents": [0]}, scale=True)
    report, recipe = run(job), opened(job).recipe
    assert (report.version, report.encoded, recipe["hash"], recipe["causal"]) == (1, 0, old.recipe["hash"], causal)
    assert any("not causal" in warning for warning in report.warnings) != causal
    if causal:
        vae = diffusers.AutoModel.from_pretrained(f"{tmp_path}/vae")
        mean = vae.latents_mean if name == "ltx" else vae.bn.running_mean
        assert recipe["scaling"]["latents_mean"] == mean.tolist()
    before = files_below(tmp_path / "out")
    run(job)
    assert files_below(tmp_path / "out") == before


@torch.no_grad()
def test_qwen_image_that_was_encoded_as_video_is_encoded_again(tmp_path):
    old, frames = opened(job := unpack("219f009_qwen-image", tmp_path)), np.load(tmp_path / "source/ep_0/frames.npy")
    video = as_video(torch.from_numpy(frames).permute(0, 3, 1, 2) / 255, 4)
    expected = as_stored(diffusers.AutoModel.from_pretrained(f"{tmp_path}/vae").encode(video)[0].mean)
    np.testing.assert_allclose(old.encoder(weights=tmp_path / "vae")(frames)["mu"], expected, atol=1e-4)
    assert (len(old[0]["mu"]), run(job).encoded, len(opened(job)[0]["mu"])) == (3, 1, 9)


@pytest.fixture
def upgrade(tmp_path, moto, monkeypatch):
    """Run a sample's job. Its source is in a bucket, where its files have the stamps that the release saw."""

    def run_again(name):
        old = opened(job := unpack(f"ce613e0_{name}", tmp_path))
        monkeypatch.setenv("AWS_ENDPOINT_URL", moto.endpoint)
        source = moto.upload(tmp_path / "source", f"s3://lab/{name}")
        return old, counts(run(job, overrides={"source.path": source, "checks.max_removed": 0})), opened(job)

    return run_again


def test_only_the_mirrored_video_is_encoded_again(upgrade):
    old, counted, new = upgrade("mirrored")
    assert counted == (1, 1, 0, 0)
    np.testing.assert_array_equal(new["b"]["latents"], old["b"]["latents"][:, ::-1])


def test_a_depth_camera_leaves_the_dataset_with_no_flag(upgrade):
    old, _, new = upgrade("depth")
    assert (old.cameras, new.cameras) == (["depth", "rgb"], ["rgb"])


def test_a_corrected_reader_changes_the_columns_and_encodes_nothing(upgrade):
    old, counted, new = upgrade("capitals")
    assert (counted, "REWARD" in old.fields, "REWARD" in new.fields) == ((0, 2, 0, 0), True, False)
    assert new[0]["rewards"].tolist() == old[0]["REWARD"].tolist() == [1.5, 2.5, 3.5]
