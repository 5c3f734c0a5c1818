"""The format with the strongest evidence is chosen, and a new format never takes a source from an established one."""

import re
import sys

import pytest

from latentmill.config.job import SourceSpec
from latentmill.core.episode import EpisodeRef
from latentmill.core.errors import JobError
from latentmill.filesystems.disk import Disk
from latentmill.pipeline.planning.listing import Listing
from latentmill.sources import registry
from latentmill.sources.evidence import Evidence, outnumbers_loose_files
from latentmill.sources.extras import require
from latentmill.sources.read_errors import classifying_errors
from latentmill.sources.source import Source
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


@pytest.mark.parametrize(
    ("files", "keys", "expected"),
    [
        ("marker a.mp4 b.mp4", {}, "marked"),
        ("marker a.box", {}, "marked"),
        ("marker unknown.h5", {}, "marked"),
        ("marker frames_0.npy", {}, "numbered"),
        ("marker a.mp4", {"actions": "none"}, "videos"),
        ("marker a.mp4", {"side_file": "{id}.json"}, "videos"),
        ("marker", {"actions": "none"}, "marked"),
        ("a.box b.box preview.mp4", {}, "boxes"),
        ("all.box a.mp4 b.mp4", {}, "videos"),
        ("all.box a.npz b.npz", {}, "episodes"),
        ("unknown.h5 a.npz", {}, "flat_hdf5"),
        ("unknown.h5 a.mp4", {}, "videos"),
    ],
)
def test_the_strongest_evidence_wins(tmp_path, monkeypatch, files, keys, expected):
    monkeypatch.setitem(registry.FORMATS, "marked", f"{__name__}:Marked")
    monkeypatch.setitem(registry.FORMATS, "boxes", f"{__name__}:Boxes")
    monkeypatch.setattr(registry, "formats", lambda: registry.FORMATS)
    for name in files.split():
        (tmp_path / name).write_bytes(b"-")
    assert Listing(SourceSpec(path=str(tmp_path), **keys)).format == expected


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


@pytest.mark.parametrize(("actions", "expected"), [(None, "vpt"), ("action.camera", "vpt"), ("mouse.dx", "videos")])
def test_a_job_that_names_vpt_s_raw_values_still_reads_loose_videos(tmp_path, actions, expected):
    (tmp_path / "a.mp4").write_bytes(b"never opened")
    (tmp_path / "a.jsonl").write_text(
        '{"mouse": {"dx": 1, "dy": 2, "newButtons": []}, "keyboard": {"keys": []}, "hotbar": 0}'
    )
    keys = {"actions": actions} if actions else {}
    assert Listing(SourceSpec(path=str(tmp_path), **keys)).format == expected
