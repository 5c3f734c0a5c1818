"""Windows, on frames and actions that carry their own row number."""

import itertools
import json
import pickle
import tempfile
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, Subset

import latentmill
from latentmill import Windows
from latentmill.pipeline.worker import writer
from latentmill.training.noise import Noise
from latentmill.training.pytorch import Torch
from latentmill.training.windows import series, shard_maps
from support import checkpoints
from support.calls import IDENTITY, SUMS, joined, publish
from support.data import draw_many, write_folder, write_folders, write_hdf5

POSTERIOR = SUMS | {"factory": "support.models:posterior"}
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*too short for a window", "ignore:This DataLoader will create", "ignore:.*comes from a video model"
)


def everything(windows, **options):
    return next(iter(DataLoader(windows, len(windows), **options)))


@pytest.mark.slow
@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(1, 60), min_size=1, max_size=3),
    direction=st.sampled_from(["leaving", "arriving"]),
    time_stride=st.integers(1, 3),
    frame_stride=st.integers(1, 3),
    rate=st.integers(1, 3),
    spare_rows=st.sampled_from(["none", "one", "all"]),
    clip=st.none() | st.fixed_dictionaries({"frames": st.integers(2, 20), "hop": st.integers(1, 12)}),
    window=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3)),
)
def test_each_window_pairs_the_right_actions_with_the_right_latents(
    lengths, direction, time_stride, frame_stride, rate, spare_rows, clip, window
):
    """Episode e's frame t shows 1000e + t, and its action in row r is 1000e + r."""
    length, hop, frameskip = window
    spare = {"none": 0, "one": 1, "all": rate}[spare_rows]
    with tempfile.TemporaryDirectory() as folder:
        for e, frames in enumerate(lengths):
            pixels = np.zeros((frames, 5, 5, 3), np.uint8)
            pixels[:, 0, 0, 0], pixels[:, 0, 0, 1] = e, np.arange(frames)
            pixels[:, 1:] = 40 * (np.arange(frames) % 5)[:, None, None, None]
            rows = 1000 * e + np.arange((frames - 1) * rate + spare) + (direction == "arriving" and not spare)
            columns = {"actions": rows, "pose": 1000 * e + np.arange(frames)}
            write_folder(Path(folder, f"source/ep_{e}"), {"frames": pixels, **columns})
        dataset = IDENTITY | {"factory": "support.models:corner", "time_stride": time_stride, "clip": clip}
        source = {"alignment": direction, "frame_stride": frame_stride, "rows_per_frame": rate}
        cache = publish(f"{folder}/source", folder, dataset | {"options": {"stride": time_stride}}, **source)

        expected = []
        for position, stored in enumerate(cache.episodes.itertuples()):
            e = int(stored.episode[3:])
            seen = list(range(stored.first_frame, lengths[e], frame_stride))[: stored.length : time_stride]
            for start in range(0, len(seen) - length * frameskip, hop):
                expected.append((position, start, e, seen[start::frameskip][: length + 1]))
        if not expected:
            with pytest.raises(latentmill.Error, match="Lower `length`"):
                Windows(cache, *window)
            return
        windows = Windows(cache, *window)
        assert len(windows) == len(expected)
        assert set(windows.too_short) == set(cache.episode_ids) - {cache.episode_ids[case[0]] for case in expected}
        batch = everything(windows)
        for index, (position, start, e, frames) in enumerate(expected):
            item = {name: values[index].tolist() for name, values in batch.items()}
            shift = 1000 * e + (direction == "arriving")
            blocks = [[shift + row for row in range(a * rate, b * rate)] for a, b in itertools.pairwise(frames)]
            assert (windows.episode_ids[item["episode"]], item["start"]) == (cache.episode_ids[position], start)
            assert item["latents"] == [[e, frame] for frame in frames]
            assert item["pose"] == [1000 * e + frame for frame in frames]
            assert item["actions"] == [block if len(block) > 1 else block[0] for block in blocks]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder, episodes = tmp_path_factory.mktemp("windows"), draw_many(*[9, 12] * 15, 2)
    for episode in episodes:
        episode["state"][:, 1] = 2.2689 + 5.7e-6 * episode["state"][:, 1]
        episode["button"], episode["note"] = episode["frames"][1:, 0, 0, 0] % 3, np.full(len(episode["frames"]), "a")
    return publish(write_folders(folder / "source", episodes), folder, POSTERIOR)


