"""`Mixture`, and runs that stop and resume in the middle of an epoch."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import latentmill
from latentmill import Mixture, Windows
from support.calls import SUMS, publish
from support.data import draw_many, write_folders

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    """Their actions have 2 and 3 channels."""
    folder, dataset = tmp_path_factory.mktemp("mixing"), SUMS | {"factory": "support.models:posterior"}
    wider = [episode | {"actions": episode["state"].astype(np.float32)} for episode in draw_many(12, 12)]
    sources = {"a": draw_many(8, 9, 7), "b": wider}
    return [
        publish(write_folders(folder / name, own), folder / f"{name}.out", dataset) for name, own in sources.items()
    ]


def items_of(mixture):
    batch = next(mixture.batches(len(mixture), range(len(mixture))))
    return batch, list(zip(*(batch[key].tolist() for key in ("dataset", "episode", "start")), strict=True))


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_a_mixture_has_its_shares_and_pads_narrower_actions(caches, framework):
    parts = [Windows(cache, 2, sample=False, framework=framework) for cache in caches]
    assert len(set(items_of(Mixture(parts))[1])) == 18 + 20
    mixture, seen = Mixture(parts, weights=[3, 1], length=16), set()
    for epoch in range(5):
        mixture.set_epoch(epoch)
        batch, items = items_of(mixture)
        assert Counter(item[0] for item in items) == {0: 12, 1: 4}
        seen.update(items)
    assert len(seen) == 18 + 20
    for row, (dataset, episode, start) in enumerate(items):
        stored = caches[dataset][parts[dataset].episode_ids[episode]]
        np.testing.assert_array_equal(batch["latents"][row], stored["mu"][start : start + 3])
        actions = np.pad(stored["actions"][start : start + 2], [(0, 0), (0, 1 - dataset)])
        np.testing.assert_array_equal(batch["actions"][row], actions)
        assert batch["actions_mask"][row].tolist() == [[True, True, dataset == 1]] * 2


def test_datasets_that_cannot_be_mixed_say_why(caches):
    first = Windows(caches[0], 2)
    for other, message in (({"length": 3}, "differ in the shape"), ({"length": 2, "fields": "state"}, "Only some")):
        with pytest.raises(latentmill.Error, match=message):
            Mixture([first, Windows(caches[1], **other)])
    with pytest.raises(latentmill.Error, match="`weights` cannot be"):
        Mixture([first], [1, 2])


def drawn(batches):
    return [torch.cat([batch["latents"].flatten(), batch["goal"].flatten()]).tolist() for batch in batches]


@pytest.mark.parametrize(
    ("kind", "workers", "stop"),
    [("sampler", 2, 2), ("mixture", 2, 3), ("shuffle", 2, 3), ("sampler", 0, 2), ("sampler", 0, 5), ("sampler", 0, 9)],
)
def test_a_stateful_loader_resumes_with_the_same_batches_and_draws(caches, kind, workers, stop):
    """An epoch of the first dataset has five batches. With `stop` 9, it has ended."""

    def start():
        parts = [Windows(cache, 2, goal=(0, 4)) for cache in caches]
        dataset = Mixture(parts) if kind == "mixture" else parts[0]
        order = {"shuffle": True} if kind == "shuffle" else {"sampler": dataset.sampler()}
        return dataset, StatefulDataLoader(dataset, 4, num_workers=workers, **order)

    def rest(dataset, loader, batches):
        found = drawn(batches)
        dataset.set_epoch(4)
        return found + (drawn(loader) if kind != "shuffle" else [])  # torch's own shuffle follows the global seed

    dataset, loader = start()
    dataset.set_epoch(3)
    before = drawn(islice(batches := iter(loader), stop))
    state = loader.state_dict()
    expected = rest(dataset, loader, batches)
    dataset, loader = start()
    loader.load_state_dict(state)
    dataset.set_epoch(3)
    assert rest(dataset, loader, loader if stop < 9 else []) == expected
    assert len({tuple(batch) for batch in before + expected}) == len(before + expected) >= 5


def test_a_plain_loader_resumes_from_the_windows_that_were_seen(caches):
    def start(length=2):
        sampler = (windows := Windows(caches[0], length, goal=(0, 4))).sampler()
        return sampler, DataLoader(windows, 4, sampler=sampler, num_workers=2)

    sampler, loader = start()
    sampler.set_epoch(1)
    drawn(islice(batches := iter(loader), 2))
    state = json.loads(json.dumps(sampler.state_dict(seen=8)))
    sampler, loader = start()
    sampler.load_state_dict(state)
    assert drawn(loader) == drawn(batches) != []
    assert len(drawn(loader)) == 5
    with pytest.raises(latentmill.Error, match="state is for 18 windows"):
        start(3)[0].load_state_dict(state)
