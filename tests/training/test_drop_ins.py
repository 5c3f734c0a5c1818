"""The original reader's interface, against NumPy."""

import json
import shutil

import numpy as np
import pytest
import torch

from latentmill import LatentSequenceDataset, episode_arrays, make_seq_loader
from support import checkpoints
from support.calls import assert_close, publish


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vae") / "train"
    tiny, inputs = checkpoints.gaussian(folder.parent / "model"), checkpoints.write_stacked(folder)
    uri = publish(folder, folder.parent / "out", tiny.dataset).uri
    for name in ("mu", "logvar"):
        values = np.stack([tiny.expected({"frames": frames})[name] for frames in inputs["frames"]])
        for suffix in ("", "_v1vae"):
            np.save(folder / f"{name}{suffix}.npy", values)
    return {"folder": folder, "published": uri}


@pytest.fixture(params=["folder", "published"])
def root(request, roots):
    return roots[request.param]


def arrays(roots):
    return [np.load(roots["folder"] / f"{name}.npy") for name in ("mu", "logvar", "actions", "events", "states")]


def test_the_counts_are_of_transitions_and_not_of_windows(root, roots):
    hits = (arrays(roots)[3] & 4 > 0).sum()
    dataset = LatentSequenceDataset(root, 4, seed=0)
    assert (len(dataset), dataset.n_transitions(), dataset.hit_rate(), dataset.z_dim) == (36, 48, hits / 48, 16)
    assert dataset.pos_weight() == pytest.approx((48 - hits) / hits)


def test_every_key_of_every_item(root, roots):
    mu, logvar, actions, events, states = arrays(roots)
    targets = [np.arange(4 * 13 * 2).reshape(4, 13, 2) + offset for offset in (0, 1000)]
    loader = make_seq_loader([root, roots["folder"]], 5, 7, False, 3, False, 11, 0, "", {"extra": targets})
    dataset, random = loader.dataset, np.random.default_rng(11)
    assert dataset.index == [(r, e, t) for r in range(2) for e in range(4) for t in (0, 3, 6)]
    assert (dataset.index_arr.dtype, dataset.roots[1], len(loader)) == (np.int64, str(roots["folder"]), 4)
    items = [dict(zip(batch, values, strict=True)) for batch in loader for values in zip(*batch.values(), strict=True)]
    for item, (r, e, t) in zip(items, dataset.index, strict=True):
        now, later, both = slice(t, t + 5), slice(t + 1, t + 6), slice(t, t + 6)
        z = mu[e, both] + random.standard_normal((6, 16)).astype("f4") * np.exp(logvar[e, both] / 2)
        expected = {
            "z": z[:-1],
            "a": np.eye(3)[actions[e, now]],
            "a_idx": actions[e, now],
            "z_next": z[1:],
            "hit": events[e, now] & 4 > 0,
            "reward": 1 - abs(states[e, later, 0] - states[e, later, 4]),
            "state": states[e, later],
            "state_in": states[e, now],
            "extra": targets[r][e, later],
        }
        assert list(item) == list(expected)
        for key, values in expected.items():
            assert_close(item[key].numpy(), values.astype("i8" if key == "a_idx" else "f4"), atol=2e-4)


@pytest.mark.slow
def test_draws_have_the_right_moments_and_never_repeat(root, roots):
    mu, logvar, *_ = arrays(roots)
    repeated = LatentSequenceDataset(root, 4, seed=1).__getitems__([-1] * 20_000)
    z = torch.utils.data.default_collate(repeated)["z"].numpy()
    np.testing.assert_allclose(z.var(0), np.exp(logvar[3, 8:12]), rtol=0.05)
    np.testing.assert_allclose((z.mean(0) - mu[3, 8:12]) / np.exp(logvar[3, 8:12] / 2), 0, atol=0.03)
    np.testing.assert_allclose(LatentSequenceDataset(root, 4, use_mean=True)[-1]["z_next"], mu[3, 9:], atol=1e-4)
    loader = make_seq_loader(root, 12, 1, False, seed=1, num_workers=2)
    firsts = [(e, batch["z"][0, 0].numpy()) for _ in range(2) for e, batch in enumerate(loader)]
    noise = [(z - mu[e, 0]) / np.exp(logvar[e, 0] / 2) for e, z in firsts]
    assert len({round(float(values[0]), 2) for values in noise}) == 8


def test_episode_arrays(root, roots):
    loaded = episode_arrays(root)
    assert list(loaded) == ["mu", "logvar", "actions", "hit", "reward", "state", "meta"]
    assert (loaded["actions"].dtype, loaded["reward"].shape) == (np.int64, (4, 12))
    np.testing.assert_array_equal(loaded["hit"], arrays(roots)[3] & 4 > 0)
    assert loaded["meta"] == json.loads((roots["folder"] / "meta.json").read_text())
    np.testing.assert_allclose(loaded["logvar"], episode_arrays(roots["folder"], " _v1vae ")["logvar"], atol=1e-4)


@pytest.mark.parametrize(
    ("files", "options", "error", "message"),
    [
        ({}, {"latent_suffix": "b"}, FileNotFoundError, r"mu_b\.npy.*--layout gaussian --suffix b"),
        ({"events": None}, {}, FileNotFoundError, r"events\.npy"),
        ({"mu": np.zeros((4, 12, 16))}, {}, AssertionError, "has 12 steps, and 13"),
        ({"logvar": np.zeros((3, 13, 16))}, {}, ValueError, r"logvar is \(3, 13, 16\)"),
        (dict.fromkeys(["mu", "logvar"], np.zeros((4, 13, 8))), {}, ValueError, r"z_dim.*\[8, 16\]"),
        ({}, {"seq_len": 13}, ValueError, "T=12.*seq_len=13"),
        ({}, {"stride": -1}, ValueError, "1 or more"),
        ({}, {"frame_targets": {"x": [0]}}, ValueError, "'x'.* 1 arrays for 2 roots"),
        ({}, {"frame_targets": {"x": [np.zeros((4, 12))] * 2}}, ValueError, r"\(4, 12\).*\(4, 13\)"),
        ({}, {"frame_targets": {"hit": []}}, ValueError, "every item has already"),
        ({"actions": np.full((4, 12), -1)}, {}, IndexError, "outside 0 to 2"),
    ],
)
def test_errors(roots, tmp_path, files, options, error, message):
    copy = shutil.copytree(roots["folder"], tmp_path / "copy")
    for name, values in files.items():
        (copy / f"{name}.npy").unlink() if values is None else np.save(copy / f"{name}.npy", values)
    with pytest.raises(error, match=message):
        LatentSequenceDataset([copy, roots["folder"]], **{"seq_len": 4} | options)[0]