def test_a_window_holds_every_field_that_has_rows(cache):
    with pytest.warns(UserWarning, match="1 of 31 episodes are too short for a window: ep_30"):
        windows = Windows(cache, 4, sample=False)
    shapes = {"latents": (5, 3), "mu": (5, 3), "logvar": (5, 3), "steps": (5,), "actions": (4, 2), "button": (4,)}
    assert {k: tuple(v.shape) for k, v in windows[-1].items()} == shapes | {"state": (5, 3), "episode": (), "start": ()}
    np.testing.assert_array_equal(windows[-1]["latents"], cache[windows.episode_ids[windows[-1]["episode"]]]["mu"][-5:])
    windows[0]["latents"].zero_()
    assert windows[0]["latents"].any()
    assert len(list(windows)) == len(windows) == 15 * (5 + 8)


def test_batches_pass_through_any_loader(cache):
    windows = Windows(cache, 3, fields=["latents", "actions"], sample=False)
    expected = torch.stack([windows[index]["latents"] for index in range(6)])

    def doubled(items):
        for item in items:
            item["latents"] = 2 * item["latents"]
        return torch.utils.data.default_collate(items)

    for dataset in (windows, Subset(windows, range(6)), ConcatDataset([windows]), pickle.loads(pickle.dumps(windows))):
        batch = next(iter(DataLoader(dataset, 6)))
        assert (type(batch), list(batch)) == (dict, ["latents", "actions", "episode", "start"])
        assert torch.equal(batch["latents"], expected)
    assert torch.equal(next(iter(DataLoader(windows, 6, collate_fn=doubled)))["latents"], 2 * expected)
    ranks = [everything(windows, sampler=DistributedSampler(windows, 2, rank)) for rank in (0, 1)]
    assert len({pair for b in ranks for pair in zip(b["episode"].tolist(), b["start"].tolist(), strict=True)}) == len(
        windows
    )


def noise_of(windows, loader):
    return [round(float(((b["latents"] - b["mu"]) / (b["logvar"] / 2).exp()).flatten()[0]), 5) for b in loader]


def test_draws_have_the_posterior_s_mean_and_variance(cache):
    batch = next(iter(DataLoader(Windows(cache, 4, seed=0), 20_000, sampler=[7] * 20_000)))
    np.testing.assert_allclose(batch["latents"].var(0), batch["logvar"][0].exp(), rtol=0.05)
    np.testing.assert_allclose(batch["latents"].mean(0), batch["mu"][0], atol=0.05)
    noise = ((batch["latents"] - batch["mu"]) / (batch["logvar"] / 2).exp()).flatten(1).numpy()
    shares = [0.001, 0.02, 0.2, 0.5, 0.8, 0.98, 0.999]
    np.testing.assert_allclose(np.quantile(noise, shares), list(map(NormalDist().inv_cdf, shares)), atol=0.05)
    np.testing.assert_allclose(np.corrcoef(noise.T), np.eye(noise.shape[1]), atol=0.04)


def test_noise_has_normal_tails_and_leaves_torch_s_global_generator_alone():
    state = torch.get_rng_state()
    values = Noise(0, Torch()).draws(0).normal((4_000_000,))
    for bound in (1, 2, 3, 4, 4.4):
        expected = len(values) * NormalDist().cdf(-bound)
        for found in ((values > bound).sum(), (values < -bound).sum()):
            assert abs(found - expected) < 4 * expected**0.5
    assert len(np.unique(values[:200_000])) > 195_000
    assert torch.equal(torch.get_rng_state(), state)


