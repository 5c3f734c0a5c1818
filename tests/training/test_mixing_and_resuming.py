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


def test_a_mixture_needs_one_latent_space_and_one_scale(caches, tmp_path, out):
    source = write_folders(tmp_path / "source", draw_many(8))
    other_options = [publish(source, out, SUMS | {"options": {"seconds_per_frame": own}}) for own in (0, 1e-9)]
    with pytest.raises(latentmill.Error, match="differ in their options"):
        Mixture([Windows(cache, 2) for cache in other_options])
    assert len(Mixture([Windows(cache, 2, fields="actions") for cache in other_options])) == 12
    resized = publish(source, out, SUMS | {"resize": 8})
    assert len(Mixture([Windows(resized, 2), Windows(publish(source, out), 2)])) == 12

    first = Windows(caches[0], 2, normalize="latents")
    for options in ({}, {"normalize": "latents"}):
        with pytest.raises(latentmill.Error, match="scale their latents differently"):
            Mixture([first, Windows(caches[1], 2, **options)])
    assert len(Mixture([first, Windows(caches[1], 2, normalize="latents", stats=first.stats)])) == 38


def test_the_caches_of_one_windows_need_one_time_step(tmp_path, out):
    source = write_folders(tmp_path / "source", draw_many(12))
    ten_a_second = publish(source, out, fps=10, recorded_fps=30)
    strided_clips = publish(source, out, SUMS | {"clip": {"frames": 4, "stride": 3}})
    for other in (publish(source, out, fps=15, recorded_fps=30), strided_clips):
        with pytest.raises(latentmill.Error, match="A step spans another time"):
            Windows([ten_a_second, other], 1, fields="latents")
    assert len(Windows([ten_a_second, publish(source, out, fps=10, recorded_fps=10)], 1, fields="latents")) == 3 + 11
    assert len(Windows([strided_clips, publish(source, out, frame_stride=3)], 1)) == 3 + 3


@pytest.mark.parametrize(
    ("is_mixture", "size", "options"),
    [(False, 2, {}), (True, 4, {}), (False, 6, {"split_batches": True, "use_seedable_sampler": True})],
)
def test_accelerate_gives_each_rank_its_own_windows_once(caches, monkeypatch, is_mixture, size, options):
    from accelerate.data_loader import prepare_data_loader

    def windows_of(batches):
        return [tuple(row) for batch in batches for row in batch["latents"][:, 0].tolist()]

    seen = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        parts = [Windows(cache, 2, sample=False) for cache in caches]
        dataset = Mixture(parts) if is_mixture else parts[0]
        own = windows_of(DataLoader(dataset, size, sampler=dataset.sampler()))
        loader = DataLoader(dataset, size, sampler=dataset.sampler())
        prepared = prepare_data_loader(loader, num_processes=2, process_index=rank, **options)
        assert len(batches := list(prepared)) == len(prepared)
        assert windows_of(batches[:-1]) == own[: len(windows_of(batches[:-1]))]
        assert windows_of(prepared) != windows_of(batches)
        seen += windows_of(batches)
    assert len(set(seen)) == len(dataset) > len(seen) - 2 * size
