"""The arguments of `Windows`, against a naive loader that builds one item at a time."""

import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import latentmill
from latentmill import Windows
from latentmill.cache.task_embeddings import text_of
from latentmill.training.windows import series
from support import formats
from support.calls import IDENTITY, SUMS, assert_statistics, joined, publish
from support.data import draw_many, write_folders

pytestmark = pytest.mark.filterwarnings("ignore:.*too short for a window")
CAMERAS, GRID = ("frames", "wrist"), (4, 6)
STEPS = st.lists(st.integers(-4, 5), min_size=1, max_size=4)


def everything(windows):
    return next(windows.batches(len(windows), range(len(windows))))


def arranged(cameras, layout, join):
    """One item's latents, from [T, positions, C] for each camera."""
    grids = {f".{name}": values.reshape(len(values), *GRID, -1) for name, values in cameras.items()}
    if join in ("width", "height"):
        grids = {"": np.concatenate(list(grids.values()), 2 if join == "width" else 1)}
    for name, grid in grids.items():
        grids[name] = np.einsum(f"thwc->{layout}", grid) if layout else grid.reshape(len(grid), -1, grid.shape[-1])
    return {"": np.stack(list(grids.values()))} if join == "stack" else grids


def naive_items(cache, is_arriving, options):
    """Unnormalised items."""
    length, skip, pad = options.get("length"), options.get("frameskip", 1), options["pad"]
    at = {"latents": range(0, (length or 0) * skip + 1, skip), "actions": range(0, (length or 0) * skip, skip)}
    at = at | {"pose": at["latents"]} | options.get("offsets", {})
    span = 1 if "offsets" in options else skip
    width = max(
        int(e["steps"][min(i + span, len(e["steps"]) - 1)] - s) for e in cache for i, s in enumerate(e["steps"])
    )
    is_uneven = len({int(gap) for episode in cache for gap in np.diff(episode["steps"])}) > 1
    used = {}
    for position, episode in enumerate(cache):
        steps, last = episode["steps"].tolist(), len(episode["steps"]) - 1
        reach = [*at["latents"], *at["pose"], *at["actions"], *(step + span for step in at["actions"]), 0]
        starts = [start for start in range(last + 1) if pad or 0 <= start + min(reach) <= start + max(reach) <= last]
        for start in starts[:: options["hop"]] if last else ():  # a single step has no action to repeat
            item, masks = {"episode": used.setdefault(position, len(used)), "start": start}, {}
            own = [min(max(start + offset, 0), last) for offset in at["latents"]]
            cameras = {name: episode[f"mu.{name}"].astype(np.float32) for name in CAMERAS}
            cameras = {name: (mu - 0.11) * 0.36 if options["scale"] else mu for name, mu in cameras.items()}
            layout, join = options["layout"], options["join_cameras"]
            for name, values in arranged({name: mu[own] for name, mu in cameras.items()}, layout, join).items():
                item[f"latents{name}"] = values
                masks[f"latents{name}"] = [not 0 <= start + offset <= last for offset in at["latents"]]
            if options["goal"]:
                goal = min(start + max(at["latents"]) + options["goal"][0], last)
                for name, values in arranged(
                    {n: mu[[max(goal, 0)]] for n, mu in cameras.items()}, layout, join
                ).items():
                    item[f"goal{name}"] = values.squeeze((layout or "t").index("t") + (join == "stack"))
            item["pose"] = episode["pose"][[steps[min(max(start + offset, 0), last)] for offset in at["pose"]]]
            masks["pose"] = [not 0 <= start + offset <= last for offset in at["pose"]]
            rows, is_pad = [], []
            for step in (start + offset for offset in at["actions"]):
                real = list(range(steps[step], steps[min(step + span, last)])) if 0 <= step < last else []
                rows.append(real + [real[-1] if real else 0 if step < 0 else steps[last] - 1] * (width - len(real)))
                is_pad.append([row >= len(real) for row in range(width)])
            shape = (len(rows), width) if width > 1 else (len(rows),)
            item["actions"] = episode["actions"][np.reshape(rows, shape) + is_arriving]
            if options.get("relative"):
                item["actions"] = item["actions"] - episode["pose"][steps[start]] * [1, not options["absolute"]]
            masks = masks if pad else {}
            masks |= {"actions": np.reshape(is_pad, shape)} if pad or is_uneven else {}
            yield item | {f"{name}_is_pad": np.array(mask) for name, mask in masks.items()}


