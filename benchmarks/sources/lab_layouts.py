"""Reading the layouts of simulators and labs, against their own libraries. `reading_race.py` has the method.

python -m benchmarks.sources.lab_layouts [WORD ...]
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py

from benchmarks.sources.reading_race import bare_video, decoded, frames_of_video, race
from support import labs


def bare_lance(root: Path) -> Iterator[int]:
    import lance

    table = lance.dataset(next(root.glob("p???.lance")))
    for batch in table.to_batches(columns=[name for name in table.schema.names if name.endswith("cam0")]):
        yield sum(decoded(data) is not None for data in batch[0].to_pylist())


def bare_blobs(root: Path) -> Iterator[int]:
    import lance

    table = lance.dataset(next(root.glob("*_videos.lance")))
    return map(frames_of_video, table.take_blobs("video_bytes", indices=list(range(table.count_rows()))))


def bare_pictures(root: Path) -> Iterator[int]:
    return (decoded(path.read_bytes()) is not None for path in root.rglob("*.jpeg"))


def bare_maniskill(root: Path) -> Iterator[int]:
    with h5py.File(root / "trajectory.h5") as file:
        yield from (len(group["obs/sensor_data/cam0/rgb"][:]) for group in file.values())


def bare_droid(root: Path) -> Iterator[int]:
    return (frames_of_video(path) for path in root.rglob("*.mp4") if "stereo" not in path.name)


def bare_robotwin(root: Path) -> Iterator[int]:
    for path in root.glob("data/*.hdf5"):
        with h5py.File(path) as file:
            yield sum(decoded(bytes(row)) is not None for row in file["observation/cam0/rgb"][:])


def bare_minari(root: Path) -> Iterator[int]:
    from minari.dataset.minari_storage import MinariStorage

    storage = MinariStorage.read(root / "data")
    return (len(episode["observations"]["cam0"]) for episode in storage.get_episodes(range(storage.total_episodes)))


CASES = {
    "stable-worldmodel, JPEG in Lance": (labs.swm_lance, bare_lance, 1),
    "stable-worldmodel, H.264 in Lance": (partial(labs.swm_lance, filmed=True), bare_blobs, 1),
    "stable-worldmodel, JPEG files": (labs.swm_folder, bare_pictures, 1),
    "stable-worldmodel, H.264 files": (partial(labs.swm_folder, filmed=True), bare_video, 1),
    "LeRobot, JPEG in Lance": (labs.lerobot_lance, bare_lance, 1),
    "LeRobot, H.264 in Lance": (partial(labs.lerobot_lance, filmed=True), bare_blobs, 1),
    "ManiSkill, gzip": (labs.maniskill, bare_maniskill, 1),
    "Raw DROID, H.264": (partial(labs.droid, spare_frame=False), bare_droid, 1),
    "RoboTwin, JPEG": (labs.robotwin, bare_robotwin, 1),
    "Minari, JPEG in HDF5": (labs.minari, bare_minari, 1),
    "Minari, JPEG in Arrow": (partial(labs.minari, data_format="arrow"), bare_minari, 1),
    "Minari, JPEG in Parquet": (partial(labs.minari, data_format="parquet"), bare_minari, 1),
}

if __name__ == "__main__":
    race(CASES, most_memory=1.3)
