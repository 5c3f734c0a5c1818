"""The time keys. Frames and actions carry their own row numbers, which shows whether they still belong together."""

import json
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import latentmill
from latentmill.core.episode import Episode, EpisodeRef, Frames
from latentmill.plugin import Source
from latentmill.sources import registry
from latentmill.store.version import Version
from support.calls import LENIENT, SUMS, counts, job, publish, run
from support.data import draw_many, write_folders


class Described(Source):
    """Each JSON file describes an episode."""

    @classmethod
    def recognises(cls, tree):
        return False

    def episodes(self, tree):
        return [EpisodeRef(name.removesuffix(".json"), (file,)) for name, file in tree.ending(".json").items()]

    def read(self, ref):
        told = json.loads(Path(ref.files[0].uri).read_text())
        numbers = np.arange(len(told["ticks"]))
        pictures = np.zeros((len(numbers), 8, 8, 3), np.uint8)
        pictures[:, 0, 0] = numbers[:, None]
        chunks = [pictures[start : start + 3] for start in numbers[::3]]
        camera = Frames(len(numbers), lambda: iter(chunks), str(len(numbers)) if told["digest"] else None)
        columns = {"actions": np.arange(len(numbers) * self.spec.rows_per_frame, dtype=float), "number": numbers}
        times = 5 + np.array(told["ticks"]) / 30
        return Episode({"frames": camera}, columns, "whole", metadata={"spans": told["spans"]}, times=times)


@pytest.fixture(scope="module", autouse=True)
def described_format():
    with pytest.MonkeyPatch.context() as patch:
        formats = registry.formats() | {"described": f"{__name__}:Described"}
        patch.setattr(registry, "formats", lambda: formats)
        yield


def describe(folder, ticks, spans=(), digest=True):
    """`ticks` are the frames' times in 30ths of a second."""
    folder.mkdir(exist_ok=True)
    listed = [{"start_frame": start, "end_frame": end, "action_text": text} for start, end, text in spans]
    (folder / "ep.json").write_text(json.dumps({"ticks": list(ticks), "spans": listed, "digest": digest}))
    return folder