def naive_normalised(items, cache, is_arriving, options):
    rows = np.concatenate([episode["actions"][int(is_arriving) :] for episode in cache]).astype(float)
    if options.get("relative"):
        real = (
            item["actions"][~item.get("actions_is_pad", np.zeros(item["actions"].shape[:-1], bool))] for item in items
        )
        rows = np.concatenate(list(real)).astype(float)
    low, high = {
        None: (-1, 1),
        "zscore": (rows.mean(0) - rows.std(0), rows.mean(0) + rows.std(0)),
        "minmax": (rows.min(0), rows.max(0)),
        "quantile": np.quantile(rows, [0.01, 0.99], axis=0),
    }[options["normalize"].get("actions")]
    for item in items:
        limit = options["clamp"].get("actions", np.inf)
        actions = np.clip(2 * (item["actions"] - low) / (high - low) - 1, -limit, limit)
        if options["pad_to"]:
            actions = np.concatenate([actions, np.zeros((*actions.shape[:-1], 3))], -1)
            item["actions_mask"] = np.broadcast_to([True, True, False, False, False], actions.shape)
        yield item | {"actions": actions}


@pytest.mark.slow
@settings(max_examples=80, phases=[Phase.generate])  # shrinking would take minutes
@given(
    name=st.sampled_from(["plain", "strided", "uneven"]),
    timing=st.fixed_dictionaries({"length": st.integers(1, 3), "frameskip": st.integers(1, 2)})
    | st.fixed_dictionaries({"offsets": st.fixed_dictionaries({"latents": STEPS, "actions": STEPS, "pose": STEPS})}),
    relative=st.just({})
    | st.fixed_dictionaries(
        {"relative": st.just({"actions": "pose"}), "absolute": st.sampled_from([{}, {"actions": [-1]}])}
    ),
    others=st.fixed_dictionaries(
        {
            "hop": st.integers(1, 3),
            "pad": st.sampled_from([None, "repeat"]),
            "scale": st.booleans(),
            "layout": st.sampled_from([None, "cthw", "tchw", "thwc"]),
            "join_cameras": st.sampled_from([None, "width", "height", "stack"]),
            "normalize": st.sampled_from([{}, *({"actions": way} for way in ("zscore", "minmax", "quantile"))]),
            "clamp": st.sampled_from([{}, {"actions": 0.8}]),
            "pad_to": st.sampled_from([{}, {"actions": 5}]),
            "goal": st.sampled_from([None, (0, 0), (3, 3)]),
            "framework": st.sampled_from(["torch", "numpy"]),
        }
    ),
)
def test_any_combination_of_arguments_gives_the_naive_loader_s_items(robots, name, timing, relative, others):
    cache, options, is_arriving = robots[name], timing | relative | others, name == "strided"
    if not (items := list(naive_items(cache, is_arriving, options))):
        with pytest.raises(latentmill.Error, match="Lower `length`"):
            Windows(cache, fields=["latents", "actions", "pose"], **options)
        return
    windows = Windows(cache, fields=["latents", "actions", "pose"], sample=False, **options)
    expected, batch = list(naive_normalised(items, cache, is_arriving, options)), everything(windows)
    assert batch.keys() == expected[0].keys()
    for key, values in batch.items():
        assert isinstance(values, torch.Tensor if options["framework"] == "torch" else np.ndarray)
        wanted = np.stack([item[key] for item in expected])
        assert values.shape == wanted.shape, key
        np.testing.assert_allclose(np.asarray(values, float), wanted, atol=1e-4, err_msg=key)
    if options["normalize"] and not options["clamp"]:
        raw = np.stack([item["actions"] for item in items])
        np.testing.assert_allclose(windows.denormalize("actions", batch["actions"]), raw, atol=1e-5)
    for key in (key for key in batch if key.split(".")[0] in ("latents", "goal") and "_is_pad" not in key):
        unscaled = windows.denormalize(key, batch[key]) if options["scale"] else batch[key]
        factor, shift = (0.36, 0.11) if options["scale"] else (1, 0)
        np.testing.assert_allclose(unscaled, np.asarray(batch[key]) / factor + shift, atol=1e-5)


