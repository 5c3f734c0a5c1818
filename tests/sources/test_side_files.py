"""Side files as people, Windows and spreadsheets save them, and actions that lie beside videos in other layouts."""

import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.formats import numbered, write_video

ROWS = "1.5,-0.25\n2,0.125\n3.5,4\n"
CLEAN = "action.x,action.y\n" + ROWS
EUROPEAN = CLEAN.replace(",", ";").replace("1.5", "1,5").replace("0.", "0,").replace("3.5", "3,5")
JSON_LINES = "".join(f'{{"action": {{"x": {x}, "y": {y}}}}}\r\n' for x, y in (row.split(",") for row in ROWS.split()))


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", numbered(range(3), (32, 96)))


@pytest.fixture
def root(tmp_path, video):
    shutil.copy(video, tmp_path)
    return tmp_path


def assert_exact(found):
    [episode] = found.episodes.values()
    assert (episode["actions.x"].tolist(), episode["actions.y"].tolist()) == ([1.5, 2, 3.5], [-0.25, 0.125, 4])


@pytest.mark.parametrize(
    "text",
    [
        "# " + CLEAN + "# the end\n",
        "# recorded today, by us\n# rate: 10\n\n" + CLEAN,
        "# recorded today\n# " + CLEAN,
        CLEAN.replace("\n", "\r\n") + ",\r\n,\r\n",
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n2", "\n  \n\n2"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "   "),
        "# " + CLEAN.replace(",", " "),
        CLEAN.upper(),
        CLEAN.title(),
        "sep=;\n" + EUROPEAN,
        '"' + EUROPEAN.replace(";", '","').replace("\n", '"\n"')[:-1],
        ",action.x,action.y\n" + "".join(f"{n},{row}\n" for n, row in enumerate(ROWS.split())),
        CLEAN.replace("\n", ',"a; b; c,\nd"\n'),
    ],
)
def test_csv_dialects(root, read, text):
    (root / "a.csv").write_text(text, newline="")
    assert_exact(found := read(root))
    assert not found.said


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("a.csv", CLEAN), ("a.jsonl", JSON_LINES)])
def test_encodings(root, read, encoding, name, text):
    (root / name).write_bytes(text.encode(encoding))
    assert_exact(read(root))


def test_text_in_a_windows_code_page_is_named_and_not_guessed(root, read):
    (root / "a.csv").write_bytes(CLEAN.replace("\n", ",café\n").replace("café", "note", 1).encode("cp1252"))
    assert_exact(found := read(root))
    assert "not UTF-8" in found.unread["note"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ROWS, "has no header"),
        (ROWS.replace("\n", ",pick\n"), "has no header"),
        ("", "is empty"),
        ("Run 7\n" + CLEAN, "another number of columns"),
        ("Run 7,\n" + CLEAN, "leaves a column without a name"),
        (CLEAN + "5\n", "another number of columns"),
        ("action,action\n" + ROWS, "repeats a name"),
        ("action.x;action.y\n1,234;1\n2,500;1\n3;1\n", "decimals or thousands"),
        ("action.x;action.y\n1,5;1.200\n2;1\n3;1\n", "decimals or thousands"),
        (ROWS.replace(",", " "), "has no header"),
        (CLEAN.replace("action.", "action_"), "seems to hold actions in action_x, action_y"),
    ],
)
def test_an_ambiguous_csv_gets_a_message(root, read, text, cause):
    (root / "a.csv").write_text(text)
    reason = read(root).failed["a"]
    assert "a.csv" in reason
    assert cause in reason
    assert read(root, actions="none").numbers == {"a": [0, 1, 2]}


@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", "action\n1\n\n3\n"), ("a.json", '{"action": [[1, null], [2, null], [3, null]]}')]
)
def test_a_missing_value_keeps_its_place(root, read, name, text):
    (root / name).write_text(text)
    expected = [1, np.nan, 3] if name == "a.csv" else [[1, np.nan], [2, np.nan], [3, np.nan]]
    np.testing.assert_array_equal(read(root).episodes["a"]["actions"], expected)


