"""A new dataset gets the format with the strongest evidence, and a published one keeps the format it recorded."""

import json
import re
import sys

import h5py
import pytest

import latentmill
from latentmill.config.job import SourceSpec
from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import JobError
from latentmill.filesystems.disk import Disk
from latentmill.sources import registry
from latentmill.sources.read_errors import classifying_errors, require
from latentmill.sources.source import Evidence, Source, outnumbers_loose_files
from latentmill.sources.tree import Tree
from support import labs
from support.calls import NUMBERS, command, counts, job, save_job
from support.formats import counting
from support.needs import ROOT


class Marked(Source):
    looks_for = "a marker"

    @staticmethod
    def recognises(tree):
        return "marker" in tree.files


class Boxes(Source):
    looks_for = "boxes"
    evidence = Evidence.CONTAINER

    @staticmethod
    def recognises(tree):
        return outnumbers_loose_files(tree, ".box")


@pytest.fixture
def detected(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.FORMATS, "marked", f"{__name__}:Marked")
    monkeypatch.setitem(registry.FORMATS, "boxes", f"{__name__}:Boxes")
    monkeypatch.setattr(registry, "formats", lambda: registry.FORMATS)

    def detect(files, recorded=(), **keys):
        for name in files.split():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(b"-")
        spec = SourceSpec(path=str(tmp_path), **keys)
        return registry.detect(spec, Tree.scan(spec), recorded)

    return detect


@pytest.mark.parametrize(
    ("files", "keys", "expected"),
    [
        ("marker a.mp4 b.mp4", {}, "marked"),
        ("marker a.box", {}, "marked"),
        ("marker unknown.h5", {}, "marked"),
        ("marker a.mp4", {"actions": "none"}, "marked"),
        ("marker a.mp4", {"side_file": "{id}.json"}, "videos"),
        ("marker 1/a.mp4 2/a.mp4", {"side_file": "{id}.json"}, "camera_folders"),
        ("a.box b.box preview.mp4", {}, "boxes"),
        ("all.box a.mp4 b.mp4", {}, "videos"),
        ("all.box a.npz b.npz", {}, "episodes"),
        ("unknown.h5 a.npz", {}, "flat_hdf5"),
        ("unknown.h5 a.mp4", {}, "videos"),
    ],
)
def test_the_strongest_evidence_wins(detected, files, keys, expected):
    assert detected(files, **keys) == expected


def test_equally_strong_evidence_asks_for_the_format(detected):
    with pytest.raises(JobError, match=r"numbered or marked\. Set `source\.format`"):
        detected("marker frames_0.npy")


@pytest.mark.parametrize(
    ("files", "recorded", "expected"),
    [
        ("marker a.mp4", "videos", "videos"),
        ("marker frames_0.npy", "numbered", "numbered"),
        ("marker", "videos", "marked"),  # the source was converted
        ("marker", "a_removed_plugin", "marked"),
    ],
)
def test_a_recorded_format_is_kept_while_it_recognises_the_files(detected, files, recorded, expected):
    assert detected(files, [recorded]) == expected


def test_a_stray_hdf5_file_of_another_layout_does_not_change_a_recorded_format(tmp_path, detected):
    for name, key in (("a.h5", "traj_0"), ("b.h5", "ep_len")):
        with h5py.File(tmp_path / name, "w") as file:
            file[key] = [1]
    assert (detected(""), detected("", ["flat_hdf5"])) == ("maniskill", "flat_hdf5")


def test_an_hdf5_file_with_frames_is_an_episode_unless_it_lies_beside_videos(tmp_path, detected, read):
    for index, episode in enumerate(episodes := counting(3, 2)):
        with h5py.File(tmp_path / f"ep_{index}.h5", "w") as file:
            file.update(frames=episode["cameras"]["cam0"], action=episode["actions"], reward=episode["actions"][:, 1])
    found = read(tmp_path)
    assert found.numbers == {"ep_0": [0, 1, 2], "ep_1": [3, 4]}
    assert found.episodes["ep_1"]["actions"].tolist() == episodes[1]["actions"].tolist()
    assert found.episodes["ep_1"]["rewards"].tolist() == [-3, -4]
    assert (detected(""), detected("ep_0.mp4")) == ("hdf5", "videos")


def test_a_dataset_published_as_videos_goes_on_as_videos(tmp_path, out):
    episodes = counting(3, 2, 4)
    source = labs.swm_folder(tmp_path / "source", episodes[:2], filmed=True)
    spec = job(source, out, NUMBERS, actions="none")

    def run_datasets(*names, **source_keys):
        changed = {"source": spec["source"] | source_keys, "datasets": dict.fromkeys(names, NUMBERS)}
        return latentmill.run(spec | changed).datasets

    def described(report):
        shown = json.loads(command("show", report.uri, "--json").stdout)
        return shown["source_format"], latentmill.open(report.uri).episode_ids

    def video_ids(episodes):
        return [f"cam{camera}/ep_{number}" for camera in (0, 1) for number in range(episodes)]

    assert described(run_datasets("old", format="videos")["old"]) == ("videos", video_ids(2))
    assert counts(old := run_datasets("old")["old"])[::2] == (0, 0)
    assert described(old) == ("videos", video_ids(2))
    assert command("verify", old.uri, "--job", save_job(tmp_path / "job.json", spec)).exit_code == 0
    assert described(run_datasets("new")["new"]) == ("swm_folder", ["0", "1"])

    # A run reads its source once, so a dataset that is added to the job gets the format of the published one.
    labs.swm_folder(source, episodes, filmed=True)
    both = run_datasets("added", "old")
    assert described(both["old"]) == described(both["added"]) == ("videos", video_ids(3))
    assert (both["old"].encoded, both["added"].encoded) == (2, 6)
    with pytest.raises(JobError, match=r"published as swm_folder and videos.*its own job"):
        run_datasets("old", "new")


def test_the_manual_has_a_row_for_every_format():
    manual = (ROOT / "docs/sources.md").read_text()
    assert sorted(re.findall(r"(?m)^\| `(\w+)` \|.*\| (?:leaving|arriving) \| .+ \|$", manual)) == sorted(
        registry.FORMATS
    )


def test_a_missing_library_ends_the_run_and_names_its_extra(monkeypatch):
    assert require("json.tool", "text", "JSON") is sys.modules["json.tool"]
    monkeypatch.setitem(sys.modules, "absent", None)
    ref = EpisodeRef("0", (Disk().stat(__file__),))
    with pytest.raises(JobError, match=r"Reading boxes needs .*`absent`.*\[box\]"), classifying_errors(ref):
        require("absent.reader", "box", "boxes")
