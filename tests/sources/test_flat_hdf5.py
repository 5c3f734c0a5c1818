import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import latentmill
from support.calls import LENIENT, assert_holds, command, job, publish, run
from support.data import COMPRESSIONS, draw_many, sums_of, write_hdf5


@pytest.mark.slow
@given(
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=6),
    compression=st.sampled_from(list(COMPRESSIONS)),
    chunk=st.integers(0, 9),
    gap=st.integers(0, 3),
    data=st.data(),
)
def test_any_layout_gives_each_episode_its_own_rows(lengths, compression, chunk, gap, data):
    episodes, order = draw_many(*lengths), data.draw(st.permutations(range(len(lengths))))
    with tempfile.TemporaryDirectory() as scratch:
        assert_holds(
            publish(write_hdf5(Path(scratch, "a.h5"), episodes, compression, chunk, order, gap), scratch), episodes
        )


@pytest.mark.slow
def test_source_and_store_on_s3(tmp_path, moto, monkeypatch):
    prefix, episodes = moto.new_prefix(monkeypatch), draw_many(30, 50, 7, size=(128, 128))
    source = moto.upload(write_hdf5(tmp_path / "a.h5", episodes, "blosc", chunk=25), f"{prefix}/a [1].h5")
    assert_holds(publish(source, f"{prefix}/out"), episodes)
    assert command("export", f"{prefix}/out/set", tmp_path, "--layout", "lewm").exit_code == 2  # overflows float16
    moto.requests.clear()
    assert not run(job(source, f"{prefix}/out")).published
    assert [method for method, path in moto.requests if path.endswith(".h5")] == ["HEAD"]


def test_columns_keep_their_names_dtypes_and_values(tmp_path, out):
    path = write_hdf5(tmp_path / "a.h5", draw_many(2, 3))
    columns = {
        "flag": np.array([True, False, True, True, False]),
        "big_endian": np.arange(5, dtype=">i2"),
        "code": np.array([b"a", b"bc", b"\xff", b"", b"de"]),
        "gappy": np.array([1, np.nan, 3, np.nan, 5], np.float16),
        "reward": np.arange(5.0),
        "steps": np.arange(5) * 7,
    }
    with h5py.File(path, "a") as file:
        file.update(columns | {"note": ["", "=1+1", "<b>é</b>", "a\nb", "007"], "depth": np.ones((5, 16, 16))})
    cache = publish(path, out)
    for name, stored in (
        ("flag", "flag"),
        ("code", "code"),
        ("gappy", "gappy"),
        ("reward", "rewards"),
        ("steps", "source.steps"),
    ):
        np.testing.assert_array_equal(cache[1][stored], columns[name][2:], strict=True)
    assert cache[1]["big_endian"].tolist() == [2, 3, 4]
    assert cache[1]["note"].tolist() == ["<b>é</b>", "a\nb", "007"]
    assert "depth" not in cache.fields
    assert (cache.stats["gappy"]["mean"], cache.stats["gappy"]["nan"]) == (3, 2)


def test_the_job_chooses_cameras_actions_and_columns(tmp_path, out):
    path = write_hdf5(tmp_path / "a.h5", episodes := draw_many(4))
    wrist = draw_many(4, size=(20, 24))[0]["frames"]
    with h5py.File(path, "a") as file:
        file.update({"hand": wrist, "grip": np.arange(4, dtype=np.float32)})
    cache = publish(path, out, cameras={"top": "pixels", "wrist": "hand"}, actions=["grip", "action"], columns=[])
    assert cache.cameras == ["top", "wrist"]
    assert list(cache[0]) == ["latents.top", "latents.wrist", "steps", "actions"]
    np.testing.assert_array_equal(cache[0]["latents.wrist"], sums_of(wrist))
    np.testing.assert_array_equal(cache[0]["actions"], np.c_[np.arange(4), episodes[0]["actions"]])
    assert list(publish(path, out, actions="none", columns="state")[0]) == ["latents", "steps", "state"]


