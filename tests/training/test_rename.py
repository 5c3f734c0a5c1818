"""`rename` lets robots with other column names mix."""

import numpy as np
import pytest

import latentmill
from latentmill import Mixture, Windows
from support.calls import publish
from support.data import draw, write_folders

EPISODES = [draw(5, seed) | {"mode": np.arange(5) % 2} for seed in range(2)]
NAMES = {"joints": "state", "button": "mode"}


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    folder, old = tmp_path_factory.mktemp("rename"), {new: name for name, new in NAMES.items()}
    other = {old.get(name, name): values for name, values in EPISODES[0].items()}
    pairs = {"a": other, "b": EPISODES[1]}.items()
    return [publish(write_folders(folder / name / "source", [own]), folder / name) for name, own in pairs]


@pytest.mark.parametrize("method", ["zscore", "quantile"])
def test_all_other_arguments_use_the_new_names(caches, method):
    options = {"normalize": {"state": method}, "one_hot": {"mode": 2}, "derive": {"twice": lambda c: 2 * c["state"]}}
    windows = Windows(caches, 4, rename=NAMES, **options)
    batch, states = next(windows.batches(2, [0, 1])), np.stack([own["state"] for own in EPISODES])
    assert set(batch) == {"latents", "steps", "actions", "state", "mode", "twice", "episode", "start"}
    np.testing.assert_allclose(windows.denormalize("state", batch["state"]), states, atol=1e-6)
    np.testing.assert_allclose(batch["twice"], 2 * states)
    assert batch["mode"].argmax(-1).tolist() == [[0, 1, 0, 1, 0]] * 2
    key, expected = ("mean", states.mean((0, 1))) if method == "zscore" else ("q99", np.quantile(states, 0.99, (0, 1)))
    np.testing.assert_allclose(windows.stats["state"][key], expected)


def test_renamed_windows_join_a_mixture(caches):
    parts = [Windows(caches[0], 4, rename=NAMES), Windows(caches[1], 4)]
    for item in (mixture := Mixture(parts))[0], mixture[1]:
        np.testing.assert_array_equal(item["state"], EPISODES[item["dataset"]]["state"])


def test_two_columns_may_swap_their_names(caches):
    windows = Windows(caches[1], 4, rename={"state": "mode", "mode": "state"}, normalize={"mode": "quantile"})
    assert windows[0]["state"].tolist() == [0, 1, 0, 1, 0]
    np.testing.assert_allclose(windows.stats["mode"]["q01"], np.quantile(EPISODES[1]["state"], 0.01, 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"joint": "state"}}, "Did you mean `joints`"),
        ({"rename": {"latents": "z"}}, "not a column"),
        ({"rename": {"joints": "actions"}}, "two fields called `actions`"),
        ({"rename": {"joints": "start"}}, "uses that key itself"),
        ({"rename": NAMES, "fields": ["joints"]}, "has no field `joints`"),
    ],
)
def test_a_wrong_name_is_refused(caches, options, message):
    with pytest.raises(latentmill.Error, match=message):
        Windows(caches[0], 2, **options)
