"""Reading robot datasets, against a bare loop over each format's own library. `reading_race.py` has the method.

python -m benchmarks.sources.robot_formats [WORD ...]
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import zarr

from benchmarks.sources.reading_race import bare_video, decoded, race
from support import formats


def bare_parquet(root: Path) -> Iterator[int]:
    for path in root.glob("data/*/*.parquet"):
        yield sum(decoded(cell["bytes"]) is not None for cell in pq.read_table(path)["cam0"].to_pylist())


def bare_hdf5(root: Path) -> Iterator[int]:
    for path in root.glob("*.hdf5"):
        with h5py.File(path) as file:
            for key in [f"data/{demo}/obs/cam0" for demo in file.get("data", ())] or ["observations/images/cam0"]:
                rows = file[key][:]
                yield len(rows) if rows.ndim == 4 else sum(decoded(row.tobytes()) is not None for row in rows)


def bare_zarr(root: Path) -> Iterator[int]:
    group = zarr.open_group(root / "replay_buffer.zarr", mode="r")
    ends = group["meta/episode_ends"][:]
    return (len(group["data/cam0"][start:stop]) for start, stop in zip([0, *ends], ends, strict=False))


def bare_npz(root: Path) -> Iterator[int]:
    return (len(np.load(path)["image"]) for path in root.glob("*.npz"))


def bare_rlds(root: Path) -> Iterator[int]:
    """It parses nothing, and finds the pictures by their first bytes."""
    for path in root.glob("*.tfrecord*"):
        yield sum(
            decoded(b"\xff\xd8\xff\xe0" + part) is not None for part in path.read_bytes().split(b"\xff\xd8\xff\xe0")[1:]
        )


CASES = {
    "LeRobot v2.1, AV1": (formats.lerobot_v2, bare_video, 1),
    "LeRobot v3.0, H.264": (formats.lerobot_v3, bare_video, 1),
    "LeRobot v2.1, PNG in Parquet": (partial(formats.lerobot_v2, codec=None), bare_parquet, 1),
    "Three cameras of H.264": (formats.droid, bare_video, 3),
    "robomimic, gzip": (formats.robomimic, bare_hdf5, 1),
    "ALOHA, JPEG": (formats.aloha, bare_hdf5, 1),
    "Zarr": (partial(formats.replay_buffer, chunk=32), bare_zarr, 1),
    "Dreamer": (formats.dreamer, bare_npz, 1),
    "RLDS, JPEG": (formats.rlds, bare_rlds, 1),
}


if __name__ == "__main__":
    race(CASES)
