"""Each layout has the files, keys and dtypes that its project's trainer reads."""

import json

import numpy as np
import pytest
import torch

import latentmill
from latentmill.sources.formats.array_files.sequences import NavDreams
from support import checkpoints
from support.calls import SUMS, assert_close, command, job, publish, run
from support.data import draw_many, sums_of, write_folders, write_hdf5


def export(uri, folder, layout, *flags):
    assert command("export", uri, folder, "--layout", layout, *flags).exit_code == 0
    return folder


def expected(tiny, episodes, field="latents"):
    return np.concatenate([tiny.expected(episode)[field] for episode in episodes])


def test_lewm(tmp_path, out):
    episodes = draw_many(3, 5, 4)
    for episode in episodes:
        episode["actions"][-1] = np.nan  # as in PushT, where no action follows the last frame
    folder = export(publish(write_hdf5(tmp_path / "a.h5", episodes), out).uri, tmp_path / "export", "lewm")
    actions = np.concatenate([episode["actions"] for episode in episodes])
    mean, std = np.nanmean(actions, 0, np.float64), np.nanstd(actions, 0, np.float64)
    arrays = {
        "latents.npy": np.concatenate([sums_of(episode["frames"]) for episode in episodes], dtype=np.float16),
        "actions.npy": np.where(np.isnan(actions), mean.astype(np.float32), actions),
        "ep_len.npy": np.array([3, 5, 4]),
        "ep_offset.npy": np.array([0, 3, 8]),
    }
    assert {path.name for path in folder.iterdir()} == {*arrays, "stats.json"}
    for name, values in arrays.items():
        np.testing.assert_array_equal(np.load(folder / name), values, strict=True)
    assert json.loads((folder / "stats.json").read_text()) == {
        "action_mean": pytest.approx(mean.tolist(), rel=1e-6),
        "action_std": pytest.approx(std.tolist(), rel=1e-6),
        "latent_dim": 3,
        "n_frames": 12,
        "n_episodes": 3,
    }


def test_cosmos(tmp_path, out):
    frames = [episode["frames"] for episode in draw_many(2, 9, 20)]
    source = write_folders(tmp_path / "source", [{"frames": x, "rewards": np.arange(len(x) - 1.0)} for x in frames])
    actions = [{"forward": np.arange(len(x) - 1), "camera": x[1:, 0, 0, :2].astype(np.float32)} for x in frames]
    for index, controls in enumerate(actions):
        np.savez(source / f"ep_{index}/actions.npz", **{f"action${key}": values for key, values in controls.items()})
    dataset = SUMS | {"factory": "support.models:video_sums", "options": {"stride": 8}, "time_stride": 8}
    folder = export(publish(source, out, dataset).uri, tmp_path / "export", "cosmos")
    for index, steps in enumerate([[0, 1], [0, 8], [0, 8, 16, 19]]):
        saved = {path.stem: torch.load(path) for path in (folder / f"episode_{index:05d}").iterdir()}
        np.testing.assert_array_equal(saved["latents"], sums_of(frames[index])[steps].astype(np.float16), strict=True)
        np.testing.assert_array_equal(saved["rewards"], np.arange(steps[-1]))
        assert saved["info"] == {"num_frames": len(frames[index]), "num_latent_steps": len(steps)}
        assert saved["actions"].keys() == {"forward", "camera"}
        for key, values in actions[index].items():
            np.testing.assert_array_equal(saved["actions"][key], values, strict=True)
    assert torch.load(folder / "metadata.pt") == {
        "num_episodes": 3,
        "total_frames": 31,
        "total_latent_steps": 8,
        "pool_tokens": None,
        "latent_dim": 3,
        "temporal_formula": "T_lat = 1 + ceil((T - 1) / 8)",
        "failed_episodes": [],
        "source_path": str(source),
    }


def test_navdreams_gives_three_encodings_from_one_read(tmp_path, out, monkeypatch):
    names = {"e2e": "E2E", "vae": "N3D", "sequence": "sequenceN3D"}
    models = {output: checkpoints.navdreams(tmp_path / output, output) for output in names}
    episodes = models["vae"].episodes(8, 1, 3)
    inputs = checkpoints.write_navdreams(source := tmp_path / "my_images_folder", episodes)
    reads, read = [], NavDreams.read
    monkeypatch.setattr(NavDreams, "read", lambda self, ref: reads.append(ref.id) or read(self, ref))
    described = job(source, out) | {"datasets": {output: tiny.dataset for output, tiny in models.items()}}
    report = latentmill.run(described)
    assert sorted(reads) == [f"000_images_labels/{index}" for index in range(3)]
    for output, name in names.items():
        exported = np.load(export(report.datasets[output].uri, source, "navdreams") / f"000_{name}encodings_labels.npz")
        assert exported.keys() == inputs.keys() - {"images"} | {"encodings", "modelpath"}
        assert (exported["encodings"].dtype, exported["modelpath"].shape) == (np.float64, ())
        np.testing.assert_allclose(exported["encodings"], expected(models[output], episodes), rtol=0, atol=1e-4)
        for column in inputs.keys() - {"images"}:
            np.testing.assert_array_equal(exported[column], inputs[column], strict=True)
    assert not any(dataset.published for dataset in latentmill.run(described).datasets.values())


def test_gaussian_goes_beside_its_input(tmp_path, out):
    tiny, inputs = checkpoints.gaussian(tmp_path / "model"), checkpoints.write_stacked(root := tmp_path / "train")
    export(run(described := job(root, out, tiny.dataset)).uri, root, "gaussian", "--suffix", " _v2")
    for name in ("mu", "logvar"):
        stacked = np.stack([tiny.expected({"frames": frames})[name] for frames in inputs["frames"]])
        assert_close(np.load(root / f"{name}_v2.npy"), stacked, rtol=0, atol=1e-4)
    meta = json.loads((root / "latent_meta_v2.json").read_text())
    assert meta | {"note": ""} == {"ckpt": str(tiny.dataset["weights"]), "z_dim": 16, "shape": [4, 13, 16], "note": ""}
    assert not run(described).published


def test_tokens_are_one_stream_in_the_order_of_the_file_numbers(tmp_path, out):
    tiny = checkpoints.vq(tmp_path / "model")
    episodes = tiny.episodes(*[2] * 11)
    (source := tmp_path / "source").mkdir()
    for index, episode in enumerate(episodes):
        np.save(source / f"frames_{index}.npy", episode["frames"])
        np.save(source / f"actions_{index}.npy", np.arange(2 * index, 2 * index + 2))
    folder = export(publish(source, out, tiny.dataset).uri, tmp_path / "export", "tokens")
    np.testing.assert_array_equal(np.load(folder / "tokens.npy"), expected(tiny, episodes, "tokens"), strict=True)
    np.testing.assert_array_equal(np.load(folder / "actions.npy"), np.arange(22), strict=True)
