"""Episode metadata, from each format to `cache.episodes`, and `source.where`."""

import json

import h5py
import numpy as np
import pytest

import latentmill
from latentmill.core.errors import BlockedError
from latentmill.core.metadata import matches, storable
from support import formats
from support.calls import counts, job, publish, run
from support.data import draw_many, write_folder, write_hdf5

SPANS = [{"start_frame": 0, "end_frame": 2, "action_text": "Reach"}]


def metadata_in(cache):
    table = cache.episodes
    return table[table.columns[table.columns.get_loc("first_frame") + 1 :]].to_dict("list")


def labelled(root, *successes):
    for index, (episode, success) in enumerate(zip(draw_many(*[3] * len(successes)), successes, strict=True)):
        write_folder(root / f"ep_{index}", episode | {"success": success})
    return root


def test_lerobot_keeps_the_other_keys_of_its_episode_list(tmp_path):
    root = formats.lerobot_v2(tmp_path / "source", formats.counting(3, 4), codec=None)
    listed = [json.loads(line) for line in (root / "meta/episodes.jsonl").read_text().splitlines()]
    formats.write_json(root / "meta/episodes.jsonl", [row | {"action_config": SPANS, "id": "a"} for row in listed])
    assert metadata_in(publish(root, tmp_path / "store")) == {"action_config": [SPANS] * 2, "metadata.id": ["a"] * 2}


def test_a_json_side_file_gives_its_single_values_and_short_lists(tmp_path):
    formats.write_video(tmp_path / "source/a.mp4", formats.numbered(range(4), (32, 96)))
    notes = {"action": [[0.5]] * 4, "success": True, "lab": {"name": "007", "spans": SPANS}}
    formats.write_json(tmp_path / "source/a.json", notes)
    found = metadata_in(publish(tmp_path / "source", tmp_path / "store"))
    assert found == {"success": [True], "lab.name": ["007"], "lab.spans": [SPANS]}


def test_rlds_gives_its_episode_metadata(tmp_path):
    cache = publish(formats.rlds(tmp_path / "source", formats.counting(2, 3)), tmp_path / "store")
    assert metadata_in(cache) == {"success": [False, True], "file_path": ["raw/0", "raw/1"]}


@pytest.mark.parametrize("layout", ["flat", "aloha", "robomimic"])
def test_hdf5_gives_its_attributes_and_single_values(tmp_path, layout):
    if layout == "flat":
        path = write_hdf5(tmp_path / "a.h5", draw_many(3))
    else:
        path = getattr(formats, layout)(tmp_path / "source", formats.counting(3))
        path = path / "episode_0.hdf5" if layout == "aloha" else path
    with h5py.File(path, "a") as file:
        group = file["data/demo_0" if layout == "robomimic" else "/"]
        group.attrs.update(sim=np.True_, goal=[1, 2])
        group["operator"] = "Zoë"
    found = metadata_in(publish(path, tmp_path / "store"))
    assert found == {"goal": [[1, 2]], "sim": [True], "operator": ["Zoë"]}


def test_where_leaves_episodes_out_and_edits_encode_no_frame_twice(tmp_path):
    root = labelled(tmp_path / "source", True, False, True)
    successes = job(root, tmp_path / "store", where={"success": True})
    assert counts(run(successes)) == (2, 0, 0, 0)
    assert counts(run(successes)) == (0, 2, 0, 0)
    np.save(root / "ep_0/success.npy", False)
    np.save(root / "ep_1/success.npy", True)
    np.save(root / "ep_2/score.npy", 0.5)
    assert counts(report := run(successes)) == (1, 1, 1, 0)
    cache = latentmill.open(report.uri)
    assert (cache.episode_ids, cache.episodes.score[1]) == (["ep_1", "ep_2"], 0.5)
    write_folder(root / "ep_3", draw_many(5)[0])  # it has no such key, but others do
    assert counts(run(successes)) == (0, 2, 0, 0)
    assert run(successes, dry_run=True).planned == {}


@pytest.mark.parametrize(
    ("where", "message"), [({"sucess": True}, "`sucess`, which no episode has"), ({"success": 7}, "leaves out all 2")]
)
def test_a_where_that_nothing_can_match_is_an_error(tmp_path, where, message):
    with pytest.raises(BlockedError, match=message):
        run(job(labelled(tmp_path / "source", True, False), tmp_path / "store", where=where))


@pytest.mark.parametrize(
    ("value", "text", "is_match"),
    [
        (True, "true", True),
        (1, "True", True),
        (False, "true", False),
        (7, "007", True),
        ("7", "007", False),
        (0.5, "0.50", True),
        (2**60, str(2**60 + 1), False),
        (["a", "b"], "b", True),
        (None, "false", False),
    ],
)
def test_a_value_of_the_job_takes_the_type_of_the_metadata(value, text, is_match):
    assert matches({"key": value}, {"key": [text]}) is is_match


def test_what_cannot_be_stored_is_named():
    values, unread = storable({"a": np.float32("nan"), "b": 1j, "c": "x" * 2**17, "d": b"\xff"})
    assert (values, list(unread)) == ({"a": None, "d": "\\xff"}, ["b", "c"])
