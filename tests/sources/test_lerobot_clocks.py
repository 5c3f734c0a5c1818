"""LeRobot's rows get their own frames when the clocks disagree, or the episode fails and the message says why."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latentmill.sources.formats.lerobot.video_spans import VideoSpan, check_spans
from support import formats
from support.calls import NUMBERS, publish
from support.formats import FPS, counting, numbered, write_video

SIZE = (32, 96)
TRUE = {"0": [0, 1, 2, 3], "1": [4, 5, 6, 7], "2": [8, 9, 10, 11]}


def edit(path, **columns):
    values = pq.read_table(path).to_pydict() | columns
    pq.write_table(pa.table({key: column for key, column in values.items() if column is not None}), path)


@pytest.fixture
def v3(tmp_path):
    return formats.lerobot_v3(tmp_path, counting(4, 4, 4, sizes=[SIZE]))


@pytest.mark.parametrize(
    ("row_ticks", "frame_ticks", "complaint"),
    [
        (range(8), range(10), "spare frames of cam0"),
        (range(1, 9), range(8), ""),
        (range(8), range(1, 9), ""),
        (1.08 * np.arange(20), range(20), ""),
        (1.08 * np.arange(20), range(24), "timestamps"),
        (range(8), [0, 1, 2, 4, 5, 6, 7, 8], "timestamps"),
        ([0, 1, 2, 2, 4, 5, 6, 7], range(8), ""),
        ([0, 1, 2, 2, 3, 4, 5, 6], range(8), "timestamps"),
        ([0] * 8, range(8), "timestamps"),
    ],
)
def test_a_video_for_each_episode(tmp_path, read, row_ticks, frame_ticks, complaint):
    formats.lerobot_v2(tmp_path, counting(len(row_ticks), sizes=[SIZE]), "h264")
    edit(tmp_path / "data/chunk-000/episode_000000.parquet", timestamp=np.divide(row_ticks, FPS))
    frames = numbered(range(len(frame_ticks)), SIZE)
    write_video(tmp_path / "videos/chunk-000/cam0/episode_000000.mp4", frames, times=frame_ticks)
    found = read(tmp_path)
    assert found.numbers == ({} if complaint == "timestamps" else {"0": list(range(len(row_ticks)))})
    assert complaint in found.said if complaint else not found.said
    assert "truncated" not in found.said


@pytest.mark.parametrize(
    ("spans", "published", "complaint"),
    [
        ([(0, 3), (4, 7), (8, 11)], "012", ""),
        ([(0, 6), (4, 8), (8, 12)], "012", ""),
        ([(0, 4), (2, 6), (8, 12)], "02", "overlap"),
        ([(0, 4), (4, 8), (0, 4)], "01", "overlap"),
        ([(2, 6), (4, 8), (8, 12)], "2", "overlap"),
        ([(0, 4), (4, 7), (8, 12)], "02", "has 3 frames"),
    ],
)
def test_spans_in_a_shared_video(v3, read, spans, published, complaint):
    starts, stops = np.transpose(spans) / FPS
    times = {"videos/cam0/from_timestamp": starts, "videos/cam0/to_timestamp": stops}
    edit(v3 / "meta/episodes/chunk-000/file-000.parquet", **times)
    found = read(v3)
    assert found.numbers == {name: TRUE[name] for name in published}
    assert all(complaint in reason for reason in found.failed.values())


@pytest.mark.parametrize(("frames", "expected"), [(12, TRUE), (14, {})])
def test_a_shared_video_that_starts_late(v3, read, frames, expected):
    write_video(v3 / "videos/cam0/chunk-000/file-000.mp4", numbered(range(frames), SIZE), times=range(1, 1 + frames))
    found = read(v3)
    assert found.numbers == expected
    assert all("timestamps" in reason for reason in found.failed.values())


@given(st.lists(st.integers(1, 6), min_size=2, max_size=5), st.data())
def test_no_two_accepted_spans_share_a_frame(lengths, data):
    starts = np.cumsum([0, *lengths])[:-1]
    starts[data.draw(st.integers(0, len(lengths) - 1))] = data.draw(st.integers(0, sum(lengths)))
    spans = [VideoSpan(n, rows, "a.mp4", starts[n], starts[n] + rows) for n, rows in enumerate(lengths)]
    check_spans(spans, period=1)
    frames = [span.start + row for span in spans if span.overlaps is None for row in range(span.rows)]
    assert len(frames) == len(set(frames))


@pytest.mark.parametrize("column", ["task", "__index_level_0__"])
def test_task_text_from_the_table_of_tasks(v3, read, column):
    edit(v3 / "meta/episodes/chunk-000/file-000.parquet", tasks=None)
    edit(v3 / "data/chunk-000/file-000.parquet", task_index=[1, 1, 1, 1, 0, 0, 1, 1])
    edit(v3 / "data/chunk-000/file-001.parquet", task_index=[9] * 4)
    pq.write_table(pa.table({"task_index": [1, 0], column: ["wipe", "stack"]}), v3 / "meta/tasks.parquet")
    found = read(v3)
    assert [episode["task text"] for episode in found.episodes.values()] == ["wipe", "stack; wipe", None]
    assert list(found.unread) == ["task"]


@pytest.mark.parametrize("has_statistics", [True, False])
def test_rows_are_found_in_another_data_file_than_the_listed_one(v3, read, has_statistics):
    edit(v3 / "meta/episodes/chunk-000/file-000.parquet", **{"data/file_index": [0, 1, 0]})
    for path in v3.glob("data/*/*.parquet"):
        pq.write_table(pq.read_table(path), path, write_statistics=has_statistics)
    found = read(v3)
    assert (found.numbers, found.said) == (TRUE, "")
    assert {name: episode["actions"][:, 0].tolist() for name, episode in found.episodes.items()} == TRUE


def test_datasets_side_by_side_get_one_order_of_channels(tmp_path, read):
    for folder, names in (("day_2", ["pan", "lift"]), ("day_10", {"motors": ["lift", "pan"]})):
        [episode] = counting(3, sizes=[SIZE])
        episode["actions"] = episode["actions"][:, :: 1 if folder == "day_2" else -1]
        path = formats.lerobot_v2(tmp_path / folder, [episode], codec=None) / "meta/info.json"
        info = json.loads(path.read_text())
        info["features"]["action"] = {"dtype": "float32", "names": names}
        formats.write_json(path, info)
    assert [own["actions"].tolist() for own in read(tmp_path).episodes.values()] == [[[0, 0], [1, -1], [2, -2]]] * 2


def test_fps_goes_past_a_repeated_timestamp(tmp_path, out):
    formats.lerobot_v2(root := tmp_path / "source", counting(7, sizes=[SIZE]), "h264")
    edit(root / "data/chunk-000/episode_000000.parquet", timestamp=np.divide([0, 1, 2, 2, 4, 5, 6], FPS))
    assert publish(root, out, NUMBERS, fps=FPS / 2)[0]["latents"][:, 0].tolist() == [0, 2, 4, 6]