@pytest.mark.parametrize("delimiter", [" ", ",", ", ", "\t"])
@pytest.mark.parametrize("shape", [(3,), (3, 2)])
def test_a_csv_named_actions_needs_no_header(tmp_path, video, read, delimiter, shape):
    (tmp_path / "a").mkdir()
    shutil.copy(video, tmp_path / "a/wrist.mp4")
    np.savetxt(tmp_path / "a/actions.csv", actions := np.random.default_rng(0).normal(size=shape), delimiter=delimiter)
    np.testing.assert_array_equal(read(tmp_path).episodes["a"]["actions"], actions, strict=True)
    (tmp_path / "a/actions.csv").write_text("0,1\n" + ROWS)  # as pandas writes unnamed columns
    assert "has no header" in read(tmp_path).failed["a"]


@pytest.mark.parametrize("keys", [["action.x", "action.y"], ["ACTION.X", "ACTION.Y"]])
def test_the_job_names_columns_in_capitals_either_way(root, read, keys):
    np.savez(root / "a.npz", **{"ACTION.X": [1, 2, 3], "ACTION.Y": [4, 5, 6], "REWARD": [7, 8, 9]})
    episode = read(root, actions=keys).episodes["a"]
    assert (episode["actions"].T.tolist(), episode["rewards"].tolist()) == ([[1, 2, 3], [4, 5, 6]], [7, 8, 9])


def test_text_among_joined_actions_names_its_column(root, read):
    (root / "a.csv").write_text(CLEAN.replace("0.125", "ERR"))
    assert "`action.y` holds text" in read(root, actions=["action.x", "action.y"]).failed["a"]


def test_parquet_structs_become_columns_and_the_rest_is_named(root, read):
    action = [{"x": 1.5, "y": -0.25}, {"x": 2, "y": 0.125}, {"x": 3.5, "y": 4}]
    mode = pa.array(["a", "b", "a"]).dictionary_encode()
    pq.write_table(pa.table({"action": action, "mode": mode, "boxes": [[{"x": 1}]] * 3}), root / "a.parquet")
    assert_exact(found := read(root))
    assert (found.episodes["a"]["mode"].tolist(), list(found.unread)) == (["a", "b", "a"], ["boxes"])


def test_columns_with_no_actions_get_a_warning(root, read):
    (root / "a.csv").write_text("x,y\n" + ROWS)
    assert "`source.actions: none`" in read(root).unread["actions"]
    assert not read(root, actions="none").said


def test_a_single_video_gets_the_side_file_beside_it(root, read):
    (root / "a.csv").write_text(CLEAN)
    assert_exact(read(root / "a.mp4"))


def write_trajectory(path, group="action"):
    with h5py.File(path, "w") as file:
        file[f"{group}/x"], file[f"{group}/y"] = np.loadtxt(ROWS.split(), delimiter=",").T


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("trajectory.h5", lambda path: write_trajectory(path, "run_0/actions")),
        ("log.csv", lambda path: path.write_text(CLEAN)),
        ("all.npz", lambda path: np.savez(path, action=np.ones(3))),
        ("rel_actions.pth", lambda path: path.write_bytes(b"never opened")),
    ],
)
def test_videos_beside_unmatched_actions_are_not_read_as_plain_video(root, read, name, write):
    write(root / name)
    assert f"{name} seems to hold actions" in read(root).refusal
    found = read(root, actions="none")
    assert (found.numbers, found.said) == ({"a": [0, 1, 2]}, "")


@pytest.mark.parametrize("source", [".", "day/run/recordings"])
def test_a_side_file_above_the_episode(tmp_path, video, read, source):
    (folder := tmp_path / "day/run/recordings/MP4").mkdir(parents=True)
    shutil.copy(video, folder / "wrist.mp4")
    write_trajectory(tmp_path / "day/run/trajectory.h5")
    assert_exact(found := read(tmp_path / source, side_file="{id}/../../trajectory.h5"))
    assert not found.said
