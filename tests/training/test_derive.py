"""`derive`, on columns that carry their own row number."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latentmill
from latentmill import Mixture, PoseDelta, Windows
from support.calls import IDENTITY, publish
from support.data import draw, write_folders

pytestmark = pytest.mark.filterwarnings("ignore:.*comes from a video model")

LENGTH = 25
POSES = np.random.default_rng(0).normal(size=(LENGTH, 7)).astype(np.float32)
CLOCKS = {
    "plain": (1, {}),
    "video": (2, {"frame_stride": 2, "rows_per_frame": 3, "alignment": "arriving"}),
    "uneven": (1, {"fps": 12, "recorded_fps": 30}),
}


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    found = {}
    for name, (stride, source) in CLOCKS.items():
        folder, rows = tmp_path_factory.mktemp(name), np.arange(LENGTH * source.get("rows_per_frame", 1), dtype=float)
        episode = {"frames": draw(LENGTH)["frames"], "actions": rows, "time": np.arange(LENGTH), "pose": POSES}
        model = {"factory": "support.models:corner", "time_stride": stride, "options": {"stride": stride}}
        found[name] = publish(write_folders(folder / "source", [episode]), folder, IDENTITY | model, **source)
    return found


def everything(windows):
    return next(windows.batches(len(windows), range(len(windows))))


@given(
    clock=st.sampled_from(list(CLOCKS)),
    shape=st.sampled_from([{"length": 1}, {"length": 2, "frameskip": 2}, {"offsets": {"time": [-2, 0, 1]}}]),
    pad=st.sampled_from([None, "repeat"]),
    ranges=st.sampled_from([None, {"ep_0": [(1, 25)]}]),
)
def test_a_function_gets_every_source_row_of_its_window(caches, clock, shape, pad, ranges):
    derive = {"times": lambda c: c["time"], "rows": lambda c: c["actions"], "later": lambda c: c["time"][:, 1:]}
    options = {"fields": ["time"], "derive": derive, "pad": pad, "ranges": ranges, "framework": "numpy", **shape}
    batch, rate = everything(Windows(caches[clock], **options)), CLOCKS[clock][1].get("rows_per_frame", 1)
    later = []
    for index, (first, *_, last) in enumerate(batch["time"].tolist()):
        expected = {"times": range(first, last + 1), "rows": range(first * rate, last * rate + 1)}
        for name, rows in (expected | {"later": range(first + 1, last + 1)}).items():
            is_pad = batch.get(f"{name}_is_pad", np.zeros_like(batch[name], bool))[index]
            assert batch[name][index][~is_pad].tolist() == list(rows)
        assert set(batch["times"][index]) == set(expected["times"])
        later += range(first + 1, last + 1)
    stats = Windows(caches[clock], normalize=["later"], **options).stats["later"]
    np.testing.assert_allclose([stats["mean"], stats["std"]], [[np.mean(later)], [np.std(later)]])


def test_a_derived_field_is_normalised_clamped_and_padded_like_any_other(caches):
    delta = PoseDelta("pose", "euler_xyz", origin="start")
    moves = delta({"pose": np.stack([POSES[start : start + 4] for start in range(LENGTH - 3)])})
    low, high = np.quantile(moves.reshape(-1, 7), [0.01, 0.99], axis=0)
    options = {"derive": {"actions": delta}, "normalize": {"actions": "quantile"}, "pad_to": {"actions": 8}}
    windows = pickle.loads(pickle.dumps(Windows(caches["plain"], 3, **options)))
    np.testing.assert_allclose(windows.denormalize("actions", everything(windows)["actions"]), moves, atol=1e-5)

    clamped = Windows(caches["plain"], 3, fields=["actions"], clamp={"actions": 1}, stats=windows.stats, **options)
    batch = everything(clamped)
    assert list(batch) == ["episode", "start", "actions", "actions_mask"]
    np.testing.assert_allclose(batch["actions"][..., :7], (2 * (moves - low) / (high - low) - 1).clip(-1, 1), atol=1e-5)
    assert sorted(clamped.sampler()) == list(range(len(moves)))


def test_derived_fields_of_other_widths_mix(caches):
    deltas = [PoseDelta("pose", "rotvec", output=output) for output in ("rotvec", "rot6d")]
    batch = everything(Mixture([Windows(caches["plain"], 2, derive={"moves": delta}) for delta in deltas]))
    assert batch["moves_mask"][:, 0].sum(1).tolist() == (7 + 3 * batch["dataset"]).tolist()


@pytest.mark.parametrize(("alignment", "first"), [("leaving", 0), ("arriving", 1)])
def test_an_action_that_the_source_lacks_is_in_no_window_or_is_marked(tmp_path, alignment, first):
    """Each action is the number of its row. Of the 5 frames, the last or the first has none."""
    episodes = [draw(length) | {"actions": first + np.arange(length - 1.0)} for length in (5, 3)]
    cache = publish(write_folders(tmp_path / "source", episodes), tmp_path, alignment=alignment)
    derive = {"x": lambda c: 0 * c["state"][..., 0] + c["actions"]}
    with pytest.warns(UserWarning, match="too short for a window: ep_1"):
        windows = Windows(cache, 2, derive=derive, framework="numpy")
    assert (everything(windows)["x"] - first).tolist() == [[0, 1, 2], [1, 2, 3]]
    with pytest.raises(latentmill.Error, match="no row at an episode's first or last frame"):
        Windows(cache, 4, derive=derive)

    options = {"episodes": [0], "pad": "repeat", "framework": "numpy", "stats": "own"}
    padded = everything(Windows(cache, 2, derive=derive, **options))
    for start, values, is_pad in zip(padded["start"], padded["x"], padded["x_is_pad"], strict=True):
        assert values[~is_pad].tolist() == [row for row in range(start, start + 3) if first <= row < first + 4]
    assert padded["start"].tolist() == [0, 1, 2, 3, 4]
    # No mask fits a sum, so its windows are left out even with `pad`.
    sums = everything(Windows(cache, 2, derive={"x": lambda c: c["actions"].sum(1, keepdims=True)}, **options))
    assert sums["start"].tolist() == ([1, 2, 3, 4] if first else [0, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"derive": {"x": PoseDelta("poses", "rotvec")}}, "reads `poses` for `x`.*Did you mean `pose`"),
        ({"derive": {"x": "pose"}}, "Give a function"),
        ({"derive": {"x": lambda c: None}}, "Return numbers"),
        ({"derive": {"latents": lambda c: c["time"]}}, "uses that key itself"),
        ({"derive": {"x": lambda c: c["time"]}, "relative": {"x": "time"}}, "`x` is derived"),
        ({"derive": {"x": lambda c: c["time"]}, "relative": {"time": "x"}}, "`x` is derived"),
    ],
)
def test_a_wrong_function_is_refused(caches, options, message):
    with pytest.raises(latentmill.Error, match=message):
        Windows(caches["plain"], 2, **options)


def test_ranges_and_functions_keep_to_the_rows_that_shifted_actions_have(tmp_path):
    episode = draw(12) | {"actions": np.arange(12.0)}
    cache = publish(write_folders(tmp_path / "source", [episode]), tmp_path, shift_actions=-3)
    options = {"derive": {"x": lambda c: c["actions"][:, :-1]}, "ranges": {"ep_0": "1:7 8:12"}}
    batch = everything(Windows(cache, 2, **options))
    assert batch["start"].tolist() == [3, 4, 8, 9]
    assert batch["x"].tolist() == batch["actions"].tolist() == [[0, 1], [1, 2], [5, 6], [6, 7]]
    with pytest.raises(latentmill.Error, match="since it was shifted"):
        Windows(cache, 2, fields=["latents"], **options)
