import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from latentmill.filesystems import storage_of
from latentmill.sources.filetypes import arrays
from latentmill.sources.filetypes.arrays import read_tensor
from support.containers import dino_wm
from support.formats import counting


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(("kind", "file"), [("pusht", "seq_lengths.pkl"), ("maze", "states.pth")])
def test_nothing_is_unpickled_without_trust(tmp_path, read, kind, file):
    source, payload = dino_wm(tmp_path / "source", counting(2, 3), kind), Touches(tmp_path / "ran")
    (source / file).write_bytes(pickle.dumps(payload)) if kind == "pusht" else torch.save(payload, source / file)
    found = read(source)
    assert not found.episodes
    assert file in found.said
    assert "source.trust_pickle" in found.said
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["pusht", "maze"])
def test_the_lengths_cut_frames_and_columns(tmp_path, read, kind):
    dino_wm(tmp_path, counting(4, 6, 3), kind)
    (tmp_path / "seq_lengths.pkl").unlink(missing_ok=True)
    torch.save(torch.tensor([4, 5, 4]), tmp_path / "seq_lengths.pth")
    found = read(tmp_path)
    assert list(found.numbers.values()) == [[0, 1, 2, 3], [4, 5, 6, 7, 8]]
    assert found.episodes["obses/episode_001"]["states"][:, 0].tolist() == [8, 10, 12, 14, 16]
    assert "past the episode's length" in found.unread["last frames"]
    assert "has 3 frames, but its episode has 4 steps" in found.failed["obses/episode_002"]


def test_padding_is_not_read_when_the_lengths_are_lost(tmp_path, read):
    (dino_wm(tmp_path, counting(4, 6), "maze") / "seq_lengths.pth").unlink()
    found = read(tmp_path)
    assert list(found.episodes) == ["obses/episode_001"]
    assert "seq_lengths" in found.failed["obses/episode_000"]


def test_a_lost_file_shifts_no_other_episode(tmp_path, read):
    (dino_wm(tmp_path, counting(2, 2, 2), "rope") / "000001/obses.pth").unlink()
    found = read(tmp_path, actions="states")
    assert found.episodes["000002"]["actions"][:, 0].tolist() == [8, 10]
    assert "no frames for the episodes 1." in found.said


def test_a_cut_tensor_fails_only_its_folder(tmp_path, read):
    for split in ("train", "val"):
        dino_wm(tmp_path / split, counting(2), "maze")
    (path := tmp_path / "val/actions.pth").write_bytes(path.read_bytes()[:-100])
    found = read(tmp_path)
    assert list(found.episodes) == ["train/obses/episode_000"]
    assert f"{path} is truncated" in found.failed["val/obses/episode_000"]


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[2:4],
        lambda x: x[1].mT,
        lambda x: x[::2],
        lambda x: x > 7,
        torch.Tensor.half,
        torch.Tensor.numpy,
        torch.Tensor.tolist,
    ],
)
def test_a_tensor_reads_as_torch_loads_it(tmp_path, view, is_zip):
    value = view(torch.arange(60).reshape(5, 4, 3))
    torch.save(value, path := str(tmp_path / "x.pth"), _use_new_zipfile_serialization=is_zip)
    found = arrays.load(read_tensor(storage_of(path).stat(path), trust_pickle=False))
    np.testing.assert_array_equal(found, torch.as_tensor(value).numpy(), strict=True)


@pytest.mark.slow
def test_listing_needs_no_torch(tmp_path):
    script = """
import sys
from latentmill.config.job import SourceSpec
from latentmill.pipeline.planning.listing import Listing
assert len(Listing(SourceSpec(path=sys.argv[1])).episodes) == 2
assert not {"torch", "mcap", "imagecodecs", "zarr"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, dino_wm(tmp_path, counting(2, 3), "maze")], check=True)