def nearest_frames(ticks, fps):
    moments = [Fraction(30 * n, fps) for n in range(ticks[-1] * fps // 30 + 1)]
    return [min(range(len(ticks)), key=lambda frame: abs(ticks[frame] - moment)) for moment in moments]


def plain_clips(taken, clip):
    if not clip:
        return [taken] * bool(taken)
    clips, length, stride = [], clip["frames"], clip["stride"]
    for start in range(0, len(taken), clip["hop"]):
        own = taken[start::stride][:length]
        if len(own) == length or clip["last"] != "drop":
            clips.append(own + [taken[-1]] * (length - len(own)) * (clip["last"] == "pad"))
        if start + (length - 1) * stride + 1 >= len(taken):
            break
    return clips[: clip["count"]]


CLIPS = st.fixed_dictionaries(
    {
        "frames": st.integers(1, 6),
        "hop": st.integers(1, 9),
        "stride": st.integers(1, 3),
        "count": st.none() | st.integers(1, 3),
        "last": st.sampled_from(["keep", "drop", "pad"]),
    }
)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    gaps=st.lists(st.integers(1, 3), min_size=3, max_size=24),
    choice=st.sampled_from([{}, {"frame_stride": 2}, {"frame_stride": 3}, {"fps": 7}, {"fps": 10}, {"fps": 20}]),
    bounds=st.lists(st.tuples(st.integers(0, 24), st.integers(1, 15)), max_size=3),
    clip=st.none() | CLIPS,
    time_stride=st.integers(1, 4),
    rate=st.integers(1, 2),
    direction=st.sampled_from(["leaving", "arriving"]),
    digest=st.booleans(),
)
def test_each_steps_actions_are_the_sources_own(gaps, choice, bounds, clip, time_stride, rate, direction, digest):
    ticks = np.cumsum([0, *gaps]).tolist()
    spans = [(a % len(ticks), min(a % len(ticks) + n, len(ticks)), f"span {i}") for i, (a, n) in enumerate(bounds)]

    def taken(start, end):
        if "fps" in choice:
            return [frame for frame in nearest_frames(ticks, choice["fps"]) if start <= frame < end]
        return list(range(start, end, choice.get("frame_stride", 1)))

    expected = [
        (frames, text)
        for start, end, text in spans or [(0, len(ticks), "whole")]
        for frames in plain_clips(taken(start, end), clip)
    ]
    video = {"factory": "support.models:video_sums", "options": {"stride": time_stride}, "time_stride": time_stride}
    dataset = SUMS | {"clip": clip, "segments": "spans" if spans else None} | (video if time_stride > 1 else {})
    keys = choice | {"format": "described", "alignment": direction, "rows_per_frame": rate}

    with tempfile.TemporaryDirectory() as scratch:
        source = describe(Path(scratch, "source"), ticks, spans, digest)
        if not expected:
            with pytest.raises(latentmill.Error, match=r"too few|no span"):
                publish(source, scratch, dataset, LENIENT, **keys)
            return
        cache, shift = publish(source, scratch, dataset, **keys), int(direction == "arriving")
        expected.sort(key=lambda clip: clip[0][0])
        for stored, record, (frames, text) in zip(cache, Version.named(cache.uri).records, expected, strict=True):
            seen, steps = stored["latents"][:, 0].astype(int), stored["steps"]
            assert seen.tolist() == (frames + frames[-1:] * (time_stride - 1))[::time_stride]
            assert (record.first_frame, record.length, record.task) == (frames[0], len(frames), text)
            np.testing.assert_array_equal(stored["number"][steps // rate], seen)
            for index in range(len(seen) - 1):
                between = stored["actions"][steps[index] + shift : steps[index + 1] + shift]
                assert between.tolist() == list(range(seen[index] * rate + shift, seen[index + 1] * rate + shift))


def test_editing_a_segments_text_encodes_no_frame_and_moving_it_does(tmp_path, out):
    dataset = SUMS | {"segments": "spans", "condition": "frame", "augment": {"views": 1, "color": 0.1}}
    described = job(
        describe(tmp_path / "source", range(9), [(0, 4, "a"), (4, 9, "b")]), out, dataset, format="described"
    )
    before = latentmill.open(run(described).uri)
    describe(tmp_path / "source", range(9), [(0, 4, "a"), (4, 9, "longer")])
    assert counts(report := run(described)) == (0, 1, 0, 0)
    after = latentmill.open(report.uri)
    assert dict(zip(after.episode_ids, after.episodes["task"], strict=True)) == {
        "ep#0": "a",
        "ep#4": "longer",
        "ep#0~1": "a",
        "ep#4~1": "longer",
    }
    np.testing.assert_array_equal(after["ep#4"]["condition"], before["ep#4"]["latents"][:1])
    describe(tmp_path / "source", range(9), [(0, 4, "a"), (5, 9, "b")])
    assert counts(run(described)) == (1, 0, 0, 0)


@pytest.mark.parametrize("digest", [False, True])
def test_a_segments_own_stride_does_not_disturb_another_dataset(tmp_path, out, digest):
    source = describe(tmp_path / "source", range(12), [(1, 8, "a")], digest)
    described = job(source, out, format="described", frame_stride=3)
    run(described)
    described["datasets"] |= {"cut": SUMS | {"segments": "spans"}}
    both = latentmill.run(described, force=True).datasets
    whole, cut = (latentmill.open(both[name].uri)[0]["latents"][:, 0].tolist() for name in ("set", "cut"))
    assert (whole, cut) == ([0, 3, 6, 9], [1, 4, 7])
    uris = (both["set"].uri, run(job(source, tmp_path / "alone", format="described", frame_stride=3)).uri)
    assert len({Version.named(uri).records[0].content for uri in uris}) == 1


def test_fps_goes_by_a_videos_own_timestamps(tmp_path, out):
    ticks = [0, 1, 2, 3, 7, 8, 9, 10, 11, 12]
    (source := tmp_path / "source").mkdir()
    with av.open(str(source / "ep.mp4"), "w") as container:
        stream = container.add_stream("libx264", 30, width=16, height=16, options={"qp": "0"})
        for number, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), 20 * number, np.uint8))
            frame.pts, frame.time_base = tick, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    stored = publish(source, out, fps=12, actions="none")[0]
    assert stored["steps"].tolist() == np.rint(stored["latents"][:, 0] / 256 / 20).tolist() == nearest_frames(ticks, 12)
    with pytest.raises(latentmill.Error, match="timestamps of its own"):
        publish(source, out, fps=12, recorded_fps=30, actions="none")


def test_arrays_need_recorded_fps(tmp_path, out):
    source = write_folders(tmp_path / "source", draw_many(10))
    with pytest.raises(latentmill.Error, match=r"`source.recorded_fps: 30`"):
        publish(source, out, fps=20)
    with pytest.raises(latentmill.Error, match="Leave one out"):
        publish(source, out, fps=20, frame_stride=2)
    assert publish(source, out, fps=20, recorded_fps=30)[0]["steps"].tolist() == [0, 1, 3, 4, 6, 7, 9]
