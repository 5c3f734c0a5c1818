"""A run lists only the file groups that changed, and ends as if it had listed them all."""

import json
import random
import shutil

import pytest
import zarr

import latentmill
from latentmill.config.job import SourceSpec
from latentmill.core.episode import EpisodeRef
from latentmill.filesystems.disk import Disk
from latentmill.pipeline.planning.listing import Listing
from latentmill.sources import registry
from latentmill.sources.formats.lerobot import in_parquet
from latentmill.store import stamps
from latentmill.store.version import Version
from support import containers, formats, labs
from support.calls import LENIENT, NUMBERS, counts, job, run
from support.formats import counting, lerobot_v2, write_json

SIZES = [(32, 48)]


def zarr_with_rewards(root, episodes):
    """Rewards of zero have no chunks. That is a warning, and a group with one is always listed."""
    zarr.open_array(formats.replay_buffer(root, episodes) / "data/reward")[:] = 1


GROUPED = {
    name: (formats.WRITERS | labs.WRITERS | {"webdataset": containers.webdataset, "mcap": containers.mcap})[name]
    for name in (
        *("lerobot v2.0, H.264", "lerobot v3, H.264", "lerobot_lance videos", "swm_lance videos", "swm_folder JPEG"),
        *("rlds", "webdataset", "mcap", "robomimic", "maniskill", "minari HDF5", "flat_hdf5"),
        *("dreamer_chunks", "stacked", "navdreams"),
    )
} | {"zarr": zarr_with_rewards, "zarr_zip": containers.umi}


@pytest.fixture
def seen(monkeypatch):
    """The ids of the episodes that are listed, and the files that are opened."""
    noted = set()

    def spy(kind, method):
        def noting(self, *arguments, real=getattr(kind, method), **options):
            noted.add(options.get("id") or arguments[0])
            return real(self, *arguments, **options)

        monkeypatch.setattr(kind, method, noting)

    spy(EpisodeRef, "__init__")
    spy(Disk, "open")
    spy(Disk, "read")
    return noted


def assert_as_if_all_were_listed(spec, report):
    version, listing = Version.named(report.uri), Listing(SourceSpec(**spec["source"]))
    assert version.stamps == listing.stamps
    assert version.manifest.source_warnings == listing.warnings


@pytest.mark.parametrize("name", GROUPED)
def test_new_files_beside_old_ones_list_and_open_only_the_new(tmp_path, out, seen, name):
    episodes, source = counting(3, 3, 3, 3, sizes=SIZES), tmp_path / "source"
    (source / "old").mkdir(parents=True)
    GROUPED[name](source / "old", episodes[:2])
    spec = job(str(source), out, NUMBERS, format=name.split()[0])
    assert counts(run(spec)) == (2, 0, 0, 0)
    (source / "tonight").mkdir()
    GROUPED[name](source / "tonight", episodes[2:])
    seen.clear()
    assert counts(report := run(spec)) == (2, 2, 0, 0)
    indexes = ("/meta/", "dataset_info.json") if name.startswith(("lerobot", "rlds")) else ()
    assert not [own for own in seen if "old" in own.split("/") and not any(index in own for index in indexes)]
    assert_as_if_all_were_listed(spec, report)


class TestLeRobot:
    @pytest.fixture(autouse=True)
    def _published(self, tmp_path, out, monkeypatch):
        monkeypatch.setattr(in_parquet, "GROUP_EPISODES", 2)
        self.whole = lerobot_v2(tmp_path / "whole", counting(*[3] * 8, sizes=SIZES), "h264")
        self.root, self.entries = tmp_path / "source", []
        shutil.copytree(self.whole / "meta", self.root / "meta")
        self.info = json.loads((self.root / "meta/info.json").read_text())
        self.job = job(str(self.root), out, NUMBERS, LENIENT)
        for _ in range(5):
            self.append()
        assert counts(run(self.job)) == (5, 0, 0, 0)

    def append(self):
        index = len(self.entries)
        for path in self.whole.rglob(f"episode_{index:06d}.*"):
            (copy := self.root / path.relative_to(self.whole)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
        self.entries.append({"episode_index": index, "tasks": [f"task {index}"], "length": 3})
        self.info |= {"total_episodes": index + 1, "splits": {"train": f"0:{index + 1}"}}
        self.save()

    def save(self):
        write_json(self.root / "meta/episodes.jsonl", self.entries)
        write_json(self.root / "meta/info.json", self.info)
        tasks = [{"task_index": n, "task": entry["tasks"][0]} for n, entry in enumerate(self.entries)]
        write_json(self.root / "meta/tasks.jsonl", tasks)

    def annotate(self, **labels):
        (path := self.root.parent / "labels.csv").write_text(
            "\n".join(["id,scene", *(f"{n[1:]},{v}" for n, v in labels.items())])
        )
        self.job["source"]["annotations"] = str(path)

    def test_an_append_lists_only_the_last_group_and_opens_no_old_episode(self, seen):
        self.append()
        assert counts(run(self.job)) == (1, 5, 0, 0)
        assert {name for name in seen if name.isdecimal()} == {"4", "5"}
        opened = {name.rpartition("/")[2] for name in seen if "/episode_" in name and "/source/" in name}
        assert opened == {"episode_000005.parquet", "episode_000005.mp4"}

    def test_a_new_label_lists_only_its_group(self, seen):
        self.annotate(_0="kitchen", _9="nowhere")
        warnings = run(self.job).warnings
        self.annotate(_0="kitchen", _3="garage", _9="nowhere")
        seen.clear()
        report = run(self.job)
        assert {name for name in seen if name.isdecimal()} == {"2", "3"}
        assert (report.encoded, report.warnings) == (0, warnings)
        assert list(latentmill.open(report.uri).episodes["scene"].fillna("")) == ["kitchen", "", "", "garage", ""]

    def test_a_new_release_lists_nothing_and_a_new_reader_everything(self, seen, monkeypatch):
        monkeypatch.setattr(stamps, "RELEASE", "9.9")
        monkeypatch.setitem(registry.REVISIONS, "rlds", 1)
        assert counts(run(self.job)) == (0, 5, 0, 0)
        assert not [name for name in seen if name.isdecimal() or "/source/" in name]
        monkeypatch.setitem(registry.REVISIONS, "lerobot", 1)
        assert counts(run(self.job)) == (0, 5, 0, 0)
        assert len([name for name in seen if name.endswith(".mp4")]) == 5

    @pytest.mark.slow
    @pytest.mark.parametrize("seed", range(2))
    def test_any_series_of_edits_ends_as_if_all_were_listed(self, seed):
        chance = random.Random(seed)

        def video():
            return next(self.whole.rglob(f"episode_{chance.randrange(len(self.entries)):06d}.mp4"))

        edits = [
            self.append,
            lambda: chance.choice(self.entries).update(tasks=[f"other {chance.random()}"]),
            lambda: chance.choice(self.entries).update(success=chance.random()),
            lambda: chance.choice(self.entries).update(length=4),
            lambda: self.info.update(splits={"train": "0:1", "val": f"1:{chance.randint(2, 4)}"}),
            lambda: self.info["features"].update(action={"dtype": "float32", "names": ["x", str(chance.random())]}),
            lambda: (self.root / video().relative_to(self.whole)).unlink(missing_ok=True),
            lambda: shutil.copy(path := video(), self.root / path.relative_to(self.whole)),
            lambda: self.annotate(**{f"_{chance.randrange(7)}": chance.random()}),
        ]
        for edit in chance.sample(edits * 2, 2 * len(edits)):
            edit()
            self.save()
            assert_as_if_all_were_listed(self.job, run(self.job))
