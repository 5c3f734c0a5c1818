"""log, diff, tag, gc and verify, and reads that check what they read."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import latentmill
from latentmill.core.errors import MachineError
from latentmill.filesystems.disk import Disk
from latentmill.store.version import Version
from support.calls import assert_holds, command, counts, files_below, job, run
from support.data import draw, draw_many, flip_bit, write_folder, write_folders

EPISODES = draw_many(3, 4, 5)


@pytest.fixture
def described(tmp_path, out):
    run(described := job(write_folders(tmp_path / "source", EPISODES), out))
    return described


def as_json(*arguments):
    return json.loads(command(*arguments, "--json").stdout)


def test_gc_spares_kept_tagged_and_recent_versions(tmp_path, store):
    uri, versions = f"{store}/set", [draw_many(number, 9) for number in range(1, 5)]
    for episodes in versions:
        run(job(write_folders(tmp_path / "source", episodes), store))
    reader = latentmill.open(f"{uri}@v2")
    assert command("tag", f"{uri}@v1", "paper").exit_code == 0
    assert as_json("gc", uri, "--keep", 1) == {"kept": [1, 2, 3, 4], "removed": [], "files": 0, "bytes": 0}
    preview = as_json("gc", uri, "--keep", 2, "--keep-days", 0, "--dry-run")
    assert_holds(reader, versions[1])
    assert as_json("gc", uri, "--keep", 2, "--keep-days", 0) == preview
    assert (preview["kept"], preview["removed"]) == ([1, 3, 4], [2])

    for name, episodes in (("paper", versions[0]), ("v3", versions[2]), ("v4", versions[3])):
        assert_holds(latentmill.open(f"{uri}@{name}"), episodes)
    with pytest.raises(FileNotFoundError, match="gc has removed it"):
        latentmill.open(f"{uri}@v2")
    with pytest.raises(latentmill.Error, match="gc has removed it"):
        reader[0]["latents"]
    assert "gc has removed it" in command("tag", f"{uri}@v2", "late").stderr
    assert command("tag", uri, "paper", "--delete").exit_code == 0
    assert as_json("gc", uri, "--keep", 1, "--keep-days", 0)["removed"] == [1, 3]
    assert command("verify", uri).exit_code == 0
    kinds = [entry["kind"] for entry in as_json("log", uri)["entries"]]
    assert kinds == ["gc", "tag", "gc", "tag", *["publish"] * 4]
    assert "v2 (removed)" in command("log", uri).stdout


def test_gc_removes_what_crashed_runs_left_once_it_is_old(described, out):
    before = files_below(out).keys()
    leftovers = [
        out / "set" / name for name in ("shards/a.latents.safetensors", "shards/.partial-1", "tables/b.parquet")
    ]
    for path in (*leftovers, notes := out / "set/NOTES.txt"):
        path.write_text("left")
    command("gc", out / "set", "--keep", 1)
    assert all(path.exists() for path in leftovers)
    command("gc", out / "set", "--keep", 1, "--keep-days", 0)
    assert files_below(out).keys() == {*before, notes, out / "set/log/0000000002.json"}


@pytest.mark.parametrize("name", ["v7", "a/b", "a@b", ""])
def test_a_tag_cannot_be_mistaken_for_anything_else(described, out, name):
    assert command("tag", out / "set", name).exit_code == 2


def test_diff(described, tmp_path, out):
    source = tmp_path / "source"
    write_folder(source / "ep_0", draw(3, 9) | {key: EPISODES[0][key] for key in ("actions", "state")})
    np.save(source / "ep_1/actions.npy", EPISODES[1]["actions"] + 1)
    np.save(source / "ep_2/actions.npy", np.zeros(50))
    write_folder(source / "ep_3", draw(2, 9))
    run(described)
    assert as_json("diff", f"{out}/set@v1", out / "set") == {
        "from": f"{out}/set@v1",
        "to": f"{out}/set@v2",
        "settings": [],
        "added": ["ep_3"],
        "removed": ["ep_2"],
        "latents_changed": ["ep_0"],
        "columns_changed": ["ep_1"],
        "newly_failed": ["ep_2"],
        "fields_added": [],
        "fields_removed": [],
    }
    run(described, overrides={"source.pixels.flip": "both"})
    assert command("diff", f"{out}/set@v2", f"{out}/set@v3").stdout.splitlines()[1].split() == [
        "settings",
        "1",
        "pixels",
    ]


@pytest.mark.parametrize("field", ["latents.frames", "actions"])
def test_a_flipped_bit_is_named_by_reads_and_by_verify_and_then_healed(described, out, field):
    stored = Version.named(out / "set").records[1].slices[field]
    flip_bit(out / "set" / stored.file, stored.offset + 3)
    cache = latentmill.open(out / "set")
    with pytest.raises(latentmill.Error, match=f"{stored.file} does not match its checksum"):
        cache[1][field]
    np.testing.assert_array_equal(cache[2]["actions"], EPISODES[2]["actions"])
    result = command("verify", out / "set", "--json")
    assert (result.exit_code, list(json.loads(result.stdout)["damaged"])) == (1, ["ep_1"])
    assert counts(report := run(described)) == (1, 2, 0, 0)
    assert_holds(latentmill.open(report.uri), EPISODES)
    assert command("verify", out / "set").exit_code == 0
    assert not run(described).published


@pytest.mark.parametrize("pattern", ["shards/*.latents.*", "tables/*.episodes.*", "tables/*.stamps.*", "versions/*"])
def test_a_missing_file_is_named_and_then_healed(described, out, pattern):
    (path := next((out / "set").glob(pattern))).unlink()
    result = command("verify", out / "set")
    assert result.exit_code == 1
    assert f"{path.name} is missing" in result.stderr
    assert_holds(latentmill.open(run(described).uri), EPISODES)
    assert as_json("gc", out / "set", "--keep", 1, "--keep-days", 0)["removed"] == [1]
    assert command("verify", out / "set").exit_code == 0


def test_verify_works_where_it_may_not_write(described, out, monkeypatch):
    def refuse(*_):
        raise MachineError("Read-only file system")

    next(out.glob("set/shards/*.columns.*")).write_bytes(b"")
    monkeypatch.setattr(Disk, "create", refuse)
    verdict = as_json("verify", out / "set")
    assert (len(verdict["damaged"]), verdict["logged"]) == (3, False)


@pytest.mark.slow
@settings(max_examples=150)
@given(data=st.data())
def test_no_flipped_bit_anywhere_gives_wrong_numbers_or_escapes_verify(described, out, data):
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(out / "set", Path(scratch, "set"))
        pattern = data.draw(
            st.sampled_from(
                ["log/*.json", "versions/*", "tables/*.episodes.*", "shards/*.latents.*", "shards/*.columns.*"]
            )
        )
        path = next(copy.glob(pattern))
        flip_bit(path, int(data.draw(st.floats(0, 0.999)) * path.stat().st_size))
        error = None
        try:
            assert_holds(latentmill.open(copy), EPISODES)
        except latentmill.Error as raised:
            error = raised
        assert error is None or path.name in str(error)
        assert command("verify", copy).exit_code == 1
