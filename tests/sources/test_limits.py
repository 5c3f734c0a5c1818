"""Small files whose headers claim too much are refused before anything is allocated."""

import io
import zipfile

import h5py
import numpy as np
import pytest

import latentmill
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
