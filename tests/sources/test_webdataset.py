import io
import tarfile

import numpy as np
import pytest
import torch

from latentmill.config.job import SourceSpec
from latentmill.filesystems.bucket import Bucket
from latentmill.pipeline.planning.listing import Listing
from support import formats
from support.calls import NUMBERS, publish
from support.containers import video_bytes, write_tar
from support.data import flip_bit
from support.formats import counting, numbered, picture

FRAMES, ACTIONS = numbered(range(3), (16, 96)), np.arange(6.0).reshape(3, 2)


@pytest.mark.parametrize(
    "fields",
    [
        {"frames.npy": FRAMES, "npy": ACTIONS, "txt": "pick it up\n"},
        {"npz": {"image": FRAMES, "action": ACTIONS}, "task.txt": "pick it up"},
        {f"wrist.{n}.png": picture(frame, "PNG") for n, frame in enumerate(FRAMES)}
        | {"json": {"action": ACTIONS.tolist(), "instruction": "pick it up"}},
        {"frames.npy": FRAMES, "actions.npz": {"arr_0": ACTIONS}, "meta.json": {"task": "pick it up"}},
        {"frames.npy": FRAMES, "actions.pth": torch.tensor(ACTIONS), "pyd": {"task": "pick it up"}},
    ],
)
def test_each_kind_of_field_is_read(tmp_path, read, fields):
    found = read(write_tar(tmp_path / "a.tar", [{"__key__": "clips/7", **fields}]), trust_pickle=True)
    assert (found.numbers, found.said) == ({"clips/7": [0, 1, 2]}, "")
    np.testing.assert_array_equal(found.episodes["clips/7"]["actions"], ACTIONS, strict=True)
    assert found.episodes["clips/7"]["task text"] == "pick it up"


def test_pickles_need_trust_and_other_fields_are_reported(tmp_path, read):
    samples = [
        {"__key__": "a", "frames.npy": FRAMES, "state.pyd": ACTIONS, "wav": b"-", "cls": 3},
        {"__key__": "b", "frames.npy": FRAMES, "actions.pyd": ACTIONS},
    ]
    found = read(write_tar(tmp_path / "a.tar", samples))
    assert list(found.episodes) == ["a"]
    assert found.unread.keys() == {"state.pyd", "wav"}
    assert "`actions` cannot be read. It is a pickle" in found.failed["b"]


def test_the_job_chooses_among_the_cameras(tmp_path, out, read):
    sample = {"__key__": "a", "bad.mp4": b"not a video", "wrist.mp4": video_bytes(tmp_path, FRAMES)}
    tar = write_tar(tmp_path / "a.tar", [sample])
    assert f"{tar}/a.bad.mp4 is truncated or damaged" in read(tar).failed["a"]
    assert publish(tar, out, NUMBERS, cameras="wrist")[0]["latents"][:, 0].tolist() == [0, 1, 2]


def test_a_cut_at_any_block_never_gives_an_incomplete_sample(tmp_path, read):
    samples = [{"__key__": key, "frames.npy": FRAMES[:, :, ::8], "state.npy": ACTIONS} for key in "abc"]
    write_tar(tmp_path / "whole.tar", samples[:1])
    data = (tar := write_tar(tmp_path / "cut.tar", samples)).read_bytes()
    published = set()
    for size in range(0, len(data.rstrip(b"\0")), 256):
        tar.write_bytes(data[:size])
        found = read(tmp_path)
        (reason,) = found.failed.values()
        assert f"{tar} is truncated or damaged" in reason
        assert all("state" in episode for episode in found.episodes.values())
        published.add(tuple(found.episodes))
    assert published == {("whole/a",), ("cut/a", "whole/a"), ("cut/a", "cut/b", "whole/a")}


@pytest.mark.parametrize("harm", ["header", "appended tar"])
def test_samples_that_cannot_be_listed_are_not_lost_in_silence(tmp_path, read, harm):
    tar = write_tar(tmp_path / "a.tar", [{"__key__": key, "frames.npy": FRAMES} for key in "abc"])
    if harm == "header":
        with tarfile.open(tar) as archive:
            flip_bit(tar, archive.getmember("c.frames.npy").offset + 1)
    else:
        tar.write_bytes(2 * tar.read_bytes())
    found = read(tar)
    assert "a" in found.episodes
    assert f"{tar} is truncated or damaged" in found.said


def test_a_tar_of_a_folder_has_its_members_in_any_order(tmp_path, read):
    def add(name, array=(), type=tarfile.REGTYPE):
        np.save(data := io.BytesIO(), array)
        entry = tarfile.TarInfo(name)
        entry.size, entry.type = data.tell() * (type == tarfile.REGTYPE), type
        archive.addfile(entry, io.BytesIO(data.getvalue()))

    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        add("./set", type=tarfile.DIRTYPE)
        for name in ("a.frames.npy", "b.Frames.NPY", "c.frames.npy", "c.frames.npy", "d.frames.npy"):
            add(f"./set/{name}", FRAMES)
        add("./set/d.actions.npy", type=tarfile.SYMTYPE)
        add("./set/._a.actions.npy")
        add("./set/a.actions.npy", ACTIONS)
    found = read(tmp_path / "a.tar")
    assert found.numbers == {"set/a": [0, 1, 2], "set/b": [0, 1, 2]}
    np.testing.assert_array_equal(found.episodes["set/a"]["actions"], ACTIONS)
    assert "several samples with the key `set/c`" in found.failed["set/c"]
    assert "d.actions.npy is a link" in found.failed["set/d"]


def test_other_tars_are_not_taken_for_episodes(tmp_path, read):
    with tarfile.open(tmp_path / "packed.tar", "w") as archive:
        archive.add(formats.lerobot_v2(tmp_path / "lerobot", counting(2, 2, sizes=[(16, 96)]), "h264"), "lerobot")
    write_tar(tmp_path / "pictures.tar", [{"__key__": str(n), "jpg": picture(FRAMES[n])} for n in range(3)])
    assert "is packed" in read(tmp_path / "packed.tar").refusal
    assert "is packed" in read(tmp_path / "pictures.tar").refusal


def test_listing_on_s3_fetches_only_the_headers(tmp_path, moto, monkeypatch):
    tar = write_tar(tmp_path / "a.tar", [{"__key__": key, "mp4": bytes(2**20), "json": {}} for key in "abcd"])
    uri, fetched, read = moto.upload(tar, moto.new_prefix(monkeypatch) + "/a.tar"), [], Bucket.read
    monkeypatch.setattr(Bucket, "read", lambda *args, **keys: fetched.append(read(*args, **keys)) or fetched[-1])
    assert len(Listing(SourceSpec(path=uri)).episodes) == 4
    assert 0 < sum(map(len, fetched)) < tar.stat().st_size / 10