def test_few_files_stay_mapped_and_statistics_are_read_in_chunks(tmp_path, out, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_EPISODES", 1)
    monkeypatch.setattr(shard_maps, "MAX_MAPS", 3)
    monkeypatch.setattr(series, "CHUNK_BYTES", 30)
    cache = publish(write_folders(tmp_path / "source", episodes := draw_many(*[7] * 8)), out)
    windows = Windows(cache, 6, split="train", val_fraction=0, normalize=["latents"])
    np.testing.assert_allclose(windows.stats["latents"]["std"], joined(cache, "latents").std(0, dtype=float))
    for window, episode in zip(windows, episodes, strict=True):
        np.testing.assert_array_equal(window["state"], episode["state"])
    if (maps := Path("/proc/self/maps")).exists():
        assert 0 < maps.read_text().count(str(out)) <= 3


@pytest.mark.parametrize("frameskip", [1, 2])
def test_a_batch_is_its_windows_from_however_many_shards(tmp_path, out, monkeypatch, frameskip):
    monkeypatch.setattr(writer, "SHARD_EPISODES", 2)
    windows = Windows(publish(write_folders(tmp_path / "source", draw_many(*[40] * 6)), out), 3, frameskip=frameskip)
    for indices in (range(20), np.random.default_rng(0).permutation(len(windows)), [0, len(windows) - 1]):
        batch = next(iter(DataLoader(windows, len(indices), sampler=indices)))
        for name, values in batch.items():
            assert torch.equal(values, torch.stack([windows[index][name] for index in indices]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("context", "persistent"),
    [(None, False), ("fork", False), ("fork", True), pytest.param("spawn", True, marks=pytest.mark.slow)],
)
def test_draws_follow_the_seed_and_differ_across_workers_epochs_and_ranks(cache, monkeypatch, context, persistent):
    def epochs(seed):
        windows = Windows(cache, 4, seed=seed)
        workers = {"num_workers": 2, "multiprocessing_context": context, "persistent_workers": persistent}
        loader = DataLoader(windows, 1, sampler=[0] * 4, **workers if context else {})
        drawn = noise_of(windows, loader) + noise_of(windows, loader)
        windows.set_epoch(5)
        drawn += (fifth := noise_of(windows, loader))
        windows.set_epoch(5)
        assert noise_of(windows, loader) == fifth
        return drawn

    first = epochs(1)
    assert len(set(first)) == 12
    if context != "spawn":  # starting its workers takes seconds
        assert epochs(1) == first
        other_seed = epochs(2)
        monkeypatch.setenv("RANK", "1")
        assert len({*first, *other_seed, *epochs(1)}) == 36


def test_normalising_is_safe_for_a_nearly_constant_column_and_can_be_undone(cache):
    windows, plain = (Windows(cache, 1, normalize=names, sample=False) for names in (["state", "latents"], ()))
    batch, raw, state = everything(windows), everything(plain), joined(cache, "state")
    np.testing.assert_allclose(
        batch["state"], (raw["state"].numpy() - state.mean(0)) / [state[:, 0].std(), 1, state[:, 2].std()], atol=1e-6
    )
    for name in ("state", "latents"):
        np.testing.assert_allclose(windows.denormalize(name, batch[name]), raw[name], atol=1e-5)
    np.testing.assert_allclose(windows.stats["latents"]["std"], joined(cache, "mu").std(0), rtol=1e-5)


def test_the_split_keeps_its_sides_and_normalises_by_the_training_side(tmp_path, out):
    episodes, sides = draw_many(*[8] * 40), []
    for count in (25, 40):
        cache = publish(write_folders(tmp_path / "source", episodes[:count]), out, SUMS | {"clip": {"frames": 4}})
        train, val = (Windows(cache, 2, split=s, val_fraction=0.3, normalize=["actions"]) for s in ("train", "val"))
        sides.append([{w.episode_ids[n].partition("#")[0] for n in everything(w)["episode"]} for w in (train, val)])
    (old_train, old_val), (new_train, new_val) = sides
    assert (old_train < new_train, old_val < new_val, new_train & new_val, len(new_train | new_val)) == (
        True,
        True,
        set(),
        40,
    )
    actions = np.concatenate([episodes[int(name[3:])]["actions"] for name in new_train]).astype(float)
    assert train.stats == val.stats
    np.testing.assert_allclose(train.stats["actions"]["mean"], actions.mean(0))
    np.testing.assert_allclose(train.stats["actions"]["std"], actions.std(0))
    later = Windows(cache, 2, episodes=["ep_3#0"], normalize="actions", stats=json.loads(json.dumps(train.stats)))
    np.testing.assert_allclose(
        later[0]["actions"], (episodes[3]["actions"][:2] - actions.mean(0)) / actions.std(0), atol=1e-6
    )


def test_several_caches_cameras_dict_actions_tokens_and_one_hot(tmp_path, out):
    tokens = SUMS | {"factory": "support.models:identity"}
    caches = []
    for name, episodes in (("a", draw_many(5, 6)), ("b", draw_many(7))):
        for index, episode in enumerate(episodes):
            write_folder(
                folder := tmp_path / name / str(index), {"frames": episode["frames"], "wrist": episode["frames"][:, :8]}
            )
            np.savez(folder / "actions.npz", jump=episode["frames"][:, 0, 0, 0] % 2, camera=episode["actions"])
        source = {"cameras": ["frames", "wrist"], "alignment": "leaving" if name == "a" else "arriving"}
        caches.append(publish(tmp_path / name, out / name, tokens, **source))
    windows = Windows(
        caches, 2, frameskip=2, fields=["latents", "actions"], one_hot={"actions.jump": 2}, normalize=["actions.camera"]
    )
    last = windows[-1]
    assert (len(windows), windows.episode_ids, int(last["episode"]), last["latents.wrist"].dtype) == (
        6,
        ["0", "1", "0"],
        2,
        torch.int64,
    )
    np.testing.assert_array_equal(last["latents.frames"], episodes[0]["frames"][2::2])
    np.testing.assert_array_equal(last["actions.jump"], np.eye(2)[caches[1][0]["actions.jump"][3:]].reshape(2, 2, 2))
    every = np.concatenate([joined(caches[0], "actions.camera"), caches[1][0]["actions.camera"][1:]]).astype(float)
    np.testing.assert_allclose(windows.stats["actions.camera"]["std"], every.std(0))
    with pytest.raises(latentmill.Error, match="differ in their options"):
        Windows([caches[0], publish(write_hdf5(tmp_path / "c.h5", episodes), out)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hop": 0}, "`hop` cannot be 0"),
        ({"split": "test"}, "`split` is"),
        ({"fields": ["action"]}, "has no field `action`"),
        ({"fields": ["note"]}, "`note` is not numbers"),
        ({"episodes": ["ep_99"]}, "no episode 'ep_99'"),
        ({"episodes": []}, "No episode is chosen"),
        ({"normalize": ["rewards"]}, "`rewards` is not a field to transform"),
        ({"normalize": ["state"], "stats": {}}, "`stats` needs a `mean`"),
        ({"one_hot": 3}, "needs integers"),
        ({"one_hot": {"button": 2}}, "runs from 0 to 2"),
    ],
)
def test_a_wrong_argument_is_explained(cache, options, message):
    with pytest.raises(latentmill.Error, match=message):
        Windows(cache, 2, **options)


def test_a_dataset_of_tokens_has_no_latents(tmp_path, out):
    tiny = checkpoints.vq(tmp_path / "model")
    tokens = publish(write_folders(tmp_path / "source", tiny.episodes(3)), out, tiny.dataset)
    with pytest.raises(latentmill.Error, match="has no field `latents`"):
        Windows(tokens, 1, fields=["latents"])