def test_goals_are_drawn_from_their_whole_range(tmp_path, out):
    cache = publish(write_folders(tmp_path / "source", draw_many(9)), out)
    goals = next(Windows(cache, 2, goal=(1, 3), seed=0).batches(200, [1] * 200))["goal"]
    assert set(map(tuple, goals.tolist())) == set(map(tuple, cache[0]["latents"][4:7].tolist()))


def test_text_is_padded_masked_and_dropped(robots):
    cache = robots["plain"]
    for item in (windows := Windows(cache, 2, hop=20)):
        stored = cache[windows.episode_ids[item["episode"]]]["task_embedding"]
        np.testing.assert_array_equal(item["task_embedding"], np.pad(stored, [(0, 8 - len(stored)), (0, 0)]))
        assert item["task_mask"].tolist() == [token < len(stored) for token in range(8)]
    batch = next(Windows(cache, 2, task_dropout=0.25, seed=0).batches(1000, [0] * 1000))
    empty = text_of(cache).embedding("")
    is_dropped = batch["task_mask"].sum(1) == len(empty)
    assert 200 < is_dropped.sum() < 300
    np.testing.assert_array_equal(batch["task_embedding"][is_dropped][0, : len(empty)], empty)


def test_saved_statistics_give_the_same_items(robots):
    options = {"normalize": {"actions": "quantile", "state": "minmax"}, "relative": {"actions": "pose"}, "scale": True}
    train = Windows(robots["plain"], 2, sample=False, **options)
    assert list(train.stats) == ["latents.frames", "latents.wrist", "actions", "state"]
    later = Windows(robots["plain"], 2, episodes=[0], stats=json.loads(json.dumps(train.stats)), **options)
    assert torch.equal(pickle.loads(pickle.dumps(later))[0]["actions"], train[0]["actions"])


def test_a_transform_gets_the_batch_and_a_mask_chooses_episodes(robots):
    cache = robots["plain"]
    windows = Windows(cache, 2, episodes=cache.episodes.task == "open", transform=lambda b: {"sum": b["pose"].sum(1)})
    assert isinstance(windows, torch.utils.data.Dataset)
    assert windows.episode_ids == cache.episode_ids[1:3]
    batch = next(iter(DataLoader(windows, 2)))
    np.testing.assert_allclose(batch["sum"], [cache[1]["pose"][start : start + 3].sum(0) for start in (0, 1)], 1e-5)


def test_the_source_s_own_split(tmp_path, out):
    cache = publish(formats.lerobot_v2(tmp_path / "source", formats.counting(3, 4, 5), codec=None), out)
    train, val = (Windows(cache, 1, split=s, split_by="source", normalize="actions") for s in ("train", "val"))
    assert (train.episode_ids, val.episode_ids) == (["0", "1"], ["2"])
    np.testing.assert_allclose(val.stats["actions"]["mean"], joined(cache, "actions")[:7].mean(0), 1e-6)
    with pytest.warns(UserWarning, match="The source has its own split"):
        Windows(cache, 1, split="train")


