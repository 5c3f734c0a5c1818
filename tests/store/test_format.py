"""The stored format. `data/format_1` was written once, by `write_sample`, and must open in every release."""

import json
import pickle
import re
import shutil
import tempfile

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import latentmill
from latentmill.core.alignment import Column
from latentmill.core.recipe import Recipe
from latentmill.store import log
from latentmill.store.folder import Folder, encode_record
from latentmill.store.shards import Piece, read_slice, write_shard
from support.calls import LENIENT, SUMS, assert_holds, command, job, run
from support.data import sums_of, write_folder
from support.needs import ROOT

SAMPLE = ROOT / "tests/data/format_1"


def episode(number):
    rows = np.arange(number + 2)
    frames = (np.arange(len(rows) * 768) * (number + 1) % 251).astype(np.uint8).reshape(-1, 16, 16, 3)
    actions = np.stack([rows / 4, rows * -number], 1).astype(np.float32)
    return {
        "frames": frames,
        "actions": actions,
        "note": np.array([f"é{row}" for row in rows]),
        "done": rows == rows[-1],
    }


def write_sample(scratch, upload, store):
    """Three versions: the first collected, the second tagged, and the third with a failed episode."""
    for number in range(4):
        write_folder(scratch / f"ep_{number}", episode(number))
        if number == 3:
            write_folder(scratch / "ep_9", episode(1) | {"actions": np.zeros((9, 2), np.float32)})
        if number:
            run(job(upload(scratch), store, SUMS, LENIENT))
    command("tag", f"{store}/set@v2", "paper")
    command("gc", f"{store}/set", "--keep", 1, "--keep-days", 0)


def test_the_committed_sample_opens_whole():
    assert_holds(latentmill.open(f"{SAMPLE}@paper"), [episode(number) for number in range(3)])
    assert_holds(cache := latentmill.open(SAMPLE), [episode(number) for number in range(4)])
    assert (cache.version, [failure["episode"] for failure in cache.failures]) == (3, ["ep_9"])
    assert command("verify", SAMPLE).exit_code == 0


def test_a_run_builds_on_the_committed_sample(tmp_path, out):
    shutil.copytree(SAMPLE, out / "set")
    episodes = [episode(number) for number in range(5)]
    for number, values in enumerate(episodes):
        write_folder(tmp_path / f"source/ep_{number}", values)
    report = run(job(tmp_path / "source", out))
    assert report.version == 4
    assert_holds(latentmill.open(report.uri), episodes)
    assert_holds(latentmill.open(f"{out}/set@paper"), episodes[:3])


def test_the_hashes_that_decide_on_reuse_never_change(tmp_path):
    recipe = Recipe(
        encoder="vit", revision=1, weights="ab", options={"output": "cls"}, dtype="float16", precision="auto"
    )
    assert recipe.hash == "a8827b2717a38cfb4510a1b149c912a4"
    assert recipe.model_copy(update={"options": {"output": "cls", "added_later": None}}).hash == recipe.hash
    write_sample(tmp_path / "source", lambda folder: folder, tmp_path)
    contents = [read_with_the_documented_reader(uri)[1]["content"].to_pylist() for uri in (SAMPLE, tmp_path / "set")]
    assert contents[0] == contents[1]


def read_with_the_documented_reader(folder):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/format.md").read_text(), re.DOTALL)
    assert set(re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE)) == {
        "json",
        "pathlib",
        "pyarrow",
        "safetensors",
    }
    exec(code, names := {})
    table = names["episode_table"](folder)[1]
    return [names["read_episode"](folder, position) for position in range(len(table))], table


def test_the_reader_in_the_docs_needs_only_json_pyarrow_and_safetensors():
    episodes, _ = read_with_the_documented_reader(SAMPLE)
    assert len(episodes) == 4
    for number, stored in enumerate(episodes):
        np.testing.assert_array_equal(stored["latents.frames"], sums_of(episode(number)["frames"]), strict=True)
        for name in ("actions", "note", "done"):
            np.testing.assert_array_equal(stored[name], episode(number)[name], strict=True)


def test_the_docs_name_every_key():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/format.md").read_text()))
    for part in ("log", "versions", "receipts"):
        assert json.loads(max((SAMPLE / part).glob("*.json")).read_text()).keys() <= documented


def with_next_entry(tmp_path, **changes):
    copy = shutil.copytree(SAMPLE, tmp_path / "set")
    head = log.head(Folder(str(copy)))
    entry = head.model_copy(update={"number": head.number + 1} | changes)
    (copy / f"log/{head.number + 1:010d}.json").write_bytes(encode_record(entry))
    return copy


def test_a_newer_format_is_refused_by_readers_and_writers(tmp_path):
    copy = with_next_entry(tmp_path, format=2)
    write_folder(tmp_path / "source/ep_0", episode(0))
    for call in (lambda: latentmill.open(copy), lambda: run(job(tmp_path / "source", tmp_path))):
        with pytest.raises(latentmill.Error, match=r"has format 2; this latentmill reads format 1\. Upgrade"):
            call()


@pytest.mark.parametrize(
    "path", ["../other/versions/a.json", "/versions/a.json", "versions/../../a.json", "versions/.."]
)
def test_a_path_in_a_dataset_cannot_leave_its_folder(tmp_path, path):
    with pytest.raises(latentmill.Error, match="not one of a dataset's"):
        latentmill.open(with_next_entry(tmp_path, versions={3: path}))


def test_an_entry_under_another_number_is_damage(tmp_path):
    with pytest.raises(latentmill.Error, match="holds entry 2"):
        latentmill.open(with_next_entry(tmp_path, number=2))


def test_a_cache_is_a_sequence_of_mappings_that_crosses_processes():
    cache = pickle.loads(pickle.dumps(latentmill.open(SAMPLE)))
    assert (cache.uri, len(cache), cache.cameras) == (f"{SAMPLE}@v3", 4, ["frames"])
    assert cache.episodes["length"].tolist() == [2, 3, 4, 5]
    last = pickle.loads(pickle.dumps(cache[np.int64(-1)]))
    assert list(last) == list(cache.fields) == ["latents", "steps", "actions", "done", "note"]
    np.testing.assert_array_equal(last["latents.frames"], cache["ep_3"]["latents"])
    last["latents"][:] = 0
    assert cache[3]["latents"].any()
    with pytest.raises(IndexError):
        cache[4]


NUMBERS = st.sampled_from(["?", "u1", "i1", "u2", "i2", "f2", "u4", "i4", "f4", "u8", "i8", "f8"])


@settings(max_examples=100)
@given(st.lists(arrays(NUMBERS, array_shapes(min_side=0, max_side=3)), min_size=1, max_size=5))
def test_a_shard_is_what_the_safetensors_library_reads(tensors):
    parts = (slice(1), slice(1, None))
    pieces = [{f"é{n}": Piece.of(Column(values[p]), "column") for n, values in enumerate(tensors)} for p in parts]
    with tempfile.TemporaryDirectory() as scratch:
        slices = write_shard(folder := Folder(scratch), "shards/a.columns.safetensors", pieces)
        found = safetensors.numpy.load(folder.read("shards/a.columns.safetensors"))
        for n, values in enumerate(tensors):
            np.testing.assert_array_equal(found[f"é{n}"], values, strict=True)
            np.testing.assert_array_equal(read_slice(folder, slices[1][f"é{n}"]), values[1:], strict=True)
            assert slices[1][f"é{n}"].offset % values.itemsize == 0
