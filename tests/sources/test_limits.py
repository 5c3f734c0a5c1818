"""Small files whose headers claim too much are refused before anything is allocated."""

import io
import tracemalloc
import zipfile
import zlib

import h5py
import numpy as np
import pytest
import torch
import zarr

import latentmill
from support import formats
from support.calls import job, run
from support.data import draw_many, write_folders, write_hdf5


@pytest.mark.parametrize(
    ("key", "shape", "complaint"),
    [
        ("pixels", (3, 100_000, 100_000, 3), "one chunk claims"),
        ("pixels", (3, 20_000, 16, 3), "each side must be from 1 to 16,384"),
        ("state", (3, 2**40), "one chunk claims"),
        ("ep_len", (10**12,), "at most 10,000,000 episodes"),
    ],
)
def test_hdf5_arrays(tmp_path, out, key, shape, complaint):
    with h5py.File(path := write_hdf5(tmp_path / "a.h5", draw_many(3)), "a") as file:
        del file[key]
        file.create_dataset(key, shape, np.uint8, chunks=True)
    with pytest.raises(latentmill.Error, match=complaint):
        run(job(path, out))


def write_lying_archive(path, member, content, claimed):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member, content)
        archive.getinfo(member).file_size = claimed
    return path


def test_a_member_of_an_npz_archive(tmp_path, out):
    source = write_folders(tmp_path / "source", draw_many(3))
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (3, 2**33)})
    write_lying_archive(source / "ep_0/extra.npz", "arr_0.npy", header.getvalue(), 2**40)
    with pytest.raises(latentmill.Error, match="claims 192 GiB, and at most 16 GiB"):
        run(job(source, out))


def test_a_zipped_checkpoint(tmp_path, out):
    weights = write_lying_archive(tmp_path / "policy.zip", "policy.pth", b"", 2**40)
    with pytest.raises(latentmill.Error, match="claims to unpack to 1,024 GiB"):
        run(job(write_folders(tmp_path / "source", draw_many(3)), out, {"encoder": "navdreams", "weights": weights}))


def unwritten_rewards(root):
    with h5py.File(formats.robomimic(root, formats.counting(3)), "a") as file:
        file.create_dataset("data/demo_0/rewards", (2**30,), "f8", chunks=(2**20,))


def compressed_rewards(root):
    with h5py.File(formats.robomimic(root, formats.counting(3)), "a") as file:
        rewards = file.create_dataset("data/demo_0/rewards", (2**28,), "f8", chunks=(2**20,), compression="gzip")
        chunk = zlib.compress(bytes(2**23))
        for row in range(0, len(rewards), 2**20):
            rewards.id.write_direct_chunk((row,), chunk)


def npz_rewards(root):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (2**30,)})
    write_lying_archive(write_folders(root, draw_many(3)) / "ep_0/rewards.npz", "arr_0.npy", header.getvalue(), 2**40)


def expanded_rewards(root):
    torch.save(torch.zeros(1).expand(2**31), write_folders(root, draw_many(3)) / "ep_0/rewards.pt")


def wide_zarr_rewards(root):
    group = zarr.open_group(formats.replay_buffer(root, formats.counting(3)))
    group.create_array("data/reward", shape=(3, 2**28), dtype="f8", chunks=(1, 2**20), overwrite=True)


def long_zarr_episode(root):
    group = zarr.create_group(root)
    group.create_array("data/img", shape=(10**12, 16, 16, 3), dtype="u1", chunks=(1, 16, 16, 3))
    group.create_array("meta/episode_ends", data=np.array([10**12]))


def many_rlds_records(root):
    splits = [{"name": "train", "shardLengths": [str(10**12)]}]
    formats.write_json(formats.rlds(root, formats.counting(3)) / "dataset_info.json", {"name": "set", "splits": splits})


@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (unwritten_rewards, "rewards` was never written"),
        (compressed_rewards, "rewards` claims 2.0 GiB"),
        (npz_rewards, "rewards.npz: `arr_0` claims 8.0 GiB"),
        (expanded_rewards, "`rewards` claims 8.0 GiB"),
        (wide_zarr_rewards, "reward claims 6.0 GiB"),
        (long_zarr_episode, "img claims 1,000,000,000,000 chunks"),
        (many_rlds_records, "claims 1,000,000,000,000 episodes"),
    ],
)
def test_a_small_file_with_a_huge_shape_allocates_little(tmp_path, read, write, complaint):
    write(tmp_path / "source")
    tracemalloc.start()
    try:
        found, (_, peak) = read(tmp_path / "source"), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert complaint in found.said
    assert (found.episodes, peak < 2**26) == ({}, True)
