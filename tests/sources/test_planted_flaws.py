"""For every format: one flaw in a valid dataset gives either the true values or a message that names the flaw."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.formats import WRITERS, counting

ROWS, EPISODES = 4, 3


def break_link(path):
    path.unlink()
    path.symlink_to("unmounted/file")
    return path


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    return path


def replace_with_pointer(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 1\n")
    return path


def add_unknown_file(path):
    (other := path.with_name("recording.bag")).write_bytes(b"#ROSBAG")
    return other


@pytest.mark.parametrize("name", [name for name in WRITERS if "AV1" not in name and "GOP" not in name])
def test_a_flaw_is_named_and_no_value_is_wrong(tmp_path, read, name):
    source = WRITERS[name](root := tmp_path / "source", counting(*[ROWS] * EPISODES, sizes=((32, 96), (32, 48))))
    files = sorted(path.relative_to(root) for path in root.rglob("*") if path.is_file())
    all_rows = list(range(ROWS * EPISODES))
    clean = read(source)
    assert np.concatenate(list(clean.numbers.values())).tolist() == all_rows
    assert clean.unread.keys() <= {"next_obs", "dyn/deter"}
    assert all("`reward` has absent chunks" in warning for warning in clean.warnings)

    @settings(max_examples=10)
    @given(st.sampled_from(files), st.sampled_from([break_link, truncate, replace_with_pointer, add_unknown_file]))
    def check(file, plant):
        with tempfile.TemporaryDirectory(dir=tmp_path) as scratch:
            flawed = plant(shutil.copytree(root, Path(scratch, "source")) / file)
            found = read(Path(scratch, source.relative_to(tmp_path)))
        for episode, numbers in found.numbers.items():
            columns = found.episodes[episode]
            actions = columns["actions.camera" if "MineRL" in name else "actions"]
            assert actions.tolist() == [[n, -n] for n in numbers[: len(numbers) - ("MineRL" in name)]]
        is_complete = [row for numbers in found.numbers.values() for row in numbers] == all_rows
        is_in_the_source = (
            plant is add_unknown_file and source.is_dir() and "zarr" not in name and "meta" not in str(file)
        )
        if not is_complete or is_in_the_source:
            assert flawed.name in found.said

    check()
