"""`ranges`, `weights`, `metadata` and a column for `split_by`, against a loader that tries every window."""

import pickle
from collections import Counter

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import latentmill
from latentmill import Mixture, Windows
from support.calls import IDENTITY, publish
from support.data import write_folder

pytestmark = pytest.mark.filterwarnings("ignore:.*too short for a window", "ignore:.*comes from a video model")

LENGTH = 40
METADATA = [
    {"active": "0:12 15:40", "score": 1, "scene": "kitchen", "success": True},
    {"active": "3:22 10:31 12:14", "score": 2.5, "scene": "hall", "success": False},
    {"active": "0:0", "scene": "kitchen", "score": 1, "success": True},
    {"score": 0, "scene": "garage", "success": True},
    {"active": "21:99, 1:20", "score": 0.25, "success": False},
    {"active": "", "score": 1, "success": True},
]
# The source's keys, the model's time stride, the dataset's keys, and the source frames between encoded ones.
CLOCKS = {
    "plain": ({}, 1, {}, 1),
    "video": ({"frame_stride": 2, "alignment": "arriving"}, 2, {}, 2),
    "clips": ({}, 3, {"clip": {"frames": 13, "hop": 7}}, 1),
    "views": ({"fps": 12, "recorded_fps": 30}, 1, {"augment": {"views": 1, "color": 0.2}}, None),
}


def write(folder, metadata, numbers=None):
    """Episode e shows (e, t) in frame t, and has 1000e + t in row t."""
    for position, (own, e) in enumerate(zip(metadata, numbers or range(len(metadata)), strict=True)):
        pixels = np.zeros((LENGTH, 5, 5, 3), np.uint8)
        pixels[:, 0, 0, 0], pixels[:, 0, 0, 1] = e, np.arange(LENGTH)
        pixels[:, 1:] = 40 * (np.arange(LENGTH) % 5)[:, None, None, None]
        rows = 1000.0 * e + np.arange(LENGTH)
        write_folder(folder / f"source/ep_{position}", {"frames": pixels, "actions": rows, "pose": rows, **own})
    return folder / "source"


def published(folder, metadata, clock="plain", numbers=None):
    source, stride, keys, _ = CLOCKS[clock]
    model = {"factory": "support.models:corner", "time_stride": stride, "options": {"stride": stride}}
    return publish(write(folder, metadata, numbers), folder / "out", IDENTITY | model | keys, **source)


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    return {clock: published(tmp_path_factory.mktemp(clock), METADATA, clock) for clock in CLOCKS}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return published(tmp_path_factory.mktemp("curated"), METADATA)


def everything(windows):
    return next(windows.batches(len(windows), range(len(windows))))


def is_val(text, fraction):
    return xxhash.xxh3_64_intdigest(text.encode()) < fraction * 2**64


