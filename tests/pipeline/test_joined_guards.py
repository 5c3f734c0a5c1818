"""Guards that apply together, and the fixes that they print."""

import re
import shlex

import numpy as np
import pytest

import latentmill
from support.calls import command, job, run, save_job
from support.data import draw_many, write_folders


@pytest.mark.parametrize(("way", "name"), [("To publish anyway", "set@v2"), ("under another name", "NAME@v1")])
def test_each_printed_fix_gets_past_all_guards(tmp_path, out, way, name):
    run(job(write_folders(tmp_path / "old", draw_many(*[2] * 8)), out))
    source = write_folders(tmp_path / "new", draw_many(*[3] * 8))
    for number in range(3):
        (source / f"ep_{number}/frames.npy").write_bytes(b"\x93NUMPY")
    path = save_job(tmp_path / "job.yaml", job(source, out))
    message = command("run", path).stderr
    assert re.search("3 checks stopped it.*max_failed.*max_removed.*other frames", message)
    assert command("run", path, *shlex.split(re.search(rf"{way}, run with (.*?)\.\s", message)[1])).exit_code == 0
    assert len(latentmill.open(out / name)) == 5


def test_no_fix_is_printed_that_another_guard_would_block(tmp_path, out):
    for file in write_folders(tmp_path / "source", draw_many(2, 2, 2)).glob("*/actions.npy"):
        np.save(file, np.full((2, 2), np.nan))
    with pytest.raises(latentmill.Error, match=r"3 of 3 episodes failed.*it would have no episodes\.$"):
        run(job(tmp_path / "source", out))


def test_diff_names_a_dropped_camera(tmp_path, out):
    (source := tmp_path / "source").mkdir()
    [episode] = draw_many(3)
    np.savez(source / "a.npz", left=episode["frames"], right=episode["frames"][::-1], actions=episode["actions"])
    for cameras in (["left", "right"], ["left"]):
        run(job(source, out, cameras=cameras))
    assert re.search(r"fields removed +1 +latents.right", command("diff", f"{out}/set@v1", out / "set").stdout)
