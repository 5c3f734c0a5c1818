"""The task is found wherever a format keeps it, and nothing else is taken for it."""

import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import latentmill
from latentmill.config.job import SourceSpec
from latentmill.pipeline.planning.listing import Listing
from support import formats
from support.calls import NUMBERS, counts, job, publish, run
from support.formats import counting, write_json

TEXTS = ["open the drawer", "stack the café's cups"]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "source"


def two_episodes():
    return counting(3, 3, sizes=[(32, 48)])


def tasks(found):
    assert not found.failed
    return [episode["task text"] for episode in found.episodes.values()]


def codes(text):
    return np.tile(np.frombuffer(text.encode().ljust(64, b"\0"), np.uint8).astype(np.int32), (3, 1))


@pytest.mark.parametrize(
    "store",
    [
        lambda group, text: group.attrs.update(natural_language_instruction=text),
        lambda group, text: group.attrs.update(Instruction=np.bytes_(text.encode())),
        lambda group, text: group.update({"task_description": text}),
        lambda group, text: group.update({"language_raw": [text]}),
        lambda group, text: group.update({"obs/instruction": np.array([b"", text.encode(), text.encode()])}),
        lambda group, text: group.update({"obs/instruction": codes(text)}),
    ],
)
@pytest.mark.parametrize("write", [formats.aloha, formats.robomimic])
def test_hdf5_attributes_and_arrays(root, read, write, store):
    write(root, two_episodes())
    for number, text in enumerate(TEXTS):
        is_aloha = write is formats.aloha
        with h5py.File(root / (f"episode_{number}.hdf5" if is_aloha else "demos.hdf5"), "a") as file:
            store(file["/" if is_aloha else f"data/demo_{number}"], text)
    assert tasks(read(root)) == tasks(read(root, columns=[])) == TEXTS


def test_a_demo_s_own_instruction_wins_over_its_file_s(root, read):
    with h5py.File(formats.robomimic(root, two_episodes(), instruction="tidy up"), "a") as file:
        file["data/demo_1"].attrs["ep_meta"] = json.dumps({"lang": TEXTS[1]})
    assert tasks(read(root)) == ["tidy up", TEXTS[1]]


@pytest.mark.parametrize("rows", [1, 3])
def test_joined_episodes_with_a_text_for_each_episode_or_row(tmp_path, read, rows):
    texts = np.repeat(TEXTS, rows)
    with h5py.File(formats.flat_hdf5(tmp_path / "flat", two_episodes()) / "all.h5", "a") as file:
        file["task"] = texts.tolist()
    buffer = formats.replay_buffer(tmp_path / "zarr", two_episodes())
    zarr.open_group(buffer).create_array("meta/task" if rows == 1 else "data/task", data=texts)
    for found in (read(tmp_path / "flat"), read(buffer)):
        assert (tasks(found), found.unread) == (TEXTS, {})


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"instruction": np.array(TEXTS[0])}, TEXTS[0]),
        ({"instruction": np.array([*TEXTS, TEXTS[1]])}, "; ".join(TEXTS)),
        ({"instruction": codes(TEXTS[1])}, TEXTS[1]),
        ({"task": np.eye(3, 20, dtype=int), "mission": np.array(TEXTS[0])}, TEXTS[0]),
        ({"instruction": np.full((3, 77), 49407)}, None),
        ({"task": np.array([65, 66, 67])}, None),
    ],
)
def test_text_is_told_from_ids_and_tokens(tmp_path, read, arrays, expected):
    np.savez(tmp_path / "a.npz", frames=two_episodes()[0]["cameras"]["cam0"], **arrays)
    assert tasks(read(tmp_path)) == [expected]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "action, task\n1, wipe it\n2, wipe it \n3, wipe it\n", "wipe it"),
        ("a.csv", 'TASK ; ACTION\n; 1\n"a; b" ; 2\n " c"; 3\n', "a; b;  c"),
        ("a.json", '{"texts": ["wipe it", "clean it", "mop it"]}', "wipe it"),
        ("a.json", '{"env": {"task": "Wipe-v0"}, "instruction": "wipe it"}', "wipe it"),
    ],
)
def test_side_files(root, read, name, text, expected):
    formats.write_video(root / "a.mp4", two_episodes()[0]["cameras"]["cam0"])
    (root / name).write_text(text)
    assert tasks(read(root)) == [expected]


def lerobot_with_table(root, count):
    """Each episode also lists a label that none of its rows has as its task."""
    formats.lerobot_v2(root, counting(*[3] * count, sizes=[(32, 48)]), codec=None)
    for number, path in enumerate(sorted(root.glob("data/*/*.parquet"))):
        pq.write_table(pq.read_table(path).append_column("task_index", pa.array([number + 1] * 3)), path)
    listed = [{"episode_index": n, "tasks": ["valid", f"task {n}"], "length": 3} for n in range(count)]
    write_json(root / "meta/episodes.jsonl", listed)
    return ["valid", *(f"task {n}" for n in range(count))]


def write_table(root, texts):
    write_json(root / "meta/tasks.jsonl", [{"task_index": n, "task": text} for n, text in enumerate(texts)])


def test_lerobot_goes_by_its_table_of_tasks_through_every_edit(root, out):
    write_table(root, table := lerobot_with_table(root, 2))
    assert list(publish(root, out, NUMBERS).episodes["task"]) == table[1:]
    for edited in (["task 1", "task 0"], [TEXTS[0], "task 1"], [TEXTS[1], "task 1"]):
        write_table(root, ["valid", *edited])
        assert counts(report := run(job(root, out, NUMBERS))) == (0, 2, 0, 0)
        assert list(latentmill.open(report.uri).episodes["task"]) == edited


def test_a_new_lerobot_task_does_not_have_other_episodes_read_again(root):
    table = lerobot_with_table(root, 2)
    listed = (root / "meta/episodes.jsonl").read_text()
    (root / "meta/episodes.jsonl").write_text(listed.splitlines()[0])
    write_table(root, table[:2])
    before = Listing(SourceSpec(path=str(root))).stamps
    (root / "meta/episodes.jsonl").write_text(listed)
    write_table(root, table)
    assert before.items() < Listing(SourceSpec(path=str(root))).stamps.items()


def test_half_a_surrogate_pair_becomes_a_replacement_character(root, out):
    write_table(root, [*lerobot_with_table(root, 2)[:2], "wave \ud83d"])
    assert list(publish(root, out, NUMBERS).episodes["task"]) == ["task 0", "wave \ufffd"]


def test_half_a_surrogate_pair_elsewhere_in_a_side_file(root, out):
    formats.write_video(root / "a.mp4", two_episodes()[0]["cameras"]["cam0"])
    cut = "cut \ud83d"
    write_json(root / "a.json", {"action": [1, 2, 3], "note": [cut] * 3, cut: [4, 5, 6], f"{cut} short": [1]})
    stored = publish(root, out, NUMBERS)[0]
    assert (stored["note"].tolist(), stored["cut \ufffd"].tolist()) == (["cut \ufffd"] * 3, [4, 5, 6])