def naive_spans(cache, clock, ranges):
    """For each range of each record: its id, its episode, its steps, and the frame on which each step ends."""
    _, stride, _, gap = CLOCKS[clock]
    for record in cache.episodes.itertuples():
        e = int(record.episode[3:])
        ends = (record.first_frame + cache[record.id]["steps"][: (record.length - 1) // stride + 1]).tolist()
        begins = [ends[0], *(end - (stride - 1) * (gap or 0) for end in ends[1:])]
        for first, end in sorted(ranges.get(record.episode, [(0, LENGTH)])):
            yield record.id, e, [step for step, last in enumerate(ends) if first <= begins[step] and last < end], ends


PAIRS = st.lists(st.tuples(st.integers(0, 45), st.integers(0, 45)).map(sorted).map(tuple), max_size=3)
IN_COLUMN = {
    "ep_0": [(0, 12), (15, 40)],
    "ep_1": [(3, 22), (10, 31), (12, 14)],
    "ep_2": [],
    "ep_4": [(21, 99), (1, 20)],
}


@pytest.mark.slow
@settings(max_examples=60)
@given(
    clock=st.sampled_from(list(CLOCKS)),
    ranges=st.none() | st.dictionaries(st.sampled_from(["ep_0", "ep_1", "ep_2", "ep_4"]), PAIRS),
    length=st.integers(1, 3),
    hop=st.integers(1, 3),
    pad=st.sampled_from([None, "repeat"]),
    fraction=st.sampled_from([0, 0.3, 0.6]),
    split=st.sampled_from(["train", "val"]),
)
def test_curated_windows_equal_a_naive_loader_s(caches, clock, ranges, length, hop, pad, fraction, split):
    cache, shift = caches[clock], clock == "video"
    expected, counted = {}, {"actions": set(), "pose": set()}
    for name, e, steps, ends in naive_spans(cache, clock, IN_COLUMN if ranges is None else ranges):
        side = "val" if is_val(METADATA[e].get("scene", f"ep_{e}"), fraction) else "train"
        if len(steps) <= (1 if pad else length):
            continue
        if side == "train" and METADATA[e]["score"]:
            counted["pose"] |= {1000 * e + row for row in range(ends[steps[0]], ends[steps[-1]] + 1)}
            counted["actions"] |= {1000 * e + row + shift for row in range(ends[steps[0]], ends[steps[-1]])}
        for start in steps if side == split else ():
            if start % hop == 0 and (pad or start + length in steps):
                frames = [ends[min(step, steps[-1])] for step in range(start, start + length + 1)]
                expected.setdefault((name, start), (e, frames, ends[steps[-1]]))

    options = {"ranges": "active" if ranges is None else ranges, "weights": "score", "metadata": ["success", "scene"]}
    options |= {"split": split, "split_by": "scene", "val_fraction": fraction, "pad": pad, "goal": (99, 99)}
    scores = np.array([METADATA[e]["score"] for e, _, _ in expected.values()])
    if not scores.any():
        with pytest.raises(latentmill.Error, match=r"No episode is chosen|inside `ranges`|nothing to draw"):
            Windows(cache, length, hop, **options)
        return
    windows = Windows(cache, length, hop, framework="numpy", **options)
    batch = everything(windows)
    assert [(windows.episode_ids[e], start) for e, start in zip(batch["episode"], batch["start"], strict=True)] == [
        *expected
    ]
    for index, ((name, _), (e, frames, last)) in enumerate(expected.items()):
        is_pad = batch.get("actions_is_pad", np.zeros_like(batch["actions"], bool))[index]
        assert batch["pose"][index].tolist() == [1000 * e + frame for frame in frames]
        assert batch["actions"][index][~is_pad].tolist() == [1000 * e + shift + r for r in range(frames[0], frames[-1])]
        assert batch["actions"][index].max() < 1000 * e + shift + last
        assert "~" in name or batch["goal"][index].tolist() == [e, last]
        assert (batch["success"][index], batch["scene"][index]) == (
            METADATA[e]["success"],
            METADATA[e].get("scene", ""),
        )

    drawn = np.bincount(list(windows.sampler()), minlength=len(windows))
    assert np.abs(drawn - scores / scores.mean()).max() < 1
    assert not drawn[scores == 0].any()
    if counted["pose"]:
        stats = Windows(cache, length, hop, normalize=list(counted), **options).stats
        for name, rows in counted.items():
            np.testing.assert_allclose([*stats[name].values()], [[np.mean([*rows])], [np.std([*rows])]])


def test_latents_are_normalised_by_the_steps_in_the_ranges(cache):
    windows = Windows(cache, 2, ranges={"ep_0": "5:9 7:11 20:22"}, episodes=[0], normalize="latents", stats="own")
    np.testing.assert_allclose(windows.stats["latents"]["mean"], [0, 7.5])


def test_weighted_ranks_share_an_epoch_and_resume(cache, monkeypatch):
    whole = Counter(Windows(cache, 2, weights="score", seed=1).sampler())
    monkeypatch.setenv("WORLD_SIZE", "2")
    shares = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        first, resumed = (Windows(cache, 2, weights="score", seed=1).sampler() for _ in range(2))
        resumed.load_state_dict(state := first.state_dict(seen=9))
        shares += (own := list(first))
        assert list(resumed) == own[9:]
    assert Counter(shares) == whole
    with pytest.raises(latentmill.Error, match="other `weights`"):
        Windows(cache, 2, weights="success").sampler().load_state_dict(state)


def test_a_light_window_comes_as_often_as_its_weight_says_over_many_epochs(cache):
    windows = Windows(cache, 30, weights="score", seed=0, framework="numpy")
    scores = np.repeat([own["score"] for own in METADATA], 10)
    mixture, sampler = Mixture([windows], length=25), windows.sampler()
    batches = [batch for _ in range(240) for batch in mixture.batches(25)]
    mixed = np.concatenate([10 * batch["episode"] + batch["start"] for batch in batches])
    for drawn in (mixed, [index for _ in range(100) for index in sampler]):
        np.testing.assert_allclose(np.bincount(drawn) / 100, scores / scores.mean(), atol=0.15)


def test_metadata_passes_through_a_loader_and_a_mixture(cache):
    parts = [Windows(cache, 38, episodes=own, metadata=["scene", "score", "id"]) for own in ([0, 1], [4])]
    for dataset in (parts[0], pickle.loads(pickle.dumps(Mixture(parts)))):
        batch = next(iter(DataLoader(dataset, 6)))
        own = [METADATA[int(name[3:])] for name in batch["id"]]
        assert batch["scene"] == [each.get("scene", "") for each in own]
        assert batch["score"].tolist() == [each["score"] for each in own]
        assert dataset[0]["scene"] == batch["scene"][0]


def test_a_value_keeps_its_side_as_episodes_and_their_copies_arrive(tmp_path):
    low, high = (next(n for n in range(99) if is_val(str(n), 0.5) == side) for side in (True, False))

    def sides(cache):
        options = {"split_by": "scene", "val_fraction": 0.5}
        return [Windows(cache, 1, split=split, **options).episode_ids for split in ("val", "train")]

    scenes = [{"scene": low}, {"scene": low}, {"scene": high}]
    assert sides(published(tmp_path, scenes)) == [["ep_0", "ep_1"], ["ep_2"]]
    scenes += [{"scene": float(low)}, {"scene": str(high)}, {"scene": high}, {}, {}]
    with pytest.warns(UserWarning, match="Both sides leave out ep_1, ep_5"):
        found = sides(published(tmp_path, scenes, numbers=[0, 1, 2, 3, 4, 1, 0, 2]))
    assert found == [["ep_0", "ep_3", "ep_6"], ["ep_2", "ep_4", "ep_7"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranges": "actve"}, "`ranges` names `actve`.*Did you mean `active`"),
        ({"ranges": "scene"}, "has 'kitchen' for episode 'ep_0'"),
        ({"ranges": {"ep_0": (0, 5)}}, "Give frames as"),
        ({"ranges": {"ep_0": [(5, 2)]}}, "has 5:2 for episode 'ep_0'"),
        ({"ranges": {"ep_0": [(-1, 2)]}}, "has -1:2"),
        ({"ranges": {0: [(0, 5)]}}, "1 id that the dataset lacks: 0"),
        ({"ranges": "active", "episodes": [2]}, "none lies inside `ranges`"),
        ({"weights": "scene"}, "6 episodes: 'ep_0' has 'kitchen'"),
        ({"weights": "task"}, "'ep_0' has none"),
        ({"weights": [1, 2]}, "Give the name of a column"),
        ({"weights": "score", "episodes": [3]}, "nothing to draw"),
        ({"metadata": ["episode"]}, "uses that key itself"),
        ({"split": "val", "split_by": "room"}, "`split_by` names `room`"),
    ],
)
def test_a_wrong_argument_is_refused(cache, options, message):
    with pytest.raises(latentmill.Error, match=message):
        Windows(cache, 2, **options)