def test_overlapping_clips_count_each_row_once(tmp_path, out):
    episodes = draw_many(11, 7)
    cache = publish(write_folders(tmp_path / "source", episodes), out, SUMS | {"clip": {"frames": 5, "hop": 2}})
    windows = Windows(cache, 1, split="train", val_fraction=0, normalize=["actions", "state"])
    for name in ("actions", "state"):
        assert_statistics(cache.stats[name], rows := np.concatenate([episode[name] for episode in episodes]))
        np.testing.assert_allclose(windows.stats[name]["std"], rows.std(0, dtype=float))


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_a_large_batch_keeps_its_memory_while_any_part_of_it_is_in_use(tmp_path, out, monkeypatch, framework):
    monkeypatch.setattr(series, "LARGE_RUN_BYTES", 1)
    cache = publish(write_folders(tmp_path / "source", episodes := draw_many(12)), out, IDENTITY)
    windows = Windows(cache, 1, frameskip=2, framework=framework)
    kept = [windows[index]["latents"][1, 3:] for index in range(10)]
    np.testing.assert_array_equal(np.stack(kept), episodes[0]["frames"][2:, 3:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": True}, "no scaling"),
        ({"layout": "cthw"}, "not a grid"),
        ({"layout": "nchw"}, "`layout` cannot be 'nchw'"),
        ({"join_cameras": "stack"}, "needs equal grids"),
        ({"relative": {"actions": "state"}}, "needs equal widths"),
        ({"absolute": {"actions": [0]}}, "which is not in `relative`"),
        ({"relative": {"actions": "actions"}, "absolute": {"actions": [2]}}, "`actions` has 2"),
        ({"normalize": {"actions": "robust"}}, "cannot be 'robust'"),
        ({"normalize": {"latents": "quantile"}}, "no quantiles"),
        ({"clamp": 1.5}, "takes a dict by field"),
        ({"pad_to": {"state": 2}}, "has 3 channels"),
        ({"offsets": {"latents": [0.5]}}, "whole numbers"),
        ({"offsets": {"latents": [0]}, "fields": ["latents"]}, "`length` has no effect"),
        ({"offsets": {"latents": [0]}, "fields": ["latents", "state"], "length": None}, "none for `state`"),
        ({"goal": (3, 1)}, "`goal` cannot be"),
        ({"task_dropout": 0.1}, "no text embeddings"),
        ({"split_by": "source"}, "no effect without `split`"),
        ({"split_by": "source", "split": "val"}, "has no split"),
        ({"episodes": [True]}, "1 values for 2 episodes"),
        ({"episodes": [True, None]}, "not booleans"),
        ({"episodes": {"ep_0": [(0, 3)]}}, "cannot be this dict"),
        ({"episodes": np.zeros((2, 1), int)}, "cannot be this ndarray"),
        ({"episodes": 1}, "cannot be this int"),
        ({"episodes": [("ep_0", 0, 3)]}, "An id is text"),
        ({"episodes": [1, 1]}, "looks like a mask"),
        ({"episodes": [2]}, "have no position 2. Give 0 to 1, or ids as text"),
        ({"fields": {"actions": [0]}}, "`fields` cannot be"),
        ({"normalize": True}, "`normalize` cannot be True"),
        ({"stats": {"actions": {"mean": [0, 0], "std": [1, 1]}}}, "no effect without `normalize`"),
        ({"stats": "train", "normalize": "actions"}, "`stats` takes"),
        ({"val_fraction": 0.2}, "no effect without `split`"),
        ({"val_fraction": "20%", "split": "val"}, "`val_fraction` cannot be"),
        ({"sample": "no"}, "`sample` cannot be"),
        ({"seed": 0.5}, "`seed` cannot be"),
        ({"hop": True}, "`hop` cannot be"),
        ({"channel_axis": {"actions": 0}}, "which is not in `normalize`"),
        ({"channel_axis": {"actions": 1}, "normalize": "actions"}, "`channel_axis` cannot be 1"),
        ({"relative": {"actions": "actions"}, "angles": {"actions": [0]}}, "its full turn"),
    ],
)
def test_an_argument_that_cannot_apply_says_why(unequal_cameras, options, message):
    with pytest.raises(latentmill.Error, match=message):
        Windows(unequal_cameras, **{"length": 2} | options)


@pytest.fixture(scope="module")
def unequal_cameras(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unequal")
    episodes = [episode | {"wrist": episode["frames"][:, :8]} for episode in draw_many(5, 6)]
    return publish(write_folders(folder / "source", episodes), folder, IDENTITY, cameras=["frames", "wrist"])
