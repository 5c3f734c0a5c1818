import argparse
import json
import subprocess
import sys

import h5py
import pytest
import torch

import latentmill
from latentmill.core.report import DatasetReport
from latentmill.report.summary import dataset_summary
from support.calls import SUMS, assert_holds, command, job, save_job
from support.data import draw, draw_many, write_folder, write_hdf5

pytestmark = pytest.mark.supervised


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_hdf5(tmp_path / "a.h5", draw_many(3, 4))
    return save_job(tmp_path / "job.yaml", job("a.h5", "out"))


def test_run_prints_one_object_and_a_summary(inputs):
    result = command("run", "job.yaml", "--json", "--set", "source.frame_stride=2", "--episodes", "1, 0")
    printed = json.loads(result.stdout)
    expected = {"uri": "out/set@v1", "version": 1, "published": True, "encoded": 2, "reused": 0, "removed": 0}
    assert printed["datasets"]["set"].items() >= (expected | {"frames": 4}).items()
    assert printed["seconds"] > 0
    assert result.stderr.startswith("Published out/set@v1: 2 encoded, 0 reused, 0 removed, 0 failed.\n")


def test_the_progress_bar_shows_the_rate_and_the_time_left(inputs, capsys):
    latentmill.run(inputs, progress=True)
    last = capsys.readouterr().err.rpartition("\r")[2]
    for part in ("100%", "2/2 episodes", "frames/s", "00:00 left"):
        assert part in last


def change(**arrays):
    with h5py.File("a.h5", "a") as file:
        for name, values in arrays.items():
            del file[name]
            if values is not None:
                file[name] = values


def weights(content, *settings):
    torch.save(content, "weights.pt")
    return "run", "a.h5", "--encoder", "lewm", "--weights", "weights.pt", "--to", "out/set", *settings


def truncate(name):
    with open(name, "r+b") as file:
        file.truncate(file.seek(0, 2) // 2)


@pytest.mark.parametrize(
    ("prepare", "status", "message"),
    [
        (lambda: ("run", "absent.yaml"), 2, "no job file absent.yaml"),
        (lambda: ("run", "a.h5"), 2, "a source with --encoder and --to"),
        (lambda: ("run", "job.yaml", "--set", "source.path=b.h5"), 2, "The source b.h5 does not exist"),
        (lambda: ("run", "job.yaml", "--set", "source.path=job.yaml"), 1, "no episodes in a known format"),
        (lambda: truncate("a.h5"), 1, "a.h5 is truncated"),
        (lambda: change(action=None), 1, "a.h5 has no `action`"),
        (lambda: change(pixels=None), 1, "a.h5 has no `pixels`"),
        (lambda: change(ep_len=None), 1, "a.h5 has no `ep_len`"),
        (
            lambda: change(ep_offset=[0, 4]),
            1,
            "episode 1 has `ep_offset` 4 and `ep_len` 4, which lies outside the 7 rows",
        ),
        (lambda: change(ep_offset=[-1, 3]), 1, "episode 0 has `ep_offset` -1"),
        (lambda: change(ep_offset=[0]), 1, "1 offsets for 2 lengths"),
        (lambda: ("run", "job.yaml", "--set", "source.columns=[stat]"), 1, "a.h5 has no `stat`"),
        (lambda: ("run", "job.yaml", "--set", "source.colums=[]"), 2, "Did you mean `columns`?"),
        (lambda: ("run", "job.yaml", "--set", "store"), 2, "needs a key and a value"),
        (lambda: ("run", "job.yaml", "--device", "cuda:99"), 2, "no device `cuda:99`"),
        (
            lambda: weights({"enc.0.weight": torch.ones(1)}),
            2,
            "weights.pt is not a `lewm` checkpoint: it has no tensor",
        ),
        (lambda: weights({"args": argparse.Namespace()}), 2, "`trust_pickle: true`"),
        (lambda: (weights({}), truncate("weights.pt"))[0], 2, "weights.pt is truncated"),
        (lambda: weights({}, "--weights", "a.h5"), 2, "neither a safetensors nor a PyTorch file"),
        (lambda: weights({}, "--weights", "absent.pt"), 2, "absent.pt do not exist"),
        (lambda: ("show", "out/set"), 2, "No dataset is published at out/set"),
        (lambda: ("gc", "out/set", "--keep", "1"), 2, "no dataset at out/set"),
    ],
)
def test_bad_input_gets_one_paragraph_and_publishes_nothing(inputs, out, prepare, status, message):
    result = command(*(prepare() or ("run", "job.yaml")), "--json")
    assert result.exit_code == status
    [line] = result.stderr.splitlines()
    assert message in line
    assert message in json.loads(result.stdout)["error"]
    assert not out.exists()


def test_a_blocked_run_exits_1_and_still_lists_its_failures(inputs):
    change(action=torch.full((7, 2), torch.nan))
    result = command("run", "job.yaml", "--json")
    report = json.loads(result.stdout)["datasets"]["set"]
    assert (result.exit_code, report["published"], len(report["failed"])) == (1, False, 2)
    assert report["fixes"] == []  # `checks.max_failed` would not help
    assert result.stderr.endswith("it would have no episodes.\n")


def test_show_gives_the_numbers_and_spells_out_control_characters(tmp_path, out):
    write_folder(tmp_path / "source/good", good := draw(4))
    write_folder(tmp_path / "source/\x1b[31m<b>red", good | {"actions": good["actions"][:1]})
    said = command("run", save_job(tmp_path / "job.yaml", job("source", out))).stderr
    shown = command("show", out / "set").stdout
    for text in (said, shown):
        assert r"\x1b[31m<b>red" in text
    values = good["actions"].astype(float)
    numbers = [f"{number:.4g}" for number in (values.min(), values.max(), values.mean(), values.std())]
    assert ["actions", "float32", "(2,)", *numbers, "0"] in [line.split() for line in shown.splitlines()]
    assert json.loads(command("show", out / "set", "--json").stdout)["failures"][0]["episode"] == "\x1b[31m<b>red"


def test_help_planning_and_idle_runs_load_neither_torch_nor_prefect(inputs, out):
    latentmill.run(inputs)
    assert_holds(latentmill.open(out / "set"), draw_many(3, 4))
    script = """
import sys
from latentmill.cli.main import cli
cli(["--help"], standalone_mode=False)
assert "numpy" not in sys.modules
for arguments in (["run", "job.yaml"], ["run", "job.yaml", "--dry-run", "--force"], ["show", "out/set"]):
    cli(arguments, standalone_mode=False)
print(sorted({"torch", "prefect", "pandera"} & sys.modules.keys()))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.endswith("\n[]\n")


def test_the_summary_says_where_the_time_went(tmp_path, out):
    slow = SUMS | {"options": {"seconds_per_frame": 0.005}}
    path = save_job(tmp_path / "job.yaml", job(write_hdf5(tmp_path / "a.h5", draw_many(4, 6)), out, slow))
    result = command("run", path, "--json")
    seconds = json.loads(result.stdout)["datasets"]["set"]["seconds"]
    assert seconds.keys() == {"loading", "frames", "model", "validating", "writing"}
    assert f"{seconds['model']:.1f} s in the model" in result.stderr
    report = DatasetReport("a", 1, frames=1, seconds={"frames": 9, "model": 1})
    assert "Reading is the limit. More cores" in list(dataset_summary(report, dry_run=False))[-1]