@pytest.mark.parametrize("compression", ["blosc", "gzip"])
def test_a_corrupt_chunk_fails_only_the_episodes_that_it_touches(tmp_path, out, compression):
    episodes = draw_many(6, 4, 4, 6)
    for episode in episodes:
        episode["frames"][:, 2:] = 7  # so that it is stored compressed
    path = write_hdf5(tmp_path / "a.h5", episodes, compression, chunk=4)
    with h5py.File(path) as file:
        chunk = file["pixels"].id.get_chunk_info(2)
    with path.open("r+b") as file:
        file.seek(chunk.byte_offset + 16)
        file.write(b"\xff" * (chunk.size - 16))
    cache = publish(path, out, checks=LENIENT)
    assert [(failure["episode"], failure["stage"]) for failure in cache.failures] == [("1", "read"), ("2", "read")]
    assert "a.h5: `pixels` has a corrupt chunk in rows 4 to 11" in cache.failures[0]["reason"]
    assert_holds(cache, {"0": episodes[0], "3": episodes[3]})


def test_frames_that_were_never_written_are_not_taken_for_black_ones(tmp_path, out):
    episodes = draw_many(4, 4, 4)
    episodes[1]["frames"][:] = 0
    with h5py.File(path := write_hdf5(tmp_path / "a.h5", episodes), "a") as file:
        written = file.pop("pixels")[:8]
        file.create_dataset("pixels", (12, 16, 16, 3), np.uint8, chunks=(4, 16, 16, 3))[:8] = written
    cache = publish(path, out)
    assert_holds(cache, episodes[:2])
    assert "never written from row 8" in cache.failures[0]["reason"]


def test_in_a_folder_of_files_a_truncated_one_is_named_and_the_rest_are_published(tmp_path, out):
    (source := tmp_path / "source").mkdir()
    episodes = draw_many(3, 4)
    write_hdf5(source / "day_10.H5", episodes[1:])
    (source / "day_3.h5").write_bytes(write_hdf5(source / "day_2.hdf5", episodes[:1]).read_bytes()[:-100])
    cache = publish(source, out)
    assert cache.episode_ids == ["day_2/0", "day_10/0"]
    assert_holds(cache, episodes)
    assert "day_3.h5 is truncated" in cache.failures[0]["reason"]


def test_data_in_other_files_is_refused(tmp_path, out):
    other = write_hdf5(tmp_path / "b.h5", draw_many(3))
    with h5py.File(path := write_hdf5(tmp_path / "a.h5", draw_many(3)), "a") as file:
        del file["pixels"]
        file["pixels"] = h5py.ExternalLink(other, "pixels")
    with pytest.raises(latentmill.Error, match="`pixels` lies in other files"):
        run(job(path, out))


def test_a_file_from_a_newer_hdf5_says_to_upgrade(tmp_path, out):
    path = write_hdf5(tmp_path / "new.h5", draw_many(3))
    float32 = bytes.fromhex("11201f0004")  # the datatype's first four bits are its version
    path.write_bytes(path.read_bytes().replace(float32, b"\xf1" + float32[1:]))
    with pytest.raises(latentmill.Error, match=r"new\.h5 is from a newer HDF5.*upgrade h5py"):
        run(job(path, out))


@pytest.mark.parametrize(("marks", "first"), [(["id", "step_idx"], 1), (["step_idx"], 0)])
def test_rewards_move_up_only_in_a_file_of_stable_worldmodel_s_collector(tmp_path, read, marks, first):
    with h5py.File(path := write_hdf5(tmp_path / "a.h5", draw_many(3, 4)), "a") as file:
        file.update(dict.fromkeys(["reward", *marks], np.arange(7)))
    assert read(path, columns=[]).episodes["1"]["rewards"].tolist() == [3, 4, 5, 6][first:]
