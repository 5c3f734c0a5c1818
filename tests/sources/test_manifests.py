"""Sources that the job describes: manifests, patterns, captions, pickles, and a side file for each row."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest

import latentmill
from latentmill.config.job import SourceSpec
from latentmill.core.errors import JobError
from latentmill.pipeline.inspection import inspect
from latentmill.pipeline.planning.listing import Listing
from latentmill.sources.filetypes.video_frames import VideoFrames
from support.calls import LENIENT, NUMBERS, counts, job, publish, run
from support.formats import numbered, picture, write_json, write_parquet, write_video

SIZE = (32, 48)
VIDEO = {"cameras": {"main": "{video}"}}
ROWS = [{"id": f"00{n}", "video": f"clips/{n}.mp4", "prompt": f"Push {n}, then wait", "score": n / 2} for n in range(3)]


def shown(episode):
    return list(range(10 * episode, 10 * episode + 4))


def as_csv(rows, delimiter=",", end="\n"):
    lines = [rows[0], *(row.values() for row in rows)]
    return "".join(delimiter.join(f'"{cell}"' for cell in line) + end for line in lines)


def write_pictures(folder, episode, name="{}.jpg"):
    folder.mkdir(parents=True, exist_ok=True)
    for index, frame in enumerate(numbered(shown(episode), SIZE)):
        (folder / name.format(index)).write_bytes(picture(frame))


@pytest.fixture
def data(tmp_path):
    for episode in range(3):
        write_video(tmp_path / f"data/clips/{episode}.mp4", numbered(shown(episode), SIZE))
    (tmp_path / "data/rows.csv").write_text(as_csv(ROWS))
    return tmp_path / "data"


SAVED = {
    "rows.csv": lambda path: None,
    "excel.csv": lambda path: path.write_text(
        as_csv(ROWS, ";", "\r\n").replace(".5", ",5").replace(".0", "").replace("/", "\\") + ";;;\r\n", "utf-8-sig"
    ),
    "list.json": lambda path: write_json(path, ROWS),
    "wrapped.json": lambda path: write_json(path, {"version": 2, "episodes": ROWS}),
    "by_id.json": lambda path: write_json(path, {row["id"]: {k: row[k] for k in row if k != "id"} for row in ROWS}),
    "rows.jsonl": lambda path: path.write_text("\n".join(map(json.dumps, ROWS))),
    "rows.parquet": lambda path: write_parquet(path, pa.Table.from_pylist(ROWS)),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_kind_of_table_gives_the_same_dataset(data, out, name):
    SAVED[name](data / name)
    cache = publish(data, out, NUMBERS, manifest=name, task="{prompt}.", **VIDEO)
    assert cache.episode_ids == ["000", "001", "002"]
    assert [own["latents"].ravel().tolist() for own in cache] == [shown(0), shown(1), shown(2)]
    assert cache.episodes.task.tolist() == [f"Push {n}, then wait." for n in range(3)]
    assert cache.episodes.score.tolist() == [0, 0.5, 1]


def test_an_edit_reads_one_episode_and_encodes_only_new_frames(data, out, monkeypatch):
    rows = [*map(dict, ROWS), ROWS[0] | {"id": "lost", "video": "clips/lost.mp4"}]
    spec = job(data, out, NUMBERS, LENIENT, manifest="../rows.csv", task="{prompt}", **VIDEO)

    def rerun():
        (data / "../rows.csv").write_text(as_csv(rows))
        return list(run(spec, dry_run=True).planned), run(spec)

    [failure] = rerun()[1].failed
    assert failure["episode"] == "lost"
    assert "clips/lost.mp4 is missing" in failure["reason"]
    rows.reverse()
    assert rerun()[0] == []
    rows[1]["prompt"] = "Pull"
    with monkeypatch.context() as patch:
        patch.delattr(VideoFrames, "select")  # no frame is decoded
        planned, report = rerun()
    assert (planned, report.frames, latentmill.open(report.uri).episodes.task[2]) == (["002"], 0, "Pull")
    rows[1]["video"] = write_video(data / "../elsewhere.mp4", numbered(shown(7), SIZE))
    assert counts(rerun()[1]) == (1, 2, 0, 1)
    write_video(data / "../elsewhere.mp4", numbered(shown(8), SIZE))
    assert latentmill.open(run(spec).uri)["002"]["latents"].ravel().tolist() == shown(8)


def test_absolute_paths_in_a_source_with_a_relative_one(data, read, monkeypatch):
    monkeypatch.chdir(data)
    (data / "rows.csv").write_text(as_csv([{"video": data / row["video"]} for row in ROWS]))
    found = read(".", manifest="rows.csv", **VIDEO)
    assert (list(found.episodes), found.warnings) == (["clips/0", "clips/1", "clips/2"], [])


def test_without_ids_an_episode_is_named_after_its_first_camera(data, read):
    write_json(data / "dataset.json", [{"caption": "A cat", "media_path": f"./clips/{n}.mp4"} for n in (2, 0)])
    found = read(data, manifest="dataset.json", cameras={"main": "{media_path}"}, task="{caption}")
    assert found.numbers == {"clips/0": shown(0), "clips/2": shown(2)}
    assert found.episodes["clips/0"]["task text"] == "A cat"


@pytest.mark.parametrize("row", [lambda actions: actions, lambda actions: {"action": actions, "tags": ["a"]}])
def test_one_json_file_holds_all_actions(data, read, row):
    write_json(data / "all.json", {str(n): row([[t, -t] for t in shown(n)]) for n in range(3)})
    found = read(data, manifest="all.json", cameras={"main": "clips/{id}.mp4"})
    assert {name: own["actions"][:, 0].tolist() for name, own in found.episodes.items()} == found.numbers
    assert len(found.numbers) == 3


def test_cameras_of_pictures_and_arrays(tmp_path, read):
    write_pictures(tmp_path / "a*", 1, "rgb_{}.jpg")
    write_pictures(tmp_path / "a*", 2, "mask_{}.jpg")
    np.savez(tmp_path / "a.npz", frames=numbered(shown(3), SIZE), actions=np.arange(4))
    write_json(tmp_path / "rows.json", [{"id": 7, "folder": "a*", "files": [{"path": "a.npz"}]}])
    assert read(tmp_path, manifest="rows.json", cameras={"a": "{folder}/rgb_*"}).numbers == {"7": shown(1)}
    assert "several series of pictures" in read(tmp_path, manifest="rows.json", cameras="folder").failed["7"]
    found = read(tmp_path, manifest="rows.json", cameras={"a": "{files.0.path}"})
    assert (found.numbers, found.episodes["7"]["actions"].tolist()) == ({"7": shown(3)}, [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("text", "keys", "expected"),
    [
        ("id,video\n7,clips/0.mp4\n07,clips/1.mp4\n7,clips/2.mp4", VIDEO, "rows 1 and 3 both have the id `7`"),
        ("video\nclips/0.mp4\nclips/0.mp4", VIDEO, "both have the id `clips/0`"),
        ("id,video\n,clips/0.mp4", VIDEO, "row 1 has no `id`"),
        ("id,video\n1,", VIDEO, "`video` is empty"),
        ("id,video\n1,https://localhost/a.mp4", VIDEO, "not a local path"),
        ("id,videos\n1,clips/0.mp4", VIDEO, "Did you mean `videos`?"),
        ("id,video\n1,clips/0.mp4", {}, 'cameras: {"main": "{video}"}'),
        ("id,video\n1,clips/0.mp4", {"cameras": "{video.__class__}"}, "`video.__class__`, which the episode lacks"),
        ("id,video\n1,clips/0.mp4", {**VIDEO, "task": "{id!r}"}, "`id!r`, which the episode lacks"),
        ('video,size\nclips/0.mp4,"1,234"', VIDEO, "decimals or thousands"),
        ("id,video\n", VIDEO, "lists no episodes"),
    ],
)
def test_a_wrong_manifest_is_explained(data, read, text, keys, expected):
    (data / "rows.csv").write_text(text)
    found = read(data, manifest="rows.csv", **keys)
    assert not found.episodes
    assert expected in found.said


def test_a_pattern_without_quotes_is_explained(data, out):
    with pytest.raises(JobError, match="put the pattern in quotes"):
        run(job(data, out, task={"prompt": None}))


def test_inspect_proposes_the_keys(data):
    found = inspect(SourceSpec(path=str(data)))
    assert (found.format, found.first_ids, found.task) == ("manifest", ["000", "001", "002"], ROWS[0]["prompt"])
    assert "manifest: rows.csv\n  cameras:\n    main: '{video}'\n  task: '{prompt}'\n" in found.job


def test_captions_beside_videos(data, read):
    (data / "clips/0.txt").write_text("Stack the cups\r\n", "utf-16")
    np.savetxt(data / "clips/1.txt", np.eye(4))
    found = read(data / "clips")
    assert [own["task text"] for own in found.episodes.values()] == ["Stack the cups", None, None]
    assert "rows of numbers" in found.unread["caption"]
    assert (
        read(data / "clips/0.mp4", task="Robot: {task} {{0}}").episodes["0"]["task text"] == "Robot: Stack the cups {0}"
    )


def test_annotation_json_in_another_folder(tmp_path, read):
    """The layout of IRASim, Cosmos-Predict2 and Ctrl-World."""
    for n in range(2):
        write_video(tmp_path / f"videos/train/{n}/rgb.mp4", numbered(shown(n), SIZE))
        facts = {"texts": [f"Task {n}"], "videos": [{"video_path": f"videos/train/{n}/rgb.mp4"}], "episode_id": n}
        write_json(tmp_path / f"annotation/train/{n}.json", facts | {"action": [[t] for t in shown(n)[:-1]]})
    own = read(tmp_path, task="{episode_id}: {texts.0}").episodes["videos/train/1"]
    assert (own["actions"].ravel().tolist(), own["task text"]) == (shown(1)[:-1], "1: Task 1")


@pytest.mark.parametrize("keys", [{}, {"manifest": "traj_names.txt", "cameras": {"front": "{id}"}}])
def test_pictures_with_a_pickle(tmp_path, read, keys):
    """The layout of Navigation World Models."""
    (tmp_path / "traj_names.txt").write_text("walk_1\nwalk_2\n")
    for n in (1, 2):
        write_pictures(tmp_path / f"walk_{n}", n)
        poses = {"position": np.c_[shown(n), shown(n)], "yaw": np.array(shown(n), object)}
        (tmp_path / f"walk_{n}/traj_data.pkl").write_bytes(pickle.dumps(poses))
    keys = keys | {"side_file": "{id}/traj_data.pkl", "actions": "none"}
    assert "source.trust_pickle" in read(tmp_path, **keys).failed["walk_1"]
    found = read(tmp_path, trust_pickle=True, **keys)
    assert found.numbers == {name: own["yaw"].tolist() for name, own in found.episodes.items()}
    assert found.episodes["walk_2"]["position"].shape == (4, 2)


@pytest.mark.parametrize(("lost", "expected"), [(None, ""), (0, "number 0 may be lost"), (5, "Frame 5 is missing")])
def test_a_side_file_for_each_row(tmp_path, read, lost, expected):
    write_video(tmp_path / "run.mp4", numbered(range(12), SIZE))
    for row in set(range(12)) - {lost}:
        write_json(tmp_path / f"steps/run/{row}.json", {"action": [row, 0.5], "instruction": "Lift"})
    found = read(tmp_path, side_file="steps/{id}/*.json")
    if expected:
        assert expected in found.failed["run"]
    else:
        own = found.episodes["run"]
        assert (own["actions"].tolist(), own["task text"]) == ([[row, 0.5] for row in range(12)], "Lift")


def test_new_keys_at_their_defaults_stay_out_of_stamps(data):
    plain, unshifted = (Listing(SourceSpec(path=str(data), **keys)) for keys in ({}, {"shift_actions": 0}))
    assert (plain.hash_as("videos"), plain.stamps) == (unshifted.hash_as("videos"), unshifted.stamps)
    assert not {"manifest", "annotations", "task", "shift_actions"} & json.loads(plain.spec.listing_settings()).keys()
