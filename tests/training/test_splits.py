"""Held out stays held out: in one version, and across versions."""

import shutil
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import xxhash
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import latentmill
from latentmill import Windows
from support import formats
from support.calls import LENIENT, SUMS, command, publish
from support.data import draw, write_folder, write_hdf5
from support.needs import ROOT
from support.samples import unpack

FRACTIONS = (0.1, 0.3, 0.5, 0.7, 0.9)


def episode(number):
    """Its `number` column says which it is, whatever it is called."""
    return draw(6, number, size=(8, 8)) | {"number": np.full(6, number)}


def write(folder, episodes, is_flat=True):
    """`episodes` is by name. A flat file numbers them by their position."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    if is_flat:
        return write_hdf5(folder / "all.h5", list(episodes.values()))
    for name, own in episodes.items():
        write_folder(folder / str(name), own)
    return folder


def published(folder, numbers, dataset=SUMS, **source):
    episodes = {position: episode(number) for position, number in enumerate(numbers)}
    return publish(write(folder / "source", episodes), folder / "out", dataset, LENIENT, **source)


def numbers_in(cache, split, fraction=None, **options):
    try:
        windows = Windows(cache, 1, fields="number", split=split, val_fraction=fraction, framework="numpy", **options)
    except latentmill.Error as error:
        if "No episode is chosen" not in str(error):
            raise
        return set()
    return set(next(windows.batches(len(windows)))["number"].ravel().tolist())


def sides(cache):
    """For each episode, the fractions at which it is in `val`."""
    found = {}
    for fraction in FRACTIONS:
        train, val = (numbers_in(cache, split, fraction) for split in ("train", "val"))
        assert not train & val
        for number in train | val:
            found.setdefault(number, []).extend([fraction] * (number in val))
    return found


def by_id(name):
    """What the first releases gave."""
    return [fraction for fraction in FRACTIONS if xxhash.xxh3_64_intdigest(name.encode()) < fraction * 2**64]


CHANGES = st.tuples(st.sampled_from(["add", "remove", "rename", "duplicate", "return"]), st.integers(0, 99))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_flat", "keys"), [(True, {"clip": {"frames": 3}, "augment": {"views": 1, "color": 0.2}}), (False, {})]
)
@settings(max_examples=4, phases=[Phase.generate])
@given(versions=st.lists(st.tuples(st.lists(CHANGES, min_size=3, max_size=6), st.booleans()), min_size=3, max_size=3))
def test_no_episode_is_ever_on_both_sides(versions, is_flat, keys):
    numbers, made, known = {f"ep_{n}": n for n in range(6)}, 6, {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for changes, is_collected in [([], False), *versions]:
            for change, choice in changes:
                name, free = list(numbers)[choice % len(numbers)], [n for n in range(30) if f"ep_{n}" not in numbers]
                other = f"ep_{free[choice % 3]}"  # often a name that another episode had
                if change == "add":
                    numbers[other], made = made, made + 1
                elif change == "return":
                    numbers[other] = min(set(range(made)) - set(numbers.values()), default=0)
                elif change != "remove":
                    numbers[other] = numbers.pop(name) if change == "rename" else numbers[name]
                elif len(numbers) > 1:
                    del numbers[name]
            source = write(folder / "source", {name: episode(number) for name, number in numbers.items()}, is_flat)
            publish(source, folder / "out", SUMS | keys, LENIENT)
            for upkeep in (["compact"], ["gc", "--keep", 1, "--keep-days", 0]) if is_collected else ():
                assert command(upkeep[0], folder / "out/set", *upkeep[1:]).exit_code == 0
            found = sides(latentmill.open(folder / "out/set"))
            assert found.keys() == set(numbers.values())
            assert found == {number: known.setdefault(number, own) for number, own in found.items()}


def test_an_episode_that_returns_after_gc_has_its_side(tmp_path):
    before = sides(published(tmp_path, range(12)))
    assert before == {number: by_id(str(number)) for number in range(12)}
    published(tmp_path, [11])
    assert command("gc", tmp_path / "out/set", "--keep", 1, "--keep-days", 0).exit_code == 0
    assert sides(published(tmp_path, range(11, -1, -1))) == before


def test_a_dataset_without_lots_keeps_its_split_and_that_of_episodes_that_left(tmp_path):
    unpack("ce613e0_half_removed", tmp_path)  # episodes 0 to 11, and then only 0 to 5
    assert sides(latentmill.open(tmp_path / "out/set")) == {number: by_id(str(number)) for number in range(6)}
    assert sides(published(tmp_path, range(11, -1, -1))) == {number: by_id(str(number)) for number in range(12)}


def test_the_first_release_s_dataset_keeps_its_split():
    cache = latentmill.open(ROOT / "tests/data/format_1")
    expected = [row.id for row in cache.episodes.itertuples() if 0.7 in by_id(row.episode)]
    assert Windows(cache, 1, pad="repeat", split="val", val_fraction=0.7).episode_ids == expected != cache.episode_ids


def test_copies_in_a_dataset_without_lots_are_validated_on_only_if_none_was_trained_on(tmp_path):
    unpack("ce613e0_copies", tmp_path)  # episodes 0 to 7, twice
    expected = {n: [f for f in by_id(str(n)) if f in by_id(str(n + 8))] for n in range(8)}
    assert sides(cache := latentmill.open(tmp_path / "out/set")) == expected
    assert numbers_in(cache, "val", 0.5, episodes=range(8)) == {n for n in expected if 0.5 in expected[n]}
    assert sides(published(tmp_path, range(1, 8))) == {n: expected[n] for n in range(1, 8)}


def test_copies_in_two_caches_share_a_side(tmp_path):
    caches = []
    for name, numbers in {"a": range(10), "b": range(9, -1, -1)}.items():
        (tmp_path / name).mkdir()
        caches.append(published(tmp_path / name, numbers))
    assert len(sides(caches)) == 10


def test_a_lost_ledger_is_made_again(tmp_path):
    before = sides(published(tmp_path, range(10)))
    published(tmp_path, range(9, 3, -1))
    for path in (tmp_path / "out/set/tables").glob("*.lots.parquet"):
        path.unlink()
    assert sides(published(tmp_path, range(9, -1, -1))) == before


def test_an_episode_keeps_its_side_when_its_frames_change(tmp_path):
    before = sides(published(tmp_path, range(10)))
    # Renumbered, and with other frames, at once: the actions tell which is which.
    assert sides(published(tmp_path, range(9, -1, -1), frame_stride=2)) == before
    # Trimmed: the id tells.
    trimmed = {n: {key: values[:5] for key, values in episode(9 - n).items()} for n in range(10)}
    assert sides(publish(write(tmp_path / "source", trimmed), tmp_path / "out", SUMS, LENIENT)) == before


@pytest.mark.slow
def test_episodes_that_arrive_at_one_position_with_the_same_actions_do_not_share_a_side(tmp_path):
    found = {}
    for first in range(12):
        still = {n: episode(n) | {"actions": np.zeros((6, 2), np.float32)} for n in range(first, first + 3)}
        found |= sides(publish(write(tmp_path / "source", still), tmp_path / "out", SUMS, LENIENT))
    assert len({tuple(found[number]) for number in range(3, 14)}) > 3


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    """Demos 0 to 9 are for training, 10 to 19 for validation, and the rest for tests. Two tests are copies."""
    path = tmp_path_factory.mktemp("masked") / "demos.hdf5"
    with h5py.File(path, "w") as file:
        for position, number in enumerate([*range(24), 0, 10]):
            own, demo = episode(number), file.create_group(f"data/demo_{position}")
            demo["obs/image"], demo["actions"], demo["number"] = own["frames"], own["actions"], own["number"]
        for name, positions in {"train": range(10), "valid": range(10, 20), "Test_unseen": range(20, 26)}.items():
            file[f"mask/{name}"] = [f"demo_{position}".encode() for position in positions]
    return publish(path, path.parent, cameras=["obs/image"], columns=["number"])


def test_what_the_source_holds_out_is_not_trained_on(masked):
    hashed = {n for n in {*range(20)} - {0, 10} if 0.5 in by_id(masked.episode_ids[n])}
    with pytest.warns(UserWarning, match="The source has its own split"):
        train, val = (numbers_in(masked, split, 0.5) for split in ("train", "val"))
    assert (train, val) == ({*range(1, 10)} - hashed, hashed)
    assert numbers_in(masked, "train", 0.5, split_by="hash") == {*range(1, 20)} - {10} - hashed


def test_a_copy_of_a_training_episode_is_left_out_of_the_source_s_other_splits(masked):
    assert numbers_in(masked, "train", split_by="source") == {*range(10)}
    assert numbers_in(masked, "val", split_by="source") == {*range(10, 20)}
    with pytest.warns(UserWarning, match="leaves out demo_24, demo_25"):
        assert numbers_in(masked, "Test_unseen", split_by="source") == {*range(20, 24)}


def test_lerobot_s_held_out_episodes_do_not_set_the_scale(tmp_path, out):
    cache = publish(formats.lerobot_v2(tmp_path / "source", formats.counting(3, 4, 5), codec=None), out)
    with pytest.warns(UserWarning, match="holds out 1 episode"):
        train = Windows(cache, 1, split="train", val_fraction=0, normalize="actions")
    assert (train.episode_ids, train.stats["actions"]["mean"]) == (["0", "1"], [3, -3])


def test_a_demo_that_is_also_in_another_mask_stays_held_out(tmp_path, out):
    episodes = formats.counting(4, 4, 4, sizes=[(64, 96)])
    path = formats.robomimic(tmp_path / "source", episodes)
    masks = {"train": [0, 1], "test": [1], "20_percent_valid": [2], "worse_operator": [0, 1, 2]}
    with h5py.File(path, "a") as file:
        file.pop("mask", None)
        for name, numbers in masks.items():
            file[f"mask/{name}"] = np.array([f"demo_{number}" for number in numbers], "S")
    assert publish(path, out).episodes["split"].tolist() == ["train", "test", "20_percent_valid"]
